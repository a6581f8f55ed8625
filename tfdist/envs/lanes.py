"""All the envs of one process, as lanes: one pool of them all, or with `env_threads` a pool for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from tfdist.envs.factories import EnvFactory
from tfdist.envs.made_envs import MadeEnvs
from tfdist.envs.multiagent.pool import GamePool
from tfdist.envs.pool import EnvState, Pool, refuse_unlike
from tfdist.envs.serial import FoundGame, SerialPool
from tfdist.envs.threads import EnvThreads, MainThread
from tfdist.envs.vector import VectorPool
from tfdist.envs.watchdog import ProcessWatchdog, Watchdog

T = TypeVar("T")


def open_pool(
    factory: EnvFactory,
    env_indices: Sequence[int],
    seeds: Sequence[int],
    watchdog: Watchdog,
    offset: int = 0,
    state: EnvState | None = None,
) -> Pool:
    """Makes and resets the envs. An env's index less `offset` is its position in a list of envs."""
    if factory.vector:
        return _opened(VectorPool(factory, env_indices, watchdog), seeds, state)
    try:
        return _opened(SerialPool(factory, env_indices, watchdog, offset), seeds, state)
    except FoundGame as found:
        first = found.game
    return _opened(GamePool(factory, env_indices, watchdog, offset, first), seeds, state)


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


class EnvLanes:
    def __init__(
        self, factory: EnvFactory, env_indices: Sequence[int], offset: int, threads: bool, watchdog: ProcessWatchdog
    ) -> None:
        self._factory, self._env_indices, self._offset = factory, env_indices, offset
        count = len(env_indices)
        self.parts = [slice(env, env + 1) for env in range(count)] if threads else [slice(0, count)]
        """Which of the envs each lane has."""
        self._threads = EnvThreads(count, watchdog) if threads else MainThread(watchdog)
        self._pools: list[Pool | None] = [None] * len(self.parts)

    def open(self, seeds: Sequence[int], state: EnvState) -> list[Pool]:
        """Makes the envs, or resets those that are made already."""
        pools = self.run([partial(self._open_pool, lane, seeds[part], state) for lane, part in enumerate(self.parts)])
        for pool in pools:
            refuse_unlike(pools[0].spaces, pool.spaces)
        return pools

    def _open_pool(self, lane: int, seeds: Sequence[int], state: EnvState) -> Pool:
        if pool := self._pools[lane]:
            pool.set_state(range(pool.size), state)
            pool.reset(range(len(seeds)), seeds, [None] * len(seeds))
            pool.watchdog.disarm()
            return pool
        part, watchdog = self.parts[lane], self._threads.watchdogs[lane]
        pool = open_pool(self._factory, self._env_indices[part], seeds, watchdog, self._offset, state)
        self._pools[lane] = pool
        return pool

    def has_attributes_beyond(self, state: EnvState) -> bool:
        """Whether `set_env` has changed something that `state` does not cover. Only a new env undoes that."""
        return any(pool.set_names - state.keys() for pool in self._pools if pool)

    @property
    def may_remember(self) -> bool:
        """Whether a reset with a seed may leave something of an earlier run, such as a wrapper's statistics."""
        has_own_state = bool(self._factory.wrappers or self._factory.vector)
        return has_own_state or any(isinstance(pool, MadeEnvs) and pool.keeps_statistics for pool in self._pools)

    def run(self, calls: Sequence[Callable[[], T]]) -> list[T]:
        """Runs one call in each lane's thread."""
        return self._threads.run(calls)

    def close(self) -> None:
        pools, self._pools = self._pools, [None] * len(self.parts)
        self._threads.close(pools)
