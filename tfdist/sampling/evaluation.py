"""Gathers the episodes of an evaluation, also across crashes of its simulator, and computes their scores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, pstdev, stdev
from typing import Any

import numpy as np

from tfdist.core.chunk import Chunk
from tfdist.core.events import Episode, Match
from tfdist.envs.info import first_few, means_by_key
from tfdist.sampling.sampler import EpisodeRequest


@dataclass(frozen=True)
class Played:
    """The episodes that one policy has played in an evaluation, from which its scores are computed."""

    episodes: Sequence[Episode]
    capped_episodes: int = 0
    crashed_episodes: int = 0
    """The number of further episodes that have no return because their simulator died."""

    @classmethod
    def of(cls, chunk: Chunk) -> Played:
        return cls(chunk.episodes, int(chunk.sums.total("capped_episodes")), int(chunk.sums.total("crashed_episodes")))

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

    def scores(self) -> dict[str, Any]:
        """Returns the statistics of these episodes, such as the mean return, as the fields of an `Evaluation`."""
        episodes = self.episodes
        info = first_few(means_by_key([episode.info for episode in episodes]))
        matches = [episode.match for episode in episodes if episode.match]
        for word, field in (("as", "side"), ("against", "opponent")):
            names = sorted({getattr(match, field) for match in matches})
            for name in names if len(names) > 1 else ():
                rates = _rates([match for match in matches if getattr(match, field) == name])
                info |= {f"{key}/{word}/{name}": rate for key, rate in rates.items()}
        if "is_success" in info:
            info["is_success"] *= len(episodes) / (len(episodes) + self.crashed_episodes)
        return {
            "episodes": len(episodes),
            "mean_return": self.mean_return,
            "std_return": pstdev(self.returns),
            "standard_error": standard_error(self.returns),
            "mean_length": self.mean_length,
            "capped_episodes": self.capped_episodes,
            "crashed_episodes": self.crashed_episodes,
            "returns": self.returns,
            "info": info,
            "success_rate": info.get("is_success"),
            "policy_returns": means_by_key([episode.policy_returns for episode in episodes]),
            **_rates(matches),
        }


def _rates(matches: Sequence[Match]) -> dict[str, float]:
    outcomes = {"win_rate": 1, "draw_rate": 0, "loss_rate": -1} if matches else {}
    return {name: fmean(match.outcome == outcome for match in matches) for name, outcome in outcomes.items()}


def standard_error(values: Sequence[float]) -> float | None:
    """Returns the standard error of the mean of `values`, or None if there is only one."""
    return stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


class EvaluationProgress:
    """Tracks which episodes of an evaluation are still to be played, and counts the crashes of the evaluator.

    After a crash, the remaining episodes are played one at a time, so that a flaky simulator gets through. An episode
    that crashes even then is played again with another seed, since its seed may have caused the crash.
    """

    def __init__(self, request: EpisodeRequest) -> None:
        self.played = Played(())
        self.crashes_in_a_row = 0
        self._request = request
        self._plays_singly = request.episodes == 1
        self._replacements = 0  # of the next episode

    @property
    def is_done(self) -> bool:
        return len(self.played.episodes) >= self._request.episodes

    def next_request(self) -> EpisodeRequest:
        """Returns the request for the episodes to play next."""
        whole = self._request
        done = len(self.played.episodes)
        rest = replace(
            whole, episodes=1 if self._plays_singly else whole.episodes - done, first_env=whole.first_env + done
        )
        if self._replacements:
            return replace(rest, seed=(*whole.seed, self._replacements, whole.skipped + done), skipped=0)
        return replace(rest, seed=(*whole.seed, 0, 0), skipped=whole.skipped + done)

    def add(self, played: Played) -> None:
        self.played += played
        self.crashes_in_a_row = 0
        self._replacements = 0

    def note_crash(self) -> None:
        self.played += Played((), crashed_episodes=1)
        self.crashes_in_a_row += 1
        self._replacements += self._plays_singly
        self._plays_singly = True


def join_shares(shares: Sequence[Sequence[Chunk]]) -> Chunk:
    """Merges the results of threads that each played part of an evaluation, with episodes in the requested order."""
    by_share = [[episode for chunk in share for episode in chunk.episodes] for share in shares]
    count = sum(map(len, by_share))
    joined = Chunk(episodes=[by_share[i % len(shares)][i // len(shares)] for i in range(count)])
    for chunk in (chunk for share in shares for chunk in share):
        joined.version = chunk.version
        joined.steps += chunk.steps
        joined.env_restarts += chunk.env_restarts
        for name in ("capped_episodes", "crashed_episodes"):
            joined.sums.add(name, chunk.sums.total(name))
    return joined


def lower_bound(values: Sequence[float], risk: float) -> float:
    """Returns a lower confidence bound for the mean of `values`, at level `1 - risk`. One value gives -inf."""
    error = standard_error(values)
    return -math.inf if error is None else fmean(values) - _t_quantile(1 - risk, len(values) - 1) * error


def upper_bound(values: Sequence[float], risk: float) -> float:
    return -lower_bound([-value for value in values], risk)


def _t_quantile(level: float, freedom: int) -> float:
    """Returns the quantile at `level` of Student's t distribution with `freedom` degrees of freedom.

    It integrates over x, where t = sqrt(freedom) tan(x), since the density of x is a power of cos(x).
    """
    edges = np.linspace(0, math.pi / 2, 20_001)
    masses = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(2 * level - 1, masses / masses[-1], edges[1:]))
