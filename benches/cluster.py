#!/usr/bin/env python3
"""Measures what a row costs in a cluster beside one process, and how long a failover takes: cluster.py [ROWS]

It starts its own Kafka, etcd and SeaweedFS on loopback. $TIDEGATE names the binary.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

KAFKA, ETCD, S3, NODES = 19092, 19100, 19110, 19200
PARTITIONS = 6
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))
ENVIRONMENT = {
    **os.environ,
    "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{S3}",
    "AWS_ACCESS_KEY_ID": "bench",
    "AWS_SECRET_ACCESS_KEY": "bench",
    "AWS_SESSION_TOKEN": "",
    "NO_PROXY": "127.0.0.1",
}
TOPIC = f"'connector' = 'kafka', 'properties.bootstrap.servers' = '127.0.0.1:{KAFKA}', 'format' = 'json'"
VIEWS = f"""CREATE TABLE views (id BIGINT, page BIGINT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '1' HOUR)
  WITH ({TOPIC}, 'topic' = 'views', 'scan.bounded.mode' = 'latest-offset');"""
JOBS = {
    "A filter": "SELECT id, page FROM views WHERE page < 100",
    "A windowed count": """SELECT window_start, page, COUNT(*) AS n
      FROM TUMBLE(TABLE views, DESCRIPTOR(ts), INTERVAL '10' MINUTE) GROUP BY window_start, window_end, page""",
    "A join that keeps every row": """SELECT a.id, b.page FROM views a JOIN views b ON a.id = b.id + 1
      WHERE a.id % 2 = 1 AND b.id % 2 = 0 AND a.page + b.page < 400""",
}
Process = subprocess.Popen[bytes]


def wait_until(is_done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 600
    while not is_done():
        if time.monotonic() > deadline:
            sys.exit("nothing came of ten minutes' wait")
        time.sleep(0.1)


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(folder: Path, port: int, command: str) -> Iterator[Process]:
    if is_listening(port):
        sys.exit(f"port {port} is in use; stop what listens there")
    folder.mkdir()
    with (
        open(folder.with_suffix(".log"), "wb") as log,
        subprocess.Popen(command.split(), cwd=folder, env=ENVIRONMENT, stdout=log, stderr=log) as process,
    ):
        try:
            wait_until(lambda: process.poll() is not None or is_listening(port))
            if process.poll() is not None:
                sys.exit(folder.with_suffix(".log").read_text())
            yield process
        finally:
            process.kill()


def start_servers(stack: ExitStack, folder: Path) -> Process:
    """Returns the broker."""
    url, peer = (f"http://127.0.0.1:{port}" for port in (ETCD, ETCD + 1))
    etcd = f"""etcd --listen-client-urls {url} --advertise-client-urls {url} --listen-peer-urls {peer}
      --initial-advertise-peer-urls {peer} --initial-cluster default={peer}"""
    ports = (f"-{name}.port {S3 + step}" for step, name in enumerate(("s3", "master", "volume", "filer")))
    weed = """weed server -dir . -ip 127.0.0.1 -ip.bind 127.0.0.1 -master.telemetry=false -volume.max 64 -s3
      -master.volumeSizeLimitMB 256 -filer.localSocket f.sock -s3.localSocket s.sock -s3.port.iceberg 0"""
    stack.enter_context(running(folder / "etcd", ETCD, etcd))
    stack.enter_context(running(folder / "s3", S3, " ".join([weed, *ports])))
    create = f"curl -sf --noproxy * --aws-sigv4 aws:amz:us-east-1:s3 -u bench:bench -X PUT http://127.0.0.1:{S3}/bench"
    subprocess.run(create.split(), check=True)
    script = Path(__file__).resolve().parents[1] / "scripts/kafka.sh"
    command = f"{script} {folder / 'kafka'} {KAFKA} num.partitions={PARTITIONS}"
    return stack.enter_context(running(folder / "kafka", KAFKA, command))


class Node:
    def __init__(self, stack: ExitStack, folder: Path, number: int, flags: str) -> None:
        self.url = f"http://127.0.0.1:{NODES + number}"
        command = f"serve --state state --listen 127.0.0.1:{NODES + number} --pg-listen 127.0.0.1:0 {flags}"
        home = Path(tempfile.mkdtemp(dir=folder), "node")
        self.process = stack.enter_context(running(home, NODES + number, f"{os.environ['TIDEGATE']} {command}"))
        wait_until(lambda: self.process.poll() is not None or "ready" in home.with_suffix(".log").read_text())

    def sql(self, script: str) -> Any:
        request = urllib.request.Request(f"{self.url}/v1/sql", script.encode(), {"Content-Type": "application/sql"})
        return json.load(HTTP.open(request))["results"][-1].get("rows")

    def metric(self, name: str) -> float:
        lines = HTTP.open(f"{self.url}/metrics").read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def start_cluster(stack: ExitStack, folder: Path, name: str, count: int) -> list[Node]:
    flags = f"""--cluster {name} --kafka 127.0.0.1:{KAFKA} --etcd http://127.0.0.1:{ETCD} --snapshots s3://bench
      --partitions {PARTITIONS} --workers 1"""
    nodes = [Node(stack, folder, number, flags) for number in range(count)]
    nodes[0].sql("CREATE TABLE once (n INT) WITH ('connector' = 'datagen', 'number-of-rows' = '1')")
    nodes[0].sql("CREATE MATERIALIZED VIEW probe AS SELECT n FROM once")
    share = [[PARTITIONS // count]]
    query = "SELECT COUNT(*) FROM system.partitions WHERE state = 'running'"
    wait_until(lambda: all(node.sql(query) == share for node in nodes))
    nodes[0].sql("DROP MATERIALIZED VIEW probe")
    return nodes


def cpu_seconds(process: Process) -> float:
    fields = Path(f"/proc/{process.pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def run(folder: Path, script: str, until: str) -> str:
    (folder / "job.sql").write_text(script)
    command = [os.environ["TIDEGATE"], "run", str(folder / "job.sql"), "--format", "csv", "--workers", "2"]
    command += ["--state", tempfile.mkdtemp(dir=folder), "--until", until]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def measure(nodes: list[Node], broker: Process, query: str, topic: str, counts: list[int]) -> list[float]:
    """Seconds, the processor's seconds in the nodes and in the broker, and bytes written, until `counts` are committed."""

    def reading() -> list[float]:
        written = sum(node.metric("tidegate_cluster_written_bytes_total") for node in nodes)
        return [time.perf_counter(), sum(cpu_seconds(node.process) for node in nodes), cpu_seconds(broker), written]

    before = reading()
    nodes[0].sql(f"{VIEWS} CREATE TABLE answer WITH ({TOPIC}, 'topic' = '{topic}') AS {query}")
    query = "SELECT COALESCE(SUM(rows_in), 0), COALESCE(SUM(rows_out), 0) FROM system.flows"
    wait_until(lambda: [sum(own) for own in zip(*(node.sql(query)[0] for node in nodes), strict=True)] == counts)
    return [after - start for start, after in zip(before, reading(), strict=True)]


def failover_seconds(nodes: list[Node]) -> float:
    """From a `kill -9` until a window that ends after it can be read, which takes every partition."""
    nodes[0].sql("""CREATE TABLE ticks (k INT, ts AS LOCALTIMESTAMP, WATERMARK FOR ts AS ts)
        WITH ('connector' = 'datagen', 'rows-per-second' = '10000', 'fields.k.min' = '1', 'fields.k.max' = '100');
      CREATE MATERIALIZED VIEW counts AS SELECT window_start, k, COUNT(*) AS n
        FROM TUMBLE(TABLE ticks, DESCRIPTOR(ts), INTERVAL '1' SECOND) GROUP BY window_start, window_end, k""")

    def wait_for_new_window() -> None:
        query = f"SELECT 1 FROM counts WHERE window_start > TIMESTAMP '{datetime.now(UTC):%F %T.%f}' LIMIT 1"
        wait_until(lambda: bool(nodes[0].sql(query)))

    wait_for_new_window()
    nodes[-1].process.kill()
    started = time.perf_counter()
    wait_for_new_window()
    return time.perf_counter() - started


def main() -> None:
    rows = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000_000
    with tempfile.TemporaryDirectory() as name, ExitStack() as servers:
        folder = Path(name)
        broker = start_servers(servers, folder)
        run(
            folder,
            f"""CREATE TABLE made (id BIGINT, page BIGINT) WITH ('connector' = 'datagen', 'fields.id.kind' = 'sequence',
              'fields.id.start' = '1', 'fields.id.end' = '{rows}',
              'fields.page.min' = '0', 'fields.page.max' = '999');
            CREATE TABLE views WITH ({TOPIC}, 'topic' = 'views')
              AS SELECT id, page, CAST(TO_TIMESTAMP_LTZ(id, 3) AS TIMESTAMP(3)) AS ts FROM made""",
            "end",
        )
        print(
            "| Job | Run as | Seconds | Processor, ns a row | Broker's, ns a row | Bytes a row for state and shuffles |"
        )
        print("| --- | --- | --- | --- | --- | --- |")
        for number, (label, query) in enumerate(JOBS.items()):
            script = f"{VIEWS} CREATE MATERIALIZED VIEW v AS {query}; SELECT rows_in, rows_out FROM system.flows"
            counts = [int(count) for count in run(folder, script, "caught-up").split()[-1].split(",")]
            for mode in ("One process", "Two nodes"):
                with ExitStack() as stack:
                    is_single, topic = mode == "One process", f"{mode[:3]}{number}"
                    nodes = (
                        [Node(stack, folder, 0, "--workers 2")] if is_single else start_cluster(stack, folder, topic, 2)
                    )
                    seconds, own, brokers, written = measure(nodes, broker, query, topic, counts)
                costs = f"{own / rows * 1e9:.0f} | {brokers / rows * 1e9:.0f} | {written / rows:.1f}"
                print(f"| {label} | {mode} | {seconds:.1f} | {costs} |", flush=True)
        for attempt in range(3):
            with ExitStack() as stack:
                print(f"Failover: {failover_seconds(start_cluster(stack, folder, f'failover{attempt}', 3)):.1f} s")


if __name__ == "__main__":
    main()
