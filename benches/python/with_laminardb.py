"""Arrow batches, with a checkpoint every second. It has no call that waits for a stream, so it is timed until it has given enough rows."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path

import laminardb
import pyarrow
from workload import Answer, Columns, batches, expected, main

QUIET_MS = 5000
# It judges a row late by the newest of all that came with it, so the delay spans the input.
WINDOW = """
    CREATE SOURCE events (k BIGINT, v BIGINT, ts BIGINT, WATERMARK FOR ts AS ts - INTERVAL '{seconds}' SECOND);
    CREATE STREAM answer AS SELECT k, SUM(v) AS total FROM events GROUP BY k, TUMBLE(ts, INTERVAL '60' SECOND) EMIT ON WINDOW CLOSE"""
JOIN = """
    CREATE SOURCE orders (k BIGINT, price BIGINT);
    CREATE SOURCE payments (k BIGINT, tip BIGINT);
    CREATE STREAM answer AS SELECT o.price + p.tip AS total FROM orders o JOIN payments p ON o.k = p.k"""


def job(script: str, given: dict[str, Columns], folder: Path) -> Callable[[], Answer]:
    feed = [(table, pyarrow.record_batch(columns)) for table, columns in batches(given)]
    seconds, (wanted, _) = sum(len(batch) for _, batch in feed) // 1000 + 1, expected(given)

    def work() -> Answer:
        config, totals = laminardb.LaminarConfig(storage_dir=str(folder), checkpoint_interval_ms=1000), list[int]()
        with laminardb.open(":memory:", config=config) as connection:
            for statement in script.format(seconds=seconds).split(";"):
                connection.execute(statement)
            connection.start()
            subscription = connection.subscribe_stream("answer")
            for table, batch in feed:
                connection.insert(table, batch)
            with contextlib.suppress(laminardb.SubscriptionError):
                while len(totals) < wanted:
                    totals += subscription.next_timeout(QUIET_MS).arrow()["total"].to_pylist()
            connection.checkpoint()
        return len(totals), sum(totals)

    return work


if __name__ == "__main__":
    main(window=functools.partial(job, WINDOW), join=functools.partial(job, JOIN))
