"""Tuples that are ready in memory, on one worker, since its threads share the GIL. It takes a snapshot every second."""

import datetime
import functools
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import bytewax.operators as op
from bytewax.dataflow import Dataflow
from bytewax.operators import windowing
from bytewax.recovery import RecoveryConfig, init_db_dir
from bytewax.testing import TestingSink, TestingSource, run_main
from workload import BATCH_ROWS, WINDOW_MS, Answer, Columns, main

START = datetime.datetime.fromtimestamp(0, datetime.UTC)


def window(flow: Any, given: dict[str, Columns]) -> Any:
    events = zip(*given["events"].values(), strict=True)
    rows = [(str(k), (v, START + datetime.timedelta(milliseconds=ts))) for k, v, ts in events]
    # Its watermark would otherwise move with the wall clock too, and make rows late.
    clock = windowing.EventClock(
        operator.itemgetter(1), datetime.timedelta(0), now_getter=lambda: START, to_system_utc=lambda _: None
    )
    windower = windowing.TumblingWindower(datetime.timedelta(milliseconds=WINDOW_MS), START)
    source = op.input("events", flow, TestingSource(rows, BATCH_ROWS))
    sums = windowing.fold_window(
        "sum", source, clock, windower, int, lambda s, row: s + row[0], operator.add, ordered=False
    )
    return op.filter_map("total", sums.down, lambda result: result[1][1] or None)


def join(flow: Any, given: dict[str, Columns]) -> Any:
    def side(table: str) -> Any:
        rows = [(str(key), value) for key, value in zip(*given[table].values(), strict=True)]
        return op.input(table, flow, TestingSource(rows, BATCH_ROWS))

    # This join forgets a key once it has matched, which is less work than the others do.
    return op.map("total", op.join("join", side("orders"), side("payments")), lambda pair: sum(pair[1]))


def job(build: Callable[..., Any], given: dict[str, Columns], folder: Path) -> Callable[[], Answer]:
    flow, totals = Dataflow("job"), list[int]()
    op.output("out", build(flow, given), TestingSink(totals))

    def work() -> Answer:
        init_db_dir(folder, 1)
        run_main(flow, epoch_interval=datetime.timedelta(seconds=1), recovery_config=RecoveryConfig(folder))
        return len(totals), sum(totals)

    return work


if __name__ == "__main__":
    main(window=functools.partial(job, window), join=functools.partial(job, join))
