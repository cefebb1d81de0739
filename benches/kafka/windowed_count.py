#!/usr/bin/env python3
"""Times a windowed count from Kafka to Kafka, exactly once, beside Kafka Streams: windowed_count.py [RECORDS]

It starts its own broker. $TIDEGATE names the binary.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

KAFKA = Path(__file__).resolve().parents[2] / "scripts/kafka.sh"
PORT = 19092
SERVERS = f"127.0.0.1:{PORT}"
JOB = f"""
CREATE TABLE views (page STRING, ts TIMESTAMP(3), WATERMARK FOR ts AS ts) WITH (
  'connector' = 'kafka', 'topic' = 'views', 'properties.bootstrap.servers' = '{SERVERS}',
  'format' = 'json', 'timestamp-format' = 'epoch-millis', 'scan.bounded.mode' = 'latest-offset');
CREATE TABLE counts WITH (
  'connector' = 'kafka', 'topic' = 'tidegate', 'properties.bootstrap.servers' = '{SERVERS}',
  'key.format' = 'raw', 'key.fields' = 'k', 'value.format' = 'csv', 'value.fields-include' = 'EXCEPT_KEY')
AS SELECT page || '@' || CAST(TIMESTAMPDIFF(SECOND, TIMESTAMP '1970-01-01 00:00:00', window_start) AS STRING) AS k,
  COUNT(*) AS n
FROM TUMBLE(TABLE views, DESCRIPTOR(ts), INTERVAL '1' MINUTE) GROUP BY window_start, window_end, page
"""


def output(folder: str, *command: object) -> str:
    return subprocess.run(list(map(str, command)), cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout


def is_listening() -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", PORT)) == 0


def measure(folder: str, records: int) -> dict[str, float]:
    jars = output(folder, KAFKA, "--classpath", "kafka-streams").strip()
    java = ["java", "-Xmx4g", "-XX:+UseParallelGC", "-Dorg.slf4j.simpleLogger.defaultLogLevel=error", "-cp", jars]
    views = [*java, Path(__file__).resolve().with_name("Views.java"), SERVERS, records]
    output(folder, *views, "load")
    times = {}
    for label, store in (("Kafka Streams, RocksDB", "rocksDB"), ("Kafka Streams, in memory", "in_memory")):
        times[label] = float(output(folder, *views, "streams", store))
    Path(folder, "job.sql").write_text(JOB)
    started = time.perf_counter()
    output(folder, os.environ["TIDEGATE"], "run", "job.sql", "--state", "state", "--until", "end", "--workers", 2)
    times["Tidegate"] = time.perf_counter() - started
    for topic in ("rocksDB", "in_memory", "tidegate"):
        output(folder, *views, "check", topic)
    return times


def main() -> None:
    records = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000_000
    if is_listening():
        sys.exit(f"port {PORT} is in use; stop what listens there")
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen([KAFKA, folder, str(PORT)]) as broker:
        try:
            while not is_listening():
                if broker.poll() is not None:
                    sys.exit("the broker did not start")
                time.sleep(0.2)
            times = measure(folder, records)
        finally:
            broker.kill()
    print("| Engine | Seconds | Million records a second | Times Tidegate's time |\n| --- | --- | --- | --- |")
    for label, seconds in times.items():
        print(f"| {label} | {seconds:.1f} | {records / seconds / 1e6:.2f} | {seconds / times['Tidegate']:.1f} |")


if __name__ == "__main__":
    main()
