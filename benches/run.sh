#!/bin/sh
# Measures the figures of docs/performance.md. Run it through `make bench`, on a quiet machine.
set -eu
cache=${XDG_CACHE_HOME:-$HOME/.cache}/tidegate
cargo build --locked --release
export TIDEGATE="$CARGO_TARGET_DIR/release/tidegate"

[ -x "$cache/python/bin/pip" ] || python3 -m venv "$cache/python"
"$cache/python/bin/pip" install -q -r benches/requirements.txt
python=$cache/python/bin/python
data=$(mktemp -d)
trap 'rm -rf "$data"' EXIT

"$python" benches/nexmark/nexmark.py generate "$data" --events 300000
"$python" benches/nexmark/nexmark.py check "$data"
"$python" benches/nexmark/nexmark.py generate "$data" --events 5000000
"$python" benches/nexmark/nexmark.py time "$data"
"$python" benches/footprint.py 5000000 50000000 500000000
"$python" benches/footprint.py 5000000 50000000 -- --checkpoint-interval 100ms
"$python" benches/side_inputs.py
cargo bench --locked --bench cleaning
