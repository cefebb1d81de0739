"""The CSV files that Pathway reads. The state and the files' positions are on disk when it ends."""

import functools
from collections.abc import Callable
from pathlib import Path

import tidegate
from with_tidegate import JOIN, WINDOW
from workload import Answer, Columns, as_csv, main

OPTIONS = "WITH ('connector' = 'filesystem', 'path' = '{}', 'format' = 'csv', 'timestamp-format' = 'epoch-millis')"


def job(script: str, given: dict[str, Columns], folder: Path) -> Callable[[], Answer]:
    options = {table: OPTIONS.format(path.name) for table, path in as_csv(given, folder).items()}

    def work() -> Answer:
        with tidegate.open(folder, base_dir=folder.parent, workers=2) as engine:
            engine.execute(script.format_map(options))
            engine.flush()
            ((count, total),) = engine.query("SELECT * FROM answer")
        return count, total

    return work


if __name__ == "__main__":
    main(window=functools.partial(job, WINDOW), join=functools.partial(job, JOIN))
