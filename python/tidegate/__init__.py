"""An embedded stream processor: Flink-style SQL, durable state, exactly once.

>>> import tidegate
>>> with tidegate.open() as engine:
...     _ = engine.execute("CREATE TABLE t (v BIGINT); CREATE MATERIALIZED VIEW s AS SELECT SUM(v) AS total FROM t")
...     epoch = engine.table("t").append([{"v": 2}, {"v": 3}])
...     engine.query("SELECT * FROM s", after=epoch).to_dicts()
[{'total': 5}]
"""

from tidegate._engine import Engine, Table, open, restore
from tidegate._errors import DataError, Error, GoneError, InternalError, InvalidError, UnavailableError, UnreadableError
from tidegate._native import VERSION as _VERSION
from tidegate._rows import Changes, Rows
from tidegate._subscription import Subscription

__version__: str = _VERSION

__all__ = [
    "Changes",
    "DataError",
    "Engine",
    "Error",
    "GoneError",
    "InternalError",
    "InvalidError",
    "Rows",
    "Subscription",
    "Table",
    "UnavailableError",
    "UnreadableError",
    "open",
    "restore",
]

# Tracebacks and pickles then have the names that last.
for _name in __all__:
    globals()[_name].__module__ = __name__
