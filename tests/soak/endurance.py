"""Checks that a job's memory, disk and commit time stay flat: endurance.py [MINUTES]"""

import signal
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from job import Job, generated

PARTS, MOST_GROWTH = 6, 1.25
EVENTS = ", 'rows-per-second' = '20000', 'fields.k.min' = '1', 'fields.k.max' = '10000', 'fields.ts.kind' = 'sequence', 'fields.ts.step' = '50us'"
QUERIES = [
    "SELECT k, COUNT(*) AS n FROM HOP(TABLE e, DESCRIPTOR(ts), INTERVAL '5' SECOND, INTERVAL '20' SECOND) GROUP BY window_start, window_end, k",
    "SELECT k, COUNT(*) AS n FROM SESSION(TABLE e PARTITION BY k, DESCRIPTOR(ts), INTERVAL '1' SECOND) GROUP BY window_start, window_end, k",
    "SELECT a.id FROM e a JOIN e b ON a.k = b.k AND b.ts BETWEEN a.ts AND a.ts + INTERVAL '2' SECOND",
    "SELECT k, SUM(id) AS total FROM e GROUP BY k",
]
SCRIPT = generated("e", "k INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts", 10**12, EVENTS) + "".join(
    f"CREATE TABLE q{number} WITH ('connector' = 'blackhole') AS {query};" for number, query in enumerate(QUERIES)
)


class Part(NamedTuple):
    memory_mib: float
    disk_mib: float
    commit_ms: float


def watch(job: Job, until: float) -> Part:
    commits, seconds, memory, disk = job.commits(), job.metric("commit_latency_seconds_sum"), 0.0, 0.0
    while job.seconds() < until:
        assert job.is_running(1)
        memory, disk = max(memory, job.memory_mib()), max(disk, job.disk_mib())
    return Part(memory, disk, 1000 * (job.metric("commit_latency_seconds_sum") - seconds) / (job.commits() - commits))


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    minutes = float(sys.argv[1]) if sys.argv[1:] else 30
    print("| Until minute | Peak memory, MiB | Peak disk, MiB | Mean commit, ms |\n" + "| --- " * 4 + "|")
    parts = []
    with tempfile.TemporaryDirectory() as folder, Job(Path(folder), SCRIPT, "--memory", "128MiB") as job:
        for minute in (minutes * part / PARTS for part in range(1, PARTS + 1)):
            parts.append(watch(job, 60 * minute))
            print(f"| {minute:g} |", " | ".join(f"{figure:.0f}" for figure in parts[-1]), "|", flush=True)
    for name, figures in zip(Part._fields, zip(*parts, strict=True), strict=True):
        if min(figures[-2:]) > MOST_GROWTH * max(figures[:2]):
            sys.exit(f"{name} grows")


if __name__ == "__main__":
    main()
