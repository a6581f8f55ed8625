"""Where a worker's envs live: in its main thread, or each in a thread of its own from making to closing."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from typing import TypeVar

from tfdist.envs.pool import Pool
from tfdist.envs.watchdog import ProcessWatchdog, Supervision, Watchdog, close_or_warn

T = TypeVar("T")

_LOOK_SECONDS = 0.2
_STEP_END_SECONDS = 1.5


class MainThread:
    def __init__(self, watchdog: Watchdog) -> None:
        self.watchdogs = [watchdog]

    def run(self, calls: Sequence[Callable[[], T]]) -> list[T]:
        return [call() for call in calls]

    def close(self, pools: Sequence[Pool | None]) -> None:
        for pool in filter(None, pools):
            pool.close()


class _ThreadTimer(Watchdog):
    """A process has one real watchdog, so a thread only notes when it went into its env."""

    since: float | None = None

    def __init__(self, process: Supervision) -> None:
        self._process = process

    def arm(self) -> None:
        self.since = time.monotonic()

    def disarm(self) -> None:
        self.since = None

    def close_env(self, name: str, close: Callable[[], None]) -> None:
        close_or_warn(name, close, self._process)


class EnvThreads:
    def __init__(self, count: int, watchdog: ProcessWatchdog) -> None:
        self._watchdog = watchdog
        self._threads = [ThreadPoolExecutor(1, "tfdist-env", self._begin_thread) for _ in range(count)]
        self.watchdogs = [_ThreadTimer(watchdog.process) for _ in range(count)]

    def _begin_thread(self) -> None:
        self._watchdog.process.note_env_thread()
        asyncio.set_event_loop(asyncio.new_event_loop())  # only the main thread has one by itself

    def run(self, calls: Sequence[Callable[[], T]]) -> list[T]:
        """Runs each call in its thread. The first error is raised at once, and the other calls go on."""
        seconds = self._watchdog.seconds
        self._watchdog.arm()  # first, since an env may take the GIL at once and keep it
        futures = [thread.submit(call) for thread, call in zip(self._threads, calls, strict=True)]
        try:
            while True:
                self._watchdog.arm()  # so it fires by itself if an env keeps the GIL
                done, going = wait(futures, min(_LOOK_SECONDS, seconds / 10), FIRST_EXCEPTION)
                for future in done:
                    future.result()
                if not going:
                    return [future.result() for future in futures]
                now = time.monotonic()
                if any(now - (timer.since or now) > seconds for timer in self.watchdogs):
                    self._watchdog.fire()
        finally:
            self._watchdog.disarm()

    def close(self, pools: Sequence[Pool | None]) -> None:
        """Closes each env in its thread; or in another, if that is deep in a step, since a licence must not leak."""
        pairs = zip(self._threads, pools, strict=True)
        closing: dict[Pool, Future[None]] = {pool: thread.submit(pool.close) for thread, pool in pairs if pool}
        with self._watchdog.closing("an env"):
            wait(closing.values(), _STEP_END_SECONDS)
        spare = ThreadPoolExecutor(len(pools), "tfdist-close")
        for pool, future in closing.items():
            if future.cancel():
                closing[pool] = spare.submit(pool.close)
        with self._watchdog.closing("an env"):
            wait(closing.values(), self._watchdog.close_seconds)
        for pool, future in closing.items():
            if not future.done():
                self._watchdog.process.warn(self._watchdog.cut_off(pool.describe(0)))
        for thread in (*self._threads, spare):
            thread.shutdown(wait=False)
