"""Sends a run's events to the user's callbacks, and gives those callbacks a handle to control the run."""

import logging
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, SupportsFloat

import numpy as np

from tfdist.cluster.control.coordinator import Coordinator
from tfdist.config import secrets, tagged
from tfdist.core.errors import ConfigError, one_line
from tfdist.core.events import Callback, Event, Result, attach_run
from tfdist.reporting.statistics import RunStatistics


def sort_callbacks(given: Any) -> tuple[list[Callback], list[Any]]:
    """Splits one callback, or several, into two groups: tfdist callbacks and Keras callbacks."""
    keras_kind = getattr(sys.modules.get("keras.callbacks"), "Callback", ())
    callbacks = list(given) if isinstance(given, Iterable) else [given]
    for callback in callbacks:
        if not isinstance(callback, (Callback, keras_kind)):
            raise ConfigError(
                "callbacks: expected instances of tfdist.Callback or of Keras 3's keras.callbacks.Callback, but got "
                f"{callback!r:.100}"
            )
    ours = [callback for callback in callbacks if isinstance(callback, Callback)]
    return ours, [callback for callback in callbacks if not isinstance(callback, Callback)]


@dataclass(repr=False, eq=False)
class RunControls:
    """The `RunHandle` through which a user's code changes a run's envs, and adds to its metrics."""

    _coordinator: Coordinator
    _statistics: RunStatistics
    _log: logging.Logger
    _discards_metrics: bool
    is_open: bool = True

    @property
    def env_state(self) -> Mapping[str, Any]:
        texts = self._coordinator.scheduler.env_state
        return MappingProxyType({name: tagged.loads(text) for name, text in texts.items()})

    def set_env(self, /, **attributes: Any) -> None:
        self.refuse_if_closed()
        texts = {}
        for name, value in attributes.items():
            try:
                texts[name] = tagged.dumps(value)
            except TypeError as error:
                raise ConfigError(f"set_env: {one_line(name)}: {error}") from None
        state = self._coordinator.env_state_with(texts)
        secrets.remember_secrets({"set_env": attributes})
        self._coordinator.set_env_state(state)

    def log(self, /, **numbers: SupportsFloat) -> None:
        self.refuse_if_closed()
        if taken := sorted(self._statistics.own_names.intersection(numbers)):
            raise ConfigError(f"log: the run itself logs {taken[0]}; choose another name")
        self._statistics.log(as_numbers("log", numbers))
        if self._discards_metrics:
            self._discards_metrics = False  # so that the warning comes once
            self._log.warning("a Chief with no `directory` stores nothing, so only callbacks see what log() is given.")

    def refuse_if_closed(self) -> None:
        if not self.is_open:
            raise ConfigError("this run is closed; use a Chief inside its `with` block, or make a new one")


@dataclass
class Callbacks:
    """Calls the user's callbacks, and remembers whether one of them, or `stop_at_return`, has asked to stop."""

    listeners: Sequence[Callback]
    controls: RunControls
    stop_requested: bool = False

    def tell(self, hook: str, event: Event | Result) -> None:
        if isinstance(event, Event):
            attach_run(event, self.controls)
        for callback in self.listeners:
            answer = getattr(callback, hook)(event)
            self.stop_requested |= isinstance(answer, bool | np.bool_) and bool(answer)


def as_numbers(what: str, values: Mapping[str, Any]) -> dict[str, float]:
    """Returns each value as a float. A value may be an array, a tensor or a variable that holds one number."""
    expected = f"{what}: expected names with single numbers"
    if not hasattr(values, "items"):
        raise ConfigError(f"{expected}, but got {values!r:.200}")
    numbers = {}
    for name, value in values.items():
        try:
            numbers[str(name)] = float(np.asarray(value).item())
        except (TypeError, ValueError):
            raise ConfigError(f"{expected}, but {name!r} is {value!r:.200}") from None
    return numbers
