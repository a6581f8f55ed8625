"""The acting loop: runs a policy in a pool of envs, for unrolls or for whole episodes."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from tfdist.core.errors import TfdistError
from tfdist.core.experience import Episode, take_columns
from tfdist.envs.info import Info
from tfdist.envs.multiagent.tracks import Track
from tfdist.envs.pool import Ending, EnvPool, Pool, ResetOptions, Row
from tfdist.sampling.hindsight import Relabeller
from tfdist.sampling.recording import Backlog, Decisions, Recording
from tfdist.sampling.unrolls import Unrolls

EPISODE_CAP = 10_000
"""Where a whole episode is cut off, unless the env's episodes are known to be longer, or the caller names a cap."""

_ROOM_FOR_LONGER_EPISODES = 4

_NOISE_STEPS = 16  # drawn at a time, for episodes of unknown length


class Behaviour(Protocol):
    """A policy, as the acting loop sees it."""

    version: int
    state_size: int

    def noise(self, generator: np.random.Generator | None, steps: int, envs: slice = ...) -> np.ndarray:
        """All the randomness that `act` uses, `[steps, envs, ...]`. With no generator, it acts greedily."""

    def focus(self, envs: Sequence[int]) -> None:
        """From now on only these envs are stepped, so `act` may give anything for the others."""

    def act(self, frame: Sequence[np.ndarray], state: np.ndarray | None, noise: np.ndarray) -> Decisions: ...


class SamplingOptions(NamedTuple):
    noise_correlation: float = 0.0
    """Between one step's noise and the next's. The noise must be Gaussian."""
    hindsight_steps: int = 0
    """Above 0, episodes are relabelled, with a new goal for each piece of this many steps."""


@dataclass
class Sample:
    """The result of one pass over a worker's envs."""

    unrolls: list[Unrolls] = field(default_factory=list)
    episodes: list[Episode] = field(default_factory=list)
    capped_episodes: int = 0
    crashed_episodes: int = 0
    """How many whole episodes were begun again, because their env broke down."""
    info: dict[str, tuple[float, int]] = field(default_factory=dict)
    env_seconds: float = 0.0
    acting_seconds: float = 0.0
    waiting_seconds: float = 0.0
    from_backlog: bool = False
    """Whether its unrolls may be of other envs than were asked for, and hold steps of earlier versions."""
    env_restarts: list[str] = field(default_factory=list)
    relabelled: dict[int, Unrolls] = field(default_factory=dict)
    """For hindsight: copies of the episodes that have ended, by the column that they came from."""
    tracks: list[Track] = field(default_factory=list)
    """A game's, in place of `unrolls`."""

    def finished(self, pool: Pool) -> Sample:
        """With what the pool has gathered meanwhile."""
        pool.watchdog.disarm()
        self.info, self.env_restarts, pool.restarts = pool.info.drain(), pool.restarts, []
        return self


def episode_cap(pool: Pool, longest_episode: int = 0) -> int:
    """Returns the step at which a whole episode is cut off. `longest_episode` is the longest that training has seen."""
    return max(EPISODE_CAP, pool.time_limit, _ROOM_FOR_LONGER_EPISODES * longest_episode)


def seed_globals(generator: np.random.Generator) -> None:
    """Many envs draw from the global generators, which every fork would otherwise share."""
    random.seed(int(generator.integers(2**63)))
    np.random.seed(generator.integers(2**32))


@dataclass
class _EpisodeSoFar:
    total_reward: float = 0.0
    length: int = 0
    steps: list[tuple[Any, ...]] = field(default_factory=list)
    """If they are kept: the frame, actions, log-probability, reward and discount of each."""


class Sampler:
    def __init__(
        self,
        pool: EnvPool,
        behaviour: Behaviour,
        generators: Sequence[np.random.Generator],
        on_step: Callable[[int], None] = lambda steps: None,
    ) -> None:
        """There is a generator for each env, or one for them all. `on_step` is told how many envs have just moved."""
        self._pool, self._behaviour, self._generators, self._on_step = pool, behaviour, generators, on_step
        self._state = np.zeros((pool.size, behaviour.state_size), np.float32) if behaviour.state_size else None
        self._returns = np.zeros(pool.size)
        self._lengths = np.zeros(pool.size, np.int64)
        self._spent: set[int] = set()  # envs that have played a whole episode, and await a reset
        self._backlog: Backlog | None = None
        self._last_noise: dict[int, np.ndarray] = {}  # by env, if the noise is correlated
        self._relabellers: dict[int, Relabeller] = {}
        self._step_infos: dict[int, list[Info]] = {}  # by env, for the relabellers
        self._sample = Sample()

    def unrolls(self, envs: Sequence[int], steps: int, options: SamplingOptions = SamplingOptions()) -> Sample:  # noqa: B008
        """Continues each of `envs`, which are in ascending order, for `steps` steps."""
        pool = self._pool
        moving = list(range(pool.size)) if pool.steps_together else list(envs)
        if spent := sorted(self._spent.intersection(moving)):
            self._reset(spent, [None] * len(spent), [None] * len(spent))
        for env in envs:
            if options.hindsight_steps and env not in self._relabellers:
                functions, generator = pool.goal_functions(env), self._generators[env % len(self._generators)]
                self._relabellers[env] = Relabeller(pool.spaces, functions, generator, options.hindsight_steps)
        if len(envs) < len(moving):
            pool.warn(
                "a batch does not take the same number of unrolls from each env of a vector env, so some wait for a "
                "later batch, which can put policy_lag over max_policy_lag. Make algorithm.batch_steps a multiple of "
                f"unroll_steps times the number of envs ({steps} x {pool.size} for each worker), or use fewer envs."
            )
        if self._backlog or pool.resetting is not None or len(envs) < len(moving):
            backlog = self._backlog = self._backlog or Backlog(pool.size)
            while missing := backlog.missing_steps(len(envs), steps):
                backlog.add(self._record(moving, missing, options))
            recording, envs = backlog.take(len(envs), steps)
            self._sample.from_backlog = True
        else:
            recording = self._record(moving, steps, options)
            if len(envs) < pool.size:
                recording = recording.select(np.tile(np.arange(steps)[:, None], len(envs)), np.array(envs))
        self._sample.episodes = self._count_episodes(recording, envs)
        self._sample.unrolls = [recording.finished()]
        if options.hindsight_steps:
            self._relabel(envs)
        return self._finish()

    def _relabel(self, envs: Sequence[int]) -> None:
        batch = self._sample.unrolls[0].experience(self._pool.spaces)
        for column, env in enumerate(envs):
            if copies := self._relabellers[env].add(take_columns(batch, [column]), self._step_infos.pop(env)):
                self._sample.relabelled[column] = copies

    def _record(self, envs: list[int], steps: int, options: SamplingOptions) -> Recording:
        """The hot loop: whatever can be done once for the unroll is done outside it."""
        pool, state, clock = self._pool, self._state, time.perf_counter
        record = Unrolls.blank(pool.spaces, 0, steps, pool.env_indices, self._behaviour.version)
        states = None if state is None else np.zeros((steps, *state.shape), np.float32)
        recording = Recording(record, [], np.ones((steps, pool.size), bool), states)
        noise = self._noise(envs, steps)
        if options.noise_correlation:
            self._correlate(noise, envs, options.noise_correlation)
        self._behaviour.focus(envs)
        row = Row(record.rewards, record.terminated, record.truncated, record.discounts, 0, recording.endings)
        for t in range(steps):
            row.step, start = t, clock()
            if pool.resetting is not None:
                recording.real[t] = ~pool.resetting
            decisions = self._act(noise[t])
            recording.write(t, pool.frame, state, decisions)
            replaced = self._step(envs, decisions, row, True, start)
            while replaced:
                self._cut_episodes(recording, t, replaced)
                decisions = self._act(noise[t])
                recording.rewrite(t, replaced, pool.frame, state, decisions)
                replaced = self._step(replaced, decisions, row, True, clock())
            if state is not None:
                state[~recording.real[t]] = 0
            if options.hindsight_steps:
                for env in envs:
                    self._step_infos.setdefault(env, []).append(pool.step_info(env))
        for array, current in zip(record.frames, pool.frame, strict=True):
            array[steps] = current
        return recording

    def _noise(self, envs: Sequence[int], steps: int) -> np.ndarray:
        """An env draws only when it moves, so its noise does not depend on which others share its pool."""
        if len(self._generators) == 1:
            return self._behaviour.noise(self._generators[0], steps)
        noise = self._behaviour.noise(None, steps)
        for env in envs:
            noise[:, env : env + 1] = self._behaviour.noise(self._generators[env], steps, slice(env, env + 1))
        return noise

    def _correlate(self, noise: np.ndarray, envs: Sequence[int], correlation: float) -> None:
        """Makes it an autoregressive process, in place. Each step's noise alone is still a standard normal."""
        for env in envs:
            last = self._last_noise.get(env)
            for row in noise[:, env]:
                if last is not None:
                    row[:] = correlation * last + math.sqrt(1 - correlation**2) * row
                last = row
            self._last_noise[env] = noise[-1, env].copy()

    def _cut_episodes(self, recording: Recording, t: int, envs: list[int]) -> None:
        """The envs broke down at step `t`, so their episodes are truncated at the step before."""
        record = recording.unrolls
        for env in envs:
            if t == 0:
                self._returns[env] = self._lengths[env] = 0
            elif not (record.terminated[t - 1, env] or record.truncated[t - 1, env]):
                record.truncated[t - 1, env] = True
                recording.endings.append(Ending(t - 1, env, [array[t, env].copy() for array in record.frames], None))

    def _count_episodes(self, recording: Recording, envs: Sequence[int]) -> list[Episode]:
        """Advances each env's running return and length, and lists the episodes that ended."""
        steps = len(recording.real)
        totals = np.cumsum(recording.unrolls.rewards, axis=0, dtype=np.float64)
        endings: dict[int, list[Ending]] = {}
        for ending in sorted(recording.endings, key=lambda ending: ending.step):
            endings.setdefault(ending.env, []).append(ending)
        episodes = []
        for column, env in enumerate(envs):
            before, start = -self._returns[env], -self._lengths[env]
            for step, _, _, info in endings.get(column, ()):
                if info is not None:
                    total, length = float(totals[step, column] - before), int(step + 1 - start)
                    episodes.append(Episode(total, length, self._pool.env_indices[env], info))
                before, start = totals[step, column], step + 1
            self._returns[env], self._lengths[env] = totals[-1, column] - before, steps - start
        return episodes

    def episodes(
        self,
        envs: Sequence[int],
        *,
        seeds: Sequence[int | None],
        options: Sequence[ResetOptions],
        max_steps: int | None = None,
        deterministic: bool = False,
        keep: bool = True,
    ) -> Sample:
        """Resets each of `envs` and plays one episode in it. With `keep`, each becomes an unroll."""
        pool = self._pool
        max_steps = max_steps or episode_cap(pool)
        self._reset(envs, seeds, options)
        playing = {env: _EpisodeSoFar() for env in envs}
        episodes, unrolls = {}, {}
        noise: list[np.ndarray] = []
        while playing:
            start, row = time.perf_counter(), Row.blank(pool.size)
            if not noise:
                noise = list(
                    self._behaviour.noise(None, 1) if deterministic else self._noise(list(playing), _NOISE_STEPS)
                )
            self._behaviour.focus(range(pool.size) if pool.steps_together else list(playing))
            decisions = self._act(noise.pop())
            frames = {env: [array[env].copy() for array in pool.frame] for env in playing} if keep else {}
            replaced = self._step(list(playing), decisions, row, False, start)
            infos = {ending.env: ending.info for ending in row.endings}
            for env, so_far in list(playing.items()):
                if env in replaced:  # its episode starts again
                    playing[env] = _EpisodeSoFar()
                    self._sample.crashed_episodes += 1
                    self._reset([env], [None], [options[envs.index(env)]])
                    continue
                so_far.total_reward += float(row.rewards[0, env])
                so_far.length += 1
                if keep:
                    actions = [action[env].copy() for action in decisions.actions]
                    numbers = (decisions.log_probs[env], row.rewards[0, env], row.discounts[0, env])
                    so_far.steps.append((frames[env], actions, *numbers))
                if env not in infos and so_far.length >= max_steps:
                    row.truncated[0, env], infos[env] = True, pool.last_info(env)
                    self._sample.capped_episodes += 1
                if env in infos:
                    episodes[env] = Episode(so_far.total_reward, so_far.length, pool.env_indices[env], infos[env] or {})
                    if keep:
                        unrolls[env] = self._as_unroll(so_far, env, row)
                    del playing[env]
        self._spent.update(range(pool.size) if pool.steps_together else envs)
        self._sample.episodes = [episodes[env] for env in envs]
        self._sample.unrolls = [unrolls[env] for env in envs] if keep else []
        return self._finish()

    def _as_unroll(self, episode: _EpisodeSoFar, env: int, last_row: Row) -> Unrolls:
        """Call it when the episode has just ended, while the pool still shows its last frame."""
        pool, behaviour = self._pool, self._behaviour
        frames, actions, log_probs, rewards, discounts = zip(*episode.steps, strict=True)
        unroll = Unrolls.blank(
            pool.spaces, behaviour.state_size, episode.length, [pool.env_indices[env]], behaviour.version
        )
        for leaf, array in enumerate(unroll.frames):
            array[:, 0] = [*(frame[leaf] for frame in frames), pool.frame[leaf][env]]
        for leaf, array in enumerate(unroll.actions):
            array[:, 0] = [action[leaf] for action in actions]
        unroll.log_probs[:, 0] = log_probs
        unroll.rewards[:, 0] = rewards
        unroll.discounts[:, 0] = discounts
        unroll.terminated[-1], unroll.truncated[-1] = last_row.terminated[0, env], last_row.truncated[0, env]
        return replace(unroll, finals=[array[-1] for array in unroll.frames])

    def rounds(self, seeds: Sequence[int], first_env: int = 0, **rules: Any) -> Iterator[Sample]:
        """Plays an episode for each seed, one in each env at a time. The envs take turns, from `first_env` on."""
        size = self._pool.size
        for start in range(0, len(seeds), size):
            now = seeds[start : start + size]
            envs = [(first_env + start + position) % size for position in range(len(now))]
            seed_globals(np.random.default_rng([now[0], 2]))
            yield self.episodes(envs, seeds=now, options=[None] * len(now), keep=False, **rules)

    def _act(self, noise: np.ndarray) -> Decisions:
        decisions = self._behaviour.act(self._pool.frame, self._state, noise)
        if not math.isfinite(sum(decisions.log_probs.tolist())):
            env = self._pool.env_indices[int(np.argmin(np.isfinite(decisions.log_probs)))]
            raise TfdistError(
                f"the policy's output for env {env} is NaN or infinite, though its observation and weights are not. "
                "Scale the observations down, or check the model for a division or logarithm."
            )
        return decisions

    def _step(self, envs: list[int], decisions: Decisions, row: Row, autoreset: bool, acted_from: float) -> list[int]:
        """Steps the envs and their recurrent states. Returns those that were replaced instead."""
        start, sample = time.perf_counter(), self._sample
        replaced = self._pool.step(envs, decisions.env_actions, row, autoreset)
        sample.env_seconds += time.perf_counter() - start
        sample.acting_seconds += start - acted_from
        self._on_step(len(envs))
        if self._state is not None and decisions.state is not None:
            self._state[envs] = decisions.state[envs]
            self._state[row.terminated[row.step] | row.truncated[row.step]] = self._state[replaced] = 0
        return replaced

    def _reset(self, envs: Sequence[int], seeds: Sequence[int | None], options: Sequence[ResetOptions]) -> None:
        self._pool.reset(envs, seeds, options)
        self._backlog = None
        self._spent.difference_update(envs)
        self._returns[list(envs)] = self._lengths[list(envs)] = 0
        if self._state is not None:
            self._state[list(envs)] = 0

    def _finish(self) -> Sample:
        sample, self._sample = self._sample, Sample()
        return sample.finished(self._pool)
