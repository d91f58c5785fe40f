#!/usr/bin/env bash
# Shared by all rows. benches/run starts each in an empty folder.
set -euo pipefail
shopt -s inherit_errexit
export LC_ALL=C.UTF-8 PATH=$BENCHES/lib:$PATH KBUILD_STORE=$PWD/store KBUILD_KEY_FILE=$PWD/key.txt
unset KBUILD_FILE SSH_AUTH_SOCK

fail() { echo "${0##*/}: $*" >&2 && exit 1; }
# check WHAT COMMAND...
check() { "${@:2}" >/dev/null || fail "it is not true that $1"; }
# Shows a command's messages only if it fails.
quietly() { "$@" 2>log || { cat log >&2 && fail "$* failed"; }; }
with_peers() { [ "$PEERS" = 1 ]; }
rounds() { seq "$ROUNDS"; }
# A text that changes whenever a file in these folders is made, written or removed.
state_of() { find "$@" ! -type d -printf '%p %i %C@\n' | sort; }

# These print nothing for what was not measured.
median() { [ ! -e "$1" ] || sort -n "$1" | awk '{ v[NR] = $1 } END { print v[int((NR + 1) / 2)] }'; }
peak() { [ ! -e "$1" ] || sort -n "$1" | tail -n 1; }

# in_turn NAME A B: records NAME as A followed by B.
in_turn() {
  echo $(($(median "$2.time") + $(median "$3.time"))) >"$1.time"
  cat "$2.memory" "$3.memory" >"$1.memory"
}

mib() { [ -z "$1" ] || awk -v kib="$1" 'BEGIN { printf kib < 10240 ? "%.1f MiB" : "%.0f MiB", kib / 1024 }'; }
duration() { awk -v us="$1" 'BEGIN { if (us < 1e5) printf "%.1f ms", us / 1e3; else printf "%.2f s", us / 1e6 }'; }
cost() { [ ! -e "$1.time" ] || echo "$(duration "$(median "$1.time")") ($(mib "$(peak "$1.memory")"))"; }

# verdict A B '≥'|'≤' GOAL: the table's last three cells, for the ratio of A to B.
verdict() {
  awk -v a="$1" -v b="$2" -v sign="$3" -v goal="$4" 'BEGIN {
    if (a == "" || b == "") { printf " | %s %s× | ", sign, goal; exit }
    ratio = a / b
    printf ratio < 10 ? "%.2f×" : "%.1f×", ratio
    printf " %s | %s %s× | ", sign == "≥" ? "as fast" : "as much", sign, goal
    printf (sign == "≥" ? ratio >= goal : ratio <= goal) ? "yes" : "**no**"
  }'
}
line() { printf '| %s | %s | %s | %s | %s |\n' "$@" >>"$WORK/table"; }
note() { echo "- $*" >>"$WORK/notes"; }

# faster WORK OURS PEER THEIRS GOAL, where OURS and THEIRS are names that were measured.
faster() { line "$1" "$(cost "$2")" "$3" "$(cost "$4")" "$(verdict "$(median "$4.time")" "$(median "$2.time")" ≥ "$5")"; }
# within WORK OURS OTHER THEIRS LIMIT
within() { line "$1" "$(cost "$2")" "$3" "$(cost "$4")" "$(verdict "$(median "$2.time")" "$(median "$4.time")" ≤ "$5")"; }
# no_larger WORK KIB OTHER KIB LIMIT
no_larger() { line "$1" "$(mib "$2")" "$3" "$(mib "$4")" "$(verdict "$2" "$4" ≤ "$5")"; }
