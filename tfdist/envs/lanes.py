"""Makes a process's envs in groups (pools), and runs them all in the main thread, or each in a thread of its own."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from tfdist.core.errors import Warn
from tfdist.envs.factories import EnvFactory
from tfdist.envs.multiagent.pool import GamePool
from tfdist.envs.pool import EnvState, MadeEnvs, Pool, refuse_unlike
from tfdist.envs.serial import FoundGame, SerialPool
from tfdist.envs.vector import VectorPool
from tfdist.envs.watchdog import ProcessWatchdog, Supervision, Watchdog, close_or_warn

T = TypeVar("T")

_LOOK_SECONDS = 0.2
_STEP_END_SECONDS = 1.5


def open_pool(
    factory: EnvFactory,
    env_indices: Sequence[int],
    seeds: Sequence[int],
    watchdog: Watchdog,
    warn: Warn,
    offset: int = 0,
    state: EnvState | None = None,
) -> Pool:
    """Makes and resets the envs with the indices `env_indices`, and returns them as a `Pool`.

    If the `env` setting is a list, env `i` is made from its entry `i - offset`. `state` holds attributes to set on each
    env.
    """
    if factory.vector:
        return _opened(VectorPool(factory, env_indices, watchdog, warn), seeds, state)
    try:
        return _opened(SerialPool(factory, env_indices, watchdog, warn, offset), seeds, state)
    except FoundGame as found:
        first = found.game
    return _opened(GamePool(factory, env_indices, watchdog, warn, offset, first), seeds, state)


def _opened(pool: Pool, seeds: Sequence[int], state: EnvState | None) -> Pool:
    try:
        pool.set_state(range(pool.size), state or {})
        pool.open(seeds)
    except BaseException:
        pool.close()
        raise
    finally:
        pool.watchdog.disarm()
    return pool


@dataclass(eq=False)
class EnvLanes:
    """Holds and runs all the envs of one process: as one group, or with `has_threads`, each alone in its own thread."""

    factory: EnvFactory
    env_indices: Sequence[int]
    offset: int
    has_threads: bool
    watchdog: ProcessWatchdog
    warn: Warn

    def __post_init__(self) -> None:
        count = len(self.env_indices)
        self.parts = [slice(env, env + 1) for env in range(count)] if self.has_threads else [slice(0, count)]
        """One slice of `env_indices` for each lane, which is a group of envs that one thread steps."""
        self._threads = EnvThreads(count, self.watchdog) if self.has_threads else None
        self._pools: list[Pool | None] = [None] * len(self.parts)

    def open(self, seeds: Sequence[int], state: EnvState) -> list[Pool]:
        """Makes the envs, or resets those that are made already."""
        pools = self.run([partial(self._open_pool, lane, seeds[part], state) for lane, part in enumerate(self.parts)])
        for pool in pools:
            refuse_unlike(pools[0].env_spaces, pool.env_spaces)
        return pools

    def _open_pool(self, lane: int, seeds: Sequence[int], state: EnvState) -> Pool:
        if pool := self._pools[lane]:
            pool.set_state(range(pool.size), state)
            pool.reset(range(len(seeds)), seeds, [None] * len(seeds))
            pool.watchdog.disarm()
            return pool
        watchdog = self._threads.watchdogs[lane] if self._threads else self.watchdog
        pool = open_pool(
            self.factory, self.env_indices[self.parts[lane]], seeds, watchdog, self.warn, self.offset, state
        )
        self._pools[lane] = pool
        return pool

    def has_attributes_beyond(self, state: EnvState) -> bool:
        """Returns True if the user has set an env attribute that is not in `state`. Only new envs would undo that."""
        return any(pool.set_names - state.keys() for pool in self._pools if pool)

    @property
    def may_remember(self) -> bool:
        """True if the envs may keep something of an earlier run after a reset, such as a wrapper's statistics."""
        has_own_state = bool(self.factory.wrappers or self.factory.vector)
        return has_own_state or any(isinstance(pool, MadeEnvs) and pool.keeps_statistics for pool in self._pools)

    def run(self, calls: Sequence[Callable[[], T]]) -> list[T]:
        """Runs one of `calls` for each group of envs, in the thread that owns the group, and returns the results."""
        return self._threads.run(calls) if self._threads else [call() for call in calls]

    def close(self) -> None:
        pools = self._pools
        self._pools = [None] * len(self.parts)
        if self._threads:
            self._threads.close(pools)
        elif pools[0]:
            pools[0].close()


@dataclass
class _ThreadTimer(Watchdog):
    """Records when one thread's current call into its env began, so that the main thread can detect a hang."""

    process: Supervision
    since: float | None = None

    def arm(self) -> None:
        self.since = time.monotonic()

    def disarm(self) -> None:
        self.since = None

    def close_env(self, name: str, close: Callable[[], None]) -> None:
        close_or_warn(name, close, self.process)


class EnvThreads:
    """Gives each env a thread, in which all calls into that env are made and timed."""

    def __init__(self, count: int, watchdog: ProcessWatchdog) -> None:
        self._watchdog = watchdog
        self._threads = [ThreadPoolExecutor(1, "tfdist-env", self._begin_thread) for _ in range(count)]
        self.watchdogs = [_ThreadTimer(watchdog.process) for _ in range(count)]

    def _begin_thread(self) -> None:
        self._watchdog.process.note_env_thread()
        asyncio.set_event_loop(asyncio.new_event_loop())  # only the main thread has one by itself

    def run(self, calls: Sequence[Callable[[], T]]) -> list[T]:
        """Runs `calls[i]` in env i's thread, and returns the results.

        The first error is raised at once, without waiting for the other calls to end.
        """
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
        """Closes each env in its own thread, or in a spare thread if its own is stuck in a step."""
        pairs = zip(self._threads, pools, strict=True)
        closing: dict[Pool, Future[None]] = {pool: thread.submit(pool.close) for thread, pool in pairs if pool}
        with self._watchdog.closing("an env"):
            wait(closing.values(), _STEP_END_SECONDS)
        spare = ThreadPoolExecutor(len(pools), "tfdist-close")
        for pool, future in closing.items():
            if future.cancel():
                closing[pool] = spare.submit(pool.close)  # an env that is left open may hold a licence
        with self._watchdog.closing("an env"):
            wait(closing.values(), self._watchdog.close_seconds)
        for pool, future in closing.items():
            if not future.done():
                self._watchdog.process.warn(self._watchdog.cut_off(pool.describe(0)))
        for thread in (*self._threads, spare):
            thread.shutdown(wait=False)
