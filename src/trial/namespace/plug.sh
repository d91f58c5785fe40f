#!/bin/bash
# plug.sh CGROUP...: starts in new network and mount namespaces. It joins the bridge of its parent,
# the keeper, mounts the root, and enters the node's cgroups and other namespaces.
set -eu
trial() { nsenter --target $PPID --net "$@"; }

# The last boot's cable may not be gone yet.
trial ip link delete "$PORT" 2>/dev/null || true
trial ip link add "$PORT" master "$BRIDGE" up type veth peer name eth0 address "$MAC" netns $$

mkdir -p power root var
rm -f power/off
# Nodes share a loop device, which goes with its last mount. The cgroups would deny it.
flock "$ROOT" mount -t erofs -o "ro,loop,offset=$OFFSET,sizelimit=$SIZE" "$ROOT" root ||
  { echo "namespace nodes need a kernel with loop devices, and EROFS with zstd (Linux 6.10)" >&2 && exit 1; }

for group; do echo $$ >"$group/cgroup.procs"; done
exec unshare --pid --uts --ipc --cgroup --kill-child bash mount.sh
