"""Plays episodes for their returns, and says how an evaluation goes on after its simulator has crashed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np

from tfdist.core.experience import Episode
from tfdist.envs.pool import EnvPool
from tfdist.sampling.sampler import Behaviour, Sample, Sampler


@dataclass(frozen=True)
class Played:
    """The episodes that one policy has played for a score."""

    episodes: Sequence[Episode]
    capped_episodes: int = 0
    crashed_episodes: int = 0
    """How many more were begun, but have no return because their simulator died."""

    def __add__(self, other: Played) -> Played:
        capped = self.capped_episodes + other.capped_episodes
        return Played((*self.episodes, *other.episodes), capped, self.crashed_episodes + other.crashed_episodes)

    @property
    def returns(self) -> tuple[float, ...]:
        return tuple(episode.total_reward for episode in self.episodes)

    @property
    def mean_return(self) -> float:
        return fmean(self.returns)

    @property
    def mean_length(self) -> float:
        return fmean(episode.length for episode in self.episodes)


def standard_error(values: Sequence[float]) -> float | None:
    """Returns the standard error of the mean of `values`, or None if there is only one."""
    return stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


class Part(NamedTuple):
    """Some of an evaluation's episodes."""

    episodes: int
    seed: tuple[int, ...]
    skipped: int
    """How many of the episodes that `seed` gives come before these."""
    first_env: int


class EvaluationProgress:
    """Splits an evaluation into parts, and counts its crashes. It is a plain state machine.

    After a crash, the rest is played one episode at a time, so that a flaky simulator gets through. An episode that
    crashes alone is replaced by one with another seed, since its own may have been the cause.
    """

    def __init__(self, episodes: int, seed: Sequence[int], first_env: int = 0) -> None:
        self._wanted = episodes
        self._seed = tuple(seed)
        self._first_env = first_env
        self._episodes: list[Episode] = []
        self._capped_episodes = 0
        self._crashed_episodes = 0
        self._plays_singly = episodes == 1
        self._replacements = 0  # of the next episode
        self.crashes_in_a_row = 0

    @property
    def is_done(self) -> bool:
        return len(self._episodes) >= self._wanted

    @property
    def played(self) -> Played:
        return Played(tuple(self._episodes), self._capped_episodes, self._crashed_episodes)

    def next_part(self) -> Part:
        done = len(self._episodes)
        count = 1 if self._plays_singly else self._wanted - done
        if self._replacements:
            return Part(count, (*self._seed, self._replacements, done), 0, self._first_env + done)
        return Part(count, (*self._seed, 0, 0), done, self._first_env + done)

    def add(self, played: Played) -> None:
        self._episodes += played.episodes
        self._capped_episodes += played.capped_episodes
        self._crashed_episodes += played.crashed_episodes
        self._replacements = 0
        self.crashes_in_a_row = 0

    def note_crash(self) -> None:
        self._crashed_episodes += 1
        self._replacements += self._plays_singly
        self._plays_singly = True
        self.crashes_in_a_row += 1


def episode_seeds(seed: Sequence[int], count: int, skipped: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(2**31, size=skipped + count)[skipped:].tolist()


def play(
    pool: EnvPool,
    behaviour: Behaviour,
    count: int,
    seed: Sequence[int],
    *,
    on_step: Callable[[int], None] = lambda steps: None,
    share: tuple[int, int] = (0, 1),
    first_env: int = 0,
    skipped: int = 0,
    **options: Any,
) -> Sample:
    """Plays exactly `count` episodes for their returns. Each has its own seed, so the pool's size does not matter.

    The envs take turns, from `first_env` on. With a `share` of (i, n), it plays only every n-th episode, from the i-th.
    """
    seeds = episode_seeds(seed, count, skipped)[share[0] :: share[1]]
    generator = np.random.default_rng([*seed, skipped]).spawn(share[1])[share[0]]
    sampler = Sampler(pool, behaviour, [generator], on_step)
    return join_rounds(sampler.rounds(seeds, first_env, **options))


def join_rounds(rounds: Iterable[Sample]) -> Sample:
    total = Sample()
    for sample in rounds:
        total.episodes += sample.episodes
        total.capped_episodes += sample.capped_episodes
        total.crashed_episodes += sample.crashed_episodes
        total.env_restarts += sample.env_restarts
    return total


def join_shares(shares: Sequence[Sample]) -> Sample:
    """What one call of `play` would have returned."""
    count = sum(len(share.episodes) for share in shares)
    return Sample(
        episodes=[shares[i % len(shares)].episodes[i // len(shares)] for i in range(count)],
        capped_episodes=sum(share.capped_episodes for share in shares),
        crashed_episodes=sum(share.crashed_episodes for share in shares),
        env_restarts=[text for share in shares for text in share.env_restarts],
    )
