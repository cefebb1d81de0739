"""Runs a server on free ports, for the checks and benchmarks that need one. $TIDEGATE names the binary."""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Server:
    folder: Path
    page: str
    postgres: str


@contextmanager
def serving(*flags: str, password: str | None = None) -> Iterator[Server]:
    ports = ["--listen", "127.0.0.1:0", "--pg-listen", "127.0.0.1:0"]
    command = [os.environ["TIDEGATE"], "serve", "--state", "state", "--log-format", "json", *ports, *flags]
    environment = os.environ | ({"TIDEGATE_PASSWORD": password} if password else {})
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, env=environment, stderr=subprocess.PIPE, text=True) as process,
    ):
        try:
            assert process.stderr
            log = (json.loads(line) for line in process.stderr)
            start = " ".join(iter(lambda: next(log)["message"], "ready"))
            page, postgres = re.findall(r"\w+://\S+", start)

            def show_errors() -> None:
                sys.stderr.writelines(f"{entry['message']}\n" for entry in log if entry["level"] == "error")

            reader = threading.Thread(target=show_errors)
            reader.start()
            yield Server(Path(folder), page, postgres)
        finally:
            process.terminate()
        reader.join()
        assert process.wait() == 0
