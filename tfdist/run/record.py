"""The state of a run as it learns: the published snapshot, the counters, and all that follows from them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from tfdist.config.schema import Config
from tfdist.config.values import DEFAULT_STEPS
from tfdist.errors import ConfigError, TfdistError
from tfdist.experience import Delivery
from tfdist.policy.policy import Policy
from tfdist.policy.program import Program
from tfdist.policy.snapshot import Snapshot
from tfdist.run import tracked as tracking
from tfdist.run.checkpoints import Checkpoint
from tfdist.run.console import Console
from tfdist.run.directory import RunDirectory
from tfdist.run.events import Callback, Evaluation, Result, Saved, Update, scores
from tfdist.run.files import WriteError
from tfdist.run.journal import RECENT_EPISODES, Counters, Journal
from tfdist.run.moment import PublishedMoment
from tfdist.run.origin import Origin
from tfdist.run.progress import amount
from tfdist.run.saving import SaveSchedule
from tfdist.run.schedule import Due, EvaluationSchedule
from tfdist.run.settings import StoredSettings
from tfdist.run.store import Store
from tfdist.run.summary import about_waiting

if TYPE_CHECKING:
    from tfdist.policy.network import Network

WarmStart = Callable[[Mapping[str, np.ndarray]], None]


class Record:
    """Call `restore` and `begin` once, then `count`, `advance` and `published` in turn.

    Only `status` may be called from other threads.
    """

    snapshot: Snapshot
    program: Program

    def __init__(
        self,
        config: Config,
        derived: Sequence[str],
        directory: RunDirectory | None,
        console: Console,
        callbacks: Sequence[Callback],
        own_loop: bool,
    ) -> None:
        """`derived` names the settings that were worked out for this machine."""
        self._config, self._directory, self._console, self._callbacks = config, directory, console, callbacks
        self._derived, self._own_loop = derived, own_loop
        self.origin = Origin(config, directory, console, own_loop)
        self._moment: PublishedMoment | None = None
        self.journal = Journal()
        if resumed := self.origin.resumed:  # now, so that the progress does not start from 0
            self.journal.resume(Counters(**resumed.about["counters"]), resumed.about["recent_returns"])
        self.schedule = _schedule_for(config)
        self.store: Store | None = None
        self.version = 0
        self.stopped = False
        """Whether a callback or `stop_at_return` has ended the run."""
        self._evaluation: Evaluation | None = None
        self._unsaved, self._advised = resumed is None, False

    def restore_result(self) -> None:
        """In place of `restore` and `begin`, for a run that has finished. It needs no network, and writes nothing."""
        checkpoint = self.origin.resumed
        assert checkpoint
        self.program, self.snapshot = checkpoint.program, checkpoint.snapshot
        self._restore_position(checkpoint)

    def restore(self, network: Network, tracked: Mapping[str, Any], session: str, warm_start: WarmStart | None) -> None:
        """Restores the latest checkpoint, if there is one. `warm_start` gets the state of the run to start from."""
        self._network, self._tracked, self._session = network, tracked, session
        self._show_warnings()
        self.origin.load_weights(network)
        if resumed := self.origin.resumed:
            tracking.restore(tracked, resumed.state, network.trainable_variables)
            self._restore_position(resumed)
            self.origin.announce_resume()
        elif self.origin.checkpoint and warm_start:
            warm_start(self.origin.checkpoint.state)
        self.snapshot = network.snapshot(session, self.version)
        if name := self.snapshot.non_finite():
            raise ConfigError(f"model: {name} holds NaN or infinity before any training; check its initializer")

    def begin(self, program: Program) -> None:
        """The first write to the directory, now that every check has passed."""
        self.program = program
        origin, counters = self.origin, self.journal.counters
        origin.refuse_another_model(program)
        if self._directory:
            tracking.capture(self._tracked)  # so that an object that cannot be saved is refused now
            settings = StoredSettings.of(origin.config_to_store, self._derived)
            self.store = Store(self._directory, self._config, settings, origin.resumed, origin.network_revision)
            self._saving = SaveSchedule(self._config.checkpoints, counters.steps, time.monotonic())
            if self._own_loop:
                self._moment = PublishedMoment(self._tracked, counters)
        origin.release()
        self._show_warnings()

    def _show_warnings(self) -> None:
        while self._network.warnings:
            self._console.warn(self._network.warnings.pop(0))

    def _restore_position(self, checkpoint: Checkpoint) -> None:
        about = checkpoint.about
        self.version = checkpoint.snapshot.version
        self.schedule.resume(about["schedule"], checkpoint.unevaluated)
        if not self._config.evaluation:
            self.schedule.pending.clear()
        elif last := about.get("evaluation"):
            policy = Policy(checkpoint.program, checkpoint.snapshot)
            self._evaluation = Evaluation(**{**last, "returns": tuple(last["returns"]), "policy": policy})

    def count(self, deliveries: Sequence[Delivery]) -> None:
        self.journal.count(deliveries, self.version)
        if not self._advised and (advice := about_waiting(self.journal, self._config)):
            self._console.note(advice)  # now, since such a run is a long one
            self._advised = True
        self._unsaved = True
        for delivery in deliveries if self._callbacks else ():
            for episode in delivery.episodes:
                self._tell("on_episode", episode)
        if not self._config.evaluation and len(self.journal.recent_returns) == RECENT_EPISODES:
            self._stop_at(self.journal.mean_return)

    def advance(self, metrics: Mapping[str, float]) -> Snapshot:
        """Makes the variables' values the next version, unless they are not finite."""
        self._show_warnings()
        snapshot = self._network.snapshot(self._session, self.version + 1)
        if name := snapshot.non_finite():
            tracking.load_weights(self._network, self.snapshot.weights)
            bad = [key for key, value in metrics.items() if not np.isfinite(value)]
            raise TfdistError(
                f"the update at step {self.journal.counters.steps:,} made {', '.join([*bad, name])} NaN or infinite, "
                "so it was undone and not saved. Lower the learning rate, or check the loss and the size of the "
                "observations and rewards."
            )
        self.snapshot, self.version, self._unsaved = snapshot, snapshot.version, True
        self.journal.updated(metrics, self.version)
        if self._moment:
            self._moment.keep(self.journal.counters)
        return snapshot

    def published(self, metrics: Mapping[str, float], evaluate: Callable[[list[Due]], None]) -> None:
        """Does what follows an update."""
        counters = self.journal.counters
        evaluate(self.schedule.advance(counters.steps, counters.episodes, self.snapshot))
        if self.store and self.origin.steps is not None:
            self.store.adopt_settings(self.origin.changes, self.origin.steps)
        self._log_metrics(now_or_never=False)
        frozen = MappingProxyType(dict(metrics))
        update = Update(steps=counters.steps, episodes=counters.episodes, policy_version=self.version, metrics=frozen)
        self._tell("on_update", update)
        if self.store and self._saving.is_due(counters.steps, time.monotonic()):
            self.save()

    def _log_metrics(self, now_or_never: bool) -> None:
        if (row := self.journal.row(self.version, now_or_never)) and self.store:
            self.store.log_metrics(row)

    def final_evaluations(self) -> list[Due]:
        counters = self.journal.counters
        return self.schedule.finish(counters.steps, counters.episodes, self.snapshot) if self._config.evaluation else []

    def evaluated(self, due: Due, delivery: Delivery) -> None:
        self._evaluation = evaluation = Evaluation(
            steps=due.steps,
            training_episodes=due.training_episodes,
            policy_version=due.snapshot.version,
            policy=Policy(self.program, due.snapshot),
            **scores(delivery.episodes, delivery.capped_episodes),
        )
        if self.store:
            self.store.log_evaluation(evaluation, Checkpoint(self.program, due.snapshot, {}))
        self.schedule.pending.remove(due)
        self._unsaved = True
        capped = (
            f", of which {evaluation.capped_episodes} did not end and were cut off" if delivery.capped_episodes else ""
        )
        success = "" if evaluation.success_rate is None else f", success rate {evaluation.success_rate:.0%}"
        self._console.note(
            f"Evaluation at step {due.steps:,}: return {amount(evaluation.mean_return)} "
            f"+- {amount(evaluation.std_return)} over {evaluation.episodes} episodes{capped}{success}."
        )
        self._stop_at(evaluation.mean_return)
        self._tell("on_evaluation", evaluation)

    def _stop_at(self, mean_return: float | None) -> None:
        target = self._config.stop_at_return
        if target is not None and mean_return is not None and mean_return >= target and not self.stopped:
            kept = " Training has moved on since; that policy is kept as the best." if self._config.evaluation else ""
            self._console.note(f"Stopping: the return has reached {target:g}.{kept}")
            self.stopped = True

    def _tell(self, hook: str, event: Any) -> None:
        for callback in self._callbacks:
            answer = getattr(callback, hook)(event)
            self.stopped |= isinstance(answer, bool | np.bool_) and bool(answer)

    def save(self, as_published: bool = False) -> Saved | None:
        """Writes a checkpoint, if anything has changed since the last."""
        if not (self.store and self._unsaved):
            return None
        stopwatch, activity, began = self.journal.stopwatch, self.journal.stopwatch.activity, time.monotonic()
        stopwatch.switch("saving")
        path = self.store.save(self._checkpoint(as_published))
        stopwatch.switch(activity)
        if warning := self._saving.saved(self.journal.counters.steps, began, time.monotonic()):
            self._console.warn(warning)
        return self._saved(path)

    def _checkpoint(self, as_published: bool) -> Checkpoint:
        state = self._moment.state() if self._moment and as_published else tracking.capture(self._tracked)
        tracking.require_finite(state)
        schedule, unevaluated = self.schedule.state()
        about: dict[str, Any] = {"counters": vars(self.journal.counters), "schedule": schedule}
        about["recent_returns"] = list(self.journal.recent_returns)
        if (last := self._evaluation) and last.policy_version == self.version:  # the result, if it is run again
            about["evaluation"] = {**vars(last), "policy": None}
        return Checkpoint(self.program, self.snapshot, about, state, unevaluated)

    def _saved(self, path: Path) -> Saved:
        self._unsaved = False
        saved = Saved(path=path, steps=self.journal.counters.steps, policy_version=self.version)
        self._tell("on_checkpoint", saved)
        return saved

    def _has_unpublished_weights(self) -> bool:
        return self._network.snapshot(self._session, self.version).sha256() != self.snapshot.sha256()

    def save_after_failure(self) -> Saved | None:
        """Saves the last published moment, in the run's directory or else wherever it can."""
        if not (self.store and self._directory):
            return None
        in_mid_update = False
        if self._moment and (self._moment.variables_have_changed() or self._has_unpublished_weights()):
            in_mid_update, counters = True, self.journal.counters
            counters.steps, counters.episodes = self._moment.counters.steps, self._moment.counters.episodes
        with contextlib.suppress(WriteError):  # the checkpoint matters more
            self._log_metrics(now_or_never=True)
        try:
            self._directory.check_is_there()
            return self.save(in_mid_update)
        except WriteError:
            return self._saved(self.store.save_anywhere(self._checkpoint(in_mid_update)))

    def finish(self) -> Result:
        is_unpublished = self._moment is not None and self._has_unpublished_weights()
        if is_unpublished:
            self._console.warn("the model has changed since the last publish(), so the run is saved as it was then.")
        self._log_metrics(now_or_never=True)
        self.save(as_published=is_unpublished)
        journal, counters = self.journal, self.journal.counters
        result = Result(
            directory=self._directory.shown if self._directory else None,
            steps=counters.steps,
            episodes=counters.episodes,
            updates=counters.updates,
            policy_version=self.version,
            steps_per_second=journal.steps_per_second,
            worker_restarts=counters.worker_restarts,
            weights_sha256=self.snapshot.sha256(),
            evaluation=self._evaluation,
            policy=Policy(self.program, self.snapshot),
        )
        if self.store:
            more = {"dropped_steps": counters.dropped_steps, "inference": self.program.engine}
            more |= {"chief_seconds": journal.stopwatch.totals, "worker_seconds": journal.worker_seconds}
            self.store.write_summary(result, more)
        self._tell("on_end", result)
        return result

    def status(self) -> dict[str, Any]:
        journal, live = self.journal, self._config.env is None
        bottleneck = journal.stopwatch.bottleneck(overlapped=self._config.policy_lag > 0)
        return {
            **vars(journal.counters),
            "total_steps": self._config.steps,
            "policy_version": self.version,
            "steps_per_second": journal.recent_rate,
            "mean_return": journal.mean_return,
            "mean_reward": journal.mean_reward if live else None,
            "evaluation_return": self._evaluation and self._evaluation.mean_return,
            "bottleneck": "agents" if live and bottleneck == "envs" else bottleneck,
        }


def _schedule_for(config: Config) -> EvaluationSchedule:
    settings = config.evaluation
    if not settings:
        return EvaluationSchedule(None, None)
    if settings.every_episodes or settings.every_steps:
        return EvaluationSchedule(settings.every_episodes, settings.every_steps)
    batch = config.algorithm.unrolls * config.algorithm.unroll_steps
    return EvaluationSchedule(None, max((config.steps or DEFAULT_STEPS) // 10, batch))
