"""Gives old Gym, dm_env and TF-Agents envs the Gymnasium interface, without importing their packages."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from tfdist.core.errors import ConfigError
from tfdist.envs.attributes import class_names
from tfdist.envs.info import DISCOUNT_KEY
from tfdist.envs.multiagent.games import as_game, has_several_agents


def adapt(env: Any) -> Any:
    """Returns any supported library's env as a Gymnasium env or a multi-agent `Game`, or else raises ConfigError."""
    if has_several_agents(env):
        return as_game(env)
    if is_vector_env(env):
        raise ConfigError(f"{type(env).__name__} is a vector env; set vector_env=true and take num_envs")
    if _gives_time_steps(env):
        return TimeStepEnv(env)
    for needed in ("reset", "step", "observation_space", "action_space"):
        if not hasattr(env, needed):
            raise ConfigError(f"the env factory returned {env!r:.100}, which has no {needed}; return a Gymnasium env")
    if isinstance(env, gymnasium.Env) and takes_keyword(env.reset, "seed") and takes_keyword(env.reset, "options"):
        return env
    return OldGymEnv(env)


def is_vector_env(env: object) -> bool:
    return hasattr(env, "num_envs") and hasattr(env, "single_action_space")


def _gives_time_steps(env: Any) -> bool:
    """Returns True for a dm_env or TF-Agents env, whose `step` returns a `TimeStep`."""
    # The classes are checked first, because a TF-Agents wrapper of a Gym env has an `action_space` too.
    bases = {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in type(env).__mro__}
    if bases & {"tf_agents.PyEnvironment", "dm_env.Environment"}:
        return True
    return hasattr(env, "observation_spec") and hasattr(env, "action_spec") and not hasattr(env, "action_space")


def takes_keyword(function: Any, name: str) -> bool:
    try:
        inspect.signature(function).bind_partial(**{name: None})
    except TypeError:
        return False
    except ValueError:  # the function is written in C, so only a call can tell
        pass
    return True


class _Adapter(gymnasium.Env):
    """The base of the Gymnasium envs that hold another library's env as `inner`."""

    def __init__(self, env: Any) -> None:
        self.inner = env
        if isinstance(metadata := getattr(env, "metadata", None), Mapping):
            self.metadata = {"render_fps": metadata.get("video.frames_per_second"), **metadata}

    @property
    def action_masks(self) -> Any:
        return self.inner.action_masks

    def _seed(self, seed: int | None) -> None:
        if seed is not None and callable(getattr(self.inner, "seed", None)):
            # TF-Agents' base class raises this. Such an env draws from the global generators, which are seeded.
            with contextlib.suppress(NotImplementedError):
                self.inner.seed(seed)

    def _refuse_options(self, options: Any) -> None:
        if options:
            raise ConfigError(f"{type(self.inner).__name__}.reset takes no options; add that parameter to it")

    def render(self) -> Any:
        return self.inner.render(mode="rgb_array") if takes_keyword(self.inner.render, "mode") else self.inner.render()

    def close(self) -> None:
        if hasattr(self.inner, "close"):
            self.inner.close()


class OldGymEnv(_Adapter):
    """Adapts an old Gym env, whose `reset` may take no seed and return no info, and whose `step` may return `done`."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.observation_space = _from_gym(env.observation_space)
        self.action_space = _from_gym(env.action_space)
        # An old wrapper takes **kwargs whatever lies inside it, so ask the innermost env.
        reset = getattr(env, "unwrapped", env).reset
        self._takes_seed = takes_keyword(reset, "seed")
        self._takes_options = takes_keyword(reset, "options")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        arguments: dict[str, Any] = {}
        if self._takes_seed:
            arguments["seed"] = seed
        else:
            self._seed(seed)
        if self._takes_options:
            arguments["options"] = options
        else:
            self._refuse_options(options)
        result = self.inner.reset(**arguments)
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        space = self.observation_space
        if has_info and isinstance(space, spaces.Tuple) and len(space) == 2 and isinstance(space[1], spaces.Dict):
            has_info = result[1].keys() != space[1].keys()
        return result if has_info else (result, {})

    def step(self, action: Any) -> Any:
        return five_tuple(self.inner.step(action))


def five_tuple(result: Any) -> Any:
    """Returns a step's result as Gymnasium's five values, splitting old Gym's `done` into terminated and truncated."""
    if not isinstance(result, tuple | list) or len(result) not in (4, 5):
        raise ValueError(f"step must return (observation, reward, terminated, truncated, info), not {result!r:.200}")
    if len(result) == 5:
        return result
    observation, reward, done, info = result
    truncated = bool(done and info and info.get("TimeLimit.truncated"))
    return observation, reward, bool(done) and not truncated, truncated, info or {}


def _from_gym(space: Any) -> Any:
    """Converts a space of the old `gym` package into the same Gymnasium space."""
    if isinstance(space, spaces.Space):
        return space
    kinds = class_names(space)
    if "Box" in kinds:
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if "Discrete" in kinds:
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(space.nvec)
    if "MultiBinary" in kinds:
        return spaces.MultiBinary(space.n)
    if "Dict" in kinds:
        return spaces.Dict([(key, _from_gym(part)) for key, part in space.spaces.items()])
    if "Tuple" in kinds:
        return spaces.Tuple([_from_gym(part) for part in space.spaces])
    return space  # refused by name when the spaces are read


class TimeStepEnv(_Adapter):
    """Adapts a dm_env or TF-Agents env. A last step with discount 0 is a termination, and any other is a truncation."""

    _LAST = 2

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._has_info = hasattr(env, "get_info")
        if getattr(env, "batched", False):
            raise ConfigError(f"{type(env).__name__} is batched; pass a factory for one of its envs instead")
        self._action_spec = env.action_spec()
        self.observation_space = _from_spec(env.observation_spec())
        self.action_space = _from_spec(self._action_spec, action=True)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._refuse_options(options)
        self._seed(seed)
        return self.inner.reset().observation, {}

    def step(self, action: Any) -> Any:
        step = self.inner.step(_to_spec(action, self._action_spec))
        last = int(step.step_type) == self._LAST
        terminated = last and not np.any(step.discount)
        info = self._info()
        if step.discount is not None:
            info = {**info, DISCOUNT_KEY: np.asarray(step.discount).item()}
        reward = 0.0 if step.reward is None else step.reward
        return step.observation, reward, terminated, last and not terminated, info

    def _info(self) -> Any:
        """Returns the info of the last step, which a TF-Agents env gives through `get_info`."""
        try:
            info = self.inner.get_info() if self._has_info else None
        except NotImplementedError:
            self._has_info = False
            info = None
        return info if isinstance(info, Mapping) else {}


def _from_spec(spec: Any, action: bool = False) -> Any:
    """Converts a nest of dm_env or TF-Agents array specs into a Gymnasium space."""
    if isinstance(spec, Mapping):
        return spaces.Dict([(key, _from_spec(part, action)) for key, part in spec.items()])
    if isinstance(spec, list | tuple):
        return spaces.Tuple([_from_spec(part, action) for part in spec])
    dtype = np.dtype(spec.dtype)
    shape = tuple(spec.shape)
    if dtype.kind not in "biuf":
        return spec
    if dtype.kind == "b":
        return spaces.MultiBinary(shape) if shape else spaces.Discrete(2)
    widest = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    low = np.broadcast_to(getattr(spec, "minimum", widest[0]), shape).astype(dtype)
    high = np.broadcast_to(getattr(spec, "maximum", widest[1]), shape).astype(dtype)
    counts = high.astype(np.float64) - low + 1
    if dtype.kind != "f" and (action or hasattr(spec, "num_values")) and counts.max() <= 10_000:
        counts = counts.astype(np.int64)
        return spaces.MultiDiscrete(counts, start=low) if shape else spaces.Discrete(int(counts), start=int(low))
    return spaces.Box(low, high, shape, dtype.type)


def _to_spec(action: Any, spec: Any) -> Any:
    """Converts an action into the containers and dtypes that the env's action spec asks for."""
    if isinstance(spec, Mapping):
        return {key: _to_spec(action[key], part) for key, part in spec.items()}
    if isinstance(spec, list | tuple):
        parts = [_to_spec(*pair) for pair in zip(action, spec, strict=True)]
        return spec._make(parts) if hasattr(spec, "_make") else type(spec)(parts)
    return np.asarray(action, spec.dtype)
