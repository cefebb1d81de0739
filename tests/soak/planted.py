"""Plants bugs, one at a time, in a copy of the project, and checks that the quick simulations find each."""

import os
import re
import shutil
import subprocess
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
# The tests, and how many seeds `make test` gives each.
SIMULATIONS = {"in_simulation_a_random_query": 200, "in_simulation_a_lookup": 60}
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


def build(copy: Path) -> Path:
    command = ["cargo", "test", "--locked", "--test", "all", "--no-run"]
    built = subprocess.run(command, cwd=copy, stderr=subprocess.PIPE, text=True, check=True).stderr
    return Path(re.findall(r"Executable.*\((.*)\)", built)[0])


def passes(tests: Path, name: str, seed: int) -> bool:
    settings = os.environ | {"PROPTEST_RNG_SEED": str(seed), "PROPTEST_CASES": "1"}
    return subprocess.run([tests, name], env=settings, capture_output=True, check=False).returncode == 0


def plant_each() -> None:
    # At a path that stays, it is built incrementally.
    copy = Path(os.environ["CARGO_TARGET_DIR"], "planted")
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(PROJECT, copy, ignore=shutil.ignore_patterns(".git", "target", "*.so"), copy_function=shutil.copy)
    sound = Path(shutil.copy(build(PROJECT), copy / "sound"))
    print("| Bug | The first seed that finds it |\n| --- | --- |")
    for bug, (file, right, wrong) in BUGS.items():
        source = (PROJECT / file).read_text()
        assert source.count(right) == 1, f"{file} has changed; plant the bug anew"
        (copy / file).write_text(source.replace(right, wrong))
        tests = build(copy)
        trials = ((name, seed) for seed in range(1, 201) for name, seeds in SIMULATIONS.items() if seed <= seeds)
        found = next((trial for trial in trials if not passes(tests, *trial)), None)
        assert found, f"no seed finds: {bug}"
        assert passes(sound, *found), f"{found} fails with no bug planted"
        print(f"| {bug} | {found[1]} |", flush=True)
        (copy / file).write_text(source)


def main() -> None:
    try:
        plant_each()
    finally:
        # Cargo would take what it built from the copy for the project's own.
        subprocess.run(["cargo", "clean", "-p", "tidegate", "-p", "tidegate-actors"], cwd=PROJECT, check=True)


if __name__ == "__main__":
    main()
