#!/usr/bin/env bash
# Shared by the set-up scripts.

# The address of the Debian mirror that this machine uses.
debian_mirror() {
  if [ -n "${KBUILD_DEBIAN_MIRROR:-}" ]; then
    echo "${KBUILD_DEBIAN_MIRROR%/}"
    return
  fi
  apt-get update --print-uris | grep -oE "https?://[^' ]+/debian/dists/" | sed -n '1s,/dists/,,p' | grep . ||
    { echo "no Debian mirror in apt's sources; set KBUILD_DEBIAN_MIRROR" >&2 && return 1; }
}

# is_current DIR FILE...: whether DIR was finished from these very files.
is_current() { [ "$(cat "$1/.made-from" 2>/dev/null)" = "$(cat "${@:2}" | sha256sum)" ]; }
mark_current() { cat "${@:2}" | sha256sum >"$1/.made-from"; }

