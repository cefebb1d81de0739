"""Waits for changes, on a thread or in an event loop."""

import contextlib
import datetime
import math
import threading
import time
from collections.abc import Callable, Iterator

from tidegate import _native
from tidegate._rows import Changes
from tidegate._values import duration

_SIGNAL_SECONDS = 0.05


class _Waiters:
    """The engine holds this, so it must not lead back to the subscription, which could then never be collected."""

    def __init__(self) -> None:
        self._wakers: set[Callable[[], object]] = set()

    @contextlib.contextmanager
    def including(self, wake: Callable[[], object]) -> Iterator[None]:
        self._wakers.add(wake)
        try:
            yield
        finally:
            self._wakers.discard(wake)

    def __call__(self) -> None:
        for wake in self._wakers.copy():
            # Its event loop may have closed.
            with contextlib.suppress(RuntimeError):
                wake()


class Subscription:
    """The changes of a table or a view, for `for` or `async for`. It holds no flow back, however slowly it is read.

    It ends when it or its engine is closed. A wait that is interrupted or cancelled loses nothing.
    """

    def __init__(self, engine: object, native: _native.Subscription) -> None:
        self._engine, self._native, self._waiters = engine, native, _Waiters()

    def next(self, timeout: float | datetime.timedelta | None = None) -> Changes | None:
        """The next changes, or `None` once it has ended. Raises `TimeoutError` if none come in `timeout` seconds."""
        deadline = math.inf if timeout is None else time.monotonic() + duration("timeout", timeout).total_seconds()
        woken = threading.Event()
        with self._waiters.including(woken.set):
            while not (polled := self._native.poll(self._waiters))[0]:
                # A signal that comes just before a wait begins is seen only when that ends.
                while not woken.wait(min(deadline - time.monotonic(), _SIGNAL_SECONDS)):
                    if time.monotonic() >= deadline:
                        raise TimeoutError("no changes came")
                woken.clear()
        return polled[1] and Changes(polled[1])

    def close(self) -> None:
        """Ends it, also for a thread or a task that is waiting."""
        self._native.close()
        self._waiters()

    def __iter__(self) -> "Subscription":
        return self

    def __next__(self) -> Changes:
        if (changes := self.next()) is None:
            raise StopIteration
        return changes

    def __aiter__(self) -> "Subscription":
        return self

    async def __anext__(self) -> Changes:
        # It is slow to import, and whoever gets here has it already.
        import asyncio

        # Other tasks get a turn, even while changes are always ready.
        await asyncio.sleep(0)
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        with self._waiters.including(lambda: loop.call_soon_threadsafe(woken.set)):
            while not (polled := self._native.poll(self._waiters))[0]:
                await woken.wait()
                woken.clear()
        if polled[1] is None:
            raise StopAsyncIteration
        return Changes(polled[1])

    def __enter__(self) -> "Subscription":  # noqa: PYI034 (Self needs Python 3.11)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
