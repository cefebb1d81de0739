#!/bin/sh
# The long tests. Run it through `make soak`; it needs Linux, and 15 GB of disk to spare.
set -eu
cargo build --locked --release
export TIDEGATE="$CARGO_TARGET_DIR/release/tidegate"
tests=$(cargo test --locked --release --no-run --test all 2>&1 | sed -n 's/.*Executable.*(\(.*\))/\1/p')

# Shares SEEDS seeds of the test NAME among the cores. A simulation's syncs prove nothing, so its state is in memory.
simulate() {
  cores=$(nproc)
  share=$((($2 + cores - 1) / cores))
  seq 1 "$share" "$2" | TMPDIR=/dev/shm PROPTEST_CASES=$share xargs -P "$cores" -I @ env PROPTEST_RNG_SEED=@ "$tests" "$1"
}
simulate in_simulation_a_random_query 60000
simulate in_simulation_a_lookup 40000
simulate a_seed_replays 1000
# A debug build also finds overflows.
PROPTEST_CASES=100000 cargo test --locked --package tidegate --lib -- fuzz:: _panic
python3 tests/soak/planted.py

PROPTEST_CASES=34 "$tests" thirty_kills
PROPTEST_CASES=10 "$tests" faults:: --skip thirty_kills
unshare --map-root-user --mount tests/soak/full_disk.sh

python3 tests/soak/memory.py
python3 tests/soak/recovery.py
python3 tests/soak/endurance.py
