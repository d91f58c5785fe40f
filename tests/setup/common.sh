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

# unpack_debian ROOT PACKAGE,...: these packages of the local mirror and what they need, unconfigured.
unpack_debian() {
  rm -rf "$1" && mkdir -p "$1" "$KBUILD_TEST_DIR/bin"
  mmdebstrap --quiet --variant=extract --include="$2" --aptopt='Acquire::By-Hash "false"' \
    trixie "$1" "$KBUILD_TEST_DIR/mirror/apt/sources.list"
}

# loader ROOT: the command that starts a program with that root's libraries.
loader() { echo "$1/usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2 --library-path $1/usr/lib/x86_64-linux-gnu"; }

# wrap NAME COMMAND: makes $KBUILD_TEST_DIR/bin/NAME run the command.
wrap() {
  printf '#!/bin/sh\nexec %s "$@"\n' "$2" >"$KBUILD_TEST_DIR/bin/$1" && chmod 755 "$KBUILD_TEST_DIR/bin/$1"
}
