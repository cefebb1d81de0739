"""Kills a job that has 5 GB of state, and times its next start until output is committed."""

import sys
import tempfile
from pathlib import Path

from job import MIB, Job, discarded, generated

STATE_BYTES, MOST_SECONDS = 5e9, 5
# Keys are random, so the rows after the start read the stored state.
SCRIPT = generated(
    "a",
    "k INT, text STRING",
    10**12,
    ", 'fields.k.min' = '0', 'fields.k.max' = '20000000', 'fields.text.length' = '1000'",
) + discarded("SELECT k, MAX(text) AS text FROM a GROUP BY k")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        with Job(Path(folder), SCRIPT) as job:
            while job.is_running(0.5) and job.metric("state_disk_bytes") < STATE_BYTES:
                pass
            gigabytes = job.disk_mib() * MIB / 1e9
        with Job(Path(folder), SCRIPT) as job:
            while job.is_running(0.02) and not (job.commits() and job.metric("rows_out_total")):
                pass
            seconds = job.seconds()
    print(f"With {gigabytes:.1f} GB of state, the first output is committed {seconds:.1f} s after the start.")
    sys.exit(seconds > MOST_SECONDS)


if __name__ == "__main__":
    main()
