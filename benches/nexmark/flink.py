"""Times a job on Apache Flink, in one process. It needs a JDK, and the jars of the package apache-flink-libraries."""

import subprocess
import sysconfig
from pathlib import Path

JARS = Path(sysconfig.get_path("purelib"), "pyflink", "lib")
# The Nexmark project's tuning for Flink, with checkpoints that fall inside a short run.
SETTINGS = {
    "pipeline.object-reuse": "true",
    "execution.checkpointing.interval": "10s",
    "execution.checkpointing.incremental": "true",
    "table.exec.mini-batch.enabled": "true",
    "table.exec.mini-batch.allow-latency": "2s",
    "table.exec.mini-batch.size": "50000",
    "table.optimizer.distinct-agg.split.enabled": "true",
    "taskmanager.memory.managed.size": "3g",
    "restart-strategy.type": "none",
}
# It refuses OVER on updating input, and its file connector has no lookups.
REFUSES = ("q6", "q13")


def seconds(folder: Path, backend: str, workers: int, timeout: float) -> float:
    """Runs the job.sql in `folder`. The start of the JVM and the planning are left out."""
    own = {
        "parallelism.default": workers,
        "state.backend.type": backend,
        "execution.checkpointing.dir": folder.as_uri(),
    }
    (folder / "flink.properties").write_text("".join(f"{name}={value}\n" for name, value in (SETTINGS | own).items()))
    java = ["java", "-Xmx8g", "-XX:+UseParallelGC", "--add-opens=java.base/java.util=ALL-UNNAMED", "-cp", f"{JARS}/*"]
    command = [*java, str(Path(__file__).with_name("TimeJob.java"))]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True, timeout=timeout)
    return float(done.stdout.splitlines()[-1])
