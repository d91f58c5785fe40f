#!/bin/sh
# The installer's first program: loads drivers, runs the agent, and restarts or powers off.
export PATH=/usr/sbin:/usr/bin
mkdir -p /dev /proc /run /sys /tmp /var/tmp
mount -t devtmpfs devtmpfs /dev
mount -t proc proc /proc
mount -t sysfs sysfs /sys

# The kernel's log reaches every console.
say() { echo "<2>kbuild: $*" >/dev/kmsg; }

# A driver may bring more devices. Succeeds if there were new ones.
seen=
load_drivers() {
  aliases=$(sort -u /sys/bus/*/devices/*/modalias 2>/dev/null)
  now="$aliases $(echo /sys/block/* /sys/class/net/*)"
  [ "$now" != "$seen" ] || return 1
  seen=$now
  # shellcheck disable=SC2086 # one word for each alias
  modprobe --all --quiet --use-blacklist $aliases
  return 0
}

say "looking for disks and interfaces"
modprobe --all --quiet efivarfs ext4 loop
mount -t efivarfs efivarfs /sys/firmware/efi/efivars
# "The only disk" means nothing until all have shown.
calm=0 rounds=0
while [ $calm -lt 5 ] && [ $((rounds += 1)) -lt 120 ]; do
  if load_drivers; then calm=0; else calm=$((calm + 1)); fi
  sleep 1
done
while sleep 3; do load_drivers; done &

{ kbuild-agent install --json --wait 120 /ticket.json >/run/report; } 2>&1 |
  while IFS= read -r line; do say "$line"; done
sync
case $(sed -n 's/^  "kind": "\(.*\)",$/\1/p' /run/report) in
installed | kept)
  say "starting from the disk"
  echo b >/proc/sysrq-trigger
  ;;
wiped)
  say "powering off"
  echo o >/proc/sysrq-trigger
  ;;
*)
  say "restarting in 5 minutes"
  sleep 300
  echo b >/proc/sysrq-trigger
  ;;
esac
wait
