"""Saves a run: when a checkpoint is due, at its end, and after a failure."""

import contextlib
import dataclasses
import logging
import shlex
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfdist.cluster.control.coordinator import Coordinator
from tfdist.cluster.source import Source
from tfdist.config.sections import CheckpointSettings
from tfdist.core.errors import ConfigError, EnvError, one_line
from tfdist.core.events import Saved
from tfdist.envs.pool import EnvState
from tfdist.reporting.statistics import Counters, RunStatistics
from tfdist.store import tracked as tracking
from tfdist.store.checkpoints import Checkpoint
from tfdist.store.files import FolderGone, WriteError
from tfdist.store.replay_parts import Ring, RingBuffer
from tfdist.store.store import Store
from tfdist.training.callbacks import Callbacks
from tfdist.training.evaluations import Evaluations
from tfdist.training.learner import Learner


class _Position(NamedTuple):
    """Says how far a run has got. It changes whenever the training state has something new to save."""

    steps: int
    policy_version: int
    evaluations: int
    env_state: EnvState


@dataclasses.dataclass
class Checkpointer:
    """Gathers the state of a run's parts into checkpoints, and decides when to write one.

    A checkpoint with a large replay is written by another thread while training goes on, one at a time.
    """

    store: Store
    learner: Learner
    evaluations: Evaluations
    source: Source
    coordinator: Coordinator
    statistics: RunStatistics
    callbacks: Callbacks
    log: logging.Logger
    resumes: dataclasses.InitVar[bool]
    _saves_untried_env_state: bool = True
    _is_wound_back: bool = False

    def __post_init__(self, resumes: bool) -> None:
        plan = self.coordinator.plan
        counters = self.statistics.counters
        self._inbox = self.source.inbox
        self._schedule = CheckpointSchedule(plan.config.checkpoints, counters.steps, time.monotonic())
        # A loop of the user's may stop between changing its variables and publishing them.
        self._published = PublishedState(self.learner.tracked, counters) if plan.own_loop else None
        self._saved_position = self._position() if resumes else None
        self._thread = ThreadPoolExecutor(1, "tfdist-checkpoint")
        self._under_way: tuple[Future[Path], _Position] | None = None

    def _position(self) -> _Position:
        evaluated = self.evaluations.finished_since_start
        return _Position(self.statistics.counters.steps, self.learner.snapshot.version, evaluated, self._env_state())

    def _env_state(self) -> EnvState:
        scheduler = self.coordinator.scheduler
        return scheduler.env_state if self._saves_untried_env_state else scheduler.tried_env_state

    def note_published(self) -> None:
        if self._published:
            self._published.keep(self.statistics.counters)

    def save_if_due(self) -> None:
        self._announce_if_written()
        if self._is_due():
            self._save(as_published=False, in_background=True)

    def _is_due(self) -> bool:
        steps = self.statistics.counters.steps
        if self._under_way:  # only `every_steps` must be kept exactly, and is worth a wait
            return self._schedule.steps_are_due(steps)
        return self._inbox.is_save_wanted or self._schedule.is_due(steps, time.monotonic())

    def save_inbox_if_due(self) -> None:
        """Saves a checkpoint between updates, if one is due and live agents have sent data since the last save."""
        self._announce_if_written()
        if self._inbox.is_unsaved and self._is_due():
            self._save(self._published is not None and self.learner.has_unpublished_changes(), in_background=True)

    def save_final(self) -> None:
        is_unpublished = self._published is not None and self.learner.has_unpublished_changes()
        if is_unpublished:
            self.log.warning("the model has changed since the last publish(), so the run is saved as it was then.")
        self._save(as_published=is_unpublished)

    def save_after_failure(self, error: BaseException) -> None:
        """Saves a failed run as of its last published weights, and logs how to resume.

        If the run's directory cannot be written, it saves to a new directory elsewhere.
        """
        with contextlib.suppress(WriteError):  # the save below tries again
            self._finish_writing()
        # An env may have failed on what set_env gave it, and would do so again at each resume.
        self._saves_untried_env_state = not isinstance(error, EnvError | ConfigError)
        published = self._published
        counters = self.statistics.counters
        in_mid_update = False
        if published and (published.variables_have_changed() or self.learner.has_unpublished_changes()):
            in_mid_update = True
            self._is_wound_back = published.counters.steps < counters.steps
            counters.steps = published.counters.steps  # the later steps were never learned from
            counters.episodes = published.counters.episodes
        self.store.try_to_log_metrics(self.statistics.row(now_or_never=True))
        try:
            self.store.check_is_there()
            saved = self._save(in_mid_update)
        except WriteError:
            saved = self._announce(self.store.save_anywhere(*self._checkpoint(in_mid_update)), self._position())
        if saved:
            self._say_how_to_resume(saved, error)

    def close(self) -> None:
        """Waits for any checkpoint that is being written, so that nothing writes once the directory is unlocked."""
        self._thread.shutdown()

    def _save(self, as_published: bool, in_background: bool = False) -> Saved | None:
        """Saves a checkpoint.

        Returns None if nothing has changed since the last one, or if it is still being written.
        """
        began = time.monotonic()
        self._finish_writing()
        position = self._position()
        if position == self._saved_position and not self._inbox.is_unsaved:
            return None
        path = None
        with self.statistics.stopwatch.timing("saving"):
            checkpoint, rings = self._checkpoint(as_published)
            write = self.store.prepare_save(checkpoint, rings)
            if rings and in_background:
                self._under_way = self._thread.submit(write), position
            else:
                path = write()
        if warning := self._schedule.saved(position.steps, began, time.monotonic()):
            self.log.warning(warning)
        return self._announce(path, position) if path else None

    def _announce_if_written(self) -> None:
        if self._under_way and self._under_way[0].done():
            self._finish_writing()

    def _finish_writing(self) -> None:
        """Waits for any background save, and then reports the new checkpoint or raises the save's error."""
        if self._under_way:
            future, position = self._under_way
            with self.statistics.stopwatch.timing("saving"):
                wait([future])
            self._under_way = None
            if isinstance(future.exception(), FolderGone):
                self.log.warning("the checkpoints' folder was deleted during a save; the next save makes it again.")
            else:
                self._announce(future.result(), position)

    def _checkpoint(self, as_published: bool) -> tuple[Checkpoint, dict[str, Ring]]:
        """Returns a checkpoint of the run, and separately the large replay buffers that must be saved with it."""
        state = self._published.state() if self._published and as_published else self.learner.state()
        rings = {name: value.ring() for name, value in self.learner.tracked.items() if isinstance(value, RingBuffer)}
        rings = {name: ring for name, ring in rings.items() if ring.is_large}
        apart = {f"{name}/{column}" for name, ring in rings.items() for column in ring.columns}
        state = {name: array for name, array in state.items() if name not in apart}
        tracking.require_finite(state)
        snapshot = self.learner.snapshot
        about, unevaluated = self.evaluations.state(snapshot.version)
        about |= {**self.statistics.state(), "env_state": self._env_state(), "source": self.source.state()}
        inbox_about, inbox_arrays = self._inbox.capture(with_last_batch=self._is_wound_back)
        about |= {"inbox": inbox_about} if inbox_about else {}
        state = {**state, **{f"inbox/{name}": array for name, array in inbox_arrays.items()}}
        return Checkpoint(self.evaluations.programs, snapshot, about, state, unevaluated), rings

    def _announce(self, path: Path, position: _Position) -> Saved:
        self._saved_position = position
        if path.parent == self.store.checkpoints:
            self._inbox.note_saved()
        saved = Saved(path=path, steps=position.steps, policy_version=position.policy_version)
        self.callbacks.tell("on_checkpoint", saved)
        return saved

    def _say_how_to_resume(self, saved: Saved, error: BaseException) -> None:
        if saved.path.parent != self.store.checkpoints:
            place = one_line(saved.path.parent.parent)
            self.log.warning(
                f"step {saved.steps:,} is saved in {place} instead. Move that to a safe place, and resume."
            )
            return
        directory = str(self.coordinator.plan.config.directory)
        setting = shlex.quote(f"directory={directory}") if directory.isprintable() else "the same directory"
        text = f"Saved step {saved.steps:,}. To resume, run it again with {setting}."
        if isinstance(error, WriteError):
            self.log.warning(f"a last attempt to save has worked. {text}")
        else:
            self.log.info(text)


_SLOW_SECONDS = 0.5
_TRAINING_PER_SAVING = 15  # more than 9, since the next save may be larger, and the last one comes early


@dataclasses.dataclass
class CheckpointSchedule:
    """Says when a checkpoint is due. It lengthens `every_seconds` so that saving takes under a tenth of the time."""

    settings: CheckpointSettings
    saved_steps: int
    saved_at: float
    _shortest_interval: float = 0.0
    _has_warned: bool = False

    def is_due(self, steps: int, now: float) -> bool:
        interval = max(self.settings.every_seconds, self._shortest_interval)
        return self.steps_are_due(steps) or now - self.saved_at >= interval

    def steps_are_due(self, steps: int) -> bool:
        every = self.settings.every_steps
        return every is not None and steps // every > self.saved_steps // every

    def saved(self, steps: int, began: float, now: float) -> str | None:
        """Records that a checkpoint was written. Returns a warning, once, if saving is too slow for its interval."""
        seconds = now - began
        was_due = self.is_due(steps, began)
        by_steps = self.steps_are_due(steps)
        shortest = self._shortest_interval = seconds * _TRAINING_PER_SAVING if seconds >= _SLOW_SECONDS else 0.0
        too_often = began - self.saved_at < shortest if by_steps else self.settings.every_seconds < shortest
        self.saved_steps = steps
        self.saved_at = now
        if self._has_warned or not (was_due and too_often):
            return None
        self._has_warned = True
        if by_steps:
            return f"a checkpoint takes {seconds:.1f} s, which slows training; raise checkpoints.every_steps."
        return (
            f"a checkpoint takes {seconds:.1f} s, so the next comes after {shortest:.0f} s, not "
            f"checkpoints.every_seconds={self.settings.every_seconds:g}, to keep saving under a tenth of the time."
        )


_MOST_DATA_BYTES = 2**20


class PublishedState:
    """Keeps a copy of the training state as of the last published weights, without large replay buffers."""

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
                then = self._copies[name]
                now = tracking.capture({name: value})
                if then.keys() != now.keys() or not all(np.array_equal(then[key], now[key]) for key in now):
                    return True
        return False

    def state(self) -> dict[str, np.ndarray]:
        state = tracking.capture({name: self._tracked[name] for name in self._large})
        for copy in self._copies.values():
            state |= copy
        return state
