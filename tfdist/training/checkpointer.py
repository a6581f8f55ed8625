"""Saves a run: when a checkpoint is due, at its end, and after a failure."""

from __future__ import annotations

import dataclasses
import logging
import shlex
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfdist.cluster.control.coordinator import Coordinator
from tfdist.cluster.source import Source
from tfdist.config.sections import CheckpointSettings
from tfdist.core.errors import ConfigError, EnvError
from tfdist.core.events import Saved
from tfdist.envs.pool import EnvState
from tfdist.reporting.statistics import Counters, RunStatistics
from tfdist.store import tracked as tracking
from tfdist.store.checkpoints import Checkpoint
from tfdist.store.files import WriteError
from tfdist.store.store import Store
from tfdist.training.callbacks import Callbacks
from tfdist.training.evaluations import Evaluations
from tfdist.training.learner import Learner


class Checkpointer:
    """Gathers the state of a run's parts into checkpoints, and decides when to write one."""

    def __init__(
        self,
        store: Store,
        learner: Learner,
        evaluations: Evaluations,
        source: Source,
        coordinator: Coordinator,
        statistics: RunStatistics,
        callbacks: Callbacks,
        log: logging.Logger,
    ) -> None:
        self._store = store
        self._learner = learner
        self._evaluations = evaluations
        self._source = source
        self._inbox = source.inbox
        self._config = coordinator.plan.config
        self._scheduler = coordinator.scheduler
        self._statistics = statistics
        self._callbacks = callbacks
        self._log = log
        self._schedule = CheckpointSchedule(self._config.checkpoints, statistics.counters.steps, time.monotonic())
        # A loop of the user's may stop between changing its variables and publishing them.
        self._published = PublishedState(learner.tracked, statistics.counters) if coordinator.plan.own_loop else None
        self._saves_untried_env_state = True
        self._is_wound_back = False
        self._saved_position: tuple[int, int, int, EnvState] | None = None

    def note_resumed(self) -> None:
        """Records that the state is that of the latest checkpoint, so that it is not saved again unchanged."""
        self._saved_position = self._position()

    def _position(self) -> tuple[int, int, int, EnvState]:
        """Returns a value that changes whenever the training state has something new to save."""
        steps, version = self._statistics.counters.steps, self._learner.snapshot.version
        return steps, version, self._evaluations.count, self._env_state()

    def _env_state(self) -> EnvState:
        return self._scheduler.env_state if self._saves_untried_env_state else self._scheduler.tried_env_state

    def note_published(self) -> None:
        if self._published:
            self._published.keep(self._statistics.counters)

    def save_if_due(self) -> None:
        if self._is_due():
            self._save(as_published=False)

    def _is_due(self) -> bool:
        return self._inbox.is_save_wanted or self._schedule.is_due(self._statistics.counters.steps, time.monotonic())

    def save_inbox_if_due(self) -> None:
        """Saves between updates, if live agents have sent something since the last save."""
        if self._inbox.is_unsaved and self._is_due():
            self._save(as_published=self._published is not None and self._learner.has_unpublished_changes())

    def save_final(self) -> None:
        is_unpublished = self._published is not None and self._learner.has_unpublished_changes()
        if is_unpublished:
            self._log.warning("the model has changed since the last publish(), so the run is saved as it was then.")
        self._save(as_published=is_unpublished)

    def save_after_failure(self, error: BaseException) -> None:
        """Saves the last published state, in the run's directory or else wherever it can, and says how to resume."""
        # An env may have failed on what set_env gave it, and would do so again at each resume.
        self._saves_untried_env_state = not isinstance(error, EnvError | ConfigError)
        published = self._published
        in_mid_update = False
        if published and (published.variables_have_changed() or self._learner.has_unpublished_changes()):
            in_mid_update = True
            self._is_wound_back = published.counters.steps < self._statistics.counters.steps
            self._statistics.wind_back(published.counters)
        self._store.try_to_log_metrics(self._statistics.row(now_or_never=True))
        try:
            self._store.check_is_there()
            saved = self._save(in_mid_update)
        except WriteError:
            saved = self._announce(self._store.save_anywhere(self._checkpoint(in_mid_update)))
        if saved:
            self._say_how_to_resume(saved, error)

    def _save(self, as_published: bool) -> Saved | None:
        if self._position() == self._saved_position and not self._inbox.is_unsaved:
            return None
        began = time.monotonic()
        with self._statistics.stopwatch.timing("saving"):
            path = self._store.save(self._checkpoint(as_published))
        if warning := self._schedule.saved(self._statistics.counters.steps, began, time.monotonic()):
            self._log.warning(warning)
        return self._announce(path)

    def _checkpoint(self, as_published: bool) -> Checkpoint:
        state = self._published.state() if self._published and as_published else self._learner.state()
        tracking.require_finite(state)
        snapshot = self._learner.snapshot
        about, unevaluated = self._evaluations.state(snapshot.version)
        about |= {**self._statistics.state(), "env_state": self._env_state(), "source": self._source.state()}
        inbox_about, inbox_arrays = self._inbox.capture(with_last_batch=self._is_wound_back)
        about |= {"inbox": inbox_about} if inbox_about else {}
        state = {**state, **{f"inbox/{name}": array for name, array in inbox_arrays.items()}}
        return Checkpoint(self._evaluations.programs, snapshot, about, state, unevaluated)

    def _announce(self, path: Path) -> Saved:
        self._saved_position = self._position()
        if path.parent == self._store.checkpoints:
            self._inbox.note_saved()
        saved = Saved(path=path, steps=self._statistics.counters.steps, policy_version=self._learner.snapshot.version)
        self._callbacks.tell("on_checkpoint", saved)
        return saved

    def _say_how_to_resume(self, saved: Saved, error: BaseException) -> None:
        log = self._log
        if saved.path.parent != self._store.checkpoints:
            log.warning(
                f"step {saved.steps:,} is saved in {saved.path.parent.parent} instead. Move that to a safe place, "
                "and resume."
            )
            return
        directory = str(self._config.directory)
        setting = shlex.quote(f"directory={directory}") if directory.isprintable() else "the same directory"
        text = f"Saved step {saved.steps:,}. To resume, run it again with {setting}."
        if isinstance(error, WriteError):
            log.warning(f"a last attempt to save has worked. {text}")
        else:
            log.info(text)


_SLOW_SECONDS = 0.5
_TRAINING_PER_SAVING = 15  # more than 9, since the next save may be larger, and the last one comes early


class CheckpointSchedule:
    """Stretches `every_seconds` so that saving takes under a tenth of the time. `every_steps` is kept exactly."""

    def __init__(self, settings: CheckpointSettings, steps: int, now: float) -> None:
        self._settings, self._steps, self._saved_at = settings, steps, now
        self._interval, self._has_warned = settings.every_seconds, False

    def is_due(self, steps: int, now: float) -> bool:
        return self._steps_are_due(steps) or now - self._saved_at >= self._interval

    def _steps_are_due(self, steps: int) -> bool:
        every = self._settings.every_steps
        return every is not None and steps // every > self._steps // every

    def saved(self, steps: int, began: float, now: float) -> str | None:
        """Returns a warning the first time that a save which was due is too slow for the settings."""
        seconds, was_due, by_steps = now - began, self.is_due(steps, began), self._steps_are_due(steps)
        shortest = seconds * _TRAINING_PER_SAVING if seconds >= _SLOW_SECONDS else 0.0
        too_often = began - self._saved_at < shortest if by_steps else self._settings.every_seconds < shortest
        self._steps, self._saved_at, self._interval = steps, now, max(self._settings.every_seconds, shortest)
        if self._has_warned or not (was_due and too_often):
            return None
        self._has_warned = True
        if by_steps:
            return f"a checkpoint takes {seconds:.1f} s, which slows training; raise checkpoints.every_steps."
        return (
            f"a checkpoint takes {seconds:.1f} s, so the next comes after {shortest:.0f} s, not "
            f"checkpoints.every_seconds={self._settings.every_seconds:g}, to keep saving under a tenth of the time."
        )


_MOST_DATA_BYTES = 2**20


class PublishedState:
    """Copies each tracked object at each publish, except data so large that it would slow the loop: a replay."""

    def __init__(self, tracked: Mapping[str, Any], counters: Counters) -> None:
        self._tracked = tracked
        self._large: set[str] = set()
        self.keep(counters)

    def keep(self, counters: Counters) -> None:
        self.counters = dataclasses.replace(counters)
        self._copies: dict[str, dict[str, np.ndarray]] = {}
        for name, value in self._tracked.items():
            if name in self._large:
                continue
            state = tracking.capture({name: value})
            if tracking.has_variables(value) or sum(array.nbytes for array in state.values()) <= _MOST_DATA_BYTES:
                self._copies[name] = {key: np.array(array) for key, array in state.items()}
            else:
                self._large.add(name)

    def variables_have_changed(self) -> bool:
        for name, value in self._tracked.items():
            if tracking.has_variables(value):
                then, now = self._copies[name], tracking.capture({name: value})
                if then.keys() != now.keys() or not all(np.array_equal(then[key], now[key]) for key in now):
                    return True
        return False

    def state(self) -> dict[str, np.ndarray]:
        state = tracking.capture({name: self._tracked[name] for name in self._large})
        for copy in self._copies.values():
            state |= copy
        return state
