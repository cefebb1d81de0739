import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import tidegate

SIGNATURE = "f(BIGINT) RETURNS BIGINT"
FLOW = "CREATE TABLE t (v BIGINT); CREATE MATERIALIZED VIEW s AS SELECT SUM(f(v)) AS total FROM t"


@pytest.mark.parametrize(
    "double",
    [
        lambda v: pc.multiply(v, 2),
        lambda v: np.asarray(v) * 2,
        lambda v: pl.Series(v) * 2,
        lambda v: v.to_pandas() * 2,
        lambda v: [each * 2 for each in v.to_pylist()],
    ],
    ids=["pyarrow", "numpy", "polars", "pandas", "list"],
)
def test_a_flow_calls_a_function_with_whole_columns_also_to_retract(double):
    lengths = []
    with tidegate.open(functions={SIGNATURE: lambda v: lengths.append(len(v)) or double(v)}, workers=2) as engine:
        engine.execute(FLOW)
        engine.table("t").append(pa.table({"v": range(10_000)}))
        engine.flush()
        epoch = engine.execute("DELETE FROM t WHERE v >= 100")
        assert list(engine.query("SELECT * FROM s", after=epoch)) == [(9900,)]
    assert sum(lengths) == 19_900 and len(lengths) < 100


def test_a_function_takes_strings_nulls_and_constants():
    functions = {
        "glue(STRING, STRING) RETURNS STRING": lambda a, b: pc.binary_join_element_wise(pc.utf8_upper(a), b, "")
    }
    with tidegate.open(functions=functions) as engine:
        assert list(engine.query("SELECT glue(s, '!') FROM (VALUES ('a'), (NULL)) AS t (s)")) == [("A!",), (None,)]


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda v: {}["mine"], r"KeyError: 'mine' \(.*test_functions.py, line \d+\)"),
        (lambda v: exit(3), "SystemExit"),  # noqa: PLR1722
        (lambda v: [1, 2], "2 values for 1 rows"),
        (lambda v: None, "it gave a NoneType"),
        (lambda v: np.asarray(v) / 2, "2.5 is not exactly"),
        (lambda v: ["x"], "Cannot cast"),
    ],
)
def test_a_function_that_fails_stops_its_flow_until_it_is_mended(tmp_path, function, text):
    engine = tidegate.open(tmp_path, functions={SIGNATURE: function})
    engine.execute(FLOW)
    engine.table("t").append([(5,)])
    with pytest.raises(tidegate.DataError, match=f"the function `f`.*{text}"), engine:
        engine.flush()
    with tidegate.open(tmp_path, functions={SIGNATURE: lambda v: v}) as engine:
        engine.flush()
        assert list(engine.query("SELECT * FROM s")) == [(5,)]


def test_a_function_that_would_wait_for_itself_is_refused():
    engine = tidegate.open(functions={SIGNATURE: lambda v: engine.flush()})
    with engine, pytest.raises(tidegate.DataError, match="cannot call an engine"):
        engine.query("SELECT f(1)")


@pytest.mark.parametrize("functions", [{"f(BIGINT)": abs}, {SIGNATURE: 3}])
def test_a_bad_function_is_refused_as_the_engine_opens(functions):
    with pytest.raises((tidegate.InvalidError, TypeError), match=r"f\(BIGINT\)"):
        tidegate.open(functions=functions)


def test_the_fields_of_a_result_go_by_their_names():
    with tidegate.open(functions={"f(BIGINT) RETURNS ROW<x INT, y INT>": lambda v: [{"y": 2, "x": 1}]}) as engine:
        assert list(engine.query("SELECT f(0)")) == [({"x": 1, "y": 2},)]
