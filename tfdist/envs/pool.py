"""Steps several envs as one, and checks everything that they return."""

from __future__ import annotations

import contextlib
import functools
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import gymnasium
import numpy as np

from tfdist.config import secrets, tagged
from tfdist.config.references import resolve_arguments
from tfdist.core.env_spaces import EnvSpaces
from tfdist.core.errors import BadValue, ConfigError, EnvError, TfdistError, Warn
from tfdist.core.experience import Nest
from tfdist.core.spaces import LARGEST_FLOAT32, ArraySpec, Spaces
from tfdist.envs.factories import EnvFactory
from tfdist.envs.info import Info, InfoSums
from tfdist.envs.masks import unusable_mask
from tfdist.envs.watchdog import Watchdog
from tfdist.envs.wrappers import warnings_about

T = TypeVar("T")

CRASH_LOOP = 5
"""An env or a task that fails this often in a row, with nothing delivered in between, is given up."""

PLAIN_NUMBERS = (float, int, np.float32)
_REWARD = ArraySpec("reward", (), np.dtype(np.float32))

ResetOptions = Mapping[str, Any] | None
EnvState = Mapping[str, str]
"""What `set_env` has set: attributes by name, as tagged JSON."""


GoalFunction = Callable[[Nest, Nest, Info], float]
"""A function of one achieved goal, one desired goal, and the `info` of that step."""


class GoalFunctions(NamedTuple):
    """A goal env's `compute_reward`, and its `compute_terminated` if it has one."""

    reward: GoalFunction
    terminated: GoalFunction | None


class EpisodeEnd(NamedTuple):
    """The last step of an episode."""

    step: int
    env: int
    frame: list[np.ndarray]
    info: dict[str, float] | None
    """None if the env broke down, so that the episode is not whole and does not count."""


@dataclass
class StepBuffers:
    """Where one step of all envs is written: row `step` of each array, which is `[steps, envs]`."""

    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    discounts: np.ndarray
    ends: list[EpisodeEnd] = field(default_factory=list)
    step: int = 0

    @classmethod
    def for_one_step(cls, size: int) -> StepBuffers:
        shape = (1, size)
        return cls(np.zeros(shape), np.zeros(shape, bool), np.zeros(shape, bool), np.ones(shape, np.float32))


class Pool(ABC):
    """Envs with the same spaces, which have one agent or several."""

    render_fps: float | None = None
    time_limit = 0
    """The longest time limit that any of the envs is known to have, or 0."""
    steps_together = False
    """Whether stepping or resetting one env moves all of them."""

    def __init__(self, factory: EnvFactory, env_indices: Sequence[int], watchdog: Watchdog, warn: Warn) -> None:
        self._factory = factory
        self.env_indices = list(env_indices)
        self.size = len(env_indices)
        self.name = factory.name
        self.watchdog = watchdog
        self.warn = functools.cache(warn)  # so that each warning is given once
        self.info = InfoSums()
        self.restarts: list[str] = []
        """What each env that was replaced had raised. The reader empties it."""
        self.set_names: set[str] = set()
        """The attributes that `set_state` has been given."""

    @property
    @abstractmethod
    def env_spaces(self) -> EnvSpaces: ...

    @abstractmethod
    def first_frames(self) -> dict[str, list[np.ndarray]]:
        """Returns the frame of each agent that must act now in the first env, by the agent's name."""

    @abstractmethod
    def open(self, seeds: Sequence[int]) -> None:
        """Makes and resets the envs."""

    @abstractmethod
    def reset(self, envs: Sequence[int], seeds: Sequence[int | None], options: Sequence[ResetOptions]) -> None: ...

    @abstractmethod
    def set_state(self, envs: Sequence[int], state: EnvState) -> None:
        """Sets the attributes that have changed. An env that is made later gets them before its first reset."""

    @abstractmethod
    def settable_names(self) -> set[str]:
        """The attributes that all its envs have. Empty if that cannot be known."""

    @abstractmethod
    def render(self) -> np.ndarray | None:
        """A picture of the first env."""

    @abstractmethod
    def close(self) -> None: ...

    def idle_agents(self) -> list[str]:
        """Returns the agents that the envs list, but that have not had a turn yet."""
        return []

    def describe(self, env: int) -> str:
        return f"env {self.env_indices[env]} ({self.name})"

    def _may_restart(self, error: BaseException) -> bool:
        """Whether `restart_on` lists it. What tfdist itself has found wrong would only recur."""
        return isinstance(error, self._factory.restart_on) and not isinstance(error, BadValue | TfdistError)

    @contextlib.contextmanager
    def _blaming(self, env: int, when: str) -> Iterator[None]:
        self.watchdog.arm()
        try:
            yield
        except (Exception, SystemExit) as error:
            raise self._blame(error, env, when) from error

    def _blame(self, error: BaseException, env: int, when: str) -> TfdistError:
        who = self.describe(env)
        if isinstance(error, TfdistError):
            return error
        if isinstance(error, ImportError | gymnasium.error.DependencyNotInstalled):
            cause = f" ({error.__cause__})" if error.__cause__ else ""
            return ConfigError(f"{who} needs a module that is not installed here: {error}{cause}")
        if isinstance(error, BadValue):
            problem = secrets.mask(str(error))
            return EnvError(f"{who} returned a bad value {when}: {problem}. Mend the env or its declared spaces.")
        return EnvError(f"{who} raised {when}:\n{masked_traceback(error)}")


def masked_traceback(error: BaseException) -> str:
    """Returns an env's error as Python prints it, without the secrets that the env was given."""
    return secrets.mask("".join(traceback.format_exception(error)).rstrip())


class EnvPool(Pool):
    """Envs with one agent. `frame` holds what each one shows now, as `[envs, ...]` arrays."""

    spaces: Spaces
    frame: list[np.ndarray]
    resetting: np.ndarray | None = None
    """For a vector env that resets on the next step: the envs whose next step is such a filler."""

    @property
    def env_spaces(self) -> EnvSpaces:
        return EnvSpaces.of_one(self.spaces)

    def first_frames(self) -> dict[str, list[np.ndarray]]:
        return {agent: [array[0] for array in self.frame] for agent in self.env_spaces.agents}

    @abstractmethod
    def step(
        self, envs: Sequence[int], actions: Sequence[np.ndarray], buffers: StepBuffers, autoreset: bool = True
    ) -> list[int]:
        """Steps `envs`. Returns those that took no step, because they broke down and a new env took their place."""

    @abstractmethod
    def last_info(self, env: int) -> dict[str, float]:
        """The numbers in the `info` of its latest step."""

    def goal_functions(self, env: int) -> GoalFunctions:
        """For hindsight, which a vector env cannot have."""
        raise NotImplementedError

    def step_info(self, env: int) -> Info:
        """A copy of the `info` of its latest step. For hindsight too."""
        raise NotImplementedError

    def _inspect(self, env: object, has_mask: bool, spaces: Spaces) -> None:
        """Notes what a user should know about an env that has just been made."""
        if has_mask and not spaces.masked:
            raise unusable_mask("the env", spaces)
        for text in warnings_about(env, self._factory.kwargs, self._factory.rules):
            self.warn(text)
        self.render_fps = self.render_fps or (getattr(env, "metadata", None) or {}).get("render_fps")

    def _refuse_late_mask(self, info: Info) -> None:
        if "action_mask" in info and not self.spaces.masked:
            if not self.spaces.mask_size:
                raise unusable_mask("the env", self.spaces)
            raise BadValue("step gives an action mask, but reset gave none; give one there too, or add action_masks()")


def as_reward(value: Any) -> float:
    if isinstance(value, PLAIN_NUMBERS) and -LARGEST_FLOAT32 < value < LARGEST_FLOAT32:
        return float(value)
    return float(checked(_REWARD.cast, value))


def as_discount(value: float) -> float:
    if not 0 <= value <= 1:
        raise BadValue(f"the discount should be from 0 to 1, but is {value}")
    return value


def checked(function: Callable[..., T], *arguments: object) -> T:
    try:
        return function(*arguments)
    except ValueError as error:
        raise BadValue(str(error)) from None


def refuse_unlike(first: EnvSpaces, other: EnvSpaces) -> None:
    if not other.fits(first):
        raise ConfigError(f"the envs differ: one has {first}, and another has {other}")


def changed_attributes(old: EnvState, new: EnvState) -> dict[str, Any]:
    """Decodes the attributes that differ. Each call does so afresh, so no two envs share a value."""
    changed = {name: tagged.loads(text) for name, text in sorted(new.items()) if old.get(name) != text}
    attributes = resolve_arguments(changed, ("set_env",))
    secrets.remember_secrets({"set_env": attributes})
    return attributes
