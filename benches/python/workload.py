"""The rows of the two jobs, and how an engine's script is run: SCRIPT window|join ROWS FOLDER

`window` counts and sums events by key in one-minute windows. `join` matches each order with its payment, which comes up
to 50,000 rows later, and keeps both sides. Each ends in a count and a sum of its result, which show that it is right.
"""

import csv
import json
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path

BATCH_ROWS, KEYS, WINDOW_MS, MOST_ROWS_APART = 10_000, 1000, 60_000, 50_000

Columns = dict[str, list[int]]
Answer = tuple[int, int]
# It gets the tables and a state folder, prepares its input, and gives the work that is timed.
Job = Callable[[dict[str, Columns], Path], Callable[[], Answer]]


def tables(job: str, rows: int) -> dict[str, Columns]:
    rng = random.Random(1)

    def numbers(below: int) -> list[int]:
        return rng.choices(range(below), k=rows)

    if job == "window":
        # The last event closes the others' windows. It adds nothing, and windows that sum to 0 are not counted.
        times = [*range(rows), 2 * rows + 10 * WINDOW_MS]
        return {"events": {"k": [*numbers(KEYS), 0], "v": [*(v + 1 for v in numbers(100)), 0], "ts": times}}
    paid = sorted(range(rows), key=lambda order: order + rng.random() * MOST_ROWS_APART)
    return {"orders": {"k": list(range(rows)), "price": numbers(100)}, "payments": {"k": paid, "tip": numbers(10)}}


def expected(given: dict[str, Columns]) -> Answer:
    if events := given.get("events"):
        groups = {(k, ts // WINDOW_MS) for k, v, ts in zip(*events.values(), strict=True) if v}
        return len(groups), sum(events["v"])
    return len(given["orders"]["k"]), sum(given["orders"]["price"]) + sum(given["payments"]["tip"])


def batches(given: dict[str, Columns]) -> list[tuple[str, Columns]]:
    """The tables take turns."""
    rows = max(len(column) for columns in given.values() for column in columns.values())
    return [
        (table, {name: column[start : start + BATCH_ROWS] for name, column in columns.items()})
        for start in range(0, rows, BATCH_ROWS)
        for table, columns in given.items()
    ]


def as_csv(given: dict[str, Columns], state: Path) -> dict[str, Path]:
    """Writes each table, with a header, beside the state folder."""
    paths = {table: state.with_name(f"{table}.csv") for table in given}
    for table, columns in given.items():
        with paths[table].open("w") as file:
            csv.writer(file, lineterminator="\n").writerows([columns, *zip(*columns.values(), strict=True)])
    return paths


def main(**jobs: Job) -> None:
    job, rows, folder = sys.argv[1:]
    given, state = tables(job, int(rows)), Path(folder, "state")
    state.mkdir()
    work, wanted = jobs[job](given, state), expected(given)
    started = time.perf_counter()
    found = work()
    seconds = time.perf_counter() - started
    stored = sum(path.stat().st_size for path in state.rglob("*") if path.is_file())
    print(json.dumps({"seconds": seconds, "stored_bytes": stored, "found": found, "wanted": wanted}))
