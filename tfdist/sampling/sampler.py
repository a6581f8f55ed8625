"""The interface of a sampler, which runs policies in a pool of envs, and the parts that both samplers share."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from tfdist.core.chunk import Allocate, Chunk
from tfdist.core.errors import TfdistError
from tfdist.core.snapshot import Snapshot
from tfdist.envs.pool import Pool, ResetOptions

EPISODE_CAP = 10_000
"""The step at which a whole episode is cut off, unless the env's episodes are known to be longer."""

_ROOM_FOR_LONGER_EPISODES = 4

OnStep = Callable[[int], None]
"""A function that a sampler calls after each step, with the number of envs that took the step."""


class SamplingOptions(NamedTuple):
    """The settings that change how a sampler collects steps for training."""

    noise_correlation: float = 0.0
    """The correlation between the Gaussian exploration noise of one step and that of the next."""
    hindsight_steps: int = 0
    """The number of consecutive steps that share one new goal in hindsight replay. 0 turns hindsight replay off."""
    reset_options: Sequence[ResetOptions] = ()
    """The options for each env's reset, when whole episodes are sampled."""
    opponents: Sequence[Snapshot] = ()
    """The past versions of the policy that self-play trains against."""
    past_share: float = 0.0
    """The fraction of self-play episodes that are played against a past version of the policy."""
    allocate: Allocate = np.empty
    """Makes the arrays for a chunk's frames. The sampler must not keep them, since their memory may be used again."""


@dataclass(frozen=True, kw_only=True)
class EpisodeRequest:
    """A request to play evaluation episodes with one version of the policy. The same seed gives the same episodes."""

    snapshot: Snapshot
    deterministic: bool
    episodes: int
    seed: tuple[int, ...]
    skipped: int = 0
    """The number of episodes to skip in the sequence that `seed` gives, because they have been played already."""
    first_env: int = 0
    """The index of the env that plays the first episode. Later episodes go to the following envs in turn."""
    max_steps: int | None = None
    longest_episode: int = 0
    """The length of the longest training episode so far, which sets the step limit if `max_steps` is None."""
    rivals: tuple[Snapshot, ...] = ()
    """Other versions of this run's policy to play against, in place of the configured evaluation opponents."""
    is_baseline: bool = False
    """True if the run's baseline acts in place of the policies that learn."""

    @property
    def episode_seeds(self) -> list[int]:
        return (
            np.random.default_rng(self.seed).integers(2**31, size=self.skipped + self.episodes)[self.skipped :].tolist()
        )

    def singly(self) -> list[EpisodeRequest]:
        """Returns one request for each episode, with the seed and the env that the episode has in this request."""
        return [
            replace(self, episodes=1, skipped=self.skipped + position, first_env=self.first_env + position)
            for position in range(self.episodes)
        ]


class Share(NamedTuple):
    """One thread's part of an evaluation: every `stride`-th episode, starting with episode `first`."""

    first: int = 0
    stride: int = 1


class Sampler(Protocol):
    """The interface for running policies in a group of envs, to collect training steps or evaluation episodes."""

    def load(self, snapshot: Snapshot) -> None:
        """Makes the policies act with the weights of `snapshot`."""

    def sample(self, envs: Sequence[int], steps: int | None, options: SamplingOptions) -> Chunk:
        """Collects `steps` steps from each of `envs`, or one whole episode from each if `steps` is None.

        `envs` are indices into the pool, in ascending order.
        """

    def play(self, request: EpisodeRequest, share: Share) -> Iterator[Chunk]:
        """Plays evaluation episodes, and records no steps. Yields the results each time every env has played one."""


def episode_cap(pool: Pool, longest_episode: int = 0) -> int:
    """Returns the most steps that an episode may take, given the length of the `longest_episode` in training so far."""
    return max(EPISODE_CAP, pool.time_limit, _ROOM_FOR_LONGER_EPISODES * longest_episode)


def seed_globals(generator: np.random.Generator) -> None:
    """Seeds Python's and NumPy's global generators. Many envs draw from them, and forks would otherwise draw alike."""
    random.seed(int(generator.integers(2**63)))
    np.random.seed(generator.integers(2**32))


def episodes_in_turns(request: EpisodeRequest, share: Share, envs: int) -> Iterator[list[tuple[int, int]]]:
    """Yields one thread's `share` of an evaluation's episodes, as lists of up to `envs` pairs of (position, seed).

    Before each list, it seeds Python's and NumPy's global generators.
    """
    episodes = list(enumerate(request.episode_seeds[share.first :: share.stride]))
    for start in range(0, len(episodes), envs):
        seed_globals(np.random.default_rng([episodes[start][1], 2]))
        yield episodes[start : start + envs]


def require_finite(log_probs: list[float], name_of: Callable[[int], str]) -> None:
    """Raises `TfdistError` if any of `log_probs` is NaN or infinite. `name_of(row)` names the env or agent at fault."""
    if not math.isfinite(sum(log_probs)):
        raise TfdistError(
            f"the policy's output for {name_of(int(np.argmin(np.isfinite(log_probs))))} is NaN or infinite, though its "
            "observation and weights are not. Scale the observations down, or check the model for a division or "
            "logarithm."
        )


class Meter:
    """Adds up a sampler's time in envs and in the policy, and attaches that and the envs' metrics to each result."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.env_seconds = 0.0
        self.acting_seconds = 0.0

    def finish(self, chunk: Chunk) -> Chunk:
        pool = self._pool
        pool.watchdog.disarm()
        chunk.sums.add("seconds/envs", self.env_seconds)
        chunk.sums.add("seconds/acting", self.acting_seconds)
        for key, (total, count) in pool.info.drain().items():
            chunk.sums.add(f"info/{key}", total, count)
        chunk.env_restarts = pool.restarts
        pool.restarts = []
        self.env_seconds = 0.0
        self.acting_seconds = 0.0
        return chunk
