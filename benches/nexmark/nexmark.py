#!/usr/bin/env python3
"""Nexmark on the same CSV files for tidegate, DuckDB and Flink.

  nexmark.py generate DATA [--events N] [--seed S]
  nexmark.py check DATA [QUERY ...]                  tidegate's final rows against DuckDB's
  nexmark.py time DATA [QUERY ...] [--engines ...]   seconds per query, and their ratio to the first engine's

$TIDEGATE names the binary. Each engine gets two workers and discards its output.
tidegate checkpoints to disk, and is timed as a whole process.
"""

import argparse
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb
import flink

HERE = Path(__file__).resolve().parent
TEXT: dict[str, str] = dict(
    re.findall(r"^== (.*)\n((?:(?!== ).*\n)*)", (HERE / "queries.txt").read_text(), re.MULTILINE)
)
QUERIES = [name for name in TEXT if re.fullmatch(r"q\d+", name)]
TIDEGATE = os.environ.get("TIDEGATE", "tidegate")
WORKERS = 2
TIMEOUT = 600


def query_text(name: str, engine: str = "") -> str:
    return TEXT.get(f"{name} {engine}", TEXT[name]).replace("{bands}", TEXT["bands"].strip()).strip()


def write_job(folder: Path, data: Path, statement: str) -> Path:
    job = folder / "job.sql"
    job.write_text(TEXT["tables"].replace("{data}", str(data)) + statement + ";\n")
    return job


def discarding(name: str) -> str:
    return f"CREATE TABLE discard WITH ('connector' = 'blackhole') AS {query_text(name)}"


def connect(data: Path) -> duckdb.DuckDBPyConnection:
    db = duckdb.connect(config={"threads": WORKERS})
    db.execute("SET enable_progress_bar = false")
    db.execute("CREATE MACRO date_format(t, f) AS if(f = 'HH:mm', strftime(t, '%H:%M'), strftime(t, '%Y-%m-%d'))")
    db.execute("CREATE MACRO split_index(s, by_, i) AS split_part(s, by_, i + 1)")
    for table, body in re.findall(r"CREATE TABLE (\w+) \((.*?)\)\s+WITH", TEXT["tables"], re.DOTALL):
        columns = dict(re.findall(r"(\w+) (BIGINT|STRING|TIMESTAMP)", body))
        scan = f"read_csv('{data}/{table}/*', columns = {columns}, header = false, auto_detect = false)"
        db.execute(f"CREATE VIEW {table} AS FROM {scan}")
    return db


def generate(data: Path, events: int, seed: int) -> None:
    db = duckdb.connect()
    db.execute(f"SET enable_progress_bar = false; SET VARIABLE events = {events}; SET VARIABLE seed = {seed}")
    db.execute((HERE / "generate.sql").read_text())
    for table in ("person", "auction", "bid", "label"):
        (data / table).mkdir(parents=True, exist_ok=True)
        for part in range(WORKERS):
            rows = f"SELECT * EXCLUDE (arrival) FROM new_{table} WHERE arrival % {WORKERS} = {part} ORDER BY arrival"
            db.execute(f"COPY ({rows}) TO '{data}/{table}/{part}.csv' (HEADER false)")


def differing_rows(name: str, data: Path, folder: Path, flags: list[str]) -> int:
    got = folder / "got.csv"
    job = write_job(folder, data, f"CREATE MATERIALIZED VIEW answer AS {query_text(name)};\nSELECT * FROM answer")
    with got.open("w") as out:
        command = [TIDEGATE, "run", str(job), "--format", "csv", *flags]
        subprocess.run(command, stdout=out, stderr=subprocess.PIPE, check=True, timeout=TIMEOUT)
    db = connect(data)
    db.execute(f"CREATE TABLE want AS {query_text(name, 'duckdb')}")
    db.execute(f"CREATE TABLE got AS FROM want LIMIT 0; COPY got FROM '{got}' (HEADER true, AUTO_DETECT false)")
    types = {row[0]: row[1] for row in db.execute("DESCRIBE want").fetchall()}
    names = re.findall(r"\w+", TEXT.get(f"{name} compare", "")) or list(types)
    columns = ", ".join(f"{column}::FLOAT" if types[column] == "DOUBLE" else column for column in names)
    missing, extra = (
        len(db.sql(f"SELECT {columns} FROM {a} EXCEPT ALL SELECT {columns} FROM {b}"))
        for a, b in (("want", "got"), ("got", "want"))
    )
    return missing + extra


def check(data: Path, names: list[str], flags: list[str]) -> int:
    right = 0
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            try:
                wrong = differing_rows(name, data, Path(folder), flags)
                verdict = f"{wrong} rows differ" if wrong else "ok"
            except subprocess.CalledProcessError as error:
                verdict = "failed: " + error.stderr.decode(errors="replace").strip()[-200:]
            except (OSError, subprocess.TimeoutExpired, duckdb.Error) as error:
                verdict = f"failed: {error}"
        right += verdict == "ok"
        print(name, verdict, flush=True)
    print(f"{right} passed, {len(names) - right} failed")
    return int(right < len(names))


def seconds(engine: str, name: str, data: Path, folder: Path, flags: list[str]) -> float:
    job = write_job(folder, data, discarding(name))
    if engine.startswith("flink"):
        return flink.seconds(folder, "hashmap" if engine == "flink-heap" else "rocksdb", WORKERS, TIMEOUT)
    if engine == "duckdb":
        db = connect(data)
        start = time.perf_counter()
        db.execute(f"SELECT max(hash(*COLUMNS(*))) FROM ({query_text(name, 'duckdb')})").fetchall()
    else:
        start = time.perf_counter()
        command = [TIDEGATE, "run", str(job), "--state", str(folder / "state"), "--until", "end"]
        command += flags if "--workers" in flags else ["--workers", str(WORKERS), *flags]
        subprocess.run(command, capture_output=True, check=True, timeout=TIMEOUT)
    return time.perf_counter() - start


def compare_times(data: Path, names: list[str], engines: list[str], flags: list[str]) -> int:
    times: dict[str, dict[str, float]] = {engine: {} for engine in engines}
    print("query", *engines, sep="\t")
    for name in names:
        for engine in engines:
            with tempfile.TemporaryDirectory() as folder:
                try:
                    times[engine][name] = seconds(engine, name, data, Path(folder), flags)
                except (OSError, RuntimeError, subprocess.SubprocessError) as error:
                    print(f"{name} on {engine}: {error}", file=sys.stderr)
        print(name, *(f"{times[e][name]:.2f}" if name in times[e] else "-" for e in engines), sep="\t", flush=True)
    first = times[engines[0]]
    for engine in engines[1:]:
        ratios = [times[engine][name] / first[name] for name in first if name in times[engine]]
        if ratios:
            mean = statistics.geometric_mean(ratios)
            print(f"{engine} / {engines[0]}: geometric mean {mean:.2f}, least {min(ratios):.2f}, {len(ratios)} queries")
    return int(len(first) < len(names))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("verb", choices=["generate", "check", "time"])
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("queries", nargs="*", default=QUERIES)
    parser.add_argument("--events", type=int, default=5_000_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--engines", default="duckdb,tidegate", help="also flink and flink-heap")
    parser.add_argument(
        "--flags", type=shlex.split, default=[], help="more for `tidegate run`: --flags='--memory 64MiB'"
    )
    args = parser.parse_args()
    if args.verb == "generate":
        generate(args.data, args.events, args.seed)
        return 0
    if args.verb == "check":
        return check(args.data, args.queries, args.flags)
    return compare_times(args.data, args.queries, args.engines.split(","), args.flags)


if __name__ == "__main__":
    sys.exit(main())
