#!/usr/bin/env python3
"""Peak memory and disk of a windowed job, for each number of generated events: footprint.py N ... [-- FLAGS]

$TIDEGATE names the binary. Memory is the process's peak resident set. Disk is the state folder's
allocated size, sampled every 20 ms.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOB = """
CREATE TABLE events (id INT, amount INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '1' SECOND) WITH (
  'connector' = 'datagen', 'number-of-rows' = '{events}',
  'fields.id.min' = '1', 'fields.id.max' = '10000', 'fields.amount.min' = '1', 'fields.amount.max' = '1000',
  'fields.ts.kind' = 'sequence', 'fields.ts.start' = '2020-01-01', 'fields.ts.step' = '100us',
  'fields.ts.max-past' = '1s');
CREATE TABLE discard WITH ('connector' = 'blackhole') AS
  SELECT window_end, id, COUNT(*) AS n, SUM(amount) AS total
  FROM TABLE(HOP(TABLE events, DESCRIPTOR(ts), INTERVAL '10' SECOND, INTERVAL '1' MINUTE))
  GROUP BY window_start, window_end, id;
"""
MIB = 1 << 20


def disk_bytes(folder: Path) -> int:
    total = 0
    for path in folder.glob("*/*"):
        # RocksDB may remove a file between the listing and this.
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_blocks * 512
    return total


def measure(events: int, flags: list[str]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        job, state = Path(folder, "job.sql"), Path(folder, "state")
        job.write_text(JOB.format(events=events))
        command = [os.environ.get("TIDEGATE", "tidegate"), "run", str(job), "--state", str(state), "--until", "end"]
        start, peak_disk = time.perf_counter(), 0
        process = subprocess.Popen([*command, "--workers", "2", *flags], stderr=subprocess.PIPE, text=True)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            peak_disk = max(peak_disk, disk_bytes(state))
            time.sleep(0.02)
        seconds = time.perf_counter() - start
        if ended[1]:
            sys.exit(process.communicate()[1])
        return f"{events}\t{seconds:.2f}\t{ended[2].ru_maxrss * 1024 / MIB:.0f}\t{peak_disk / MIB:.1f}"


def main() -> None:
    arguments = [*sys.argv[1:], "--"]
    split = arguments.index("--")
    print("events\tseconds\tmemory MiB\tdisk MiB")
    for events in arguments[:split]:
        print(measure(int(events), arguments[split + 1 : -1]), flush=True)


if __name__ == "__main__":
    main()
