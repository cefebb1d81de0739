#!/bin/sh
# Runs hourly.sql twice: once undisturbed, and once killed midway and resumed. Usage: demo.sh [TIDEGATE]
set -eu
tidegate=${1:-tidegate}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp "$(dirname "$0")"/*.sql "$work"

step() { printf '\n== %s\n' "$1"; }
rows() { find "$work/hourly" -name 'part-*' -exec cat {} + 2>/dev/null | sort; }

step "Making the trips"
"$tidegate" run "$work/trips.sql"

step "An undisturbed run"
"$tidegate" run "$work/hourly.sql"
rows >"$work/undisturbed"
rm -r "$work/hourly"

step "The same job with --state, until its first rows show; then kill -9"
"$tidegate" run "$work/hourly.sql" --state "$work/state" --until end --workers 1 --checkpoint-interval 10ms &
job=$!
while [ -z "$(rows)" ] && kill -0 "$job" 2>/dev/null; do sleep 0.01; done
kill -9 "$job"
wait "$job" 2>/dev/null || true
echo "Killed with $(rows | wc -l) of $(wc -l <"$work/undisturbed") rows written."

step "Resuming, on another number of workers"
"$tidegate" run "$work/hourly.sql" --state "$work/state" --until end --workers 3

rows | cmp - "$work/undisturbed"
step "Both runs wrote the same $(rows | wc -l) rows: none lost, none doubled"
