"""Envs that are made one by one, and made again when they break down."""

from __future__ import annotations

import sys
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfdist.config.secrets import mask
from tfdist.core.errors import EnvError, Warn
from tfdist.envs.attributes import set_attribute, settable_names
from tfdist.envs.factories import EnvFactory
from tfdist.envs.pool import CRASH_LOOP, EnvState, Pool, ResetOptions, changed_attributes, masked_traceback
from tfdist.envs.watchdog import Watchdog
from tfdist.envs.wrappers import layers

_FIRST_PAUSE_SECONDS = 0.25  # it doubles with each failure in a row, so a simulator has time to come back


class MadeEnvs(Pool):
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
        """Resets the env, and notes what it shows."""

    @property
    def keeps_statistics(self) -> bool:
        """As Gymnasium's wrappers that normalise do."""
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
        """Makes the env first if there is none. False if it broke down, and has been discarded."""
        is_new = self._envs[env] is None
        when = "while it was being made"
        try:
            self.watchdog.arm()
            if is_new:
                self._envs[env] = self._make(env)
                when = "in set_env"
                self._set_attributes(env, changed_attributes({}, self._states[env]))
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
        print(masked_traceback(error), file=sys.stderr)
        self.restarts.append(f"{self.describe(env)} raised {mask(repr(error)):.200} {when}")
        self._close(env)
        self._seeds[env] = int(np.random.default_rng(self._seeds[env]).integers(2**31))  # the old may be the cause
        if self._failures[env] > 1:
            self.watchdog.disarm()
            time.sleep(_FIRST_PAUSE_SECONDS * 2 ** (self._failures[env] - 1))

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
