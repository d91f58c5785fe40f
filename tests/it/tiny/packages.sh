#!/usr/bin/env bash
# Fills the folder $1 with packages that outrank all those that a plain image takes from Debian.
# One has a few bytes at each path that the recipes in $2 use, and the others are empty.
set -euo pipefail
pool=$1 recipes=$2
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
cd "$root"
umask 022

pack() {
  mkdir -p DEBIAN
  printf '%s\n' "Package: $1" 'Version: 99:1' 'Architecture: all' 'Maintainer: Test' 'Description: test' >DEBIAN/control
  SOURCE_DATE_EPOCH=0 dpkg-deb --root-owner-group -Zgzip --build . "$pool/$1.deb" >/dev/null
}
put() { mkdir -p ".${1%/*}" && cat >".$1"; }
# The quoted words of the base recipe's first list of this name.
listed() { sed -n "/^$1 = \[/,\$p" "$recipes/base.toml" | sed -n '1,/]$/p' | grep -o '"[^"]*"' | tr -d '"'; }
zeros() { head -c "$1" /dev/zero; }

essential=(base-files base-passwd bash bsdutils coreutils dash debianutils diffutils dpkg findutils grep gzip hostname
  init-system-helpers libc-bin ncurses-base ncurses-bin perl-base sed sysvinit-utils tar util-linux)
for name in "${essential[@]}" $(listed packages) systemd-timesyncd linux-image-cloud-amd64; do pack "$name"; done

for path in $(listed paths) $(listed libraries | sed 's|^|/usr/lib/x86_64-linux-gnu/|') \
  $(sed -n 's/.*\.copy = "\(.*\)"/\1/p' "$recipes/debian-scripts.toml") \
  /boot/vmlinuz-1 /usr/lib/modules/1/modules.order /etc/sudoers /usr/lib/dbus-1.0/dbus-daemon-launch-helper \
  /usr/lib/systemd/boot/efi/systemd-bootx64.efi /usr/share/ca-certificates/mozilla/none.crt; do
  echo "# ${path##*/}" | put "$path"
done
for unit in getty@.service remote-fs.target systemd-{networkd,pstore}.service dpkg-db-backup.timer e2scrub_{all.timer,reap.service}; do
  printf '[Install]\nWantedBy=multi-user.target\n' | put "/usr/lib/systemd/system/$unit"
done
mkdir -p etc/credstore{,.encrypted}
echo 'root:*:0:0:root:/root:/bin/sh' | put /usr/share/base-passwd/passwd.master
printf '%s:*:%s:\n' root 0 mail 8 utmp 43 messagebus 101 systemd-journal 102 | put /usr/share/base-passwd/group.master

# The headers of an EFI program with one empty section, and room for more.
{
  printf MZ && zeros 58 && printf '\x40\0\0\0PE\0\0\x64\x86\1\0' && zeros 12 && printf '\xf0\0\x22\0\x0b\2' && zeros 30
  printf '\0\x10\0\0\0\2\0\0' && zeros 16 && printf '\0\x20\0\0\0\4\0\0' && zeros 44 && printf '\x10\0\0\0' && zeros 128
  printf '.text\0\0\0\0\2\0\0\0\x10\0\0\0\2\0\0\0\4\0\0' && zeros 1184
} | put /usr/lib/systemd/boot/efi/linuxx64.efi.stub
pack systemd
