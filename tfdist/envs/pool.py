"""Steps several envs as one, and checks everything that they return."""

from __future__ import annotations

import contextlib
import math
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np

from tfdist.envs.adapters import five_tuple
from tfdist.envs.factories import EnvFactory
from tfdist.envs.spaces import LARGEST_FLOAT32, ArraySpec, Spaces, all_finite
from tfdist.envs.watchdog import Watchdog
from tfdist.errors import ConfigError, EnvError, TfdistError

MAX_INFO_KEYS = 64
_NUMBERS = (float, int, np.float32)
_INFO_NUMBERS = (float, int, np.floating, np.integer, np.bool_)
_REWARD = ArraySpec("reward", (), np.dtype(np.float32))


@dataclass
class Row:
    """Where one step of all envs is written. Each array is `[envs]`."""

    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    finals: list[list[np.ndarray]] = field(default_factory=list)
    """Gains the final frame of each episode that ends, in the order of the envs."""


class EnvPool(ABC):
    """Envs with the same spaces. `frame` holds what each one shows now, as `[envs, ...]` arrays."""

    spaces: Spaces
    frame: list[np.ndarray]
    time_limit: int
    """The longest that any of them has, or 0."""
    steps_together = False
    """Whether stepping or resetting one env moves all of them."""
    resetting: np.ndarray | None = None
    """For a vector env that resets on the next step: the envs whose next step is such a filler."""

    def __init__(self, name: str, env_indices: Sequence[int], watchdog: Watchdog) -> None:
        self.name, self.env_indices, self.watchdog = name, list(env_indices), watchdog
        self.size = len(env_indices)
        self._info: dict[str, list[float]] = {}
        self.warnings: list[str] = []

    @abstractmethod
    def reset(self, envs: Sequence[int], seeds: Sequence[int | None], options: Sequence[Any]) -> None: ...

    @abstractmethod
    def step(self, envs: Sequence[int], actions: Sequence[np.ndarray], row: Row, restart: bool = True) -> None:
        """Steps `envs`. With `restart`, an env whose episode ends is reset."""

    @abstractmethod
    def render(self) -> Any:
        """A picture of the first env."""

    @abstractmethod
    def close(self) -> None: ...

    def drain_info(self) -> dict[str, tuple[float, int]]:
        """The sum and count of each number that the envs' `info` has held since the last call."""
        info, self._info = self._info, {}
        return {key: (total, int(count)) for key, (total, count) in info.items()}

    def _note_unused_mask(self, unused: bool) -> None:
        if unused:
            self.warnings.append("the env's action mask is not used: only Discrete and MultiDiscrete can be masked.")

    def _refuse_late_mask(self, info: Mapping[Any, Any]) -> None:
        if "action_mask" in info and self.spaces.mask_size and not self.spaces.masked:
            raise BadValue("step gives an action mask, but reset gave none; give one there too, or add action_masks()")

    def _note_info(self, info: Mapping[Any, Any], prefix: str = "") -> None:
        for key, value in info.items():
            if isinstance(value, _INFO_NUMBERS):
                self._note_number(f"{prefix}{key}", float(value), 1)
            elif isinstance(value, dict) and not prefix and key != "action_mask":
                self._note_info(value, f"{key}/")

    def _note_number(self, key: str, total: float, count: int) -> None:
        if math.isfinite(total) and (key in self._info or len(self._info) < MAX_INFO_KEYS):
            sums = self._info.setdefault(key, [0.0, 0])
            sums[0] += total
            sums[1] += count

    @contextlib.contextmanager
    def _blaming(self, env: int, when: str) -> Iterator[None]:
        self.watchdog.pet()
        try:
            yield
        except (Exception, SystemExit) as error:
            raise self._blame(error, env, when) from error

    def _blame(self, error: BaseException, env: int, when: str) -> TfdistError:
        who = f"env {self.env_indices[env]} ({self.name})"
        if isinstance(error, TfdistError):
            return error
        if isinstance(error, ImportError | gymnasium.error.DependencyNotInstalled):
            return ConfigError(f"{who} needs a module that is not installed here: {error}")
        if isinstance(error, BadValue):
            return EnvError(f"{who} returned a bad value {when}: {error}. Mend the env or its declared spaces.")
        return EnvError(f"{who} raised {when}:\n{''.join(traceback.format_exception(error)).rstrip()}")


class BadValue(Exception):
    """The env did not raise, but what it returned does not fit its spaces."""


def checked(function: Any, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except ValueError as error:
        raise BadValue(str(error)) from None


def refuse_unlike(first: Spaces, other: Spaces) -> None:
    if not other.fits(first):
        raise ConfigError(f"the envs differ: one has {first}, and another has {other}")


def find_mask(observation: Any, info: Any, method: Any) -> Any:
    """The action mask, by whichever of the three conventions the env follows, or None."""
    for holder in (info, observation):
        if isinstance(holder, Mapping) and "action_mask" in holder:
            return holder["action_mask"]
    return method() if callable(method) else method


def mask_method(env: Any) -> Callable[[], Any] | None:
    """Call it after a reset. It looks `action_masks` up anew each time, since that may be a property."""
    holder = next((layer for layer in layers(env) if hasattr(layer, "action_masks")), None)
    return None if holder is None else lambda: find_mask(None, None, holder.action_masks)


def layers(env: Any) -> Iterator[Any]:
    """The env's wrappers, and then the env inside them."""
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from layers(env.env)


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
