#!/bin/sh
# The long tests. Run it through `make soak`; it needs Linux, and 15 GB of disk to spare.
set -eu
cargo build --locked --release
export TIDEGATE="$CARGO_TARGET_DIR/release/tidegate"
tests=$(cargo test --locked --release --no-run --test all 2>&1 | sed -n 's/.*Executable.*(\(.*\))/\1/p')

python3 tests/soak/memory.py
python3 tests/soak/recovery.py

PROPTEST_CASES=34 "$tests" thirty_kills
PROPTEST_CASES=10 "$tests" faults:: --skip thirty_kills
unshare --map-root-user --mount tests/soak/full_disk.sh

# A debug build also finds overflows.
PROPTEST_CASES=100000 cargo test --locked --package tidegate --lib -- fuzz:: _panic
python3 tests/soak/planted.py

# Runs SEEDS seeds of the test NAME, 1,000 to a process. A simulation's syncs prove nothing, so its state is in memory.
# It starts many threads, whose stacks glibc is told to keep.
simulate() {
  seq 1 1000 "$2" | TMPDIR=/dev/shm PROPTEST_CASES=1000 GLIBC_TUNABLES=glibc.pthread.stack_cache_size=2000000000 \
    nice xargs -P "$(nproc)" -I @ env PROPTEST_RNG_SEED=@ "$tests" --quiet "$1"
}

# This one mostly waits for its rows, and the simulations take what it leaves of the cores.
python3 tests/soak/endurance.py &
endurance=$!
trap 'kill $endurance 2>/dev/null || true' EXIT
simulate a_seed_replays 1000
simulate in_simulation_a_random_query 60000
simulate in_simulation_a_lookup 40000
wait $endurance
echo "The long tests have passed."
