import doctest
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tidegate

PROJECT = Path(__file__).parents[2]
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
}


@pytest.mark.parametrize("code", EXAMPLES.values(), ids=EXAMPLES)
def test_an_example_of_the_manual_runs(tmp_path, code):
    (tmp_path / "example.py").write_text(code)
    runner = ["-m", "pytest"] if "def test_" in code else []
    subprocess.run([sys.executable, *runner, "example.py"], cwd=tmp_path, check=True)


def test_the_packages_own_example_runs():
    failed, attempted = doctest.testmod(tidegate)
    assert attempted > failed == 0


def test_the_stub_fits_the_compiled_part(tmp_path):
    subprocess.run([sys.executable, "-m", "mypy.stubtest", "tidegate._native"], cwd=tmp_path, check=True)
