import subprocess
import sys
import textwrap

import pytest
import tidegate

TOTALS = """CREATE TABLE t (k STRING, v BIGINT);
    CREATE MATERIALIZED VIEW totals AS SELECT k, SUM(v) AS total FROM t GROUP BY k"""
PRELUDE = f"""import logging, tidegate
logging.getLogger("tidegate").setLevel(logging.ERROR)
TOTALS = {TOTALS!r}
"""


@pytest.fixture
def engine():
    """No checkpoint comes by the interval, so a test passes only if each is asked for."""
    with tidegate.open(workers=2, checkpoint_interval=3600) as engine:
        engine.execute(TOTALS)
        yield engine


@pytest.fixture
def program(tmp_path):
    """Starts Python code in a process of its own."""
    started = []

    def start(code):
        command = [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(code)]
        started.append(
            subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()
