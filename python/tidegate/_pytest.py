"""The plugin that pytest finds by its entry point."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from tidegate.testing import TestJob


@pytest.fixture
def tidegate_job() -> Iterator[Callable[..., TestJob]]:
    """Takes the arguments of `tidegate.testing.TestJob`, and starts one that is closed after the test."""
    with contextlib.ExitStack() as jobs:

        def start(script: str, **options: Any) -> TestJob:
            return jobs.enter_context(TestJob(script, **options))

        yield start
