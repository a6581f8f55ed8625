"""Tells the user's callbacks what happens, and knows whether the run has been asked to stop."""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from types import MappingProxyType
from typing import Any, SupportsFloat

import numpy as np

from tfdist.cluster.control.coordinator import Coordinator
from tfdist.config import secrets, tagged
from tfdist.core.errors import ConfigError
from tfdist.core.events import Callback, Event, Result, attach_run
from tfdist.reporting.statistics import RunStatistics


def as_callbacks(given: Callback | Sequence[Callback]) -> list[Callback]:
    callbacks = [given] if isinstance(given, Callback) else list(given)
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise ConfigError(f"callbacks: expected instances of tfdist.Callback, but got {callback!r:.100}")
    return callbacks


class Callbacks:
    def __init__(
        self, callbacks: Sequence[Callback], run: RunControls, goal: float | None, log: logging.Logger
    ) -> None:
        self._callbacks = callbacks
        self._run = run
        self._goal = goal
        self._log = log
        self.stop_requested = False
        """By a callback, or by `stop_at_return`."""

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def tell(self, hook: str, event: Event | Result) -> None:
        if isinstance(event, Event):
            attach_run(event, self._run)
        for callback in self._callbacks:
            answer = getattr(callback, hook)(event)
            self.stop_requested |= isinstance(answer, bool | np.bool_) and bool(answer)

    def stop_if_solved(self, returns: Collection[float]) -> None:
        """Asks a run with no evaluation to stop, if its latest training `returns` have reached `stop_at_return`."""
        if self._goal is not None and not self.stop_requested and fmean(returns) >= self._goal:
            self._log.info(f"Stopping: the return has reached {self._goal:g}.")
            self.stop_requested = True


class RunControls:
    """A `RunHandle`."""

    def __init__(
        self, coordinator: Coordinator, statistics: RunStatistics, is_stored: bool, log: logging.Logger
    ) -> None:
        self._coordinator = coordinator
        self._statistics = statistics
        self._log = log
        self._should_warn_of_no_directory = not is_stored
        self.is_open = True

    @property
    def env_state(self) -> Mapping[str, Any]:
        return MappingProxyType(
            {name: tagged.loads(text) for name, text in self._coordinator.scheduler.env_state.items()}
        )

    def set_env(self, /, **attributes: Any) -> None:
        self.refuse_if_closed()
        texts = {}
        for name, value in attributes.items():
            try:
                texts[name] = tagged.dumps(value)
            except TypeError as error:
                raise ConfigError(f"set_env: {name}: {error}") from None
        secrets.remember_secrets({"set_env": attributes})
        self._coordinator.set_env(texts)

    def log(self, /, **numbers: SupportsFloat) -> None:
        self.refuse_if_closed()
        if taken := sorted(self._statistics.own_names.intersection(numbers)):
            raise ConfigError(f"log: the run itself logs {taken[0]}; choose another name")
        self._statistics.log(as_numbers("log", numbers))
        if self._should_warn_of_no_directory:
            self._should_warn_of_no_directory = False
            self._log.warning("a Chief with no `directory` stores nothing, so only callbacks see what log() is given.")

    def refuse_if_closed(self) -> None:
        if not self.is_open:
            raise ConfigError("this run is closed; use a Chief inside its `with` block, or make a new one")

    def close(self) -> None:
        self.is_open = False


def as_numbers(what: str, values: Mapping[str, Any]) -> dict[str, float]:
    try:
        return {str(name): float(value) for name, value in values.items()}
    except (TypeError, ValueError, AttributeError):
        raise ConfigError(f"{what}: expected names with single numbers, but got {values!r:.200}") from None
