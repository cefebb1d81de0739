#!/bin/sh
# Runs job.sql, and changes its zone file meanwhile. Usage: run.sh [TIDEGATE]
set -eu
work=$(mktemp -d)
cp "$(dirname "$0")/job.sql" "$work"

# A rename shows the job the whole file at once.
publish() { printf 'id,name\n%b' "$1" >"$work/next" && mv "$work/next" "$work/zones.csv"; }
await() { until grep -q "$1" "$work/out"; do kill -0 "$job" && sleep 0.1 || exit 1; done; }

publish '1,Harbour\n2,Old Town\n'
: >"$work/out"
"${1:-tidegate}" run "$work/job.sql" --format csv --checkpoint-interval 100ms >"$work/out" &
job=$!
trap 'kill "$job"; wait "$job"; cat "$work/out"; rm -r "$work"' EXIT

await unknown
echo "Zone 3 has no name yet. Adding it to zones.csv." >&2
publish '1,Harbour\n2,Old Town\n3,Airport\n'
await Airport
