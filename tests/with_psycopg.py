#!/usr/bin/env python3
"""Checks the server with psycopg: a view, parameters of every type in text and in binary, and a subscription."""

import math
import random
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any

import psycopg
from serving import serving

Connection = psycopg.Connection[tuple[Any, ...]]

PASSWORD = "open sesame"
VALUES: dict[str, list[object]] = {
    "BOOLEAN": [True, False],
    "TINYINT": [-128],
    "INT": [0, 2**31 - 1],
    "BIGINT": [-(2**63), 7],
    "FLOAT": [1.5],
    "DOUBLE": [0.1, -1e300, math.inf, -math.inf],
    "DECIMAL(38, 9)": [Decimal(text) for text in ("0", "1E+4", "-0.000000001", "9" * 29 + "." + "9" * 9)],
    "STRING": ["", "NULL", "'); DROP TABLE t; --\\ é\n$1 %s"],
    "BYTES": [b"", b"\x00\xff\\'"],
    "DATE": [date(1969, 12, 31), date(2026, 1, 1)],
    "TIME": [time(23, 59, 59)],
    "TIMESTAMP(6)": [datetime(1969, 12, 31, 23, 59, 59, 999999), datetime(2026, 1, 1)],
    "TIMESTAMP_LTZ(3)": [datetime(2026, 1, 1, 0, 0, 0, 500000, timezone(timedelta(hours=5, minutes=30)))],
}


def refusal(connection: Connection, sql: str, *parameters: object) -> psycopg.Error:
    try:
        connection.execute(sql, parameters)
    except psycopg.Error as error:
        return error
    raise AssertionError(f"{sql} was not refused")


def check_types(connection: Connection) -> None:
    for sql_type, values in VALUES.items():
        connection.execute(f"DROP TABLE IF EXISTS typed; CREATE TABLE typed (id INT PRIMARY KEY, v {sql_type})")
        for value in [*values, None]:
            for mark, binary in (("%t", False), ("%b", True)):
                connection.execute(f"INSERT INTO typed VALUES (1, {mark})", [value])
                query = f"SELECT v, ARRAY[v, CAST(NULL AS {sql_type})] FROM typed WHERE v IS NOT DISTINCT FROM {mark}"
                rows = connection.execute(query, [value], binary=binary).fetchall()
                assert rows == [(value, [value, None])], (sql_type, mark, value, rows)
    connection.execute("SET 'table.local-time-zone' = 'Asia/Tokyo'")
    noon = datetime(2026, 1, 1, 12, tzinfo=UTC)
    zoned = "SELECT %t, %b, CAST('2026-01-01 21:00:00' AS TIMESTAMP_LTZ(3)) AS local_noon"
    assert connection.execute(zoned, [noon, noon]).fetchone() == (noon, noon, noon)
    seeded = random.Random(1)
    for _ in range(100):
        number = Decimal(
            f"{seeded.randrange(-(10**20), 10**20) // 10 ** seeded.randrange(20)}E{seeded.randrange(-20, 9)}"
        )
        assert connection.execute("SELECT %b, %t", [number, number], binary=True).fetchone() == (number, number), number
    nested = "SELECT MAP['a', ARRAY[1]], CAST(ROW(1, 'x') AS ROW<n INT, s STRING>), CAST('NaN' AS DOUBLE) AS nan"
    for binary in (False, True):
        [(mapping, row, nan)] = connection.execute(nested, binary=binary)
        assert (mapping, row) == ({"a": [1]}, {"n": 1, "s": "x"}) and math.isnan(nan)
    assert "38 digits" in str(refusal(connection, "SELECT %s", Decimal("NaN")))
    assert "ARRAY[$1, $2]" in str(refusal(connection, "SELECT %s", [1, 2]))


def check_flow(connection: Connection, follower: Connection) -> None:
    connection.execute("CREATE TABLE sales (shop STRING, price DECIMAL(8, 2), ts TIMESTAMP_LTZ(3))")
    connection.execute("CREATE MATERIALIZED VIEW takings AS SELECT shop, SUM(price) AS total FROM sales GROUP BY shop")
    # It prepares a statement at its fifth use, and sends these without waiting for each answer.
    rows = [("a", Decimal("0.25"), datetime.now(UTC))] * 8
    connection.cursor().executemany("INSERT INTO sales VALUES (%s, %s, %s)", rows)
    connection.commit()
    assert connection.execute("SELECT total FROM takings WHERE shop = %s", ["a"]).fetchall() == [(2,)]
    # A bound is not rounded to its column's scale, and a string is taken as what it is compared with.
    query = "SELECT COUNT(*) FROM sales WHERE price < %s AND ts > %s"
    assert connection.execute(query, ["0.251", "2020-01-01"]).fetchone() == (8,)
    assert isinstance(refusal(connection, "SELECT nope FROM sales"), psycopg.ProgrammingError)
    connection.rollback()

    changes = follower.cursor().stream("SUBSCRIBE TO takings WITH BACKFILL")
    assert next(changes)[1:] == ("+I", "a", 2)
    epoch, op, *_ = next(changes)
    assert op == "commit" and connection.execute("INSERT INTO sales (shop, price) VALUES ('b', 1)").rowcount == 1
    assert next(changes)[1:] == ("+I", "b", 1)
    del changes
    assert next(follower.cursor().stream("SUBSCRIBE takings AFTER %s", [epoch]))[1:] == ("+I", "b", 1)
    # It is how asyncpg resets a connection of its pool.
    follower.execute("SELECT pg_advisory_unlock_all(); CLOSE ALL; UNLISTEN *; RESET ALL")
    assert follower.execute("SELECT 7").fetchone() == (7,)


def main() -> None:
    with serving(password=PASSWORD) as server:
        try:
            psycopg.connect(server.postgres, password="open sesam")
            raise AssertionError("a wrong password was taken")
        except psycopg.OperationalError as error:
            assert "the password is wrong" in str(error)
        with (
            psycopg.connect(server.postgres, password=PASSWORD) as connection,
            psycopg.connect(server.postgres, password=PASSWORD, autocommit=True) as other,
        ):
            check_types(other)
            check_flow(connection, other)
    print("psycopg agrees.")


if __name__ == "__main__":
    main()
