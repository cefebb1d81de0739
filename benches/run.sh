#!/bin/sh
# Measures the figures of docs/performance.md. Run it through `make bench`, on a quiet machine with 25 GB of disk to spare.
set -eu
cache=${XDG_CACHE_HOME:-$HOME/.cache}/tidegate
command -v javac >/dev/null || { echo "error: Flink needs a JDK, version 17 or later." >&2 && exit 1; }
for tool in perf pgbench; do
  command -v $tool >/dev/null || { echo "error: $tool is missing. Install the packages linux-perf and postgresql." >&2 && exit 1; }
done

cargo build --locked --release
export TIDEGATE="$CARGO_TARGET_DIR/release/tidegate"
EVENTS_BENCH=$(cargo bench --locked --no-run --bench events 2>&1 | sed -n 's/.*Executable.*(\(.*\))/\1/p')
cargo build --locked --release --examples --manifest-path benches/nexmark/dbsp/Cargo.toml --target-dir "$cache/dbsp"
export EVENTS_BENCH NEXMARK_DBSP="$cache/dbsp/release/examples/nexmark-dbsp"

data=$(mktemp -d)
trap 'rm -rf "$data"' EXIT

python benches/nexmark/nexmark.py generate "$data/small" --events 300000
python benches/nexmark/nexmark.py check "$data/small"
python benches/nexmark/report.py "$data"
cp "$data/nexmark.svg" docs/
python benches/nexmark/metering.py "$data/5000000"
python benches/footprint.py 5000000 50000000 500000000
python benches/footprint.py 5000000 50000000 -- --checkpoint-interval 100ms
python benches/side_inputs.py
python benches/kafka/windowed_count.py
python benches/clients.py
python benches/cluster.py
cargo bench --locked --bench latency --bench cleaning --bench micro
