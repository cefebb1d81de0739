"""An engine's life, in a process that has signals, threads, children and an end."""

import logging
import pickle
import signal
import threading

import pytest
import tidegate
from conftest import TOTALS


def test_rows_that_were_acknowledged_count_once_after_a_kill(program, tmp_path):
    writer = program("""
        engine = tidegate.open("state", checkpoint_interval=0.01)
        engine.execute(TOTALS)
        for number in range(10**9):
            engine.table("t").append_once("writer", number, [("a", 1)])
            print(number)
    """)
    while int(writer.stdout.readline()) < 50:
        pass
    writer.kill()
    last = max(50, *map(int, ["0", *writer.stdout.read().split()]))
    writer.wait()
    with tidegate.open(tmp_path / "state") as engine:
        engine.flush()
        assert next(iter(engine.query("SELECT total FROM totals")))[0] in (last + 1, last + 2)
        for number in range(last - 5, last + 5):
            engine.table("t").append_once("writer", number, [("a", 1)])
        engine.flush()
        assert list(engine.query("SELECT total FROM totals")) == [(last + 5,)]


def test_a_backup_restores(engine, tmp_path):
    engine.table("t").append([("a", 4)])
    engine.backup(tmp_path / "backup")
    tidegate.restore(tmp_path / "backup", tmp_path / "state")
    with tidegate.open(tmp_path / "state") as restored:
        restored.flush()
        assert list(restored.query("SELECT * FROM totals")) == [("a", 4)]
        assert "tidegate_state_store_bytes" in restored.render_metrics()


def test_the_options_reach_the_engine(tmp_path):
    (tmp_path / "in.csv").write_text("2026-01-01 09:15:00\n")
    with tidegate.open(base_dir=tmp_path, until_end=True, replace=True, memory_bytes=64 << 20) as engine:
        engine.execute("""CREATE VIEW v AS SELECT 1 AS n; CREATE VIEW v AS SELECT 2 AS n;
            CREATE TABLE e (ts TIMESTAMP(3), WATERMARK FOR ts AS ts) WITH ('connector' = 'filesystem', 'path' = 'in.csv', 'format' = 'csv');
            CREATE MATERIALIZED VIEW hours AS
              SELECT COUNT(*) AS c FROM TUMBLE(TABLE e, DESCRIPTOR(ts), INTERVAL '1' HOUR) GROUP BY window_start, window_end""")
        engine.flush()
        assert list(engine.query("SELECT * FROM hours, v")) == [(1, 2)]


@pytest.mark.parametrize(
    "options",
    [{"workers": 0}, {"workers": -1}, {"memory_bytes": 5}, {"checkpoint_interval": -1}],
)
def test_a_bad_option_is_invalid(options):
    with pytest.raises(tidegate.InvalidError, match=next(iter(options)).split("_")[0]):
        tidegate.open(**options)


def test_each_kind_of_failure_has_its_exception(engine, tmp_path):
    with pytest.raises(tidegate.InvalidError, match="line 1, column 15.*did you mean `totals`") as caught:
        engine.query("SELECT * FROM total")
    assert type(pickle.loads(pickle.dumps(caught.value))) is tidegate.InvalidError
    with pytest.raises(tidegate.DataError):
        engine.query("SELECT CAST('x' AS INT)")
    with tidegate.open(tmp_path), pytest.raises(tidegate.UnavailableError):
        tidegate.open(tmp_path)
    (tmp_path / "db" / "CURRENT").write_text("garbled")
    with pytest.raises(tidegate.UnreadableError):
        tidegate.open(tmp_path)
    table = engine.table("t")
    engine.close()
    engine.close()
    with pytest.raises(tidegate.UnavailableError, match="closed"):
        table.append([("a", 1)])


def test_a_flows_failure_leaves_the_block_unless_another_error_does():
    def fail(then):
        with tidegate.open() as engine:
            engine.execute("CREATE TABLE t (v INT); CREATE MATERIALIZED VIEW q AS SELECT 1 / v AS q FROM t")
            engine.table("t").append([(0,)])
            with pytest.raises(tidegate.DataError):
                engine.flush()
            then()

    with pytest.raises(tidegate.DataError, match="zero"):
        fail(lambda: None)
    with pytest.raises(KeyError):
        fail(lambda: {}["mine"])


def test_warnings_go_to_logging(engine, caplog):
    engine.execute("SET 'table.exec.mini-batch.enabled' = 'true'")
    assert any(
        (name, level) == ("tidegate", logging.WARNING) and "mini-batch" in text
        for name, level, text in caplog.record_tuples
    )


def test_closing_warns_of_the_rows_that_were_set_aside(caplog):
    with tidegate.open() as engine:
        engine.execute("""CREATE TABLE e (ts TIMESTAMP(3), WATERMARK FOR ts AS ts);
            CREATE MATERIALIZED VIEW n AS SELECT COUNT(*) AS n
              FROM TUMBLE(TABLE e, DESCRIPTOR(ts), INTERVAL '1' MINUTE) GROUP BY window_start, window_end""")
        for minute in [9, 1]:
            engine.table("e").append([(minute * 60_000,)])
            engine.flush()
    assert "flow `n`: 1 of 2 rows (50.0%) of `e` came late" in caplog.text


def test_threads_read_their_own_writes(engine):
    found = {}

    def work(key):
        epochs = (engine.table("t").append([(key, 1)]) for _ in range(10))
        sql = "SELECT total FROM totals WHERE k = $1"
        found[key] = [total for epoch in epochs for (total,) in engine.query(sql, [key], after=epoch)]

    threads = [threading.Thread(target=work, args=[key]) for key in "abcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {key: list(range(1, 11)) for key in "abcd"}


def test_a_table_keeps_its_engine_open_and_the_last_reference_closes_it(tmp_path):
    engine = tidegate.open(tmp_path)
    engine.execute(TOTALS)
    table = engine.table("t")
    del engine
    table.append([("a", 1)])
    del table
    with tidegate.open(tmp_path) as engine:
        assert len(engine.query("SELECT * FROM t")) == 1


# Each prints a line once it is under way. That takes the GIL, on another thread, so the wait must have released it.
WAITS = {
    "a query": "engine.query('SELECT COUNT(*) FROM t a, t b, t c WHERE announce(a.v) + b.v + c.v < 0')",
    "a flush": "engine.execute('CREATE MATERIALIZED VIEW slow AS SELECT hold(v) AS v FROM t'); engine.flush()",
    "a subscription": "changes = engine.subscribe('t'); threading.Timer(0, announce, [0]).start(); next(changes)",
    "a test job": "job.execute('CREATE TABLE u (v BIGINT); CREATE MATERIALIZED VIEW w AS SELECT hold(v) AS v FROM u'); job.push('u', '1')",
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_ctrl_c_ends_a_wait_and_the_engine_goes_on(program, wait):
    process = program(f"""
        import signal, threading, tidegate.testing
        signal.signal(signal.SIGINT, signal.default_int_handler)
        first, released = threading.Lock(), threading.Event()
        def announce(v):
            if first.acquire(blocking=False):
                print("under way")
            return v
        def hold(v):
            announce(v)
            released.wait()
            return v
        functions = {{"announce(BIGINT) RETURNS BIGINT": announce, "hold(BIGINT) RETURNS BIGINT": hold}}
        with tidegate.open(functions=functions) as engine, tidegate.testing.TestJob("", functions=functions) as job:
            engine.execute(TOTALS)
            engine.table("t").append([("a", v) for v in range(20_000)])
            try:
                {wait}
            except KeyboardInterrupt:
                released.set()
                print(*engine.query("SELECT COUNT(*) FROM t"))
    """)
    assert process.stdout.readline() == "under way\n", process.stderr.read()
    process.send_signal(signal.SIGINT)
    assert (process.communicate(), process.returncode) == (("(20000,)\n", ""), 0)


def test_a_query_that_is_interrupted_stops_reading():
    def interrupt(v):
        if not calls:
            signal.raise_signal(signal.SIGUSR1)
        calls.append(len(v))
        return v

    calls, before = [], signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with tidegate.open(functions={"f(BIGINT) RETURNS BIGINT": interrupt}, workers=1) as engine:
        engine.execute("""CREATE TABLE endless (v BIGINT) WITH ('connector' = 'datagen', 'number-of-rows' = '1000000000000');
            CREATE TABLE short (v BIGINT) WITH ('connector' = 'datagen', 'number-of-rows' = '100000')""")
        with pytest.raises(KeyboardInterrupt):
            engine.query("SELECT MAX(f(v)) FROM endless")
        # The one worker would take turns between the two queries.
        counts = (len(engine.query("SELECT MAX(v) FROM short")) and len(calls) for _ in range(500))
        assert any(len({next(counts) for _ in range(5)}) == 1 for _ in range(100))
    signal.signal(signal.SIGUSR1, before)


def test_the_interpreter_ends_cleanly_while_a_flow_calls_python(program):
    process = program("""
        import threading
        engine = tidegate.open(functions={"same(BIGINT) RETURNS BIGINT": lambda v: v}, checkpoint_interval=0.01)
        engine.execute('''CREATE TABLE g (v BIGINT) WITH ('connector' = 'datagen');
            CREATE MATERIALIZED VIEW n AS SELECT COUNT(same(v)) AS n FROM g''')
        changes = engine.subscribe("n")
        next(changes)
        threading.Thread(target=list, args=[changes], daemon=True).start()
    """)
    assert (process.communicate(), process.returncode) == (("", ""), 0)


def test_a_forked_child_is_refused_and_harms_nothing(program):
    process = program("""
        import os, sys, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        with tidegate.open() as engine:
            engine.execute(TOTALS)
            table = engine.table("t")
            if (child := os.fork()) == 0:
                for attempt in lambda: table.append([("child", 1)]), tidegate.open:
                    try:
                        attempt()
                    except tidegate.UnavailableError as error:
                        print("forked" in str(error))
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
            print(*engine.query("SELECT * FROM totals", after=table.append([("parent", 1)])))
    """)
    assert (process.communicate(), process.returncode) == (("True\nTrue\n('parent', 1)\n", ""), 0)
