"""Saves a run: when a checkpoint is due, at its end, and after a failure."""

from __future__ import annotations

import time
from collections.abc import Mapping
from pathlib import Path

from tfdist.core.errors import ConfigError, EnvError
from tfdist.core.events import Saved
from tfdist.envs.pool import EnvState
from tfdist.live.trainer.inbox import Inbox
from tfdist.store import tracked as tracking
from tfdist.store.checkpoints import Checkpoint
from tfdist.store.files import WriteError
from tfdist.store.store import Store
from tfdist.training.checkpoint_schedule import CheckpointSchedule
from tfdist.training.evaluations import Evaluations
from tfdist.training.published_state import PublishedState
from tfdist.training.session import Session
from tfdist.training.working_copy import WorkingCopy


class Checkpointer:
    def __init__(
        self,
        session: Session,
        store: Store,
        working_copy: WorkingCopy,
        tracked: Mapping[str, object],
        evaluations: Evaluations,
        inbox: Inbox | None,
    ) -> None:
        self._inbox = inbox
        self._session = session
        self._store = store
        self._statistics = session.statistics
        self._working_copy, self._tracked, self._evaluations = working_copy, tracked, evaluations
        counters = self._statistics.counters
        self._schedule = CheckpointSchedule(session.config.checkpoints, counters.steps, time.monotonic())
        # A loop of the user's may stop between changing its variables and publishing them.
        self._published = PublishedState(tracked, counters) if session.own_loop else None
        self._saves_untried_env_state = True
        self._is_wound_back = False
        self._saved_position = self._position() if session.start.resumed else None

    def _position(self) -> tuple[int, int, int, EnvState]:
        """Returns a value that changes whenever the training state has something new to save."""
        steps, version = self._statistics.counters.steps, self._working_copy.snapshot.version
        return steps, version, self._evaluations.count, self._env_state()

    def _env_state(self) -> EnvState:
        return self._session.source.env_state(only_tried=not self._saves_untried_env_state)

    def note_published(self) -> None:
        if self._published:
            self._published.keep(self._statistics.counters)

    def save_if_due(self) -> None:
        if self._is_due():
            self._save(as_published=False)

    def _is_due(self) -> bool:
        is_wanted = self._inbox is not None and self._inbox.is_save_wanted
        return is_wanted or self._schedule.is_due(self._statistics.counters.steps, time.monotonic())

    def save_inbox_if_due(self) -> None:
        """Saves between updates, if live agents have sent something since the last save."""
        if self._inbox and self._inbox.is_unsaved and self._is_due():
            self._save(as_published=self._published is not None and self._working_copy.has_unpublished_changes())

    def save_final(self) -> None:
        is_unpublished = self._published is not None and self._working_copy.has_unpublished_changes()
        if is_unpublished:
            self._session.log.warning(
                "the model has changed since the last publish(), so the run is saved as it was then."
            )
        self._save(as_published=is_unpublished)

    def save_after_failure(self, error: BaseException) -> None:
        """Saves the last published state, in the run's directory or else wherever it can, and says how to resume."""
        # An env may have failed on what set_env gave it, and would do so again at each resume.
        self._saves_untried_env_state = not isinstance(error, EnvError | ConfigError)
        published = self._published
        in_mid_update = False
        if published and (published.variables_have_changed() or self._working_copy.has_unpublished_changes()):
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
        if self._position() == self._saved_position and not (self._inbox and self._inbox.is_unsaved):
            return None
        began = time.monotonic()
        with self._statistics.stopwatch.timing("saving"):
            path = self._store.save(self._checkpoint(as_published))
        if warning := self._schedule.saved(self._statistics.counters.steps, began, time.monotonic()):
            self._session.log.warning(warning)
        return self._announce(path)

    def _checkpoint(self, as_published: bool) -> Checkpoint:
        state = self._published.state() if self._published and as_published else tracking.capture(self._tracked)
        tracking.require_finite(state)
        snapshot = self._working_copy.snapshot
        about, unevaluated = self._evaluations.state(snapshot.version)
        about |= {**self._statistics.state(), "env_state": self._env_state(), "source": self._session.source.state()}
        if self._inbox:
            about["inbox"], waiting = self._inbox.capture(with_last_batch=self._is_wound_back)
            state = {**state, **{f"inbox/{name}": array for name, array in waiting.items()}}
        return Checkpoint(self._evaluations.program, snapshot, about, state, unevaluated)

    def _announce(self, path: Path) -> Saved:
        self._saved_position = self._position()
        if self._inbox and path.parent == self._store.checkpoints:
            self._inbox.note_saved()
        saved = Saved(
            path=path, steps=self._statistics.counters.steps, policy_version=self._working_copy.snapshot.version
        )
        self._session.callbacks.tell("on_checkpoint", saved)
        return saved

    def _say_how_to_resume(self, saved: Saved, error: BaseException) -> None:
        log = self._session.log
        if saved.path.parent != self._store.checkpoints:
            log.warning(
                f"step {saved.steps:,} is saved in {saved.path.parent.parent} instead. Move that to a safe place, "
                "and resume."
            )
            return
        directory = str(self._session.config.directory)
        text = f"Saved step {saved.steps:,}. To resume, run it again with directory={directory!r}."
        if isinstance(error, WriteError):
            log.warning(f"a last attempt to save has worked. {text}")
        else:
            log.info(text)
