"""What `event.run` and a `Chief` let the user do to a run."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, SupportsFloat

from tfdist.config import secrets, tagged
from tfdist.core.errors import ConfigError
from tfdist.reporting.statistics import RunStatistics
from tfdist.training.sources import ExperienceSource


class RunControls:
    """A `RunHandle`."""

    def __init__(
        self, source: ExperienceSource, statistics: RunStatistics, is_stored: bool, log: logging.Logger
    ) -> None:
        self._source, self._statistics, self._log = source, statistics, log
        self._should_warn_of_no_directory = not is_stored
        self.is_open = True

    @property
    def env_state(self) -> Mapping[str, Any]:
        return MappingProxyType({name: tagged.loads(text) for name, text in self._source.env_state().items()})

    def set_env(self, /, **attributes: Any) -> None:
        self.refuse_if_closed()
        texts = {}
        for name, value in attributes.items():
            try:
                texts[name] = tagged.dumps(value)
            except TypeError as error:
                raise ConfigError(f"set_env: {name}: {error}") from None
        secrets.remember_secrets({"set_env": attributes})
        self._source.set_env(texts)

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
