#!/usr/bin/env python3
"""Checks that DuckDB reads what the file sinks write, and that Tidegate reads DuckDB's. $TIDEGATE names the binary."""

import json
import os
import subprocess
import sys
import tempfile
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import duckdb

COLUMNS = "n INT, note STRING, price DECIMAL(8, 2), ts TIMESTAMP(0), city STRING, `day` DATE"
TYPES = {"n": "INT", "note": "VARCHAR", "price": "DECIMAL(8, 2)", "ts": "TIMESTAMP"}
CITIES = ("Oslo", "a/b=c %é", None)
ROWS = [
    (n, f'"{n}",\n', Decimal(n) / 4, datetime(2026, 1, 1, 0, n % 60), CITIES[n % 3], date(2026, 1, 1 + n % 2))
    for n in range(3000)
]
READERS = {
    "parquet": "read_parquet('{}', hive_partitioning = true)",
    "json": "read_json('{}', hive_partitioning = true)",
    "csv": "read_csv('{}', hive_partitioning = true, header = false, names = " + str(list(TYPES)) + ")",
}


def tidegate(folder: Path, script: str) -> list[str]:
    command = [os.environ["TIDEGATE"], "sql", "--format", "json", "--batch-rows", "100", "-c", script]
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()


def files(path: str, form: str) -> str:
    return f"WITH ('connector' = 'filesystem', 'path' = '{path}', 'format' = '{form}'"


def check(folder: Path, form: str) -> bool:
    source = f"CREATE TABLE source ({COLUMNS}) {files('in.json', 'json')});"
    sink = f"CREATE TABLE sink ({COLUMNS}) PARTITIONED BY (city, `day`) {files(form, form)}"
    tidegate(
        folder, f"{source} {sink}, 'sink.rolling-policy.file-size' = '8KiB'); INSERT INTO sink SELECT * FROM source"
    )
    values = ", ".join(f"{name}::{kind} AS {name}" for name, kind in TYPES.items())
    query = f"SELECT {values}, city, day FROM {READERS[form].format(folder / form / '*/*/*')} ORDER BY n"
    has_rolled = len(list((folder / form).glob("*/*/*"))) > 6
    is_read = duckdb.execute(query).fetchall() == ROWS

    duckdb.sql(f"COPY ({query}) TO '{folder}/duck-{form}' (FORMAT {form}, PARTITION_BY (city, day), COMPRESSION gzip)")
    same = "t.n = s.n AND t.note = s.note AND t.ts = s.ts AND t.`day` = s.`day` AND t.city IS NOT DISTINCT FROM s.city"
    count = f"SELECT COUNT(*) AS n FROM t JOIN source s ON {same} AND t.price = s.price"
    reads = tidegate(folder, f"{source} CREATE TABLE t {files(f'duck-{form}', form)}); {count}") == ['{"n":3000}']
    print(form, {"rolls": has_rolled, "DuckDB reads it": is_read, "reads DuckDB's": reads})
    return has_rolled and is_read and reads


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        lines = (json.dumps(dict(zip([*TYPES, "city", "day"], row, strict=True)), default=str) + "\n" for row in ROWS)
        Path(name, "in.json").write_text("".join(lines))
        failed = [form for form in READERS if not check(Path(name), form)]
    sys.exit(f"these differ: {failed}" if failed else 0)


if __name__ == "__main__":
    main()
