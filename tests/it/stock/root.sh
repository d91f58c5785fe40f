#!/bin/bash
# root.sh DIR MIRROR: Debian with what its cloud images have, and neither kbuild nor a container runtime.
set -euo pipefail
root=$1
sources=$2/apt/sources.list
mmdebstrap --quiet --variant=apt --aptopt='Acquire::By-Hash "false"' --aptopt='Acquire::Languages "none"' \
  --dpkgopt=force-unsafe-io \
  --include=busybox-static,ca-certificates,cloud-init,dbus,kmod,mount,systemd,systemd-resolved,systemd-sysv \
  trixie "$root" "$sources"
ln -s busybox "$root/usr/bin/wget"
rm -f "$root"/etc/apt/sources.list.d/* "$root"/etc/{hostname,machine-id} "$root"/etc/systemd/system/timers.target.wants/*
sed "s,copy://$2,http://192.0.2.1:8080," "$sources" >"$root/etc/apt/sources.list"
ln -sf /run/systemd/resolve/stub-resolv.conf "$root/etc/resolv.conf"
echo 127.0.0.1 localhost >"$root/etc/hosts"
cat >"$root/etc/cloud/cloud.cfg.d/99-test.cfg" <<END
datasource_list: [NoCloud]
network: {config: disabled}
apt: {preserve_sources_list: true}
resize_rootfs: false
growpart: {mode: "off"}
END
chroot "$root" systemctl --quiet enable systemd-networkd.service
