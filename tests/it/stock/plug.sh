#!/bin/bash
# plug.sh CGROUP...: runs the writable root in this folder as a namespace node of the trial that it is in.
set -eu
if [ -z "${TRIAL:-}" ]; then
  TRIAL=$$ setpriv --pdeathsig KILL unshare --net --mount bash "$0" "$@"
  exit
fi
trial() { nsenter --target "$TRIAL" --net "$@"; }
bridge=$(trial ip -brief link show type bridge | cut -d' ' -f1)
trial ip link add "${HOST:?}" master "$bridge" up type veth peer name eth0 netns $$
mount --bind root root
for group; do echo $$ >"$group/cgroup.procs"; done
exec unshare --pid --uts --ipc --cgroup --kill-child bash mount.sh
