"""Arrow batches, sent to stored tables. The rows and the state are on disk when it ends."""

import functools
from collections.abc import Callable
from pathlib import Path

import pyarrow
import tidegate
from workload import Answer, Columns, batches, main

WINDOW = """
    CREATE TABLE events (k BIGINT, v BIGINT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts) {events};
    CREATE MATERIALIZED VIEW answer AS SELECT COUNT(*) AS n, SUM(total) AS total FROM (
      SELECT SUM(v) AS total FROM TUMBLE(TABLE events, DESCRIPTOR(ts), INTERVAL '1' MINUTE)
      GROUP BY window_start, window_end, k) WHERE total > 0"""
JOIN = """
    CREATE TABLE orders (k BIGINT, price BIGINT) {orders};
    CREATE TABLE payments (k BIGINT, tip BIGINT) {payments};
    CREATE MATERIALIZED VIEW answer AS SELECT COUNT(*) AS n, SUM(price + tip) AS total FROM orders JOIN payments USING (k)"""


def job(script: str, given: dict[str, Columns], folder: Path) -> Callable[[], Answer]:
    def typed(name: str, values: list[int]) -> object:
        return pyarrow.array(values, pyarrow.timestamp("ms") if name == "ts" else pyarrow.int64())

    feed = [
        (table, pyarrow.record_batch({name: typed(name, values) for name, values in columns.items()}))
        for table, columns in batches(given)
    ]

    def work() -> Answer:
        with tidegate.open(folder, workers=2) as engine:
            engine.execute(script.format_map(dict.fromkeys(given, "")))
            writers = {table: engine.table(table) for table in given}
            for table, batch in feed:
                writers[table].send(batch)
            engine.flush()
            ((count, total),) = engine.query("SELECT * FROM answer")
        return count, total

    return work


if __name__ == "__main__":
    main(window=functools.partial(job, WINDOW), join=functools.partial(job, JOIN))
