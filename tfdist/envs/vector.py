"""A native vector env as a pool, in any of Gymnasium's three modes of resetting."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfdist.envs.factories import EnvFactory
from tfdist.envs.masks import find_mask, mask_method
from tfdist.envs.pool import BadValue, EnvPool, Row, checked
from tfdist.envs.spaces import ArraySpec, Spaces
from tfdist.envs.watchdog import Watchdog
from tfdist.errors import ConfigError


class VectorPool(EnvPool):
    steps_together = True

    def __init__(
        self, factory: EnvFactory, env_indices: Sequence[int], seeds: Sequence[int], watchdog: Watchdog
    ) -> None:
        super().__init__(factory.name, env_indices, watchdog)
        with self._blaming(0, "while it was being made"):
            self._env = env = factory.make_vector(env_indices[0], self.size)
        if getattr(env, "num_envs", None) != self.size:
            raise ConfigError(f"vector_env: {factory.name} did not return a vector env of {self.size} envs")
        mode = env.metadata.get("autoreset_mode", "NextStep")
        self._mode = getattr(mode, "value", mode)
        self.time_limit = getattr(env, "max_episode_steps", None) or getattr(env.spec, "max_episode_steps", None) or 0
        self._reward = ArraySpec("reward", (self.size,), np.dtype(np.float32))
        with self._blaming(0, "in reset"):
            observations, info = env.reset(seed=seeds[0])
            self._mask_method = mask_method(env) or _masks_of_parts(env)
            masked = find_mask(observations, info, self._mask_method) is not None
            self.spaces = Spaces(env.single_observation_space, env.single_action_space, masked)
            self._note_unused_mask(masked and not self.spaces.masked)
            self._specs = [ArraySpec(s.name, (self.size, *s.shape), s.dtype) for s in self.spaces.frame_specs]
            self._begin(observations, info)

    def _begin(self, observations: Any, info: Any) -> None:
        self.resetting = np.zeros(self.size, bool) if self._mode == "NextStep" else None
        self._show(observations, info)

    def _show(self, observations: Any, info: Any) -> None:
        arrays = checked(self.spaces.observation.flatten, observations)
        if self.spaces.masked:
            arrays.append(find_mask(observations, info, self._mask_method))
        self.frame = [checked(spec.cast, array) for spec, array in zip(self._specs, arrays, strict=True)]
        checked(self.spaces.check_choices, self.frame)

    def reset(self, envs: Sequence[int], seeds: Sequence[int | None], options: Sequence[Any]) -> None:
        if any(repr(option) != repr(options[0]) for option in options):
            raise ConfigError("a native vector env resets all its envs alike, so give one mapping of reset_options")
        with self._blaming(0, "in reset"):
            self._begin(*self._env.reset(seed=seeds[0], options=options[0]))

    def step(self, envs: Sequence[int], actions: Sequence[np.ndarray], row: Row, restart: bool = True) -> None:
        self.watchdog.pet()
        try:
            observations, rewards, terminated, truncated, info = self._env.step(self.spaces.action.nest(actions))
            row.rewards[:], row.terminated[:], row.truncated[:] = (
                checked(self._reward.cast, rewards),
                terminated,
                truncated,
            )
            self._show(observations, info)
            self._refuse_late_mask(info)
            self._note_vector_info(info)
            ended = row.terminated | row.truncated
            if self.resetting is not None:
                self.resetting = ended
            if ended.any():
                self._end_episodes(ended, info, row, restart)
        except (Exception, SystemExit) as error:
            raise self._blame(error, 0, "in a step of its vector") from error

    def _end_episodes(self, ended: np.ndarray, info: Any, row: Row, restart: bool) -> None:
        for env in np.flatnonzero(ended):
            if self._mode != "SameStep":
                row.finals.append([array[env].copy() for array in self.frame])
                continue
            if "final_obs" not in info:
                raise BadValue("info has no 'final_obs', which the SameStep mode of resetting needs")
            observation, masks = info["final_obs"][env], find_mask(None, info.get("final_info"), None)
            mask = find_mask(observation, None, None) if masks is None else masks[env]
            row.finals.append(checked(self.spaces.frame, observation, mask, True))
            for array, final in zip(self.frame, row.finals[-1], strict=True) if not restart else ():
                array[env] = final
        if self._mode == "Disabled":
            before = self.frame
            self._show(*self._env.reset(options={"reset_mask": ended}))
            for array, kept in zip(self.frame, before, strict=True):  # its info speaks only of those that it reset
                array[~ended | (not restart)] = kept[~ended | (not restart)]

    def _note_vector_info(self, info: Mapping[str, Any]) -> None:
        for key, values in info.items():
            if isinstance(values, np.ndarray) and values.shape == (self.size,) and values.dtype.kind in "biuf":
                present = values[info.get(f"_{key}", slice(None))]
                if len(present) and not str(key).startswith("_"):
                    self._note_number(str(key), float(present.sum()), len(present))

    def render(self) -> Any:
        with self._blaming(0, "in render"):
            pictures = self._env.render()
        return None if pictures is None else pictures[0]

    def close(self) -> None:
        self.watchdog.pet()
        with contextlib.suppress(Exception):  # the run's result does not depend on it
            self._env.close()
        self.watchdog.rest()


def _masks_of_parts(env: Any) -> Any:
    """For a vector of single envs, each of which may have an `action_masks` method."""
    inner = env.unwrapped
    if hasattr(inner, "call") and all(inner.call("has_wrapper_attr", "action_masks")):
        return lambda: inner.call("action_masks")
    return None
