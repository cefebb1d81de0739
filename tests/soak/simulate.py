"""Shares the seeds of the simulations among the cores: simulate.py TESTS, where TESTS is the integration tests' binary."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

SEEDS = {"a_seed_replays": 500, "in_simulation_a_random_query": 50_000, "in_simulation_a_lookup": 50_000}
SEEDS_PER_PROCESS = 250
# A simulation's syncs prove nothing, so its state is in memory. It starts many engines, whose memory the allocators keep.
SETTINGS = {
    "PROPTEST_CASES": str(SEEDS_PER_PROCESS),
    "TMPDIR": "/dev/shm",
    "MIMALLOC_PURGE_DELAY": "-1",
    "GLIBC_TUNABLES": "glibc.pthread.stack_cache_size=2000000000:glibc.malloc.arena_max=1:"
    "glibc.malloc.trim_threshold=1000000000:glibc.malloc.mmap_threshold=33000000",
}


def passes(name: str, first: int) -> bool:
    settings = os.environ | SETTINGS | {"PROPTEST_RNG_SEED": str(first)}
    run = subprocess.run([sys.argv[1], name], env=settings, stdout=subprocess.PIPE, text=True, check=False)
    if not (has_passed := "ok. 1 passed" in run.stdout):
        print(run.stdout, flush=True)
    return has_passed


def main() -> None:
    # A simulation's threads take turns, which is quickest on one core. A process inherits that from its thread here.
    cores, failures = 2 * sorted(os.sched_getaffinity(0)), 0
    with ThreadPoolExecutor(len(cores), initializer=lambda: os.sched_setaffinity(0, [cores.pop()])) as pool:
        for name, seeds in SEEDS.items():
            started, firsts = time.monotonic(), range(1, seeds + 1, SEEDS_PER_PROCESS)
            failed = list(pool.map(passes, [name] * len(firsts), firsts)).count(False)
            outcome = f"{failed} of {len(firsts)} processes fail" if failed else "all pass"
            print(f"{name}: {seeds:,} seeds in {time.monotonic() - started:.0f} s; {outcome}", flush=True)
            failures += failed
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
