"""Keeps a wrapped goal env's `compute_reward` consistent with the rewards of its steps, as hindsight requires."""

from __future__ import annotations

import copy
import functools
import inspect
import math
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

from tfdist.core.errors import ConfigError
from tfdist.core.experience import Nest
from tfdist.envs.wrappers import layers

_RECENT_GOALS = 16


def with_goal_checks(env: gymnasium.Env) -> gymnasium.Env:
    """Returns the env, wrapped in `WrappedGoals` if there are wrappers outside the env that has `compute_reward`."""
    around: list[gymnasium.Wrapper] = []
    for layer in layers(env):
        if inspect.getattr_static(layer, "compute_reward", None) is not None:
            return WrappedGoals(env, around) if around else env
        around.append(layer)
    return env


class WrappedGoals(gymnasium.Wrapper):
    """A wrapper that applies a goal env's reward wrappers to `compute_reward` too.

    Its `step` raises ConfigError if another wrapper changes the goals so that `compute_reward` would be wrong.
    """

    def __init__(self, env: gymnasium.Env, around: list[gymnasium.Wrapper]) -> None:
        """Wraps `env`. `around` lists its wrappers outside the env that has `compute_reward`, outermost first."""
        super().__init__(env)
        owner: Any = around[-1].env
        self._compute_reward = owner.compute_reward
        self._reward_wrappers = [layer for layer in reversed(around) if isinstance(layer, gymnasium.RewardWrapper)]
        self._inner_observation: Any = None
        # `step` is patched, because a new inner wrapper would hide the owner's attributes from the next wrapper.
        owner.step = functools.partial(self._inner_step, owner.step)
        self._recent: deque[tuple[Nest, Nest]] = deque(maxlen=_RECENT_GOALS)
        """Holds recently achieved goals, each as a pair of its values inside and outside the wrappers."""
        self._steps = 0

    def _inner_step(self, step: Callable[[Any], Any], action: Any) -> Any:
        result = step(action)
        self._inner_observation = copy.deepcopy(result[0])  # a wrapper may change it in place
        return result

    def compute_reward(self, achieved: Nest, desired: Nest, info: Mapping[str, Any]) -> Any:
        reward = self._compute_reward(achieved, desired, info)
        for wrapper in self._reward_wrappers:
            reward = wrapper.reward(reward)
        return reward

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        outer, *_, info = result
        inner = self._inner_observation
        keys = ("achieved_goal", "desired_goal")
        if isinstance(inner, Mapping) and all(key in inner for key in keys):
            achieved, desired = ((inner[key], copy.deepcopy(outer[key])) for key in keys)
            if not (_are_close(*achieved) and _are_close(*desired)):
                self._steps += 1
                self._recent.append(achieved)
                for goal in (desired, self._recent[self._steps % len(self._recent)]):
                    self._require_same_reward(achieved, goal, info)
        return result

    def _require_same_reward(self, achieved: tuple[Nest, Nest], goal: tuple[Nest, Nest], info: Any) -> None:
        inner, outer = (np.asarray(self._compute_reward(achieved[i], goal[i], info)).item() for i in range(2))
        if not math.isclose(inner, outer, rel_tol=1e-3, abs_tol=1e-4):
            raise ConfigError(
                f"algorithm.hindsight: a wrapper changes the goals, so compute_reward gives {outer:.4g} for a step "
                f"that the env scores as {inner:.4g}. Leave achieved_goal and desired_goal as they are, or give that "
                "wrapper a compute_reward of its own."
            )


def _are_close(first: Nest, second: Nest) -> bool:
    """Returns True if two goals are equal apart from rounding, such as a cast to float32."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_are_close(first[key], second[key]) for key in first)
    try:
        return np.shape(first) == np.shape(second) and bool(np.allclose(first, second))
    except (TypeError, ValueError):  # they are not arrays of numbers
        return False
