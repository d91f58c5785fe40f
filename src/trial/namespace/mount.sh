#!/bin/bash
# Process 1 of a new node: builds its file systems, with all that is this machine's own read-only
# or out of sight, and moves into them.
set -eu
umask 022

chmod 755 var
mount --bind var root/var
mount -o remount,bind,suid,dev,exec root/var
for volume in "$VOLUMES"/var/lib/*; do
  [ -d "$volume" ] || continue
  mkdir -p "root/var/lib/${volume##*/}"
  mount --bind "$volume" "root/var/lib/${volume##*/}"
done
mount -t tmpfs -o mode=755 tmpfs root/run
mount -t tmpfs -o mode=755 tmpfs root/dev

own=run/kbuild-trial
mkdir -p root/$own/{power,python,proc}
cp -r seed boot.sh root/$own
touch root/$own/console.log
mount --bind console.log root/$own/console.log
mount --bind power root/$own/power
mount --bind "$IMAGE/python" root/$own/python
if [ -d slots ]; then
  mkdir root/run/kbuild-slots
  touch slots/disk.raw
  mount --bind slots root/run/kbuild-slots
  mount --bind -o ro "$IMAGE/disk.raw" root/run/kbuild-slots/disk.raw
fi
[ -z "${ON_TRIAL:-}" ] || echo 1200 >root/run/kbuild-image-on-trial
cd root

mkdir dev/{net,pts}
for device in null:1:3 zero:1:5 full:1:7 random:1:8 urandom:1:9 tty:5:0 net/tun:10:200; do
  IFS=: read -r path major minor <<<"$device"
  mknod -m 666 "dev/$path" c "$major" "$minor"
done
mount -t devpts -o newinstance,ptmxmode=666,gid=5 devpts dev/pts
ln -s pts/ptmx dev/ptmx
# The kubelet needs one, and a FIFO would hang systemd's generators.
ln -s null dev/kmsg
touch dev/console

mount -t proc proc proc
for path in proc/{sys,sysrq-trigger,irq,bus,fs,acpi,mtrr,scsi}; do
  [ ! -e "$path" ] || mount --bind -o ro "$path" "$path"
done
mount --bind proc/sys/net proc/sys/net
mount -o remount,bind,rw proc/sys/net
[ ! -d proc/sys/net/ipv6 ] || echo 0 >proc/sys/net/ipv6/conf/eth0/accept_dad

# stand_in PATH VALUE
stand_in() {
  [ -e "proc/$1" ] || return 0
  echo "$2" >"$own/proc/${1##*/}"
  mount --bind "$own/proc/${1##*/}" "proc/$1"
}
stand_in cmdline "roothash=$ROOT_HASH"
stand_in sys/kernel/random/boot_id "$(</proc/sys/kernel/random/uuid)"
# The kubelet sets these unless they already hold its values.
stand_in sys/vm/overcommit_memory 1
stand_in sys/vm/panic_on_oom 0
stand_in sys/kernel/panic 10
stand_in sys/kernel/panic_on_oops 1
stand_in sys/kernel/keys/root_maxkeys 1000000
stand_in sys/kernel/keys/root_maxbytes 25000000

mount -t sysfs -o ro sysfs sys
top=sys/fs/cgroup
if [ -e /$top/cgroup.controllers ]; then
  mount -t cgroup2 cgroup2 $top
else
  mount -t tmpfs -o mode=755 tmpfs $top
  while IFS=: read -r _ controllers _; do
    name=${controllers#name=}
    name=${name:-unified}
    # Only where the node has a cgroup of its own.
    [ -d "/$top/$name" ] || continue
    mkdir "$top/$name"
    case $controllers in
    '') mount -t cgroup2 cgroup2 "$top/$name" ;;
    *) mount -t cgroup -o "${controllers/#name=/none,name=}" cgroup "$top/$name" ;;
    esac
    [[ $name != *,* ]] || for one in ${name//,/ }; do ln -s "$name" "$top/$one"; done
  done </proc/self/cgroup
  mount -o remount,ro $top
fi

pivot_root . mnt
cd /
exec /usr/bin/env -i PATH=/usr/sbin:/usr/bin /usr/bin/sh /$own/boot.sh "$HOST" "$ROOT_HASH"
