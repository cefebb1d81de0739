"""Runs a job, and watches its process. $TIDEGATE names the binary."""

import contextlib
import os
import re
import subprocess
import time
import urllib.request
from http.client import HTTPException
from pathlib import Path
from typing import Self

MIB = 1 << 20


def generated(name: str, columns: str, rows: int, options: str = "") -> str:
    """A table whose `id` counts its rows."""
    return f"""CREATE TABLE {name} (id BIGINT, {columns}) WITH (
      'connector' = 'datagen', 'number-of-rows' = '{rows}', 'fields.id.kind' = 'sequence' {options});"""


def discarded(query: str) -> str:
    return f"CREATE TABLE discard WITH ('connector' = 'blackhole') AS {query};"


class Job:
    """Nobody reads its standard output, so a `print` sink stalls."""

    def __init__(self, folder: Path, script: str, *flags: str) -> None:
        self.folder, self.started, self.peak_mib = folder, time.monotonic(), 0.0
        (folder / "job.sql").write_text(script)
        command = [os.environ["TIDEGATE"], "run", "job.sql", "--state", "state", "--until", "end", *flags]
        with (folder / "errors").open("w") as errors:
            self.process = subprocess.Popen(
                [*command, "--listen", "127.0.0.1:0"], cwd=folder, stdout=subprocess.PIPE, stderr=errors
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()

    def seconds(self) -> float:
        return time.monotonic() - self.started

    def is_running(self, pause: float = 0.1) -> bool:
        """After a pause. It fails if the job has."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(pause)
        assert not self.process.returncode, (self.folder / "errors").read_text()
        self.peak_mib = max(self.peak_mib, self.memory_mib("VmHWM"))
        return self.process.returncode is None

    def memory_mib(self, kind: str = "VmRSS") -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text() if self.process.returncode is None else ""
        return sum(int(kib) for kib in re.findall(rf"{kind}:\s*(\d+)", status)) / 1024

    def disk_mib(self) -> float:
        total = 0
        for path in self.folder.glob("state/db/*"):
            with contextlib.suppress(FileNotFoundError):
                total += path.stat().st_size
        return total / MIB

    def metric(self, name: str) -> float:
        """Summed over its labels; 0 while nothing listens."""
        for url in re.findall(r"http://127\.0\.0\.1:\d+", (self.folder / "errors").read_text())[:1]:
            with contextlib.suppress(OSError, HTTPException), urllib.request.urlopen(f"{url}/metrics") as page:
                return sum(map(float, re.findall(rf"^tidegate_{name}\b.* (\S+)$", page.read().decode(), re.MULTILINE)))
        return 0

    def commits(self) -> float:
        return self.metric("commit_latency_seconds_count")
