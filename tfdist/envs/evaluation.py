"""Plays episodes for their returns, and says how an evaluation goes on after its simulator has crashed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfdist.envs.pool import EnvPool
from tfdist.envs.sampler import Behaviour, Sample, Sampler
from tfdist.experience import Episode


class Part(NamedTuple):
    """Some of an evaluation's episodes."""

    episodes: int
    seed: tuple[int, ...]
    first_env: int


class EvaluationProgress:
    """A plain state machine.

    After a crash, the rest is played one episode at a time, so that a flaky simulator gets through. It also takes
    new seeds, since an old one may have been the cause.
    """

    def __init__(self, episodes: int, seed: Sequence[int], first_env: int = 0) -> None:
        self._wanted, self._seed, self._first_env = episodes, tuple(seed), first_env
        self.episodes: list[Episode] = []
        self.capped_episodes = self.crashes_in_a_row = self._crashes = 0

    @property
    def is_done(self) -> bool:
        return len(self.episodes) >= self._wanted

    def next_part(self) -> Part:
        played = len(self.episodes)
        count = 1 if self._crashes else self._wanted - played
        return Part(count, (*self._seed, self._crashes, played), self._first_env + played)

    def add(self, episodes: Sequence[Episode], capped_episodes: int) -> None:
        self.episodes += episodes
        self.capped_episodes += capped_episodes
        self.crashes_in_a_row = 0

    def note_crash(self) -> None:
        self._crashes += 1
        self.crashes_in_a_row += 1


def episode_seeds(seed: Sequence[int], count: int) -> list[int]:
    return np.random.default_rng(seed).integers(2**31, size=count).tolist()


def play(
    pool: EnvPool,
    behaviour: Behaviour,
    count: int,
    seed: Sequence[int],
    *,
    on_step: Callable[[int], None] = lambda steps: None,
    share: tuple[int, int] = (0, 1),
    first_env: int = 0,
    **options: Any,
) -> Sample:
    """Plays exactly `count` episodes for their returns. Each has its own seed, so the pool's size does not matter.

    The envs take turns, from `first_env` on. With a `share` of (i, n), it plays only every n-th episode, from the i-th.
    """
    seeds = episode_seeds(seed, count)[share[0] :: share[1]]
    sampler = Sampler(pool, behaviour, [np.random.default_rng(seed).spawn(share[1])[share[0]]], on_step)
    return join_rounds(sampler.rounds(seeds, first_env, **options))


def join_rounds(rounds: Iterable[Sample]) -> Sample:
    total = Sample()
    for sample in rounds:
        total.episodes += sample.episodes
        total.capped_episodes += sample.capped_episodes
        total.env_restarts += sample.env_restarts
    return total


def join_shares(shares: Sequence[Sample]) -> Sample:
    """What one call of `play` would have returned."""
    count = sum(len(share.episodes) for share in shares)
    return Sample(
        episodes=[shares[i % len(shares)].episodes[i // len(shares)] for i in range(count)],
        capped_episodes=sum(share.capped_episodes for share in shares),
        env_restarts=[text for share in shares for text in share.env_restarts],
    )
