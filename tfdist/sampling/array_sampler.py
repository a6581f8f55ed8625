"""Collects experience in single-agent envs. The policy acts for all the envs at once, on arrays of observations."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from tfdist.core.chunk import Chunk, Unrolls
from tfdist.core.events import Episode
from tfdist.core.experience import take_columns
from tfdist.core.snapshot import Snapshot
from tfdist.envs.info import Info, InfoValues
from tfdist.envs.pool import EnvPool, EpisodeEnd, ResetOptions, StepBuffers
from tfdist.policy.engines import Decisions
from tfdist.sampling.baseline import BatchBaseline
from tfdist.sampling.hindsight import Relabeller, require_goals
from tfdist.sampling.recording import Backlog, Recording
from tfdist.sampling.sampler import (
    EpisodeRequest,
    Meter,
    OnStep,
    SamplingOptions,
    Share,
    episode_cap,
    episodes_in_turns,
    require_finite,
)

_NOISE_STEPS = 16  # drawn at a time, for episodes of unknown length


class BatchPolicy(Protocol):
    """A policy that acts for all the envs of a pool in one call."""

    version: int
    state_size: int

    def load(self, snapshot: Snapshot) -> None: ...

    def noise(self, generator: np.random.Generator | None, steps: int, envs: slice = ...) -> np.ndarray:
        """Draws the random numbers for `act`, as `[steps, envs, ...]`. With no generator, the actions are greedy."""

    def focus(self, envs: Sequence[int]) -> None:
        """Tells the policy that only `envs` will be stepped, so that `act` may return any action for the other envs."""

    def act(self, frame: Sequence[np.ndarray], state: np.ndarray | None, noise: np.ndarray) -> Decisions: ...


@dataclass
class _EpisodeSoFar:
    total_reward: float = 0.0
    length: int = 0
    steps: list[tuple[Any, ...]] = field(default_factory=list)
    """The observation, actions, log-probability, reward, discount and time of each step, if the steps are recorded."""
    infos: list[InfoValues] = field(default_factory=list)


class ArraySampler:
    """Runs one policy in a group of single-agent envs, to collect steps for training or episodes for evaluation."""

    def __init__(
        self, pool: EnvPool, policy: BatchPolicy, generators: Sequence[np.random.Generator], on_step: OnStep
    ) -> None:
        """Sets up sampling with `policy` in the envs of `pool`.

        `generators` give the random numbers for sampling actions: one generator for each env, or a single one for all.
        `on_step` is called after each step, with the number of envs that took it.
        """
        self._pool = pool
        self._policy = policy
        self._generators = generators
        self._on_step = on_step
        self._meter = Meter(pool)
        self._state = np.zeros((pool.size, policy.state_size), np.float32) if policy.state_size else None
        self._returns = np.zeros(pool.size)
        self._lengths = np.zeros(pool.size, np.int64)
        self._needs_reset: set[int] = set()  # envs that have played a whole episode
        self._backlog: Backlog | None = None
        self._last_noise: dict[int, np.ndarray] = {}  # by env, if the noise is correlated
        self._relabellers: dict[int, Relabeller] = {}
        self._step_infos: dict[int, list[Info]] = {}  # by env, for the relabellers

    def load(self, snapshot: Snapshot) -> None:
        self._policy.load(snapshot)

    def sample(self, envs: Sequence[int], steps: int | None, options: SamplingOptions) -> Chunk:
        if steps:
            return self._unrolls(envs, steps, options)
        seeds = [None] * len(envs)
        return self._episodes(envs, seeds, options.reset_options, self._generators, episode_cap(self._pool), True)

    def play(self, request: EpisodeRequest, share: Share, records_steps: bool = False) -> Iterator[Chunk]:
        pool = self._pool
        sampler = self
        if request.is_baseline:
            sampler = ArraySampler(pool, BatchBaseline(pool.rule, pool.spaces, pool.size), (), self._on_step)
            request = replace(request, deterministic=False)
        return sampler._play(request, share, records_steps)

    def _play(self, request: EpisodeRequest, share: Share, records_steps: bool) -> Iterator[Chunk]:
        self.load(request.snapshot)
        size = self._pool.size
        max_steps = request.max_steps or episode_cap(self._pool, request.longest_episode)
        for turn in episodes_in_turns(request, share, size):
            envs = [(request.first_env + position) % size for position, _ in turn]
            seeds = [seed for _, seed in turn]
            seed_of = dict(zip(envs, seeds, strict=True))  # so that an episode's noise is the same in any company
            noisy_envs = range(0 if request.deterministic else size)
            generators = [np.random.default_rng([seed_of.get(env, 0), 1]) for env in noisy_envs]
            yield self._episodes(envs, seeds, [None] * len(turn), generators, max_steps, records_steps)

    # Unrolls

    def _unrolls(self, envs: Sequence[int], steps: int, options: SamplingOptions) -> Chunk:
        pool = self._pool
        chunk = Chunk(version=self._policy.version, steps=steps * len(envs), columns=len(envs))
        moving = list(range(pool.size)) if pool.steps_together else list(envs)
        if spent := sorted(self._needs_reset.intersection(moving)):
            self._reset(spent, [None] * len(spent), [None] * len(spent))
        if options.hindsight_steps:
            self._prepare_relabellers(envs, options.hindsight_steps)
        if len(envs) < len(moving):
            pool.warn(
                "a batch does not take the same number of unrolls from each env of a vector env, so some wait for a "
                "later batch, which can put policy_lag over max_policy_lag. Make algorithm.batch_steps a multiple of "
                f"unroll_steps times the number of envs ({steps} x {pool.size} for each worker), or use fewer envs."
            )
        if self._backlog or pool.resetting is not None or len(envs) < len(moving):
            backlog = self._backlog = self._backlog or Backlog(pool.size)
            while missing := backlog.missing_steps(len(envs), steps):
                backlog.add(self._record(moving, missing, options._replace(allocate=np.empty)))
            recording, envs = backlog.take(len(envs), steps)
            chunk.sums.add("backlog_lag", int((chunk.version - recording.unrolls.policy_versions).sum()))
        else:
            recording = self._record(moving, steps, options)
            if len(envs) < pool.size:
                recording = recording.select(np.tile(np.arange(steps)[:, None], len(envs)), np.array(envs))
        chunk.episodes = self._count_episodes(recording, envs)
        chunk.unrolls = [recording.finished()]
        if options.hindsight_steps:
            chunk.unrolls += self._relabel(chunk.unrolls[0], envs)
        return self._meter.finish(chunk)

    def _record(self, envs: list[int], steps: int, options: SamplingOptions) -> Recording:
        """Runs the policy in `envs` for `steps` steps, and returns the recorded steps. This is the hot loop."""
        pool = self._pool
        state = self._state
        clock = time.perf_counter
        unrolls = Unrolls.blank(pool.spaces, 0, steps, pool.env_indices, self._policy.version, options.allocate)
        states = None if state is None else np.zeros((steps, *state.shape), np.float32)
        recording = Recording(unrolls, [], np.ones((steps, pool.size), bool), states)
        noise = self._noise(envs, steps, self._generators)
        if options.noise_correlation:
            self._correlate(noise, envs, options.noise_correlation)
        self._policy.focus(envs)
        buffers = StepBuffers(
            unrolls.rewards, unrolls.terminated, unrolls.truncated, unrolls.discounts, unrolls.elapsed, recording.ends
        )
        for t in range(steps):
            buffers.step = t
            start = clock()
            if pool.resetting is not None:
                recording.real[t] = ~pool.resetting
            decisions = self._act(noise[t])
            recording.write(t, pool.frame, state, decisions)
            replaced = self._step(envs, decisions, buffers, True, start)
            while replaced:
                self._cut_episodes(recording, t, replaced)
                decisions = self._act(noise[t])
                recording.rewrite(t, replaced, pool.frame, state, decisions)
                replaced = self._step(replaced, decisions, buffers, True, clock())
            if state is not None:
                state[~recording.real[t]] = 0
            if options.hindsight_steps:
                for env in envs:
                    self._step_infos.setdefault(env, []).append(pool.step_info(env))
        for array, current in zip(unrolls.frames, pool.frame, strict=True):
            array[steps] = current
        if pool.info_reader:
            shape = (steps, pool.size)
            infos = [buffers.info.get(place, {}) for place in itertools.product(range(steps), range(pool.size))]
            unrolls.info.update(pool.info_reader.stack(infos, shape))
        return recording

    def _noise(self, envs: Sequence[int], steps: int, generators: Sequence[np.random.Generator]) -> np.ndarray:
        """Draws the random numbers for the actions of `envs`, from each env's own generator if it has one."""
        if len(generators) == 1:
            return self._policy.noise(generators[0], steps)
        noise = self._policy.noise(None, steps)
        for env in envs if generators else ():
            noise[:, env : env + 1] = self._policy.noise(generators[env], steps, slice(env, env + 1))
        return noise

    def _correlate(self, noise: np.ndarray, envs: Sequence[int], correlation: float) -> None:
        """Correlates exploration `noise` over time, in place (autoregressive). Each step stays a standard normal."""
        for env in envs:
            last = self._last_noise.get(env)
            for row in noise[:, env]:
                if last is not None:
                    row[:] = correlation * last + math.sqrt(1 - correlation**2) * row
                last = row
            self._last_noise[env] = noise[-1, env].copy()

    def _cut_episodes(self, recording: Recording, t: int, envs: list[int]) -> None:
        """Marks step `t - 1` as truncated for each of `envs`, which broke down at step `t` and were replaced."""
        unrolls = recording.unrolls
        for env in envs:
            if t == 0:
                self._returns[env] = self._lengths[env] = 0
            elif not (unrolls.terminated[t - 1, env] or unrolls.truncated[t - 1, env]):
                unrolls.truncated[t - 1, env] = True
                recording.ends.append(EpisodeEnd(t - 1, env, [array[t, env].copy() for array in unrolls.frames], None))

    def _count_episodes(self, recording: Recording, envs: Sequence[int]) -> list[Episode]:
        """Advances each env's running return and length, and returns the episodes that have ended."""
        steps = len(recording.real)
        totals = np.cumsum(recording.unrolls.rewards, axis=0, dtype=np.float64)
        ends: dict[int, list[EpisodeEnd]] = {}
        for end in sorted(recording.ends, key=lambda end: end.step):
            ends.setdefault(end.env, []).append(end)
        episodes = []
        for column, env in enumerate(envs):
            total_before = -self._returns[env]
            first_step = -self._lengths[env]
            for step, _, _, info in ends.get(column, ()):
                if info is not None:
                    total = float(totals[step, column] - total_before)
                    episodes.append(Episode(total, int(step + 1 - first_step), self._pool.env_indices[env], info))
                total_before = totals[step, column]
                first_step = step + 1
            self._returns[env] = totals[-1, column] - total_before
            self._lengths[env] = steps - first_step
        return episodes

    def _prepare_relabellers(self, envs: Sequence[int], piece_steps: int) -> None:
        pool = self._pool
        for env in envs:
            if env not in self._relabellers:
                require_goals(pool.spaces)
                generator = self._generators[env % len(self._generators)]
                self._relabellers[env] = Relabeller(pool.spaces, pool.goal_functions(env), generator, piece_steps)

    def _relabel(self, unrolls: Unrolls, envs: Sequence[int]) -> Iterator[Unrolls]:
        batch = unrolls.experience(self._pool.spaces)
        for column, env in enumerate(envs):
            if copies := self._relabellers[env].add(take_columns(batch, [column]), self._step_infos.pop(env)):
                yield replace(copies, kind="relabelled", first_column=column)

    # Whole episodes

    def _episodes(
        self,
        envs: Sequence[int],
        seeds: Sequence[int | None],
        reset_options: Sequence[ResetOptions],
        generators: Sequence[np.random.Generator],
        max_steps: int,
        records_steps: bool,
    ) -> Chunk:
        """Resets each of `envs`, plays one episode in each, and returns the results.

        `generators` give the random numbers for sampling actions. If there are none, the policy acts greedily.
        """
        pool = self._pool
        chunk = Chunk(version=self._policy.version, columns=len(envs))
        self._reset(envs, seeds, reset_options)
        playing = {env: _EpisodeSoFar() for env in envs}
        episodes = {}
        noise: list[np.ndarray] = []
        acts_for_ended_envs = pool.steps_together and not isinstance(self._policy, BatchBaseline)
        while playing:
            start = time.perf_counter()
            buffers = StepBuffers.for_one_step(pool.size)
            noise = noise or list(self._noise(list(playing), _NOISE_STEPS, generators))
            self._policy.focus(range(pool.size) if acts_for_ended_envs else list(playing))
            decisions = self._act(noise.pop())
            frames = {env: [array[env].copy() for array in pool.frame] for env in playing} if records_steps else {}
            replaced = self._step(list(playing), decisions, buffers, False, start)
            infos = {end.env: end.info for end in buffers.ends}
            for env, so_far in list(playing.items()):
                if env in replaced:  # its episode starts again
                    playing[env] = _EpisodeSoFar()
                    chunk.sums.add("crashed_episodes", 1)
                    self._reset([env], [None], [reset_options[envs.index(env)]])
                    continue
                so_far.total_reward += float(buffers.rewards[0, env])
                so_far.length += 1
                if records_steps:
                    actions = [action[env].copy() for action in decisions.actions]
                    numbers = (decisions.log_probs[env], buffers.rewards[0, env], buffers.discounts[0, env])
                    so_far.steps.append((frames[env], actions, *numbers, buffers.elapsed[0, env]))
                    so_far.infos.append(buffers.info.get((0, env), {}))
                if env not in infos and so_far.length >= max_steps:
                    buffers.truncated[0, env] = True
                    infos[env] = pool.last_info(env)
                    chunk.sums.add("capped_episodes", 1)
                if env in infos:
                    episodes[env] = Episode(so_far.total_reward, so_far.length, pool.env_indices[env], infos[env] or {})
                    if records_steps:
                        chunk.unrolls.append(self._as_unrolls(so_far, env, envs.index(env), buffers))
                    del playing[env]
        self._needs_reset.update(range(pool.size) if pool.steps_together else envs)
        chunk.unrolls.sort(key=lambda unrolls: unrolls.first_column)
        chunk.episodes = [episodes[env] for env in envs]
        chunk.steps = sum(episode.length for episode in chunk.episodes)
        return self._meter.finish(chunk)

    def _as_unrolls(self, episode: _EpisodeSoFar, env: int, column: int, last_step: StepBuffers) -> Unrolls:
        """Packs a finished episode's steps into `Unrolls` arrays. Call this before the episode's env is reset."""
        pool = self._pool
        frames, actions, log_probs, rewards, discounts, elapsed = zip(*episode.steps, strict=True)
        unrolls = Unrolls.blank(
            pool.spaces, self._policy.state_size, episode.length, [pool.env_indices[env]], self._policy.version
        )
        for leaf, array in enumerate(unrolls.frames):
            array[:, 0] = [*(frame[leaf] for frame in frames), pool.frame[leaf][env]]
        for leaf, array in enumerate(unrolls.actions):
            array[:, 0] = [action[leaf] for action in actions]
        unrolls.log_probs[:, 0] = log_probs
        unrolls.rewards[:, 0] = rewards
        unrolls.discounts[:, 0] = discounts
        unrolls.elapsed[:, 0] = elapsed
        if pool.info_reader:
            unrolls.info.update(pool.info_reader.stack(episode.infos, (episode.length, 1)))
        unrolls.terminated[-1] = last_step.terminated[0, env]
        unrolls.truncated[-1] = last_step.truncated[0, env]
        return replace(unrolls, finals=[array[-1] for array in unrolls.frames], kind="episode", first_column=column)

    # One step

    def _act(self, noise: np.ndarray) -> Decisions:
        decisions = self._policy.act(self._pool.frame, self._state, noise)
        require_finite(decisions.log_probs.tolist(), self._name_of)
        return decisions

    def _name_of(self, env: int) -> str:
        return f"env {self._pool.env_indices[env]}"

    def _step(
        self, envs: list[int], decisions: Decisions, buffers: StepBuffers, autoreset: bool, acted_from: float
    ) -> list[int]:
        """Steps `envs`, and advances the policy's recurrent state. Returns the envs that failed and were replaced."""
        start = time.perf_counter()
        replaced = self._pool.step(envs, decisions.env_actions, buffers, autoreset)
        self._meter.env_seconds += time.perf_counter() - start
        self._meter.acting_seconds += start - acted_from
        self._on_step(len(envs))
        if self._state is not None and decisions.state is not None:
            self._state[envs] = decisions.state[envs]
            self._state[buffers.terminated[buffers.step] | buffers.truncated[buffers.step]] = 0
            self._state[replaced] = 0
        return replaced

    def _reset(self, envs: Sequence[int], seeds: Sequence[int | None], options: Sequence[ResetOptions]) -> None:
        self._pool.reset(envs, seeds, options)
        self._backlog = None
        self._needs_reset.difference_update(envs)
        self._returns[list(envs)] = self._lengths[list(envs)] = 0
        if self._state is not None:
            self._state[list(envs)] = 0
