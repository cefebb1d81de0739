"""CSV files, which its engine reads with no Python, on two threads. It persists every second."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pathway as pw
from workload import WINDOW_MS, Answer, Columns, as_csv, main


def window(events: Any) -> Any:
    windows = events.windowby(
        events.ts,
        window=pw.temporal.tumbling(WINDOW_MS),
        instance=events.k,
        behavior=pw.temporal.common_behavior(cutoff=0),
    )
    return windows.reduce(total=pw.reducers.sum(pw.this.v)).filter(pw.this.total > 0)


def join(orders: Any, payments: Any) -> Any:
    return orders.join(payments, orders.k == payments.k).select(total=orders.price + payments.tip)


def job(build: Callable[..., Any], given: dict[str, Columns], folder: Path) -> Callable[[], Answer]:
    def read(table: str, path: Path) -> Any:
        schema = pw.schema_from_types(**dict.fromkeys(given[table], int))
        return pw.io.csv.read(path, schema=schema, mode="static", name=table)

    totals, answers = build(*map(read, given, as_csv(given, folder).values())), list[Answer]()

    def keep(key: object, row: dict[str, int], time: int, is_addition: bool) -> None:
        if is_addition:
            answers.append((row["n"], row["total"]))

    pw.io.subscribe(totals.reduce(n=pw.reducers.count(), total=pw.reducers.sum(pw.this.total)), keep)

    def work() -> Answer:
        state = pw.persistence.Config(pw.persistence.Backend.filesystem(folder), snapshot_interval_ms=1000)
        pw.run(persistence_config=state, monitoring_level=pw.MonitoringLevel.NONE)
        return answers[-1]

    return work


if __name__ == "__main__":
    os.environ["PATHWAY_THREADS"] = "2"
    main(window=functools.partial(job, window), join=functools.partial(job, join))
