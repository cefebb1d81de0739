"""An engine, and the writers of its tables."""

import datetime
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

from tidegate import _native
from tidegate._errors import InvalidError
from tidegate._functions import Functions, adapted
from tidegate._lifetime import OPEN, close_after
from tidegate._rows import Rows
from tidegate._subscription import Subscription
from tidegate._values import count, duration

Path = str | os.PathLike[str]


class ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: object | None = None) -> object: ...


Data = ArrowStream | Iterable[object]


def open(
    state_dir: Path | None = None,
    *,
    functions: Functions | None = None,
    workers: int | None = None,
    memory_bytes: int | None = None,
    checkpoint_interval: float | datetime.timedelta = 1.0,
    base_dir: Path | None = None,
    until_end: bool = False,
    replace: bool = False,
) -> "Engine":
    """Opens or creates the state in `state_dir`, and resumes its flows. With no folder, the state is temporary.

    Args:
        functions: By signatures such as `"shout(STRING) RETURNS STRING"`. Each gets a `pyarrow.Array` for each argument,
            and gives a column as long. Pass the same ones at each start.
        workers: The number of worker threads. The default is the number of cores.
        memory_bytes: One budget for all state. The default is 1 GiB, or what a container's limit allows.
        checkpoint_interval: The longest time between two checkpoints, in seconds.
        base_dir: Where the relative paths of tables start. The default is the working folder.
        until_end: Makes the end of bounded input close every window, for good.
        replace: Makes every `CREATE` a `CREATE OR REPLACE`.
    """
    options = {
        "state_dir": state_dir and os.fspath(state_dir),
        "base_dir": base_dir and os.fspath(base_dir),
        "workers": count("workers", workers),
        "memory_bytes": count("memory_bytes", memory_bytes),
        "checkpoint_interval": duration("checkpoint_interval", checkpoint_interval),
        "until_end": bool(until_end),
        "replace": bool(replace),
        "functions": adapted(functions),
    }
    return Engine(_native.Engine(options))


def restore(backup: Path, state_dir: Path) -> None:
    """Makes `state_dir`, a new or empty folder, from a backup, and checks every byte on the way."""
    _native.restore(backup, state_dir)


def _bound(parameters: Sequence[object]) -> list[object]:
    if isinstance(parameters, str | bytes) or not isinstance(parameters, Sequence):
        raise TypeError("parameters are a list of the values of $1, $2 and so on; write [value] for one")
    return list(parameters)


class Engine:
    """A running stream processor, from `tidegate.open`. Threads can share it, and no call holds the GIL while it waits."""

    def __init__(self, native: _native.Engine) -> None:
        self._native = native
        OPEN.add(self)

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> int:
        """Runs a script, and starts the flows that it defines. Returns an epoch for `query`'s `after`.

        Creating what exists with the same definition does nothing, so a program can run its script at every start.
        `parameters` are the values of `$1`, `$2` and so on, in one `INSERT` of `VALUES`, `UPDATE` or `DELETE`.
        """
        return self._native.execute(sql, _bound(parameters))

    def query(self, sql: str, parameters: Sequence[object] = (), *, after: int | None = None) -> Rows:
        """Runs one `SELECT`, `SHOW`, `DESCRIBE` or `EXPLAIN` on the last commit.

        With `after`, it first waits until the views hold the results of the write that returned that epoch.
        """
        return Rows(self._native.query(sql, _bound(parameters), count("after", after)))

    def table(self, name: str) -> "Table":
        """A writer of the stored table `name`, which is spelled as in SQL."""
        return Table(self, self._native.table(name))

    def subscribe(
        self, name: str, *, backfill: bool = False, after: int | None = None, uncommitted: bool = False
    ) -> Subscription:
        """Follows the committed changes of a materialized view or a stored table, from now on.

        Args:
            backfill: Starts with the rows that are there, as inserts.
            after: Starts after a `Changes.completed_epoch`, also across a restart.
            uncommitted: Delivers changes before their commit. Some may come again after a failure.
        """
        if backfill + (after is not None) + uncommitted > 1:
            raise InvalidError("backfill, after and uncommitted each say where to start; give only one")
        return Subscription(self, self._native.subscribe(name, backfill, count("after", after), uncommitted))

    def flush(self) -> None:
        """Waits until every flow has committed all that its input holds now. Raises the error of one that has failed."""
        self._native.flush()

    def backup(self, folder: Path) -> None:
        """Copies the state, as of one moment, to a new or empty folder, for `tidegate.restore`."""
        self._native.backup(folder)

    def render_metrics(self) -> str:
        """The metrics, in Prometheus's text format."""
        return self._native.render_metrics()

    def close(self) -> None:
        """Commits, ends the subscriptions and frees the state folder. Raises the error of a flow that has failed."""
        self._native.close()

    def __enter__(self) -> "Engine":  # noqa: PYI034 (Self needs Python 3.11)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        close_after(self, error)


def _without_index(rows: object) -> object:
    """pandas would export any index as a column, even the nameless one that a filter leaves."""
    if (pandas := sys.modules.get("pandas")) and isinstance(rows, pandas.DataFrame):
        named = [name for name in rows.index.names if name is not None and name not in rows.columns]
        return (rows.reset_index(named) if named else rows).reset_index(drop=True)
    return rows


class Table:
    """Adds rows to a stored table. In one with a primary key, a row replaces the row that has its key.

    Rows are anything that exports an Arrow stream, as pyarrow, Polars, pandas and DuckDB do, or else dicts, dataclasses or
    tuples. Columns go by their names, in any case, and one that is left out is NULL. Each call is all or nothing.
    """

    def __init__(self, engine: Engine, native: _native.Table) -> None:
        self._engine, self._native = engine, native

    def append(self, rows: Data) -> int:
        """Returns once the rows are on disk, with an epoch for `Engine.query`'s `after`."""
        return self._write(rows, None, True)

    def append_once(self, producer: str, sequence: int, rows: Data) -> int:
        """As `append`, but does nothing if `producer` has sent this number or a greater one. So it can be retried."""
        count("sequence", sequence)
        return self._write(rows, (producer, sequence), True)

    def send(self, rows: Data) -> None:
        """Does not wait for the disk. The rows outlive the process at once, and the machine within about a second."""
        self._write(rows, None, False)

    def _write(self, rows: Data, once: tuple[str, int] | None, is_durable: bool) -> int:
        if hasattr(rows, "__arrow_c_stream__"):
            return self._native.write_stream(_without_index(rows), once, is_durable)
        if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable):
            raise TypeError(f"rows cannot be a {type(rows).__name__}; give a list of rows, or a data frame")
        return self._native.write_objects(list(rows), once, is_durable)
