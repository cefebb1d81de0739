#!/usr/bin/env python3
"""An index over a table that is far larger than the memory budget: side_inputs.py [ROWS]

$TIDEGATE names the binary. Each time is that of a whole process. DuckDB makes the data, gives the expected
answers, and runs the same queries on the same files.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import duckdb

FILES = 100
TABLE = """CREATE TABLE customers (id BIGINT, name STRING, tier INT, balance DOUBLE)
  WITH ('connector' = 'filesystem', 'path' = 'customers', 'format' = 'parquet'{options});"""
INDEX = "CREATE INDEX by_id ON customers (id) INCLUDE (name, tier);"
JOIN = "SELECT COUNT(*), SUM(c.tier), MAX(c.name) FROM orders o JOIN customers {time} AS c ON o.customer = c.id"
ORDERS = """CREATE TABLE orders (customer BIGINT, seen AS PROCTIME())
  WITH ('connector' = 'filesystem', 'path' = 'orders.parquet', 'format' = 'parquet');"""
# Each gives a key's rank among {rows}, from the uniform numbers u and v.
SKEWS = {
    "99% on 100,000 keys": "floor(v * if(u < 0.99, least(100000, {rows}), {rows}))",
    "Zipf, exponent 1.2": "floor(pow(1 - u * (1 - pow({rows}, -0.2)), -5)) - 1",
    "uniform": "floor(v * {rows})",
}


class Run(NamedTuple):
    seconds: float
    peak_mib: float
    lines: list[str]


class Bench:
    def __init__(self, folder: Path, rows: int) -> None:
        self.folder, self.rows = folder, rows
        self.duck = duckdb.connect(config={"threads": 2})
        (folder / "customers").mkdir()
        for number in range(FILES):
            self.add_file(number)
        self.duck.execute(f"CREATE VIEW customers AS FROM '{folder}/customers/*.parquet'")

    def id_of(self, rank: str) -> str:
        """Scatters the ids, so that neither a file nor a page has a run of them."""
        return f"({rank})::BIGINT * 2654435761 % 4294967296"

    def add_file(self, number: int) -> None:
        size = self.rows // FILES
        self.duck.execute(
            f"""COPY (SELECT {self.id_of("i")} AS id, 'customer ' || left(md5(i::TEXT), 16) AS name,
                  (hash(i) % 5)::INT AS tier, hash(i, 1) % 100000 / 100 AS balance
                FROM range({number * size}, {(number + 1) * size}) r(i))
                TO '{self.folder}/customers/{number:03}.parquet'"""
        )

    def tidegate(self, script: str, options: str = "") -> Run:
        (self.folder / "job.sql").write_text(TABLE.format(options=options) + script)
        flags = ["--state", "state", "--memory", "256MiB", "--workers", "2", "--format", "csv", "--replace"]
        # A child's peak memory starts at its parent's, which a shell between them hides.
        command = ["sh", "-c", '"$@" & echo $! >&2; wait $!', "sh", os.environ.get("TIDEGATE", "tidegate")]
        with tempfile.TemporaryFile("w+") as out:
            start, peak_kib = time.perf_counter(), 0
            process = subprocess.Popen(
                [*command, "run", "job.sql", *flags], cwd=self.folder, stdout=out, stderr=subprocess.PIPE, text=True
            )
            assert process.stderr
            status = Path(f"/proc/{int(process.stderr.readline())}/status")
            while process.poll() is None:
                peak_kib = max(peak_kib, high_water_kib(status))
                time.sleep(0.002)
            seconds = time.perf_counter() - start
            if process.returncode:
                sys.exit(process.stderr.read())
            out.seek(0)
            return Run(seconds, peak_kib / 1024, out.read().splitlines())

    def duckdb(self, queries: list[str]) -> Run:
        start = time.perf_counter()
        lines = [",".join(map(str, row)) for query in queries for row in self.duck.execute(query).fetchall()]
        return Run(time.perf_counter() - start, 0, lines)

    def point_queries(self, count: int) -> list[str]:
        ids = f"SELECT {self.id_of(f'hash(i) % {self.rows}')} FROM range({count}) r(i)"
        return [f"SELECT name, tier FROM customers WHERE id = {key};" for key in self.duckdb([ids]).lines]


def high_water_kib(status: Path) -> int:
    try:
        return sum(int(line.split()[1]) for line in status.read_text().splitlines() if line.startswith("VmHWM"))
    except OSError:
        return 0


def compare(found: list[str], expected: list[str]) -> None:
    if found != expected:
        sys.exit(f"the answer is {found}, and should be {expected}")


def time_joins(bench: Bench) -> None:
    for skew, rank in SKEWS.items():
        orders = bench.rows // 10 if skew == "uniform" else bench.rows
        bench.duck.execute(
            f"""COPY (SELECT {bench.id_of(rank.format(rows=bench.rows))} AS customer FROM
                  (SELECT hash(i, 2) / 2 ^ 64 AS u, hash(md5(i::TEXT)) / 2 ^ 64 AS v FROM range({orders}) r(i)))
                TO '{bench.folder}/orders.parquet';
                CREATE OR REPLACE VIEW orders AS FROM '{bench.folder}/orders.parquet'"""
        )
        script = ORDERS + JOIN.format(time="FOR SYSTEM_TIME AS OF o.seen")
        cached, uncached = bench.tidegate(script), bench.tidegate(script, ", 'lookup.cache' = 'NONE'")
        peer = bench.duckdb([JOIN.format(time="")])
        compare(cached.lines[1:] + uncached.lines[1:], peer.lines * 2)
        on, off, duck = (orders / run.seconds / 1e6 for run in (cached, uncached, peer))
        print(
            f"join, {skew}: {on:.2f}M rows/s in {cached.peak_mib:.0f} MiB; "
            f"cache off {off:.2f} ({on / off:.1f}x); DuckDB's hash join {duck:.2f}"
        )


def time_refreshes(bench: Bench) -> None:
    bench.add_file(FILES)
    (bench.folder / "customers/000.parquet").rename(bench.folder / "aside")
    # While all but its footer is zeros, a refresh that read any row of the new file would fail.
    new = bench.folder / f"customers/{FILES}.parquet"
    content = new.read_bytes()
    footer = 8 + int.from_bytes(content[-8:-4], "little")
    new.write_bytes(bytes(len(content) - footer) + content[-footer:])
    quick = bench.tidegate("REFRESH INDEX by_id QUICK")
    new.write_bytes(content)
    (bench.folder / "aside").rename(bench.folder / "customers/000.parquet")
    incremental = bench.tidegate("REFRESH INDEX by_id INCREMENTAL")
    bench.add_file(FILES + 1)
    full = bench.tidegate("REFRESH INDEX by_id FULL")
    print(f"full refresh: {full.seconds:.2f} s in {full.peak_mib:.0f} MiB")
    print(f"incremental refresh of 1%: {incremental.seconds:.3f} s ({incremental.seconds / full.seconds:.1%})")
    print(f"quick refresh: {quick.seconds:.3f} s, with no data read")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), int(sys.argv[1]) if sys.argv[1:] else 20_000_000)
        few, many = bench.point_queries(10), bench.point_queries(1000)
        scans, peer = bench.tidegate("".join(few)), bench.duckdb(few)
        build = bench.tidegate(INDEX + "SELECT bytes FROM system.indexes")
        print(f"build: {build.seconds:.2f} s in {build.peak_mib:.0f} MiB; {int(build.lines[1]) >> 20} MiB on disk")
        points = bench.tidegate("".join(many))
        compare(scans.lines[1::2] + points.lines[1 : 2 * len(few) : 2], peer.lines * 2)
        point, scan, duck = points.seconds / len(many), scans.seconds / len(few), peer.seconds / len(few)
        print(
            f"point query: {point * 1e3:.2f} ms; scan {scan * 1e3:.0f} ms ({scan / point:.0f}x); "
            f"DuckDB's scan {duck * 1e3:.0f} ms"
        )
        time_joins(bench)
        time_refreshes(bench)


if __name__ == "__main__":
    main()
