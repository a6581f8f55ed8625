"""The acting loop: runs a policy in a pool of envs, for unrolls or for whole episodes."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import numpy as np

from tfdist.envs.factories import EnvFactory
from tfdist.envs.pool import EnvPool, Row
from tfdist.envs.serial import SerialPool
from tfdist.envs.unrolls import PER_STEP, Unrolls
from tfdist.envs.vector import VectorPool
from tfdist.envs.watchdog import Watchdog
from tfdist.errors import TfdistError
from tfdist.experience import Episode

EPISODE_CAP = 10_000
"""Where a whole episode is cut off, unless the env has a longer time limit or the caller names one."""


class Decisions(NamedTuple):
    """What a policy chose for a batch of frames."""

    actions: Sequence[np.ndarray]
    env_actions: Sequence[np.ndarray]
    log_probs: np.ndarray
    state: np.ndarray | None


class Behaviour(Protocol):
    """A policy, as the acting loop sees it."""

    version: int
    state_size: int

    def noise(self, generator: np.random.Generator | None, steps: int) -> np.ndarray:
        """All the randomness that `act` uses, `[steps, envs, ...]`. With no generator, it acts greedily."""

    def act(self, frame: Sequence[np.ndarray], state: np.ndarray | None, noise: np.ndarray) -> Decisions: ...


@dataclass
class Sample:
    """The result of one pass over a worker's envs."""

    unrolls: list[Unrolls] = field(default_factory=list)
    episodes: list[Episode] = field(default_factory=list)
    capped_episodes: int = 0
    info: dict[str, tuple[float, int]] = field(default_factory=dict)
    env_seconds: float = 0.0
    acting_seconds: float = 0.0
    waiting_seconds: float = 0.0


def play(
    pool: EnvPool,
    behaviour: Behaviour,
    count: int,
    seed: Sequence[int],
    *,
    on_step: Callable[[int], None] = lambda steps: None,
    share: tuple[int, int] = (0, 1),
    **options: Any,
) -> Sample:
    """Plays exactly `count` episodes for their returns. Each has its own seed, so the pool's size does not matter.

    With a `share` of (i, n), it plays only every n-th of them, from the i-th.
    """
    generator, total = np.random.default_rng(seed), Sample()
    seeds = generator.integers(2**31, size=count).tolist()[share[0] :: share[1]]
    sampler = Sampler(pool, behaviour, generator.spawn(share[1])[share[0]], on_step)
    for sample in sampler.rounds(seeds, **options):
        total.episodes += sample.episodes
        total.capped_episodes += sample.capped_episodes
    return total


def join_shares(shares: Sequence[Sample]) -> Sample:
    """What one call of `play` would have returned."""
    count = sum(len(share.episodes) for share in shares)
    episodes = [shares[i % len(shares)].episodes[i // len(shares)] for i in range(count)]
    return Sample(episodes=episodes, capped_episodes=sum(share.capped_episodes for share in shares))


def seed_globals(generator: np.random.Generator) -> None:
    """Many envs draw from the global generators, which every fork would otherwise share."""
    random.seed(int(generator.integers(2**63)))
    np.random.seed(generator.integers(2**32))


def open_pool(
    factory: EnvFactory, env_indices: Sequence[int], seeds: Sequence[int], watchdog: Watchdog, first: int = 0
) -> EnvPool:
    """Makes and resets the envs. `first` is the position of the first of them in a list of envs."""
    try:
        if factory.vector:
            return VectorPool(factory, env_indices, seeds, watchdog)
        return SerialPool(factory, env_indices, seeds, watchdog, first)
    finally:
        watchdog.rest()


class Sampler:
    def __init__(
        self,
        pool: EnvPool,
        behaviour: Behaviour,
        generator: np.random.Generator,
        on_step: Callable[[int], None] = lambda steps: None,
    ) -> None:
        """`on_step` is told how many envs have just moved."""
        self._pool, self._behaviour, self._generator, self._on_step = pool, behaviour, generator, on_step
        self._state = np.zeros((pool.size, behaviour.state_size), np.float32) if behaviour.state_size else None
        self._returns = np.zeros(pool.size)
        self._lengths = np.zeros(pool.size, np.int64)
        self._spent: set[int] = set()  # envs that have played a whole episode, and await a reset

    def unrolls(self, envs: Sequence[int], steps: int) -> Sample:
        """Continues each of `envs`, which must rise, for `steps` steps."""
        pool, behaviour, sample = self._pool, self._behaviour, Sample()
        moving = list(range(pool.size)) if pool.steps_together else list(envs)
        if spent := sorted(self._spent.intersection(moving)):
            self._reset(spent, [None] * len(spent), [None] * len(spent))
        # A vector env that resets on the next step spends that step on a filler, so it may need twice the rows.
        most = steps if pool.resetting is None else 2 * steps
        record, state, real = self._blank(most), self._state, np.ones((most, pool.size), bool)
        noise = behaviour.noise(self._generator, most)
        finals: list[list[np.ndarray]] = []
        for t in range(most):
            if pool.resetting is not None:
                real[t] = ~pool.resetting
            row = Row(record.rewards[t], record.terminated[t], record.truncated[t], finals)
            state = self._step(record, t, moving, state, noise[t], row, sample, restart=True)
            if state is not None:
                state[~real[t]] = 0
            if t >= steps - 1 and real[: t + 1].sum(0).min() >= steps:
                break
        real[t + 1 :] = False
        for array, current in zip(record.frames, pool.frame, strict=True):
            array[t + 1] = current
        if self._state is not None and state is not None:
            self._state[moving] = state[moving]
        sample.episodes = [episode for env, episode in self._count_episodes(record, real, moving) if env in envs]
        record = replace(record, finals=self._stack(finals)) if most == steps else record.without_fillers(real, steps)
        sample.unrolls = [record.columns(envs)]
        return self._finish(sample)

    def episodes(
        self,
        envs: Sequence[int],
        *,
        seeds: Sequence[int | None],
        options: Sequence[Any],
        max_steps: int | None = None,
        deterministic: bool = False,
        keep: bool = True,
    ) -> Sample:
        """Resets each of `envs` and plays one episode in it. With `keep`, each becomes an unroll."""
        pool, behaviour, sample = self._pool, self._behaviour, Sample()
        max_steps = max_steps or max(pool.time_limit, EPISODE_CAP)
        self._reset(envs, seeds, options)
        self._spent.update(range(pool.size) if pool.steps_together else envs)
        playing, state = list(envs), self._state
        totals, lengths = np.zeros(pool.size), np.zeros(pool.size, np.int64)
        rows: dict[int, list[Unrolls]] = {env: [] for env in envs}
        while playing:
            record = self._blank(1)
            row = Row(record.rewards[0], record.terminated[0], record.truncated[0])
            noise = behaviour.noise(None if deterministic else self._generator, 1)
            state = self._step(record, 0, playing, state, noise[0], row, sample, restart=False)
            totals[playing] += row.rewards[playing]
            lengths[playing] += 1
            if lengths[playing[0]] >= max_steps:
                capped = [env for env in playing if not (row.terminated[env] or row.truncated[env])]
                row.truncated[capped] = True
                sample.capped_episodes = len(capped)
            for env in playing if keep else ():
                rows[env].append(record)
                if row.terminated[env] or row.truncated[env]:
                    rows[env] = [self._whole_episode(rows[env], env)]
            playing = [env for env in playing if not (row.terminated[env] or row.truncated[env])]
        sample.unrolls = [rows[env][0] for env in envs] if keep else []
        sample.episodes = [Episode(float(totals[env]), int(lengths[env]), pool.env_indices[env]) for env in envs]
        return self._finish(sample)

    def rounds(self, seeds: Sequence[int], first: int = 0, width: int | None = None, **rules: Any) -> Iterator[Sample]:
        """Plays an episode for each seed from the `first` on, `width` at a time. The envs take turns."""
        size = self._pool.size
        for start in range(first, len(seeds), width or size):
            now = seeds[start : start + (width or size)]
            envs = [(start + position) % size for position in range(len(now))]
            yield self.episodes(envs, seeds=now, options=[None] * len(now), keep=False, **rules)

    def _step(
        self,
        record: Unrolls,
        t: int,
        envs: Sequence[int],
        state: np.ndarray | None,
        noise: np.ndarray,
        row: Row,
        sample: Sample,
        restart: bool,
    ) -> np.ndarray | None:
        """Fills row `t` of `record`, and returns the next recurrent state."""
        pool, start = self._pool, time.perf_counter()
        decisions = self._behaviour.act(pool.frame, state, noise)
        if not math.isfinite(sum(decisions.log_probs.tolist())):
            env = pool.env_indices[int(np.argmin(np.isfinite(decisions.log_probs)))]
            raise TfdistError(
                f"the policy's output for env {env} is NaN or infinite, though its observation and weights are not. "
                "Scale the observations down, or check the model for a division or logarithm."
            )
        for array, current in zip(record.frames, pool.frame, strict=True):
            array[t] = current
        for array, action in zip(record.actions, decisions.actions, strict=True):
            array[t] = action
        record.log_probs[t] = decisions.log_probs
        acted = time.perf_counter()
        pool.step(envs, decisions.env_actions, row, restart)
        sample.acting_seconds += acted - start
        sample.env_seconds += time.perf_counter() - acted
        self._on_step(len(envs))
        if decisions.state is not None:
            decisions.state[row.terminated | row.truncated] = 0
        return decisions.state

    def _reset(self, envs: Sequence[int], seeds: Sequence[int | None], options: Sequence[Any]) -> None:
        self._pool.reset(envs, seeds, options)
        self._spent.difference_update(envs)
        self._returns[list(envs)] = self._lengths[list(envs)] = 0
        if self._state is not None:
            self._state[list(envs)] = 0

    def _blank(self, steps: int) -> Unrolls:
        pool, behaviour = self._pool, self._behaviour
        blank = Unrolls.blank(pool.spaces, behaviour.state_size, steps, pool.env_indices, behaviour.version)
        return blank if self._state is None else replace(blank, initial_state=self._state.copy())

    def _stack(self, finals: list[list[np.ndarray]]) -> list[np.ndarray]:
        specs = self._pool.spaces.frame_specs
        return [np.array([final[i] for final in finals]) if finals else spec.zeros(0) for i, spec in enumerate(specs)]

    def _whole_episode(self, rows: list[Unrolls], env: int) -> Unrolls:
        """Joins the single rows of an episode that has just ended, while the pool still shows its last frame."""

        def column(pick: Callable[[Unrolls], np.ndarray], *more: np.ndarray) -> np.ndarray:
            return np.array([*(pick(row)[0, env] for row in rows), *more])[:, None]

        last = [array[env] for array in self._pool.frame]
        return Unrolls(
            frames=[column(lambda row, i=i: row.frames[i], final) for i, final in enumerate(last)],  # type: ignore[misc]
            finals=self._stack([last]),
            actions=[column(lambda row, i=i: row.actions[i]) for i in range(len(rows[0].actions))],  # type: ignore[misc]
            initial_state=None if self._state is None else np.zeros_like(self._state[:1]),
            env_indices=rows[0].env_indices[[env]],
            **{name: column(attrgetter(name)) for name in PER_STEP},
        )

    def _count_episodes(self, record: Unrolls, real: np.ndarray, envs: list[int]) -> list[tuple[int, Episode]]:
        """Advances the running return and length of `envs`, and lists the episodes that ended."""
        totals = self._returns + np.cumsum(record.rewards, axis=0, dtype=np.float64)
        ages = self._lengths + np.cumsum(real, axis=0)
        returns_before, ages_before = np.zeros_like(self._returns), np.zeros_like(self._lengths)
        ended = []
        for t, env in np.argwhere(record.terminated | record.truncated).tolist():
            total, length = float(totals[t, env] - returns_before[env]), int(ages[t, env] - ages_before[env])
            ended.append((env, Episode(total, length, self._pool.env_indices[env])))
            returns_before[env], ages_before[env] = totals[t, env], ages[t, env]
        self._returns[envs] = (totals[-1] - returns_before)[envs]
        self._lengths[envs] = (ages[-1] - ages_before)[envs]
        return ended

    def _finish(self, sample: Sample) -> Sample:
        self._pool.watchdog.rest()
        sample.info = self._pool.drain_info()
        return sample
