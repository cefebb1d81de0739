"""Rows on their way in and out."""

import collections
import dataclasses
import datetime as dt
import decimal
import enum
import random
import re
import uuid

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tidegate

EVERY_TYPE = """CREATE TABLE every (flag BOOLEAN, tiny TINYINT, small SMALLINT, medium INT, big BIGINT, single FLOAT,
    wide DOUBLE, price DECIMAL(30, 2), text STRING, raw BYTES, d DATE, t TIME, ts TIMESTAMP(3), instant TIMESTAMP_LTZ(6),
    items ARRAY<ROW<a INT, b STRING>>, counts MAP<STRING, INT>, point ROW<x DOUBLE, y DOUBLE>)"""
FULL = {
    "flag": True,
    "tiny": -128,
    "small": 300,
    "medium": 70_000,
    "big": 2**63 - 1,
    "single": 0.5,
    "wide": -1e300,
    "price": decimal.Decimal("-1234567890123456789012.34"),
    "text": "longer than twelve bytes, naïve \0 ✓",
    "raw": b"\xff\0",
    "d": dt.date(1, 1, 1),
    "t": dt.time(23, 59, 58, 123456),
    "ts": dt.datetime.fromisoformat("1969-12-31 23:59:59.999"),
    "instant": dt.datetime.fromisoformat("2026-03-01 01:02:03.000004+05:30"),
    "items": [{"a": 1, "b": None}, None],
    "counts": {"x": 1, "y": None},
    "point": {"x": 1.0, "y": 2.0},
}
EMPTY = dict.fromkeys(FULL)


def test_values_of_every_type_come_back_as_they_went_in(engine):
    engine.execute(EVERY_TYPE)
    engine.table("every").append([FULL, EMPTY, {}])
    assert engine.query("SELECT * FROM every").to_dicts() == [FULL, EMPTY, EMPTY]


@pytest.mark.parametrize(
    "through",
    [
        lambda rows: rows,
        pa.table,
        lambda rows: pa.table(rows).to_reader(max_chunksize=1),
        pl.DataFrame,
        lambda rows: pa.table(rows).to_pandas(types_mapper=pd.ArrowDtype),
        lambda rows: duckdb.connect().from_arrow(pa.table(rows)),
    ],
    ids=["itself", "pyarrow", "a reader", "polars", "pandas", "duckdb"],
)
def test_columns_of_every_type_pass_through_each_library(engine, through):
    engine.execute(EVERY_TYPE)
    engine.table("every").append([FULL, EMPTY])
    engine.table("every").append(through(engine.query("SELECT * FROM every")))
    assert engine.query("SELECT * FROM every").to_dicts() == [FULL, EMPTY] * 2


@pytest.mark.parametrize("seed", range(5))
def test_a_view_equals_a_naive_sum_however_its_rows_are_given(engine, seed):
    rng, model, table = random.Random(seed), collections.Counter(), engine.table("t")
    forms = [
        lambda rows: rows,
        lambda rows: (tuple(row.values()) for row in rows),
        pd.DataFrame,
        lambda rows: pd.DataFrame(rows).astype({"k": "category", "v": "float64"}).iloc[::-1].sample(frac=1),
        lambda rows: pd.DataFrame(rows).set_index("k", drop=False),
        lambda rows: pl.DataFrame(rows).cast({"k": pl.Categorical, "v": pl.Int16}).select("v", "k"),
        lambda rows: pa.Table.from_pylist([{"k": "cut", "v": 1}, *rows]).slice(1).rename_columns(["K", "V"]),
    ]
    for _ in range(20):
        rows = [{"k": rng.choice("abc"), "v": rng.randint(-9, 9)} for _ in range(rng.randint(1, 9))]
        rng.choice([table.append, table.send])(rng.choice(forms)(rows))
        for row in rows:
            model[row["k"]] += row["v"]
    engine.flush()
    assert dict(iter(engine.query("SELECT * FROM totals"))) == dict(model)


def test_results_are_shared_and_not_copied(engine):
    engine.table("t").append([("a", 1)])
    rows = engine.query("SELECT v FROM t")
    first, second = (pa.table(rows)["v"].chunk(0) for _ in range(2))
    assert first.buffers()[1].address == second.buffers()[1].address
    del rows
    engine.close()
    assert first.to_pylist() == [1]


def test_the_engine_keeps_no_hold_on_what_was_appended(engine):
    before, values = pa.total_allocated_bytes(), np.arange(1000)
    engine.table("t").send(pa.table({"k": ["a"] * 1000, "v": values}))
    values[:] = 0
    assert pa.total_allocated_bytes() == before
    engine.flush()
    assert list(engine.query("SELECT total FROM totals")) == [(499_500,)]


def test_rows_can_be_objects_and_hold_the_values_of_libraries(engine):
    @dataclasses.dataclass
    class Sale:
        v: int
        k: str

    color = enum.Enum("Color", {"RED": "red"})
    backwards = collections.namedtuple("Backwards", "v k")
    rows = [Sale(1, "a"), backwards(2, "b"), (color.RED, np.int32(3)), (uuid.UUID(int=0), pd.NA), [np.str_("c"), True]]
    engine.table("t").append(rows)
    expected = [("a", 1), ("b", 2), ("red", 3), (str(uuid.UUID(int=0)), None), ("c", 1)]
    assert list(engine.query("SELECT * FROM t")) == expected


def test_every_slice_of_nested_columns_keeps_its_own_values(engine):
    engine.execute("CREATE TABLE deep (r ROW<a ROW<x INT>>, pair ARRAY<ROW<x INT>>, l ARRAY<INT>, m MAP<STRING, INT>)")
    rows = [{"r": {"a": {"x": n}}, "pair": [{"x": n}, None], "l": [n] * n, "m": {"k": n}} for n in range(4)]
    rows[2] = dict.fromkeys(rows[2])
    inner = pa.struct({"x": pa.int64()})
    types = [pa.struct({"a": inner}), pa.list_(inner, 2), pa.list_(pa.float64()), pa.map_(pa.string(), pa.float64())]
    table = pa.Table.from_pylist([*rows, {"l": [0.5], "m": {"k": 0.5}}], pa.schema(zip(rows[0], types, strict=True)))
    spans = [(start, end) for end in range(5) for start in range(end)]
    for start, end in spans:
        engine.table("deep").append(table[start:end])
    assert engine.query("SELECT * FROM deep").to_dicts() == [row for start, end in spans for row in rows[start:end]]


def test_an_empty_column_fits_any_type_and_a_category_its_own(engine):
    engine.execute("CREATE TABLE odd (at TIMESTAMP(3), tags ARRAY<STRING>, none ARRAY<INT>)")
    engine.table("odd").append(pd.DataFrame({"at": [np.nan]}))
    engine.table("odd").append(pl.DataFrame({"tags": [["a"]], "none": [[]]}).cast({"tags": pl.List(pl.Categorical)}))
    assert list(engine.query("SELECT * FROM odd")) == [(None, None, None), (None, ["a"], [])]


def test_the_fields_of_a_struct_go_by_their_names(engine):
    engine.execute("CREATE TABLE shapes (p ROW<x INT, y INT>, ps ARRAY<ROW<x INT, y INT>>)")
    engine.table("shapes").append(pl.DataFrame([{"p": {"Y": 2, "x": 1}, "ps": [{"y": 4}]}]))
    assert list(engine.query("SELECT * FROM shapes")) == [({"x": 1, "y": 2}, [{"x": None, "y": 4}])]


@pytest.mark.parametrize(
    "frame", [pl.DataFrame({"k": ["a"], "v": [None]}), pd.DataFrame({"k": ["a"], "v": [np.nan]}).set_index("k")]
)
def test_a_frames_missing_value_is_null(engine, frame):
    engine.table("t").append(frame)
    assert list(engine.query("SELECT * FROM t")) == [("a", None)]


@pytest.mark.parametrize("nothing", [[], pd.DataFrame(), pl.DataFrame(), pa.table({"v": pa.array([], pa.int64())})])
def test_no_rows_are_no_error(engine, nothing):
    assert len(engine.query("SELECT * FROM totals", after=engine.table("t").append(nothing))) == 0


class Interrupting(collections.UserDict):
    def keys(self):
        raise KeyboardInterrupt


def failing_reader(error):
    def batches():
        yield pa.record_batch({"v": [1]})
        raise error

    return pa.RecordBatchReader.from_batches(pa.schema({"v": pa.int64()}), batches())


def endless():
    items = []
    items.append(items)
    return [{"v": items}]


@pytest.mark.parametrize(
    ("rows", "kind", "text"),
    [
        ([{"v": 1}, {"vv": 2}], tidegate.DataError, r"rows\[1\].*`vv`"),
        ([{"v": 1}, {"v": "x"}], tidegate.DataError, r"rows\[1\].*`v`: it takes no text$"),
        ([{"v": 1.5}], tidegate.DataError, r"rows\[0\].*`v`: it takes no fractional number$"),
        ([{"v": 2**64}], tidegate.DataError, r"rows\[0\]"),
        ([{"k": "\ud800"}], tidegate.DataError, "surrogate"),
        ([{"v": object()}], tidegate.DataError, "no type for a object"),
        ([("a",)], tidegate.DataError, "1 values, and needs 2"),
        ([None], tidegate.DataError, r"rows\[0\]"),
        ([1], tidegate.DataError, r"\(value,\)"),
        (endless(), tidegate.DataError, r"rows\[0\]"),
        ({"v": [1]}, TypeError, "cannot be a dict"),
        (pa.table({"kk": ["a"]}), tidegate.InvalidError, "`kk`"),
        (pa.table({"v": [1.0, 1.5]}), tidegate.DataError, "column `v`.*1.5 is not exactly"),
        (pd.DataFrame({"v": pd.Series([1.5], dtype="category")}), tidegate.DataError, "1.5 is not exactly"),
        (pd.DataFrame({"v": [2**60 + 1, None]}), tidegate.DataError, "not exactly"),
        (pa.table({"v": [decimal.Decimal("9007199254740993.5")]}), tidegate.DataError, "not exactly"),
        ([{"k": float("nan")}], tidegate.DataError, "None for NULL"),
        ([{"k": Interrupting()}], KeyboardInterrupt, None),
        (failing_reader(KeyboardInterrupt()), KeyboardInterrupt, None),
        (pa.table({"v": [[1]]}), tidegate.InvalidError, "column `v`"),
        (pa.table({"k": pa.array([b"\xff"]).view(pa.string())}), tidegate.DataError, "column `k`.*UTF"),
        (pd.DataFrame({"v": [1, "x"]}), tidegate.DataError, "column v"),
        (pl.Series([1]), tidegate.DataError, "Arrow data cannot be read"),
        (failing_reader(OSError("the line went dead")), tidegate.DataError, "the line went dead"),
    ],
)
def test_bad_rows_are_refused_whole(engine, rows, kind, text):
    with pytest.raises(kind, match=text):
        engine.table("t").append(rows)
    assert len(engine.query("SELECT * FROM t")) == 0


@pytest.mark.parametrize("bad", [{"ts": "noon"}, {"price": decimal.Decimal("NaN")}, {"id": None}])
@pytest.mark.parametrize("place", [0, 37, 99])
def test_the_first_row_that_does_not_fit_is_named(engine, bad, place):
    engine.execute("CREATE TABLE sales (id INT NOT NULL, ts TIMESTAMP(3), price DECIMAL(8, 2))")
    good = {"id": 1, "ts": "2026-01-01 12:00:00", "price": "1.50"}
    with pytest.raises(tidegate.DataError, match=rf"rows\[{place}\].*`{next(iter(bad))}`"):
        engine.table("sales").append([good | bad if row in (place, 99) else good for row in range(100)])


@pytest.mark.parametrize(
    "value",
    [
        *(FULL[name] for name in ["flag", "tiny", "big", "wide", "price", "text", "raw", "d", "t", "ts", "instant"]),
        *(None, "'; DROP TABLE t; --", -(2**63), 10**30, decimal.Decimal("0.001"), decimal.Decimal("1E+3"), np.int8(4)),
    ],
)
def test_a_parameter_is_only_ever_its_value(engine, value):
    assert list(engine.query("SELECT $1", [value])) == [(value,)]


def test_parameters_change_and_find_rows(engine):
    engine.execute("INSERT INTO t VALUES ($1, $2), ($1, 5)", ["O'Neill", 2])
    epoch = engine.execute("DELETE FROM t WHERE v > $1", [decimal.Decimal("4.5")])
    assert list(engine.query("SELECT total FROM totals WHERE k = $1", ["O'Neill"], after=epoch)) == [(2,)]


@pytest.mark.parametrize(
    ("parameters", "text"),
    [([[1]], r"\$1: a list"), ([decimal.Decimal("NaN")], "finite"), ([], r"\$1")],
)
def test_a_bad_parameter_is_named(engine, parameters, text):
    with pytest.raises(tidegate.InvalidError, match=text):
        engine.query("SELECT $1", parameters)


@pytest.mark.parametrize("parameters", ["a", {"a"}, {"a": 1}, 1])
def test_parameters_must_have_an_order(engine, parameters):
    with pytest.raises(TypeError, match=r"write \[value\]"):
        engine.query("SELECT $1", parameters)


def test_a_date_that_python_lacks_is_an_error_and_still_shows(engine):
    engine.execute("CREATE TABLE days (d DATE)")
    engine.table("days").append(pa.table({"d": pa.array([5_000_000], pa.date32())}))
    rows = engine.query("SELECT * FROM days")
    with pytest.raises(tidegate.DataError, match="CAST the column"):
        list(rows)
    assert "15659" in repr(rows)


def test_rows_show_as_a_table_in_which_text_stays_text(engine):
    rows = engine.query("SELECT $1 AS `<b>`, NULL AS n", ["<script>\x1b\n"])
    assert repr(rows) == "<b>             n\n--------------  ----\n<script>\\x1b\\n  NULL\n(1 row)"
    assert re.findall(">([^<]*)</t[hd]>", rows._repr_html_()) == ["&lt;b&gt;", "n", "&lt;script&gt;\\x1b\\n", "NULL"]

    engine.table("t").append([("x" * 1000, v) for v in range(1000)])
    page = engine.query("SELECT * FROM t")._repr_html_()
    assert (page.count("<tr>"), "x" * 100 in page, "the first 40 of 1,000 rows" in page) == (41, False, True)


def test_columns_of_one_name_make_no_dict(engine):
    with pytest.raises(tidegate.InvalidError, match="`k`"):
        engine.query("SELECT * FROM t a, t b").to_dicts()
