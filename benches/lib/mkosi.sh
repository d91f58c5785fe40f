#!/usr/bin/env bash
# mkosi, making what kbuild makes of the same packages: a disk with systemd-boot, a unified kernel
# image, and an EROFS root with zstd and dm-verity.

mkosi_project() {
  local project=$WORK/mkosi
  mkdir -p "$project"/{mkosi.repart,mkosi.extra/etc}
  cp motd "$project/mkosi.extra/etc"
  cat >"$project/mkosi.conf" <<END
[Distribution]
Distribution=debian
Release=trixie
LocalMirror=file:///srv
[Output]
Format=disk
OutputDirectory=$PWD
SplitArtifacts=
[Content]
Bootable=yes
WithDocs=no
Packages=$(locked node name | paste -sd,)
[Build]
WorkspaceDirectory=$PWD/home
PackageCacheDirectory=$WORK/mkosi-cache/packages
CacheDirectory=$WORK/mkosi-cache
Environment=SYSTEMD_REPART_MKFS_OPTIONS_EROFS="-zzstd,3 -C131072"
END
  partition() { printf '%s\n' '[Partition]' "${@:2}" >"$project/mkosi.repart/$1.conf"; }
  partition 1-esp Type=esp Format=vfat CopyFiles=/{boot,efi}:/ Size{Min,Max}Bytes=512M
  partition 2-root Type=root Format=erofs CopyFiles=/ Verity=data VerityMatchKey=root Minimize=best
  partition 3-verity Type=root-verity Verity=hash VerityMatchKey=root Minimize=best
}

# measure_mkosi NAME [OPTION...]: builds image.raw.
measure_mkosi() {
  mkosi_project
  rm -f image.raw
  in-peers measure "$1" mkosi --directory "$WORK/mkosi" --force "${@:2}" build
  check_disk image.raw
}

# Fills mkosi's incremental cache, once for all rows, and keeps the initrd that it made.
warm_mkosi() {
  [ ! -e "$WORK/mkosi.initrd" ] || return 0
  measure_mkosi warming --incremental=yes
  mcopy -i image.raw@@1M '::EFI/Linux/*.efi' uki.efi
  objcopy -O binary --only-section=.initrd uki.efi "$WORK/mkosi.initrd"
}

# measure_warm_mkosi NAME [OPTION...]: `strict` fails rather than do without the cache. Unless it is
# handed an initrd, mkosi packs one anew in each build.
measure_warm_mkosi() {
  measure_mkosi "$1" --incremental=strict --initrd="$WORK/mkosi.initrd" --kernel-modules-initrd=no "${@:2}"
}
