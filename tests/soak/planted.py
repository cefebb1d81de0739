"""Plants bugs, one at a time, in a copy of the project, and checks that the quick simulations find each."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
# For each: a file, a text in it, and what takes that text's place.
BUGS = {
    "A lost offset": (
        "src/connector/scan/shared.rs",
        "Some(partition) => checkpoint.put_record(table, &partition_key(id), partition)?,",
        "Some(_) => {}",
    ),
    "A skipped range delete": (
        "actors/src/state/cleaning.rs",
        "floor(vnode) < watermark)",
        "floor(vnode) < watermark && vnode.0 % 2 == 0)",
    ),
    "A stale token": (
        "actors/src/side_input/versions.rs",
        "Token { version: snapshot.version().into(), ..old.token.clone() }",
        "old.token.clone()",
    ),
    "A key that the watermark cache misses": (
        "actors/src/state/cleaning.rs",
        "self.cache.insert(CachedKey::new(vnode, key), ());",
        "if vnode.0 % 8 != 0 { self.cache.insert(CachedKey::new(vnode, key), ()); }",
    ),
    "A barrier that is not aligned": ("actors/src/runtime/align.rs", "(!input.at_barrier).then(", "true.then("),
}


def failing_seeds(copy: Path) -> int:
    command = ["cargo", "test", "--locked", "--test", "all"]
    subprocess.run([*command, "--no-run", "--quiet"], cwd=copy, check=True)
    done = subprocess.run([*command, "in_simulation"], cwd=copy, capture_output=True, text=True, check=False)
    return sum(len(seeds.split(",")) for seeds in re.findall(r"the seeds \[(.*)\] fail", done.stdout))


def plant_each() -> None:
    # At a path that stays, it is built incrementally.
    copy = Path(os.environ["CARGO_TARGET_DIR"], "planted")
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(PROJECT, copy, ignore=shutil.ignore_patterns(".git", "target"), copy_function=shutil.copy)
    assert failing_seeds(copy) == 0, "some fail with no bug planted"
    print("| Bug | Seeds that find it |\n| --- | --- |")
    for name, (file, right, wrong) in BUGS.items():
        source = (PROJECT / file).read_text()
        assert source.count(right) == 1, f"{file} has changed; plant the bug anew"
        (copy / file).write_text(source.replace(right, wrong))
        found = failing_seeds(copy)
        print(f"| {name} | {found} |", flush=True)
        if not found:
            sys.exit("No seed found it.")
        (copy / file).write_text(source)


def main() -> None:
    try:
        plant_each()
    finally:
        # Cargo would take what it built from the copy for the project's own.
        subprocess.run(["cargo", "clean", "-p", "tidegate", "-p", "tidegate-actors"], cwd=PROJECT, check=True)


if __name__ == "__main__":
    main()
