"""Ordinary envs as a pool."""

from __future__ import annotations

import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tfdist.envs.adapters import five_tuple
from tfdist.envs.attributes import find_method, set_attribute, settable_names
from tfdist.envs.factories import EnvFactory
from tfdist.envs.hindsight import GoalFunctions
from tfdist.envs.info import Info, as_mapping, first_few, numbers_in
from tfdist.envs.masks import find_mask, mask_method
from tfdist.envs.pool import (
    CRASH_LOOP,
    BadValue,
    Ending,
    EnvPool,
    EnvState,
    ResetOptions,
    Row,
    changed_attributes,
    checked,
    refuse_unlike,
)
from tfdist.envs.spaces import LARGEST_FLOAT32, ArraySpec, Spaces, all_finite
from tfdist.envs.watchdog import Watchdog
from tfdist.envs.wrappers import layers
from tfdist.errors import ConfigError, EnvError
from tfdist.experience import Nest

_NUMBERS = (float, int, np.float32)
_REWARD = ArraySpec("reward", (), np.dtype(np.float32))
_FIRST_PAUSE_SECONDS = 0.25  # it doubles with each failure in a row, so a simulator has time to come back


class SerialPool(EnvPool):
    """Ordinary envs, stepped one after another."""

    def __init__(self, factory: EnvFactory, env_indices: Sequence[int], watchdog: Watchdog, offset: int) -> None:
        super().__init__(factory, env_indices, watchdog)
        self._positions = [index - offset for index in env_indices]  # in a list of envs
        self._envs: list[Any] = [None] * self.size
        self._mask_methods: list[Callable[[], Nest] | None] = [None] * self.size
        self._seeds = [0] * self.size  # of the last reset that had one
        self._ages = [0] * self.size
        self._failures = [0] * self.size  # in a row
        self._infos: list[Info] = [{}] * self.size  # of the latest step
        self._states: list[EnvState] = [{}] * self.size
        self._plain_shape: tuple[int, ...] | None = None
        self.frame = []

    def open(self, seeds: Sequence[int]) -> None:
        self.reset(range(self.size), seeds, [None] * self.size)
        # Most envs return one float array, which needs none of the general casting.
        leaf, dtype = self.spaces.observation.leaves[0], self.frame[0].dtype
        self._plain_shape = leaf.shape if len(self.frame) == 1 and not leaf.path and dtype.kind == "f" else None

    def reset(self, envs: Sequence[int], seeds: Sequence[int | None], options: Sequence[ResetOptions]) -> None:
        for env, seed, option in zip(envs, seeds, options, strict=True):
            self._seeds[env] = self._seeds[env] if seed is None else seed
            while not self._try_reset(env, seed, option):
                seed = None
            self._ages[env] = 0

    def _try_reset(self, env: int, seed: int | None, options: ResetOptions) -> bool:
        """Makes the env first if there is none. False if it broke down, and has been discarded."""
        is_new = self._envs[env] is None
        when = "while it was being made"
        try:
            self.watchdog.arm()
            if is_new:
                made = self._envs[env] = self._factory.make(self.env_indices[env], self._positions[env], self.warn)
                Spaces(made.observation_space, made.action_space)  # refuses other spaces before a reset trips on them
                when = "in set_env"
                self._set_attributes(env, changed_attributes({}, self._states[env]))
                seed = self._seeds[env]
                self.watchdog.arm()
            when = "in reset"
            observation, info = checked(_reset_pair, self._envs[env].reset(seed=seed, options=options))
            if is_new:
                self._admit(env, observation, info)
            self._show(env, observation, info)
        except (Exception, SystemExit) as error:
            self._discard(env, error, when)
            return False
        return True

    def set_state(self, envs: Sequence[int], state: EnvState) -> None:
        self.set_names.update(state)
        for env in envs:
            old, self._states[env] = self._states[env], state
            if old is not state and self._envs[env] is not None:
                with self._blaming(env, "in set_env"):
                    self._set_attributes(env, changed_attributes(old, state))

    def _set_attributes(self, env: int, attributes: Mapping[str, Any]) -> None:
        for name, value in attributes.items():
            set_attribute(self._envs[env], name, value)

    def settable_names(self) -> set[str]:
        one_of_each = self._envs if self._factory.count else self._envs[:1]
        return set.intersection(*map(settable_names, one_of_each))

    def goal_functions(self, env: int) -> GoalFunctions:
        if find_method(self._envs[env], "compute_reward") is None:
            raise ConfigError(
                f"algorithm.hindsight: {self.describe(env)} has no compute_reward(achieved_goal, desired_goal, info). "
                "Add that method, or unset it."
            )
        terminated = partial(self._call_with_goals, env, "compute_terminated")
        has_terminated = find_method(self._envs[env], "compute_terminated") is not None
        return GoalFunctions(
            partial(self._call_with_goals, env, "compute_reward"), terminated if has_terminated else None
        )

    def _call_with_goals(self, env: int, name: str, achieved: Nest, desired: Nest, info: Info) -> float:
        """It looks the method up each time, since `restart_on` may have replaced the env."""
        self.watchdog.arm()
        try:
            method = find_method(self._envs[env], name)
            assert method
            return float(checked(_REWARD.cast, method(achieved, desired, info)))
        except (Exception, SystemExit) as error:
            raise self._blame(error, env, f"in {name}, which is given one step and not a batch") from error

    def step_info(self, env: int) -> Info:
        return dict(self._infos[env])

    def _admit(self, env: int, observation: Nest, info: Info) -> None:
        made = self._envs[env]
        self._mask_methods[env] = mask_method(made)
        masked = find_mask(observation, info, self._mask_methods[env]) is not None
        spaces = Spaces(made.observation_space, made.action_space, masked)
        if not self.frame:
            self.spaces, self.frame = spaces, [spec.zeros(self.size) for spec in spaces.frame_specs]
        refuse_unlike(self.spaces, spaces)
        self._inspect(made, masked, spaces)
        limits = (getattr(layer, "_max_episode_steps", None) or 0 for layer in layers(made))
        self.time_limit = max(self.time_limit, *limits)

    def _discard(self, env: int, error: BaseException, when: str) -> None:
        """Closes an env that raised what `restart_on` lists, so that its next reset makes another. Or else raises."""
        blamed = self._blame(error, env, when)
        if not self._may_restart(error):
            raise blamed from error
        self._failures[env] += 1
        if self._failures[env] >= CRASH_LOOP:
            raise EnvError(
                f"an env failed {CRASH_LOOP} times in a row with nothing delivered, so restart_on does not replace it "
                f"again. The last time, {blamed}"
            ) from error
        traceback.print_exception(error)
        self.restarts.append(f"{self.describe(env)} raised {error!r:.200} {when}")
        self._close(env)
        self._seeds[env] = int(np.random.default_rng(self._seeds[env]).integers(2**31))  # the old may be the cause
        if self._failures[env] > 1:
            self.watchdog.disarm()
            time.sleep(_FIRST_PAUSE_SECONDS * 2 ** (self._failures[env] - 1))

    def _show(self, env: int, observation: Nest, info: Info, final: bool = False) -> None:
        is_plain = type(observation) is np.ndarray and observation.shape == self._plain_shape
        if is_plain and observation.dtype == np.float32 and all_finite(observation):
            self.frame[0][env] = observation
            return
        mask = find_mask(observation, info, self._mask_methods[env]) if self.spaces.masked else None
        if mask is None and self.spaces.masked and not final:
            raise BadValue("the action mask is missing; give one after every reset and step")
        for array, value in zip(self.frame, checked(self.spaces.frame, observation, mask, final), strict=True):
            array[env] = value

    def step(self, envs: Sequence[int], actions: Sequence[np.ndarray], row: Row, autoreset: bool = True) -> list[int]:
        """It runs at every step of every env, so the usual case is written out, and checked once for all envs."""
        layout, first, shape = self.spaces.action, self.frame[0], self._plain_shape
        flat = actions[0] if not layout.leaves[0].path else None
        ages, infos, made, rewards = self._ages, self._infos, self._envs, row.rewards[row.step]
        watchdog, clock, ndarray, replaced = self.watchdog, time.monotonic, np.ndarray, []
        for env in envs:
            try:
                if clock() >= watchdog.renew_at:
                    watchdog.arm()
                ages[env] += 1
                result = made[env].step(layout.nest([leaf[env] for leaf in actions]) if flat is None else flat[env])
                if type(result) is not tuple or len(result) != 5:
                    result = checked(five_tuple, result)
                observation, reward, terminated, truncated, info = result
                if not isinstance(reward, _NUMBERS) or not -LARGEST_FLOAT32 < reward < LARGEST_FLOAT32:
                    reward = checked(_REWARD.cast, reward)
                if type(info) is not dict:
                    info = checked(as_mapping, info)
                infos[env] = info
                if info:
                    self._note(info)
                if terminated or truncated:
                    self._show(env, observation, info, final=True)
                    row.terminated[row.step, env], row.truncated[row.step, env] = bool(terminated), bool(truncated)
                    self._end_episode(env, row, autoreset)
                elif type(observation) is ndarray and observation.shape == shape:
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

    def _note(self, info: Info) -> None:
        self._refuse_late_mask(info)
        for key, number in numbers_in(info).items():
            self.info.add(key, number, 1)

    def last_info(self, env: int) -> dict[str, float]:
        return first_few(numbers_in(self._infos[env])) if self._infos[env] else {}

    def _end_episode(self, env: int, row: Row, autoreset: bool) -> None:
        frame = [array[env].copy() for array in self.frame]
        row.endings.append(Ending(row.step, env, frame, self.last_info(env)))
        self._failures[env] = 0
        if autoreset:
            self.reset((env,), (None,), (None,))

    def _replace(self, env: int, error: BaseException, steps_are_used: bool) -> None:
        """Where only whole episodes are used, the steps before a failure have delivered nothing."""
        if steps_are_used and self._ages[env] > 1:
            self._failures[env] = 0
        self._discard(env, error, self._at_step(env))
        self.reset((env,), (None,), (None,))

    def _at_step(self, env: int) -> str:
        return f"at step {self._ages[env]} of its episode"

    def describe(self, env: int) -> str:
        return f"env {self.env_indices[env]} ({self._factory.name_at(self._positions[env])})"

    def render(self) -> np.ndarray | None:
        with self._blaming(0, "in render"):
            return self._envs[0].render()

    def close(self) -> None:
        for env in range(self.size):
            self._close(env)

    def _close(self, env: int) -> None:
        made, self._envs[env] = self._envs[env], None
        if made is not None:
            self.watchdog.close_env(self.describe(env), made.close)


def _reset_pair(result: object) -> tuple[Nest, Info]:
    try:
        if isinstance(result, tuple | list) and len(result) == 2:
            return result[0], as_mapping(result[1])
    except ValueError:
        pass
    raise ValueError(f"reset must return (observation, info), not {result!r:.200}")
