#!/bin/sh
# Runs as root on a host, with a verb, etcd's data folder and the verb's own arguments. An answer is a
# line that starts with `kbuild:`. Every verb is safe to repeat, and none deletes a member's data.
set -eu
umask 077
# Where a stock image has its programs.
PATH=$PATH:/opt/kbuild/bin
verb=$1 data=$2
shift 2
own=https://127.0.0.1:2379
joining=/etc/systemd/system/etcd.service.d/kbuild-join
work=

say() { printf '\nkbuild: %s\n' "$*"; }

ctl() {
  at=$1
  shift
  etcdctl --endpoints="$at" --cacert=/etc/kubernetes/pki/etcd-ca.crt \
    --cert=/var/lib/kubernetes/pki/etcd-healthcheck-client.crt \
    --key=/etc/kubernetes/pki/etcd-healthcheck-client.key "$@" </dev/null
}

utl() { if command -v etcdutl >/dev/null; then etcdutl "$@"; else etcdctl "$@"; fi; }

# Of a command that fails, shows only the last line: etcd's tools log at length before it.
briefly() {
  said=$("$@" 2>&1) || { printf '%s\n' "$said" | tail -n 1 >&2; return 1; }
}

# Also walks the whole database, and fails if it is not sound.
revision_of() {
  briefly utl snapshot status "$1" --write-out=fields
  printf '%s\n' "$said" | sed -n 's/^"Revision" : //p'
}

# shellcheck disable=SC2329,SC2317
tidy() { [ -z "$work" ] || rm -rf "$work"; }
trap 'exit 1' HUP INT PIPE TERM
trap tidy EXIT

make_work() {
  find /var/lib -maxdepth 1 -name 'kbuild-etcd.??????' -mmin +120 -exec rm -rf {} +
  work=$(mktemp -d /var/lib/kbuild-etcd.XXXXXX)
}

# A read through the quorum also brings this member up to every write that was acknowledged.
ask_quorum() {
  has_quorum=true
  ctl $own get kbuild >/dev/null 2>&1 || has_quorum=false
}

save() {
  ask_quorum
  briefly ctl $own endpoint status
  make_work
  briefly ctl $own --command-timeout=30m snapshot save "$work/db"
  revision=$(revision_of "$work/db")
}

set_aside() {
  aside=
  if [ -e "$data/member" ]; then
    aside=$(mktemp -d "$data/replaced-$(date -u +%Y%m%dT%H%M%SZ)-XXX")
    mv "$data/member" "$aside/member"
  fi
}

end_joining() {
  rm -f $joining.conf
  systemctl daemon-reload
  rm -f $joining.env
}

# Gives 1 if this host is not set up to run it.
start() {
  systemctl --quiet is-enabled "$1" 2>/dev/null || return 1
  systemctl start --no-block "$1" || exit 1
}

case $verb in
  holdings)
    set -- "$data"/member/wal/*.wal
    if [ -e "$1" ]; then say data; else say empty; fi
    say "$(sed -n 's/^MEMBERS=//p' /etc/kubernetes/etcd-members.env 2>/dev/null)"
    ;;
  members)
    briefly ctl $own member list --write-out=json
    say "$(printf '%s\n' "$said" | tail -n 1)"
    say "$(ctl $own --command-timeout=3s endpoint health --cluster --write-out=json 2>/dev/null)"
    ;;
  known)
    # The members that this host's API server was started with.
    pid=$(systemctl show --property=MainPID --value kube-apiserver)
    say "$(sed -nz 's/^--etcd-servers=//p' "/proc/$pid/cmdline" 2>/dev/null | tr -d '\0')"
    ;;
  member)
    briefly ctl $own member "$@"
    say ok
    ;;
  hand-over)
    # Fails unless the member at that URL leads.
    ctl "$1" move-leader "$2" >/dev/null 2>&1 || true
    say ok
    ;;
  join)
    if systemctl --quiet is-enabled etcd 2>/dev/null; then systemctl stop etcd; fi
    (
      umask 022
      mkdir -p "${joining%/*}"
      printf 'MEMBERS=%s\nETCD_INITIAL_CLUSTER_STATE=existing\n' "$1" >$joining.new
      # An API server fails on a learner's refusals, but passes over a port that is closed.
      flags=$(sed -n 's/^LOCAL_FLAGS=//p' /etc/kubernetes/local/etcd.env 2>/dev/null | tr -d '"')
      # Twice, since etcd ignores a second flag with a URL that the first one has.
      printf 'LOCAL_FLAGS=%s --listen-client-urls=%s\n' "$flags" $own,$own >>$joining.new
      mv $joining.new $joining.env
      printf '[Service]\nEnvironmentFile=%s\n' $joining.env >$joining.new
      mv $joining.new $joining.conf
    )
    sync $joining.env $joining.conf "${joining%/*}"
    set_aside
    systemctl daemon-reload
    start etcd || true
    say "$aside"
    ;;
  promote)
    end_joining
    systemctl restart etcd
    briefly ctl $own --command-timeout=5m endpoint status
    # etcd refuses until the learner has caught up.
    for _ in $(seq 50); do
      if briefly ctl "$1" member promote "$2" 2>/dev/null; then say ok && exit; fi
      sleep 0.2
    done
    briefly ctl "$1" member promote "$2"
    say ok
    ;;
  quorum)
    ask_quorum
    say $has_quorum
    ;;
  snapshot)
    save
    say "$has_quorum $revision $(wc -c <"$work/db")"
    cat "$work/db"
    ;;
  keep-snapshot)
    save
    $has_quorum || { echo "its etcd has no quorum" >&2; exit 1; }
    sum=$(head -c -32 "$work/db" | sha256sum)
    [ "${sum%% *}" = "$(tail -c 32 "$work/db" | od -An -v -tx1 | tr -d ' \n')" ] ||
      { echo "the snapshot does not match its checksum" >&2; exit 1; }
    mkdir -p "$1"
    file=$1/$3-$(date -u +%Y%m%dT%H%M%SZ).db
    mv "$work/db" "$file"
    sync "$file" "$1"
    printf '%s\n' "$1/$3"-*.db | head -n "-$2" | while read -r old; do rm "$old"; done
    say "$file"
    ;;
  stage)
    size=$1 name=$2 url=$3 members=$4 token=$5 goal=$6
    make_work
    say ready
    head -c "$size" >"$work/db"
    revision=$(revision_of "$work/db")
    bump=$((goal > revision ? goal - revision : 1000000000))
    mkdir -p "$data"
    rm -rf "$data"/staged-*
    briefly utl snapshot restore "$work/db" --data-dir="$data/staged-$token" --name="$name" \
      --initial-advertise-peer-urls="$url" --initial-cluster="$members" \
      --initial-cluster-token="$token" --bump-revision="$bump" --mark-compacted
    chown etcd:etcd "$data"
    chown -R etcd:etcd "$data/staged-$token"
    sync -f "$data"
    say "$((revision + bump))"
    ;;
  swap)
    [ -d "$data/staged-$1/member" ] || { echo "the restored data has gone" >&2; exit 1; }
    # A learner serves no other host.
    [ ! -e $joining.conf ] || end_joining
    set_aside
    mv "$data/staged-$1/member" "$data/member"
    rmdir "$data/staged-$1"
    sync -f "$data"
    say "$aside"
    ;;
  stop)
    for unit; do
      if systemctl --quiet is-active "$unit" || systemctl --quiet is-enabled "$unit" 2>/dev/null; then
        systemctl stop "$unit"
      fi
    done
    say ok
    ;;
  restart)
    systemctl try-restart --no-block "$@"
    say ok
    ;;
  start)
    state=started
    for unit; do start "$unit" || state=absent; done
    say $state
    ;;
esac
