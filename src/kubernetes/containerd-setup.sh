#!/bin/sh
# containerd-setup IMAGE: gives containerd what kbuild's images are built with.
set -eu
PATH=$PATH:/opt/bin

mkdir -p /opt/cni/bin
for plugin in /usr/lib/cni/*; do
  [ ! -e "$plugin" ] || [ -e "/opt/cni/bin/${plugin##*/}" ] || cp "$plugin" /opt/cni/bin
done

program=$(command -v catatonit) || { echo "pods need a static catatonit, in /opt/bin if no package has one" && exit 1; }
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
install -m 755 "$program" catatonit
tar --mtime=@0 -cf layer catatonit
case $(uname -m) in
aarch64) arch=arm64 ;;
*) arch=amd64 ;;
esac
cat >config <<END
{"architecture": "$arch", "os": "linux", "config": {"Entrypoint": ["/catatonit", "-P"], "User": "65535:65535"},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <layer | cut -c-64)"]}}
END
echo "[{\"Config\": \"config\", \"RepoTags\": [\"$1\"], \"Layers\": [\"layer\"]}]" >manifest.json
tar -cf image manifest.json config layer
ctr -n k8s.io images import image
ctr -n k8s.io images label "$1" io.cri-containerd.pinned=pinned
