#!/bin/sh
# Installs the last commit in each of three ways, outside the checkout, and runs the README's examples with it.
# Run it through `make test-packages`.
set -eu
project=$PWD
[ -z "$(git status --porcelain)" ] || { echo "error: this installs the last commit, so commit your changes first." >&2 && exit 1; }
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Prints the README's first block of code in a language.
example() {
  awk -v fence="\`\`\`$1" '$0 == fence { inside = 1; next } inside && $0 == "```" { exit } inside' "$project/README.md"
}

# Fails unless the libraries that a file loads are all found, and none is RocksDB or from the build's cache.
is_self_contained() {
  env -i /usr/bin/ldd "$1" >"$work/libraries"
  ! grep -E 'not found|librocksdb|/tidegate/rocksdb' "$work/libraries"
}

# Cargo takes a git checkout for unchanged, and would install whatever the shared build folder has of these two.
cargo clean --locked --release -p tidegate -p tidegate-actors
cd "$work"
cargo install --locked --git "file://$project" --root command
is_self_contained command/bin/tidegate
example sql >job.sql
echo '1,12.50,2026-01-01 09:15' >trips.csv
env -i command/bin/tidegate run job.sql --format csv | grep -x '2026-01-01T09:00:00,1,12.50'
env -i PATH=/usr/bin:/bin "$project/examples/demo.sh" "$work/command/bin/tidegate"
echo "The command works. It takes $(du -m command/bin/tidegate | cut -f 1) MiB."

make -C "$project" wheel
python3 -m venv python
python/bin/pip install -q --no-index "$project"/dist/*-abi3-*.whl
is_self_contained python/lib/*/site-packages/tidegate/_native*.so
example python >example.py
env -i python/bin/python -I example.py
echo "The wheel works. It takes $(du -m "$project"/dist/*.whl | cut -f 1) MiB."

# A new crate has no lock file, so it meets the newest releases of the dependencies.
cargo package --locked --no-verify --manifest-path "$project/Cargo.toml" -p tidegate-actors -p tidegate --target-dir packaged
for crate in packaged/package/*.crate; do
  tar -xf "$crate"
done
cargo new --quiet --vcs none program
example rust >program/src/main.rs
cat >>program/Cargo.toml <<END
tidegate = { path = "$(echo "$work"/tidegate-[0-9]*)", default-features = false }
tokio = { version = "1", features = ["macros", "rt-multi-thread"] }

[patch.crates-io]
tidegate-actors = { path = "$(echo "$work"/tidegate-actors-*)" }

[profile.dev]
debug = false
END
# The other two have shown that RocksDB compiles, so this one tries the prebuilt one.
(cd "$project" && unset TIDEGATE_ROCKSDB && . ./scripts/env.sh && cd "$work/program" && cargo run)
echo "The crate works. Its two packages take $(cat packaged/package/*.crate | wc -c) bytes."
