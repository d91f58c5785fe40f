#!/usr/bin/env bash
# Shared by the rows that build the node image.
# shellcheck source=benches/lib/row.sh
. "$BENCHES/lib/row.sh"
export KBUILD_DEBIAN_MIRROR=file://$KBUILD_TEST_DIR/mirror/debian KBUILD_DEBIAN_SNAPSHOT=file:///nonexistent
unset KBUILD_DEBIAN_SECURITY_MIRROR

# image NAME [PACKAGE...]: a spec's table for the node image, with more packages.
image() {
  echo "[images.$1]"
  echo "packages = [$(printf '"%s", ' catatonit conntrack containerd containernetworking-plugins iptables runc "${@:2}")]"
  echo 'files."/etc/motd" = { source = "motd" }'
}
write_spec() { { echo 'cluster.name = "bench"' && cat; } >kbuild.toml; }

# Locks the spec, and downloads its packages into the store `fetched`.
fetch() {
  KBUILD_STORE=$PWD/fetched quietly "$KBUILD" lock >/dev/null
  KBUILD_STORE=$PWD/fetched quietly "$KBUILD" fetch --locked >/dev/null
}
node_project() {
  echo 'edition 0000' >motd
  image node | write_spec
  fetch
}
# Leaves only the downloads in the store.
cool() { rm -rf store && cp -al fetched store; }

build() { quietly "$KBUILD" images --json "$@" >out; }
# built KEY: of the image that was last built or measured.
built() { jq -r ".images[0].$1" out; }
# measure_build NAME [ARGUMENT...]
measure_build() {
  measure "$1" "$KBUILD" images --json "${@:2}"
  check "kbuild had an image to build" test "$(built cached)" = false
}
check_cold_build_agrees() {
  local warm
  warm=$(built id)
  cool
  build --locked --ids-only "$1"
  check "the warm build has the cold build's ID" test "$warm" = "$(built id)"
}

# locked IMAGE KEY: that key of each of the image's packages.
locked() {
  python3 -c 'import sys, tomllib
for package in tomllib.load(open("kbuild.lock", "rb"))["images"][sys.argv[1]]["packages"]:
    print(package[sys.argv[2]])' "$@"
}
# The node image's package files, the largest first.
debs() {
  find "$KBUILD_TEST_DIR/mirror" -name '*.deb' -printf '%s %p\n' | sort -rn |
    grep -Ff <(locked node path) | cut -d' ' -f2-
}

# Where a disk's root file system starts, in bytes.
root_offset() { sfdisk --json "$1" | jq '.partitiontable.partitions[1].start * 512'; }
# The size of a disk's root file system, without the rest of its partition.
root_kib() {
  dump.erofs --offset="$(root_offset "$1")" "$1" |
    awk '/blocksize:/ { size = $NF } /^Filesystem blocks:/ { blocks = $NF } END { print blocks * size / 1024 }'
}
# file_in DISK PATH
file_in() { dump.erofs --offset="$(root_offset "$1")" --cat --path="$2" "$1"; }
holds_motd() { file_in "$1" /etc/motd | cmp - motd; }
# holds_program DISK NAME
holds_program() { file_in "$1" "/usr/bin/$2" >program && [ "$(head -c 4 program)" = $'\177ELF' ]; }
check_disk() {
  check "$1 holds this /etc/motd" holds_motd "$1"
  check "$1 holds containerd" holds_program "$1" containerd
  check "$1 has a kernel to boot" mdir -i "$1@@1M" '::EFI/Linux/*.efi'
}
