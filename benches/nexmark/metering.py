#!/usr/bin/env python3
"""Prints the part of each query's samples in `perf` that metrics can account for: metering.py DATA

Two runs differ by more than the metrics cost, so a profile tells what a comparison cannot. The figure is an upper
bound: it counts every read of a clock, and all of the runtime's functions that the meters are inlined into.
"""

import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from nexmark import QUERIES, TIDEGATE, WORKERS, discarding, write_job

METERING = re.compile(
    r"metrics::|::observe::|::health|runtime::(actor|align|chain|meter|turn)::|clock_gettime|Timespec|std::time::"
)


def share(name: str, data: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        job = write_job(Path(folder), data, discarding(name))
        run = [TIDEGATE, "run", str(job), "--state", "state", "--until", "end", "--workers", str(WORKERS)]
        subprocess.run(
            ["perf", "record", "-o", "perf.data", "-e", "cpu-clock", "--", *run],
            cwd=folder,
            capture_output=True,
            check=True,
        )
        report = subprocess.check_output(
            ["perf", "report", "-i", "perf.data", "-qn", "--stdio", "--sort", "sym"], cwd=folder, text=True
        )
    samples = [(int(line.split()[1]), line) for line in report.splitlines() if line.strip()]
    return sum(count for count, line in samples if METERING.search(line)) / sum(count for count, _ in samples)


def main() -> None:
    shares = {name: share(name, Path(sys.argv[1]).resolve()) for name in QUERIES}
    worst = max(shares, key=shares.__getitem__)
    print(
        f"Metrics take at most {statistics.mean(shares.values()):.2%} on average, and {shares[worst]:.2%} on {worst}."
    )


if __name__ == "__main__":
    main()
