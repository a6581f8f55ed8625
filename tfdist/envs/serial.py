"""The pool that steps ordinary Gymnasium envs, one after another."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from tfdist.core.env_spaces import EnvSpaces
from tfdist.core.errors import BadValue, ConfigError, TfdistError, Warn
from tfdist.core.experience import Nest
from tfdist.core.space_data import about_size
from tfdist.core.spaces import LARGEST_FLOAT32, Leaf, Spaces, all_finite
from tfdist.envs.adapters import five_tuple
from tfdist.envs.attributes import find_method
from tfdist.envs.factories import EnvFactory
from tfdist.envs.info import DISCOUNT_KEY, Info, as_mapping, elapsed_in, find_mask, first_few, mask_method, numbers_in
from tfdist.envs.multiagent.games import Game
from tfdist.envs.pool import (
    PLAIN_NUMBERS,
    EnvPool,
    EpisodeEnd,
    GoalFunctions,
    MadeEnvs,
    ResetOptions,
    StepBuffers,
    as_discount,
    as_reward,
    checked,
    refuse_unlike,
)
from tfdist.envs.watchdog import Watchdog
from tfdist.envs.wrappers import layers, with_goal_checks

_CHECKED_OBSERVATIONS = 64


class FoundGame(TfdistError):
    """Raised when the first env turns out to have several agents, and so needs a `GamePool`."""

    def __init__(self, game: Game) -> None:
        self.game = game


class SerialPool(MadeEnvs, EnvPool):
    """A pool of envs with one agent each, which it makes one by one and steps one after another."""

    def __init__(
        self, factory: EnvFactory, env_indices: Sequence[int], watchdog: Watchdog, warn: Warn, offset: int
    ) -> None:
        super().__init__(factory, env_indices, watchdog, warn, offset)
        self._mask_methods: list[Callable[[], Nest] | None] = [None] * self.size
        self._infos: list[Info] = [{}] * self.size  # of the latest step
        self._plain_shape: tuple[int, ...] | None = None
        self._relabels = False
        self.frame = []

    def open(self, seeds: Sequence[int]) -> None:
        super().open(seeds)
        # Most envs return one float array, which needs none of the general casting.
        leaf = self.spaces.observation.leaves[0]
        is_plain = len(self.frame) == 1 and not leaf.path and self.frame[0].dtype.kind == "f"
        self._plain_shape = leaf.shape if is_plain else None

    def _make(self, env: int) -> Any:
        made = super()._make(env)
        if isinstance(made, Game) and not self.frame:
            raise FoundGame(made)
        self._envs[env] = made  # so that it is closed, even if it is refused
        if isinstance(made, Game):
            raise ConfigError(f"{self.describe(env)} has several agents, but the first env has one; list only one kind")
        # This refuses other spaces before a reset trips on them.
        spaces = Spaces(made.observation_space, made.action_space, sets=self._sets)
        for kind, layout in (("observation", spaces.observation), ("action", spaces.action)):
            if problem := about_size(sum(leaf.size for leaf in layout.leaves)):
                raise ConfigError(f"the {kind} space of {self.describe(env)} {problem}")
        return with_goal_checks(made) if self._relabels else made

    def _begin_episode(self, env: int, seed: int | None, options: ResetOptions, is_new: bool) -> None:
        observation, info = checked(_reset_pair, self._envs[env].reset(seed=seed, options=options))
        if is_new:
            self._admit(env, observation, info)
        self._show(env, observation, info)
        self._rounding.add(observation)

    def goal_functions(self, env: int) -> GoalFunctions:
        if find_method(self._envs[env], "compute_reward") is None:
            raise ConfigError(
                f"algorithm.hindsight: {self.describe(env)} has no compute_reward(achieved_goal, desired_goal, info). "
                "Add that method, or unset it."
            )
        if not self._relabels:
            self._relabels = True
            self._envs = [None if made is None else with_goal_checks(made) for made in self._envs]
        terminated = partial(self._call_with_goals, env, "compute_terminated")
        has_terminated = find_method(self._envs[env], "compute_terminated") is not None
        return GoalFunctions(
            partial(self._call_with_goals, env, "compute_reward"), terminated if has_terminated else None
        )

    def _call_with_goals(self, env: int, name: str, achieved: Nest, desired: Nest, info: Info) -> float:
        """Calls an env's `compute_reward` or `compute_terminated`. It is looked up anew, as envs may be replaced."""
        self.watchdog.arm()
        try:
            method = find_method(self._envs[env], name)
            assert method
            return as_reward(method(achieved, desired, info))
        except (Exception, SystemExit) as error:
            raise self._blame(error, env, f"in {name}, which is given one step and not a batch") from error

    def step_info(self, env: int) -> Info:
        return dict(self._infos[env])

    def _admit(self, env: int, observation: Nest, info: Info) -> None:
        made = self._envs[env]
        self._mask_methods[env] = mask_method(made)
        masked = find_mask(observation, info, self._mask_methods[env]) is not None
        spaces = Spaces(made.observation_space, made.action_space, masked, sets=self._sets)
        if not self.frame:
            self.spaces = spaces
            self.frame = [spec.zeros(self.size) for spec in spaces.frame_specs]
            # Only tfdist's own normaliser promises that offsets do not matter, and only training can act on that.
            is_checked = self._factory.rules.normalize_observation == "replace" and not self._factory.rules.true_scores
            layout = spaces.observation
            self._rounding = _RoundingCheck([leaf for leaf in layout.leaves if is_checked and not layout.set_of(leaf)])
        refuse_unlike(self.env_spaces, EnvSpaces.of_one(spaces))
        self._inspect(made, masked, spaces)
        limits = (getattr(layer, "_max_episode_steps", None) or 0 for layer in layers(made))
        self.time_limit = max(self.time_limit, *limits)

    def _show(self, env: int, observation: Nest, info: Info, final: bool = False) -> None:
        is_plain = type(observation) is np.ndarray and observation.shape == self._plain_shape
        if is_plain and observation.dtype == np.float32 and all_finite(observation):
            self.frame[0][env] = observation
            return
        mask = find_mask(observation, info, self._mask_methods[env]) if self.spaces.has_own_masks else None
        if mask is None and self.spaces.has_own_masks and not final:
            raise BadValue("the action mask is missing; give one after every reset and step")
        for array, value in zip(self.frame, checked(self.spaces.frame, observation, mask, final), strict=True):
            array[env] = value

    def step(
        self, envs: Sequence[int], actions: Sequence[np.ndarray], buffers: StepBuffers, autoreset: bool = True
    ) -> list[int]:
        # This is a hot loop, so the usual case is written out, and checked once for all envs.
        layout = self.spaces.action
        flat = actions[0] if not layout.leaves[0].path else None
        first = self.frame[0]
        shape = self._plain_shape
        rewards = buffers.rewards[buffers.step]
        elapsed_key = self._factory.elapsed
        watchdog = self.watchdog
        clock = time.monotonic
        replaced = []
        for env in envs:
            try:
                if clock() >= watchdog.renew_at:
                    watchdog.arm()
                self._ages[env] += 1
                action = layout.nest([leaf[env] for leaf in actions]) if flat is None else flat[env]
                result = self._envs[env].step(action)
                if type(result) is not tuple or len(result) != 5:
                    result = checked(five_tuple, result)
                observation, reward, terminated, truncated, info = result
                if not isinstance(reward, PLAIN_NUMBERS) or not -LARGEST_FLOAT32 < reward < LARGEST_FLOAT32:
                    reward = as_reward(reward)
                if type(info) is not dict:
                    info = checked(as_mapping, info)
                self._infos[env] = info
                if info:
                    self._note(info, env, buffers)
                if elapsed_key:
                    buffers.elapsed[buffers.step, env] = elapsed_in(info, elapsed_key, terminated)
                if terminated or truncated:
                    self._show(env, observation, info, final=True)
                    self._rounding.add(observation)
                    buffers.terminated[buffers.step, env] = bool(terminated)
                    buffers.truncated[buffers.step, env] = bool(truncated)
                    self._end_episode(env, buffers, autoreset)
                elif type(observation) is np.ndarray and observation.shape == shape:
                    first[env] = observation
                else:
                    self._show(env, observation, info)
                rewards[env] = reward
            except (Exception, SystemExit) as error:
                self._replace(env, error, steps_are_used=autoreset)
                replaced.append(env)
        if shape is not None and not all_finite(first):
            for env in envs:
                with self._blaming(env, self._at_step(env)):
                    self._show(env, first[env], {})
        return replaced

    def _note(self, info: Info, env: int, buffers: StepBuffers) -> None:
        self._refuse_late_mask(info)
        if (discount := info.get(DISCOUNT_KEY)) is not None:
            buffers.discounts[buffers.step, env] = as_discount(discount)
        for key, number in numbers_in(info).items():
            self.info.add(key, number, 1)
        if self.info_reader:
            buffers.info[buffers.step, env] = self.info_reader.read(info)

    def last_info(self, env: int) -> dict[str, float]:
        return first_few(numbers_in(self._infos[env])) if self._infos[env] else {}

    def _end_episode(self, env: int, buffers: StepBuffers, autoreset: bool) -> None:
        frame = [array[env].copy() for array in self.frame]
        buffers.ends.append(EpisodeEnd(buffers.step, env, frame, self.last_info(env)))
        self._failures[env] = 0
        if autoreset:
            self.reset((env,), (None,), (None,))


class _RoundingCheck:
    """Detects an observed value that is so large, such as a Unix time, that rounding to float32 hides its changes."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        boxes = [leaf for leaf in leaves if isinstance(leaf.space, Box)]
        self._leaves = [leaf for leaf in boxes if not np.can_cast(leaf.space.dtype, np.float32)]
        self._seen: list[list[np.ndarray]] = []

    def add(self, observation: Nest) -> None:
        """Collects an observation. Once there are enough, raises `ConfigError` if float32 would hide their changes."""
        if not self._leaves or len(self._seen) == _CHECKED_OBSERVATIONS:
            return
        self._seen.append([np.array(leaf.pick(observation), np.float64).ravel() for leaf in self._leaves])
        if len(self._seen) < _CHECKED_OBSERVATIONS:
            return
        for leaf, rows in zip(self._leaves, zip(*self._seen, strict=True), strict=True):
            size = np.abs(rows).max(0)
            spread = np.ptp(rows, axis=0)
            for lost in np.flatnonzero((size >= 1e4) & (spread > 0) & (spread < 16 * np.spacing(np.float32(size)))):
                raise ConfigError(
                    f"env: feature {lost} of {leaf.name} is near {size[lost]:.3g} and varies by only "
                    f"{spread[lost]:.3g}, which the network's float32 cannot hold. Subtract the offset in the env."
                )


def _reset_pair(result: object) -> tuple[Nest, Info]:
    try:
        if isinstance(result, tuple | list) and len(result) == 2:
            return result[0], as_mapping(result[1])
    except ValueError:
        pass
    raise ValueError(f"reset must return (observation, info), not {result!r:.200}")
