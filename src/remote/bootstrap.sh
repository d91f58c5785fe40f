#!/bin/sh
# Runs as root on the host, with the protocol's version and `any` or `ours` as its arguments, and ends
# by running an agent. It is sent as one line inside single quotes, through whatever the login shell
# is: so every statement ends in a semicolon, and none has a single quote, a backslash or a bang.
protocol=$1;
say() { echo; echo "kbuild: $*"; };
fits() { "$1" serve --protocol "$protocol" --check </dev/null >/dev/null; };
serve() { "$1" serve --protocol "$protocol"; exit; };
can_run_in() { (: >"$1/probe" && chmod 700 "$1/probe" && "$1/probe") </dev/null 2>/dev/null; };

if [ "$2" = any ] && fits /usr/bin/kbuild-agent 2>/dev/null; then serve /usr/bin/kbuild-agent; fi;

say "needs-agent $(uname -s) $(uname -m)";
read -r sum size || exit 1;
cache=/var/cache/kbuild;
if fits "$cache/agent-$sum" 2>/dev/null; then serve "$cache/agent-$sum"; fi;

umask 077;
work=;
trap "exit 1" HUP INT PIPE TERM;
# shellcheck disable=SC2329,SC2317
tidy() { rm -rf "$work"; };
trap tidy EXIT;
mkdir "$cache" 2>/dev/null;
for place in "$cache" /run /tmp /var/tmp /dev/shm; do
  work=$(mktemp -d "$place/kbuild.XXXXXX" 2>/dev/null) && can_run_in "$work" && break;
  tidy;
  work=;
done;
[ -n "$work" ] || { echo "neither $cache nor any temporary directory can hold a program" >&2; exit 1; };

say send-agent;
agent=$work/agent;
head -c "$size" >"$agent" || exit 1;
found=$(sha256sum <"$agent") || exit 1;
[ "${found%% *}" = "$sum" ] || { echo "it arrived damaged" >&2; exit 1; };
chmod 700 "$agent";
fits "$agent" || { echo "it cannot run there; name a static build of this version in [sources] agent, and if the lock pins another, run: kbuild lock --update agent" >&2; exit 1; };
if [ "$place" = "$cache" ]; then
  find "$cache" -mindepth 1 -maxdepth 1 -mtime +30 -exec rm -rf {} +;
  mv -f "$agent" "$cache/agent-$sum" && agent=$cache/agent-$sum;
fi;
serve "$agent";
