"""Times two jobs on the Python package and on its peers: compare.py ENVIRONMENTS WHEEL [ROWS]

Each engine is installed in an environment of its own, under the folder ENVIRONMENTS.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

JOBS, RUNS, SLOW_SECONDS, MOST_SECONDS = ["window", "join"], 3, 20, 90
PEERS = {
    "laminardb": ["laminardb==0.17.0", "pyarrow"],
    # It imports a name that later releases of OpenTelemetry lack.
    "pathway": ["pathway==0.33.0", "opentelemetry-sdk<1.40"],
    "bytewax": ["bytewax==0.21.1"],
}
LABELS = {
    "tidegate": "Tidegate, Arrow batches",
    "tidegate_files": "Tidegate, CSV files",
    "laminardb": "LaminarDB 0.17, Arrow batches",
    "pathway": "Pathway 0.33, CSV files",
    "bytewax": "Bytewax 0.21, tuples",
}


def installed(environment: Path, packages: list[str]) -> Path:
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    pip = [str(environment / "bin/pip"), "--quiet", "--disable-pip-version-check"]
    # A wheel that was built anew has the same version.
    subprocess.run([*pip, "uninstall", "--quiet", "--yes", "tidegate"], check=True)
    subprocess.run([*pip, "install", *packages], check=True)
    return environment / "bin/python"


def measured(python: Path, script: str, job: str, rows: int) -> list[str]:
    """The median seconds of some runs, or of one that is slow, and the size of what it stored."""

    def failed(how: str) -> list[str]:
        return [how, ""] if script in PEERS else sys.exit(f"{LABELS[script]}, {job}: {how}")

    times = list[float]()
    while len(times) < RUNS and sum(times) < SLOW_SECONDS:
        with tempfile.TemporaryDirectory() as folder:
            command = [str(python), str(Path(__file__).with_name(f"with_{script}.py")), job, str(rows), folder]
            try:
                ended = subprocess.run(command, capture_output=True, text=True, check=False, timeout=MOST_SECONDS)
            except subprocess.TimeoutExpired:
                return failed(f"Stopped after {MOST_SECONDS}")
        if ended.returncode:
            sys.exit(ended.stderr)
        run = json.loads(ended.stdout.splitlines()[-1])
        if run["found"] != run["wanted"]:
            return failed(f"A wrong answer, of {run['found'][0]:,} rows for {run['wanted'][0]:,}")
        times.append(run["seconds"])
    return [f"{statistics.median(times):.2f}", f"{run['stored_bytes'] / 2**20:.3f}"]


def main() -> None:
    environments, wheel, rows = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]) if sys.argv[3:] else 2_000_000
    own = installed(environments / "tidegate", [wheel, "pyarrow"])
    peers = {peer: installed(environments / peer, packages) for peer, packages in PEERS.items()}
    print("| Engine | Window, s | Stored, MiB | Join, s | Stored, MiB |\n" + "| --- " * 5 + "|")
    for script, python in {"tidegate": own, "tidegate_files": own, **peers}.items():
        cells = [cell for job in JOBS for cell in measured(python, script, job, rows)]
        print("|", " | ".join([LABELS[script], *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
