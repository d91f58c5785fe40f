#!/bin/sh
# Puts the agent in bin/ beside this file, and installs the packages that are missing.
set -u
cd "$(dirname "$0")" && mkdir -p bin || exit
agent=bin/kbuild-agent
new=bin/.new
trap 'rm -f $new' EXIT

is_pinned() { [ -f "$1" ] && [ "$(sha256sum <"$1")" = "${AGENT_SHA256:?}  -" ]; }

download() {
  if command -v curl >/dev/null; then
    curl -gfsSL --connect-timeout 15 --max-time 300 -o $new "$1"
  else
    timeout 300 wget -q -t 1 -T 15 -O $new "$1"
  fi
}

get_agent() {
  is_pinned $agent && return
  set -f
  for mirror in ${MIRRORS:?}; do
    url=$mirror/${AGENT_FILE:?}
    if ! download "$url"; then
      echo "cannot fetch $url"
    elif ! is_pinned $new; then
      echo "$url has another SHA-256"
    else
      chmod 755 $new && sync $new && mv $new $agent
      return
    fi
  done
  false
}

get_packages() {
  command -v apt-get >/dev/null || return 0
  set --
  for pair in ${PACKAGES:-}; do
    command -v "${pair%:*}" >/dev/null || set -- "$@" "${pair#*:}"
  done
  [ $# != 0 ] || return 0
  export DEBIAN_FRONTEND=noninteractive
  apt-get -qq update
  apt-get -qq -o DPkg::Lock::Timeout=120 --no-install-recommends install "$@"
}

# retry COMMAND FAILURE
retry() {
  attempt=1 pause=1
  until $1; do
    [ $attempt -lt "${ATTEMPTS:?}" ] || {
      echo "giving up after $attempt attempts: $2. Then run: systemctl start kbuild-pull"
      exit 1
    }
    sleep $pause
    attempt=$((attempt + 1)) pause=$((pause < 30 ? pause * 2 : 60))
  done
}

retry get_agent "no mirror gave the agent; serve what 'kbuild fetch --agents DIR' writes"
$agent pull --help >/dev/null || {
  echo "the agent cannot run here; check bootstrap.arch, and pin a static, current build"
  exit 1
}
retry get_packages "apt cannot install the packages; check its sources"
