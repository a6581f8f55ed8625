"""Defines pools, which are groups of envs that are stepped together, and checks everything that the envs return."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import gymnasium
import numpy as np

from tfdist.config import secrets, tagged
from tfdist.config.references import resolve_arguments
from tfdist.core.env_spaces import EnvSpaces
from tfdist.core.errors import BadValue, ConfigError, EnvError, TfdistError, Warn, is_debugger_quit
from tfdist.core.experience import Nest
from tfdist.core.sets import SetRules
from tfdist.core.spaces import LARGEST_FLOAT32, ArraySpec, Spaces
from tfdist.envs.attributes import set_attribute, settable_names
from tfdist.envs.factories import EnvFactory
from tfdist.envs.info import Info, InfoReader, InfoSums, InfoValues, unusable_mask
from tfdist.envs.watchdog import Watchdog
from tfdist.envs.wrappers import layers, warnings_about

T = TypeVar("T")

CRASH_LOOP = 5
"""The number of failures in a row, with no result in between, after which an env or a task is not restarted."""

PLAIN_NUMBERS = (float, int, np.float32)
_FIRST_PAUSE_SECONDS = 0.25  # doubles with each failure in a row, so a simulator has time to come back
_REWARD = ArraySpec("reward", (), np.dtype(np.float32))

ResetOptions = Mapping[str, Any] | None
EnvState = Mapping[str, str]
"""The env attributes that the user has set with `set_env`, by name. Each value is JSON that records its type."""


GoalFunction = Callable[[Nest, Nest, Info], float]
"""A function that computes a step's reward or termination from its achieved goal, a desired goal and its `info`."""


class GoalFunctions(NamedTuple):
    """A goal env's `compute_reward`, and its `compute_terminated` if it has one."""

    reward: GoalFunction
    terminated: GoalFunction | None


class EpisodeEnd(NamedTuple):
    """The last step of an episode, with its final observation."""

    step: int
    env: int
    frame: list[np.ndarray]
    info: dict[str, float] | None
    """The numbers in the episode's last `info`, or None if the env failed, so that the episode does not count."""


@dataclass
class StepBuffers:
    """The `[steps, envs]` arrays that receive rewards, end flags, discounts and times. `step` is the row to write."""

    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    discounts: np.ndarray
    elapsed: np.ndarray
    ends: list[EpisodeEnd] = field(default_factory=list)
    step: int = 0
    info: dict[tuple[int, int], InfoValues] = field(default_factory=dict)
    """The `info` values that the `info_keys` setting names, by step and env. A step with no `info` is left out."""

    @classmethod
    def for_one_step(cls, size: int) -> StepBuffers:
        shape = (1, size)
        discounts, elapsed = np.ones((2, *shape), np.float32)
        return cls(np.zeros(shape), np.zeros(shape, bool), np.zeros(shape, bool), discounts, elapsed)


class Pool(ABC):
    """A group of envs with the same spaces, which one sampler steps. The envs have one agent or several."""

    render_fps: float | None = None
    time_limit = 0
    """The longest limit on an episode's steps that any of the envs is known to have, or 0 if none is known."""
    steps_together = False
    """True if stepping or resetting one env moves all of them, as in a vector env."""

    def __init__(self, factory: EnvFactory, env_indices: Sequence[int], watchdog: Watchdog, warn: Warn) -> None:
        self._factory = factory
        self._sets = SetRules.of(factory)
        self.env_indices = list(env_indices)
        self.size = len(env_indices)
        self.name = factory.name
        self.rule = factory.baseline
        """The user's function that is the run's baseline, or None if that acts at random."""
        self.watchdog = watchdog
        self.warn = functools.cache(warn)  # so that each warning is given once
        self.info = InfoSums()
        self.info_reader = InfoReader(factory.info_keys, self.warn) if factory.info_keys else None
        self.restarts: list[str] = []
        """The error of each env that has been replaced. The sampler empties this list when it reports."""
        self.set_names: set[str] = set()
        """The names of all the env attributes that have been set through `set_state`."""

    @property
    @abstractmethod
    def env_spaces(self) -> EnvSpaces: ...

    @abstractmethod
    def first_frames(self) -> dict[str, list[np.ndarray]]:
        """Returns the observation arrays of each agent that must act now in the first env, by the agent's name."""

    @abstractmethod
    def open(self, seeds: Sequence[int]) -> None:
        """Makes and resets the envs."""

    @abstractmethod
    def reset(self, envs: Sequence[int], seeds: Sequence[int | None], options: Sequence[ResetOptions]) -> None: ...

    @abstractmethod
    def set_state(self, envs: Sequence[int], state: EnvState) -> None:
        """Sets attributes on the envs with the indices `envs`, and on any env that is made later.

        `state` holds the attributes' values by name. Only those that have changed are set.
        """

    @abstractmethod
    def settable_names(self) -> set[str]:
        """Returns the attributes that can be set on all the envs, or an empty set if that cannot be known."""

    @abstractmethod
    def render(self) -> np.ndarray | None:
        """Returns a picture of the first env."""

    @abstractmethod
    def close(self) -> None: ...

    def idle_agents(self) -> list[str]:
        """Returns the agents that the envs list, but that have not had a turn yet."""
        return []

    def describe(self, env: int) -> str:
        return f"{self._factory.noun} {self.env_indices[env]} ({self.name})"

    def _may_restart(self, error: BaseException) -> bool:
        """Returns True if an env that raised `error` may be replaced by a new one.

        The `restart_on` setting must list the error's class, and the error must not be one of tfdist's own.
        """
        is_the_envs_own = not isinstance(error, BadValue | TfdistError) and not is_debugger_quit(error)
        return is_the_envs_own and isinstance(error, self._factory.restart_on)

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
            return ConfigError(secrets.mask(f"{who} needs a module that is not installed here: {error}{cause}"))
        if isinstance(error, BadValue):
            problem = secrets.mask(str(error))
            fix = "Mend the env or its declared spaces, or add a wrapper with `env_wrappers`."
            return EnvError(f"{who} returned a bad value {when}: {problem}. {fix}")
        return EnvError(f"{who} raised {when}:\n{secrets.masked_traceback(error)}")


class EnvPool(Pool):
    """A pool of envs with one agent each. `frame` holds their current observations, as `[envs, ...]` arrays."""

    spaces: Spaces
    frame: list[np.ndarray]
    resetting: np.ndarray | None = None
    """Marks the envs whose next step is only a reset, in a vector env that resets on the next step."""

    @property
    def env_spaces(self) -> EnvSpaces:
        return EnvSpaces.of_one(self.spaces)

    def first_frames(self) -> dict[str, list[np.ndarray]]:
        return {agent: [array[0] for array in self.frame] for agent in self.env_spaces.agents}

    @abstractmethod
    def step(
        self, envs: Sequence[int], actions: Sequence[np.ndarray], buffers: StepBuffers, autoreset: bool = True
    ) -> list[int]:
        """Steps the envs with the indices `envs`, and writes the rewards and end flags into `buffers`.

        Returns the indices of the envs that failed, and so were replaced without taking a step.
        """

    @abstractmethod
    def last_info(self, env: int) -> dict[str, float]:
        """Returns the numbers in the `info` of an env's latest step."""

    def goal_functions(self, env: int) -> GoalFunctions:
        """Returns an env's `compute_reward` and `compute_terminated`, for hindsight replay. A vector env has none."""
        raise NotImplementedError

    def step_info(self, env: int) -> Info:
        """Returns a copy of the `info` of an env's latest step, which hindsight replay needs to compute new rewards."""
        raise NotImplementedError

    def _inspect(self, env: object, has_mask: bool, spaces: Spaces) -> None:
        """Checks a new env: raises if its action mask cannot be used, and warns of wrappers that distort its scores."""
        if has_mask and not spaces.masked:
            raise unusable_mask("the env", spaces)
        for text in warnings_about(env, self._factory.kwargs, self._factory.rules):
            self.warn(text)
        self.render_fps = self.render_fps or (getattr(env, "metadata", None) or {}).get("render_fps")

    def _refuse_late_mask(self, info: Info) -> None:
        if "action_mask" in info and not self.spaces.has_own_masks:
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
    """Calls a function that checks an env's value, and turns its ValueError into `BadValue`."""
    try:
        return function(*arguments)
    except ValueError as error:
        raise BadValue(str(error)) from None


def refuse_unlike(first: EnvSpaces, other: EnvSpaces) -> None:
    if not other.fits(first):
        raise ConfigError(f"the envs differ: one has {first}, and another has {other}")


def changed_attributes(old: EnvState, new: EnvState) -> dict[str, Any]:
    """Returns the decoded value of each env attribute whose JSON text in `new` differs from that in `old`."""
    changed = {name: tagged.loads(text) for name, text in sorted(new.items()) if old.get(name) != text}
    attributes = resolve_arguments(changed, ("set_env",))
    secrets.remember_secrets({"set_env": attributes})
    return attributes


class MadeEnvs(Pool):
    """A pool whose envs are made one by one, so that an env that breaks down can be replaced alone."""

    def __init__(
        self, factory: EnvFactory, env_indices: Sequence[int], watchdog: Watchdog, warn: Warn, offset: int
    ) -> None:
        super().__init__(factory, env_indices, watchdog, warn)
        self._positions = [index - offset for index in env_indices]  # in a list of envs
        self._envs: list[Any] = [None] * self.size
        self._seeds = [0] * self.size  # of the last reset that had one
        self._ages = [0] * self.size
        self._failures = [0] * self.size  # in a row
        self._states: list[EnvState] = [{}] * self.size

    def _make(self, env: int) -> Any:
        return self._factory.make(self.env_indices[env], self._positions[env])

    @abstractmethod
    def _begin_episode(self, env: int, seed: int | None, options: ResetOptions, is_new: bool) -> None:
        """Resets one env, and keeps its first observation."""

    @property
    def keeps_statistics(self) -> bool:
        """True if an env has a wrapper with running statistics, such as Gymnasium's `NormalizeObservation`."""
        return any(hasattr(type(layer), "update_running_mean") for env in self._envs for layer in layers(env))

    def open(self, seeds: Sequence[int]) -> None:
        self.reset(range(self.size), seeds, [None] * self.size)

    def reset(self, envs: Sequence[int], seeds: Sequence[int | None], options: Sequence[ResetOptions]) -> None:
        for env, seed, option in zip(envs, seeds, options, strict=True):
            self._seeds[env] = self._seeds[env] if seed is None else seed
            while not self._try_reset(env, seed, option):
                seed = None
            self._ages[env] = 0

    def _try_reset(self, env: int, seed: int | None, options: ResetOptions) -> bool:
        """Resets an env, and first makes it if need be. Returns False if the env broke down, and was discarded."""
        is_new = self._envs[env] is None
        when = "while it was being made"
        try:
            self.watchdog.arm()
            if is_new:
                self._envs[env] = self._make(env)
                when = "in set_env"
                self._set_attributes(env, {})
                seed = self._seeds[env]
                self.watchdog.arm()
            when = "in reset"
            self._begin_episode(env, seed, options, is_new)
        except (Exception, SystemExit) as error:
            self._discard(env, error, when)
            return False
        return True

    def set_state(self, envs: Sequence[int], state: EnvState) -> None:
        self.set_names.update(state)
        for env in envs:
            old = self._states[env]
            self._states[env] = state
            if old is not state and self._envs[env] is not None:
                with self._blaming(env, "in set_env"):
                    self._set_attributes(env, old)

    def _set_attributes(self, env: int, old: EnvState) -> None:
        for name, value in changed_attributes(old, self._states[env]).items():
            set_attribute(self._envs[env], name, value)

    def settable_names(self) -> set[str]:
        one_of_each = self._envs if self._factory.count else self._envs[:1]
        return set.intersection(*map(settable_names, one_of_each))

    def _discard(self, env: int, error: BaseException, when: str) -> None:
        """Closes an env that raised `error`, so that its next reset makes a new one.

        Raises instead if the `restart_on` setting does not list the error, or if the env keeps failing. `when` says,
        for messages, what the env was doing.
        """
        blamed = self._blame(error, env, when)
        if not self._may_restart(error):
            raise blamed from error
        self._failures[env] += 1
        if self._failures[env] >= CRASH_LOOP:
            raise EnvError(
                f"an env failed {CRASH_LOOP} times in a row with nothing delivered, so restart_on does not replace it "
                f"again. The last time, {blamed}"
            ) from error
        print(secrets.masked_traceback(error), file=sys.stderr)
        self.restarts.append(f"{self.describe(env)} raised {secrets.mask(repr(error)):.200} {when}")
        self._close(env)
        self._seeds[env] = int(np.random.default_rng(self._seeds[env]).integers(2**31))  # the old may be the cause
        if self._failures[env] > 1:
            self.watchdog.disarm()
            time.sleep(_FIRST_PAUSE_SECONDS * 2 ** (self._failures[env] - 1))

    def _replace(self, env: int, error: BaseException, steps_are_used: bool) -> None:
        """Replaces an env that raised `error` in a step with a new one.

        `steps_are_used` says that the steps before the error are kept. An env that took some has then made progress, so
        its count of failures in a row starts again.
        """
        if steps_are_used and self._ages[env] > 1:
            self._failures[env] = 0
        self._discard(env, error, self._at_step(env))
        self.reset((env,), (None,), (None,))

    def _at_step(self, env: int) -> str:
        return f"at step {self._ages[env]} of its episode"

    def describe(self, env: int) -> str:
        return f"{self._factory.noun} {self.env_indices[env]} ({self._factory.name_at(self._positions[env])})"

    def render(self) -> np.ndarray | None:
        with self._blaming(0, "in render"):
            return self._envs[0].render()

    def close(self) -> None:
        for env in range(self.size):
            self._close(env)

    def _close(self, env: int) -> None:
        made = self._envs[env]
        self._envs[env] = None
        if made is not None:
            self.watchdog.close_env(self.describe(env), made.close)
