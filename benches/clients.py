#!/usr/bin/env python3
"""Measures a flow's rate alone, and while 50 clients query the server without a pause. $TIDEGATE names the binary."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

import psycopg

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from serving import Server, serving

CLIENTS, SECONDS, ROUNDS, ROWS = 50, 8, 3, 200_000
SETUP = """
CREATE TABLE exported (id BIGINT, v INT) WITH ('connector' = 'filesystem', 'path' = 'rows.csv', 'format' = 'csv');
CREATE MATERIALIZED VIEW stored AS SELECT id, SUM(v) AS v FROM exported GROUP BY id;
SELECT COUNT(*) FROM stored;
CREATE TABLE events (k INT, v INT) WITH (
  'connector' = 'datagen', 'number-of-rows' = '1000000000000', 'fields.k.min' = '1', 'fields.k.max' = '10000');
CREATE MATERIALIZED VIEW totals AS SELECT k, COUNT(*) AS n, MAX(v) AS most FROM events GROUP BY k"""
QUERIES = {
    "A read by key": "\\set id random(1, 1000)\nSELECT v FROM stored WHERE id = :id",
    f"An aggregate over a view of {ROWS:,} rows": "SELECT MAX(v) FROM stored",
    f"An aggregate over a CSV file of {ROWS:,} rows": "SELECT MAX(v) FROM exported",
}


def flow_rate(server: Server) -> float:
    with psycopg.connect(server.postgres, autocommit=True) as connection:

        def reading() -> tuple[int, float]:
            [(rows,)] = connection.execute("SELECT rows_out FROM system.operators WHERE operator = 'Scan events'")
            return rows, time.monotonic()

        before, start = reading()
        time.sleep(SECONDS)
        after, end = reading()
    return (after - before) / (end - start)


def with_clients(server: Server, query: str) -> tuple[float, float]:
    """The flow's rate, and the clients' queries a second."""
    script = server.folder / "query.sql"
    script.write_text(f"{query};\n")
    command = ["pgbench", "-n", "-M", "prepared", f"-c{CLIENTS}", f"-T{SECONDS + 3}", f"-f{script}", server.postgres]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as clients:
        time.sleep(1)
        rate = flow_rate(server)
        report = clients.communicate()[0]
    if clients.returncode:
        sys.exit(f"pgbench failed: {report}")
    return rate, float(report.split("tps = ")[1].split()[0])


def main() -> None:
    with serving() as server:
        (server.folder / "rows.csv").write_text("".join(f"{row},{row % 97}\n" for row in range(ROWS)))
        with psycopg.connect(server.postgres, autocommit=True) as connection:
            connection.execute(SETUP)
        print("| Each client repeats | Queries a second | Flow alone, rows/s | With the clients | Part kept |")
        print("| --- | --- | --- | --- | --- |")
        for name, query in QUERIES.items():
            rounds = [(flow_rate(server), *with_clients(server, query)) for _ in range(ROUNDS)]
            alone, loaded, queries = map(statistics.median, zip(*rounds, strict=True))
            print(f"| {name} | {queries:,.0f} | {alone / 1e6:.1f}M | {loaded / 1e6:.1f}M | {loaded / alone:.0%} |")


if __name__ == "__main__":
    main()
