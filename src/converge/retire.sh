#!/bin/sh
# Runs as root on a host, with `halt` or `resume` and the names of services. A halted one stays off
# through restarts: its drop-in is no part of any config, and outlasts a change of image.
set -eu
verb=$1
shift
drop_in() { echo "/usr/local/lib/systemd/system/$1.service.d/kbuild-halted.conf"; }

case $verb in
  halt)
    umask 022
    for unit; do
      file=$(drop_in "$unit")
      mkdir -p "${file%/*}"
      printf '# Until: kbuild machines restore\n[Unit]\nConditionPathExists=!%s\n' "$file" >"$file.new"
      sync "$file.new"
      mv "$file.new" "$file"
    done
    sync -f /usr/local/lib/systemd/system
    systemctl daemon-reload
    for unit; do
      [ "$(systemctl show --property=LoadState --value "$unit")" = not-found ] || systemctl stop "$unit"
      # Pods outlive their kubelet, and Kubernetes is about to start them elsewhere.
      [ "$unit" != kubelet ] || systemctl stop kubepods.slice
    done
    ;;
  resume)
    for unit; do rm -f "$(drop_in "$unit")"; done
    sync
    systemctl daemon-reload
    for unit; do
      if systemctl --quiet is-enabled "$unit" 2>/dev/null; then systemctl start --no-block "$unit"; fi
    done
    ;;
esac
printf '\nkbuild: ok\n'
