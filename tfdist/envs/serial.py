"""Ordinary envs as a pool."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfdist.envs.adapters import five_tuple
from tfdist.envs.factories import EnvFactory
from tfdist.envs.masks import find_mask, layers, mask_method
from tfdist.envs.pool import BadValue, EnvPool, Row, checked, refuse_unlike
from tfdist.envs.spaces import LARGEST_FLOAT32, ArraySpec, Spaces, all_finite
from tfdist.envs.watchdog import Watchdog

_NUMBERS = (float, int, np.float32)
_REWARD = ArraySpec("reward", (), np.dtype(np.float32))


class SerialPool(EnvPool):
    """Ordinary envs, stepped one after another."""

    def __init__(
        self, factory: EnvFactory, env_indices: Sequence[int], seeds: Sequence[int], watchdog: Watchdog, first: int
    ) -> None:
        super().__init__(factory.name, env_indices, watchdog)
        self._envs: list[Any] = []
        self._mask_methods: list[Any] = []
        self._ages = [0] * self.size
        try:
            for env, seed in enumerate(seeds):
                self._add(env, factory, first + env, seed)
        except BaseException:
            self.close()
            raise
        wrappers = [layer for env in self._envs for layer in layers(env)]
        self.time_limit = max((getattr(layer, "_max_episode_steps", None) or 0) for layer in wrappers)
        for name, setting in (
            ("NormalizeObservation", "normalize_observations"),
            ("NormalizeReward", "normalize_rewards"),
        ):
            if any(type(layer).__name__ == name and getattr(layer, "update_running_mean", True) for layer in wrappers):
                self.warnings.append(
                    f"each env's {name} wrapper keeps statistics of its own, which are not saved, so evaluations and "
                    f"exports will not match training. Remove it, and set algorithm.{setting} instead."
                )
        # Most envs return one float array, which needs none of the general casting.
        leaf, dtype = self.spaces.observation.leaves[0], self.frame[0].dtype
        self._plain_shape = leaf.shape if len(self.frame) == 1 and not leaf.path and dtype.kind == "f" else None

    def _add(self, env: int, factory: EnvFactory, position: int, seed: int) -> None:
        with self._blaming(env, "while it was being made"):
            made = factory.make(self.env_indices[env], position)
            self._envs.append(made)
            Spaces(made.observation_space, made.action_space)  # refuses other spaces before a reset trips on them
        with self._blaming(env, "in reset"):
            observation, info = checked(_reset_pair, made.reset(seed=seed))
            self._mask_methods.append(mask_method(made))
            masked = find_mask(observation, info, self._mask_methods[env]) is not None
            spaces = Spaces(made.observation_space, made.action_space, masked)
            self._note_unused_mask(masked and not spaces.masked)
            if env == 0:
                self.spaces = spaces
                self.frame = [spec.zeros(self.size) for spec in spaces.frame_specs]
            refuse_unlike(self.spaces, spaces)
            self._show(env, observation, info)

    def _show(self, env: int, observation: Any, info: Any, final: bool = False) -> None:
        mask = find_mask(observation, info, self._mask_methods[env]) if self.spaces.masked else None
        if mask is None and self.spaces.masked and not final:
            raise BadValue("the action mask is missing; give one after every reset and step")
        for array, value in zip(self.frame, checked(self.spaces.frame, observation, mask, final), strict=True):
            array[env] = value

    def reset(self, envs: Sequence[int], seeds: Sequence[int | None], options: Sequence[Any]) -> None:
        for env, seed, option in zip(envs, seeds, options, strict=True):
            with self._blaming(env, "in reset"):
                self._show(env, *checked(_reset_pair, self._envs[env].reset(seed=seed, options=option)))
            self._ages[env] = 0

    def step(self, envs: Sequence[int], actions: Sequence[np.ndarray], row: Row, restart: bool = True) -> None:
        """It runs at every step of every env, so the usual case is written out, and checked once for all envs."""
        layout, first, shape = self.spaces.action, self.frame[0], self._plain_shape
        flat = actions[0] if not layout.leaves[0].path else None
        pet, ages, rewards, made, ndarray = self.watchdog.pet, self._ages, row.rewards, self._envs, np.ndarray
        env = 0
        try:
            for env in envs:
                pet()
                ages[env] += 1
                result = made[env].step(layout.nest([leaf[env] for leaf in actions]) if flat is None else flat[env])
                if type(result) is not tuple or len(result) != 5:
                    result = checked(five_tuple, result)
                observation, reward, terminated, truncated, info = result
                if not isinstance(reward, _NUMBERS) or not -LARGEST_FLOAT32 < reward < LARGEST_FLOAT32:
                    reward = checked(_REWARD.cast, reward)
                rewards[env] = reward
                if info:
                    self._refuse_late_mask(info)
                    self._note_info(info)
                if terminated or truncated:
                    row.terminated[env], row.truncated[env] = bool(terminated), bool(truncated)
                    self._show(env, observation, info, final=True)
                    row.finals.append([array[env].copy() for array in self.frame])
                    if restart:
                        self.reset((env,), (None,), (None,))
                elif type(observation) is ndarray and observation.shape == shape:
                    first[env] = observation
                else:
                    self._show(env, observation, info)
            if shape is not None and not all_finite(first):
                for env in envs:
                    self._show(env, first[env], {})
        except (Exception, SystemExit) as error:
            raise self._blame(error, env, f"at step {ages[env]} of its episode") from error

    def render(self) -> Any:
        with self._blaming(0, "in render"):
            return self._envs[0].render()

    def close(self) -> None:
        for env in self._envs:
            self.watchdog.pet()
            with contextlib.suppress(Exception):  # the run's result does not depend on it
                env.close()
        self.watchdog.rest()


def _reset_pair(result: Any) -> tuple[Any, Any]:
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping | None)):
        raise ValueError(f"reset must return (observation, info), not {result!r:.200}")
    return result[0], result[1]
