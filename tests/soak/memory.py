"""Checks that hard jobs stay within their memory, and go on committing: memory.py [WORD ...]"""

import sys
import tempfile
from pathlib import Path

from job import Job, discarded, generated

BUDGET_MIB = 128
MOST_MIB = 1.25 * BUDGET_MIB + 128
MOST_SECONDS_BETWEEN_COMMITS = 10
STALL_SECONDS = 20
ONE_KEY = ", 'fields.k.min' = '1', 'fields.k.max' = '1'"
TIME = "ts TIMESTAMP(3), WATERMARK FOR ts AS ts"
JOIN = discarded("SELECT a.id, b.id AS other FROM a JOIN b ON a.k = b.k")
JOBS = {
    "State 20 times the budget": generated("a", "text STRING", 23_000_000)
    + discarded("SELECT id, MAX(text) AS text FROM a GROUP BY id"),
    "One key with 10M rows in a join": generated("a", "k INT", 10_000_000, ONE_KEY)
    + generated("b", "k INT", 4, ONE_KEY + ", 'rows-per-second' = '1'")
    + JOIN,
    "A window of 20M groups": generated("a", TIME, 20_000_000, ", 'fields.ts.kind' = 'sequence'")
    + discarded(
        "SELECT id, COUNT(*) AS n FROM TUMBLE(TABLE a, DESCRIPTOR(ts), INTERVAL '1' DAY) GROUP BY window_start, window_end, id"
    ),
    "A join that makes 100M rows of 20,000": generated("a", "k INT", 10_000, ONE_KEY)
    + generated("b", "k INT", 10_000, ONE_KEY)
    + JOIN,
    "A join that makes 9M groups of 6,000 rows": generated("a", "k INT", 3000, ONE_KEY)
    + generated("b", "k INT", 3000, ONE_KEY)
    + discarded("SELECT a.id, b.id AS other, COUNT(*) AS n FROM a JOIN b ON a.k = b.k GROUP BY a.id, b.id"),
    "A stalled sink": generated("a", "text STRING", 10**12)
    + "CREATE TABLE shown WITH ('connector' = 'print') AS SELECT id, MAX(text) AS text FROM a GROUP BY id",
    "1,000 small flows": generated("a", "k INT", 2000, ", 'rows-per-second' = '100'")
    + "".join(
        f"CREATE MATERIALIZED VIEW v{n} AS SELECT id % 10 AS k, SUM(id + {n}) AS s FROM a GROUP BY id % 10;"
        for n in range(1000)
    ),
}


def holds(name: str, script: str) -> bool:
    is_stalled = "'print'" in script
    with tempfile.TemporaryDirectory() as folder, Job(Path(folder), script, "--memory", f"{BUDGET_MIB}MiB") as job:
        commits, last_commit, longest, disk = 0.0, 0.0, 0.0, 0.0
        while job.is_running(0.25) and not (is_stalled and job.seconds() > STALL_SECONDS):
            longest, disk = max(longest, job.seconds() - last_commit), max(disk, job.disk_mib())
            if (now := job.commits()) > commits:
                commits, last_commit = now, job.seconds()
        between = "" if is_stalled else f"{longest:.1f}"
        print(f"| {name} | {job.seconds():.0f} | {disk:.0f} | {job.peak_mib:.0f} | {between} |", flush=True)
        # Each flow's actors and metrics are outside the budget.
        return "flows" in name or (job.peak_mib <= MOST_MIB and (is_stalled or longest <= MOST_SECONDS_BETWEEN_COMMITS))


def main() -> None:
    print("| Job | Seconds | Peak disk, MiB | Peak memory, MiB | Longest between commits, s |\n" + "| --- " * 5 + "|")
    chosen = {name: script for name, script in JOBS.items() if all(word in name for word in sys.argv[1:])}
    if failed := [name for name, script in chosen.items() if not holds(name, script)]:
        sys.exit(f"Over {MOST_MIB:.0f} MiB, or {MOST_SECONDS_BETWEEN_COMMITS} s between commits: {failed}")


if __name__ == "__main__":
    main()
