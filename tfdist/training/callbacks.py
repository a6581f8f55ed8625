"""Tells the user's callbacks what happens, and knows whether the run has been asked to stop."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np

from tfdist.config.schema import Config
from tfdist.core.errors import ConfigError
from tfdist.core.events import Callback, Result
from tfdist.core.run_handle import Event, OpenRun, attach_run


def as_callbacks(given: Callback | Sequence[Callback]) -> list[Callback]:
    callbacks = [given] if isinstance(given, Callback) else list(given)
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise ConfigError(f"callbacks: expected instances of tfdist.Callback, but got {callback!r:.100}")
    return callbacks


class Callbacks:
    def __init__(self, callbacks: Sequence[Callback], run: OpenRun, config: Config, log: logging.Logger) -> None:
        self._callbacks, self._run, self._config, self._log = callbacks, run, config, log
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

    def stop_if_solved(self, mean_return: float | None) -> None:
        """For a run with no evaluation, which goes by the mean return of its latest training episodes."""
        target = self._config.stop_at_return
        if target is not None and mean_return is not None and mean_return >= target and not self.stop_requested:
            self._log.info(f"Stopping: the return has reached {target:g}.")
            self.stop_requested = True
