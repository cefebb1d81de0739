"""Drives a real job by hand: push rows, inject barriers, crash, restart, and read the output.

With pytest, the fixture `tidegate_job` makes a `TestJob` and closes it after the test.
"""

import datetime
import pathlib
from typing import Literal

from tidegate import _native
from tidegate._functions import Functions, adapted
from tidegate._lifetime import OPEN
from tidegate._values import count, duration

__all__ = ["CommitStep", "TestJob"]

CommitStep = Literal["collected", "prepared", "written", "publishing", "published"]
"""A point in a commit. From `written` on, the barrier is committed."""


class TestJob:
    """Runs a script unchanged, on the real operators and a real RocksDB in a temporary folder.

    Each source table reads what the test pushes, and a barrier comes when the test injects one. Rows are CSV lines,
    both ways. Every call blocks until its work is done, so a test needs no sleep.

    Args:
        seed: Simulates the job on one thread, in an order that the seed decides and replays.
        timeout: How many seconds any one wait may take before it fails.
    """

    # pytest would take it for a class of tests.
    __test__ = False

    def __init__(
        self,
        script: str,
        *,
        functions: Functions | None = None,
        workers: int = 1,
        batch_rows: int | None = None,
        memory_bytes: int | None = None,
        seed: int | None = None,
        timeout: float | datetime.timedelta = 60,
    ) -> None:
        counts = {"workers": workers, "batch_rows": batch_rows, "memory_bytes": memory_bytes, "seed": seed}
        options = {name: count(name, value) for name, value in counts.items()}
        self._native = _native.TestJob(
            script, {**options, "timeout": duration("timeout", timeout), "functions": adapted(functions)}
        )
        OPEN.add(self)

    @property
    def folder(self) -> pathlib.Path:
        """Where the script's relative paths start. Sinks really write there."""
        return self._native.folder()

    def execute(self, script: str) -> None:
        """Runs more statements, and starts the flows that they define."""
        self._native.execute(script)

    def push(self, table: str, *rows: str) -> None:
        """Adds rows to a table, and waits until the flows have read them. It commits nothing. They outlive a crash."""
        if rows:
            self._native.push(table, "\n".join(rows))

    def retract(self, table: str, *rows: str) -> None:
        """As `push`, but takes the rows back from a `debezium-json` table."""
        if rows:
            self._native.retract(table, "\n".join(rows))

    def watermark(self, table: str, time: str | datetime.datetime) -> None:
        """Raises a table's watermark, after the rows that were pushed so far."""
        self._native.watermark(table, str(time))

    def end_input(self, table: str) -> None:
        """Ends a table's input, which closes every window over it for good."""
        self._native.end_input(table)

    def advance_clock(self, by: float | datetime.timedelta) -> None:
        """Puts forward, by seconds, the clock of processing time, TTLs, retention and idleness."""
        self._native.advance_clock(duration("by", by))

    def barrier(self) -> None:
        """Injects a barrier after all that was pushed, and waits until it is committed and its output is shown."""
        self._native.barrier()

    def inject_barrier(self) -> None:
        """Injects a barrier, and does not wait."""
        self._native.inject_barrier()

    def wait_for_commit(self) -> None:
        """Waits until every injected barrier is committed and its output is shown."""
        self._native.wait_for_commit()

    def crash(self) -> None:
        """Stops the job as `kill -9` would."""
        self._native.crash(None)

    def crash_at(self, step: CommitStep) -> None:
        """Injects a barrier, and crashes when its commit reaches `step`."""
        self._native.crash(step)

    def fail_at(self, step: CommitStep) -> None:
        """Makes the next commit fail at `step`, as a full disk would. Its flow then restarts by itself."""
        self._native.fail_at(step)

    def restart(self, *, workers: int | None = None) -> None:
        """Starts from the last commit, after a crash if it runs. Rows that were pushed since are read again."""
        self._native.restart(count("workers", workers))

    def hold_barriers(self, table: str) -> None:
        """Keeps barriers from leaving a table while its rows still flow, so that a join has to align."""
        self._native.hold_barriers(table)

    def release_barriers(self, table: str) -> None:
        """Ends `hold_barriers`."""
        self._native.release_barriers(table)

    def pause_output(self, flow: str) -> None:
        """Makes a flow's sink take nothing, so that backpressure builds."""
        self._native.pause_output(flow)

    def resume_output(self, flow: str) -> None:
        """Ends `pause_output`."""
        self._native.resume_output(flow)

    def output(self, flow: str) -> list[str]:
        """Every change that a flow has committed, each after its kind, as `+I,visa,10`. Only one key's are in order."""
        return self._native.output(flow)

    def query(self, sql: str) -> list[str]:
        """The rows of a query on the last commit."""
        return self._native.query(sql)

    def state(self, flow: str) -> list[str]:
        """The sorted keys of the groups that a flow's aggregates hold, as of the last commit."""
        return self._native.state(flow)

    def metric(self, name: str) -> float:
        """A metric's value since the last start, summed over its labels."""
        return self._native.metric(name)

    def close(self) -> None:
        """Stops the job, and removes its folder."""
        self._native.close()

    def __enter__(self) -> "TestJob":  # noqa: PYI034 (Self needs Python 3.11)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
