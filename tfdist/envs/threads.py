"""Where a worker's envs live: in its main thread, or each in a thread of its own from making to closing."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from typing import TypeVar

from tfdist.envs.watchdog import Watchdog

T = TypeVar("T")

_LOOK_SECONDS = 0.2
_CLOSING_SECONDS = 1.5


class MainThread:
    def __init__(self, watchdog: Watchdog) -> None:
        self.watchdogs = [watchdog]

    def run(self, calls: Sequence[Callable[[], T]]) -> list[T]:
        return [call() for call in calls]

    def close(self, calls: Sequence[Callable[[], None]]) -> None:
        self.run(calls)


class _Timer(Watchdog):
    """A process has one real watchdog, so a thread only notes when it went into its env."""

    since: float | None = None

    def pet(self) -> None:
        self.since = time.monotonic()

    def rest(self) -> None:
        self.since = None


class EnvThreads:
    def __init__(self, count: int, watchdog: Watchdog, seconds: float) -> None:
        self._watchdog, self._seconds = watchdog, seconds
        self._threads = [ThreadPoolExecutor(1, "tfdist-env") for _ in range(count)]
        self.watchdogs = [_Timer() for _ in range(count)]

    def run(self, calls: Sequence[Callable[[], T]]) -> list[T]:
        """Runs each call in its thread. The first error is raised at once, and the other calls go on."""
        return self._watch(self._submit(calls))

    def _submit(self, calls: Sequence[Callable[[], T]]) -> list[Future[T]]:
        self._watchdog.pet()  # first, since an env may take the GIL at once and keep it
        return [thread.submit(call) for thread, call in zip(self._threads, calls, strict=True)]

    def _watch(self, futures: Sequence[Future[T]]) -> list[T]:
        try:
            while True:
                self._watchdog.pet()  # so it fires by itself if an env keeps the GIL
                done, going = wait(futures, min(_LOOK_SECONDS, self._seconds / 10), FIRST_EXCEPTION)
                for future in done:
                    future.result()
                if not going:
                    return [future.result() for future in futures]
                now = time.monotonic()
                if any(now - (timer.since or now) > self._seconds for timer in self.watchdogs):
                    self._watchdog.fire()
        finally:
            self._watchdog.rest()

    def close(self, calls: Sequence[Callable[[], None]]) -> None:
        """Runs a last call in each thread; or here, if it is deep in a step, since a licence must not leak."""
        futures = self._submit(calls)
        wait(futures, _CLOSING_SECONDS)
        for future, call in zip(futures, calls, strict=True):
            if future.cancel():
                call()
        self._watch([future for future in futures if not future.cancelled()])
        for thread in self._threads:
            thread.shutdown(wait=False)
