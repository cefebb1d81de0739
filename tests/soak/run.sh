#!/bin/sh
# The long tests. Run it through `make soak`; it needs Linux, and 15 GB of disk to spare.
set -eu
cargo build --locked --release
export TIDEGATE="$CARGO_TARGET_DIR/release/tidegate"
tests=$(cargo test --locked --release --no-run --test all 2>&1 | sed -n 's/.*Executable.*(\(.*\))/\1/p')

python3 tests/soak/memory.py
python3 tests/soak/recovery.py

PROPTEST_CASES=34 "$tests" thirty_kills
PROPTEST_CASES=10 "$tests" faults:: --skip thirty_kills --skip cluster::
unshare --map-root-user --mount tests/soak/full_disk.sh

# A debug build also finds overflows.
PROPTEST_CASES=100000 cargo test --locked --package tidegate --lib -- fuzz:: _panic
python3 tests/soak/planted.py

# This one mostly waits for its rows, and the simulations take what it leaves of the cores.
python3 tests/soak/endurance.py &
endurance=$!
trap 'kill $endurance 2>/dev/null || true' EXIT
nice python3 tests/soak/simulate.py "$tests"
wait $endurance
echo "The long tests have passed."
