#!/usr/bin/env python3
"""Prints the Nexmark tables of docs/performance.md: report.py FOLDER [SECTION ...]

The data is generated in FOLDER, unless it is there. $TIDEGATE, $EVENTS_BENCH and $NEXMARK_DBSP name the
binaries. The section `peers` also writes FOLDER/nexmark.svg.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import chart
import flink
import nexmark

EVENTS = 5_000_000
RUNS = 3
ENGINES = {"tidegate": "Tidegate", "duckdb": "DuckDB", "flink-heap": "Flink, heap", "flink": "Flink, RocksDB"}
STATELESS = ("q0", "q1", "q2", "q13", "q14", "q21", "q22")
# The queries that dbsp runs, each with the sum that it reports.
DBSP_SUMS = {"q3": "id", "q4": "floor(mean_price)", "q5": "bids", "q17": "total", "q19": "price", "q20": "price"}
DBSP_STEPS = (10_000, 40_000, 160_000, 640_000)


def events_in(folder: Path, count: int) -> Path:
    data = folder / str(count)
    if not data.exists():
        nexmark.generate(data, count, seed=1)
        os.sync()
    return data


def row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def median(measure: Callable[[], float], runs: int = RUNS) -> float:
    return statistics.median(measure() for _ in range(runs))


def timed(engine: str, name: str, data: Path, flags: Iterable[str] = (), runs: int = RUNS) -> float:
    def once() -> float:
        with tempfile.TemporaryDirectory() as folder:
            return nexmark.seconds(engine, name, data, Path(folder), list(flags))

    return median(once, runs)


def ratios(columns: list[str], names: Iterable[str], measure: Callable[[str], Iterable[float]]) -> None:
    """A table of times, each row with the ratio of its last to each of the others."""
    header("Query", *columns)
    found = []
    for name in names:
        *others, last = measure(name)
        found.append([last / other for other in others])
        row(name, *others, last, *found[-1])
    row("Geometric mean", *[""] * (len(found[0]) + 1), *map(statistics.geometric_mean, zip(*found, strict=True)))


def peers(folder: Path) -> None:
    data, times = events_in(folder, EVENTS), chart.Times({label: {} for label in ENGINES.values()})
    header("Query", *ENGINES.values())
    for name in nexmark.QUERIES:
        for engine, label in ENGINES.items():
            if not engine.startswith("flink"):
                times[label][name] = timed(engine, name, data)
            elif name not in flink.REFUSES:
                times[label][name] = timed(engine, name, data, runs=1)
        row(name, *(own.get(name, "") for own in times.values()))
    against = [[seconds / times["Tidegate"][name] for name, seconds in own.items()] for own in times.values()]
    row("Times Tidegate's: geometric mean", *map(statistics.geometric_mean, against))
    row("Times Tidegate's: least", *map(min, against))
    (folder / "nexmark.svg").write_text(chart.draw(times))


def output(*command: object) -> list[str]:
    return subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True).stdout.split()


def dbsp(folder: Path) -> None:
    data = events_in(folder, EVENTS)
    tables = nexmark.TEXT["tables"].replace("{data}", str(data))
    in_memory = re.sub(r"'filesystem', 'path' = '[^']*/(\w+)', 'format' = 'csv'", r"'custom:\1'", tables)

    def on_tidegate(name: str) -> float:
        seconds, rows, rejected = output(os.environ["EVENTS_BENCH"], tables, in_memory + nexmark.discarding(name))
        if int(rejected) or not int(rows):
            sys.exit(f"{name} read {rows} rows, and rejected {rejected}")
        return float(seconds)

    def measure(name: str) -> tuple[float, float]:
        totals = f"SELECT COUNT(*), SUM({DBSP_SUMS[name]})::HUGEINT FROM ({nexmark.query_text(name, 'duckdb')})"
        expected = list(map(str, nexmark.connect(data).execute(totals).fetchall()[0]))

        def on_dbsp(step: int) -> float:
            seconds, *found = output(os.environ["NEXMARK_DBSP"], data, name, step)
            if found != expected:
                sys.exit(f"dbsp's {name} gives {found}, and should give {expected}")
            return float(seconds)

        return median(lambda: on_tidegate(name)), min(map(on_dbsp, DBSP_STEPS))

    ratios(["Tidegate", "dbsp", "Ratio"], DBSP_SUMS, measure)


def workers(folder: Path) -> None:
    data, cores = events_in(folder, EVENTS), os.sched_getaffinity(0)

    def once(name: str, count: int, allowed: int) -> float:
        os.sched_setaffinity(0, sorted(cores)[:allowed])
        seconds = timed("tidegate", name, data, ["--workers", str(count)], runs=1)
        os.sched_setaffinity(0, cores)
        return seconds

    def measure(name: str) -> list[float]:
        """The settings take turns, so that a slow spell of the machine meets them all."""
        rounds = [[once(name, *setting) for setting in ((2, 2), (1, 2), (1, 1))] for _ in range(RUNS)]
        return [statistics.median(times) for times in zip(*rounds, strict=True)]

    header("Query", "Two workers", "One worker", "One worker, on one core")
    found = []
    for name in (name for name in nexmark.QUERIES if name not in STATELESS):
        found.append(measure(name))
        row(name, *found[-1])
    row("Ratio, geometric mean", *(statistics.geometric_mean(t[i] / t[0] for t in found) for i in range(3)))


def scale(folder: Path) -> None:
    small, large = events_in(folder, EVENTS), events_in(folder, 10 * EVENTS)
    ratios(
        ["5M events", "50M events", "Ratio"],
        nexmark.QUERIES,
        lambda name: (timed("tidegate", name, small, runs=1), timed("tidegate", name, large, runs=1)),
    )


def spill(folder: Path) -> None:
    data = events_in(folder, EVENTS)
    header("Query", "State, MiB", "`--memory`, MiB", "Seconds", "Seconds with 16 GiB", "Share of that speed")
    for name in ("q18", "q20"):
        with tempfile.TemporaryDirectory() as run:
            nexmark.seconds("tidegate", name, data, Path(run), ["--memory", "16GiB"])
            state = sum(path.stat().st_size for path in Path(run).glob("state/db/*.sst")) >> 20
        budget = max(state // 10, 16)
        small, large = (timed("tidegate", name, data, ["--memory", size]) for size in (f"{budget}MiB", "16GiB"))
        row(name, state, budget, small, large, large / small)


def main() -> None:
    sections = {section.__name__: section for section in (peers, dbsp, workers, spill, scale)}
    for name in sys.argv[2:] or sections:
        sections[name](Path(sys.argv[1]).resolve())


if __name__ == "__main__":
    main()
