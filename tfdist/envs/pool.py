"""Steps several envs as one, and checks everything that they return."""

from __future__ import annotations

import contextlib
import math
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np

from tfdist.envs.spaces import Spaces
from tfdist.envs.watchdog import Watchdog
from tfdist.errors import ConfigError, EnvError, TfdistError

MAX_INFO_KEYS = 64
_INFO_NUMBERS = (float, int, np.floating, np.integer, np.bool_)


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
