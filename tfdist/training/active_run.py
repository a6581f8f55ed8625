"""A run whose network is built. Its methods are the steps of a training loop: ours, or the user's own."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType, TracebackType
from typing import TYPE_CHECKING, Any

from tfdist.cluster.control.work import Batch, BatchRequest
from tfdist.config.sections import ModelSettings
from tfdist.core.errors import TfdistError
from tfdist.core.events import Evaluation, Result, Update
from tfdist.core.snapshot import Snapshot
from tfdist.policy.network_set import NetworkSet, trace
from tfdist.policy.policy_set import AnyProgram, in_mode, policy_fields, refused_policy_fields
from tfdist.reporting.advice import fewer_steps, long_first_wait
from tfdist.reporting.statistics import RECENT_EPISODES
from tfdist.reporting.summary import about_waiting
from tfdist.reporting.tensorboard import TensorBoardWriter
from tfdist.store import tracked as tracking
from tfdist.store.finding import ServesFallback, pinned_or_promoted
from tfdist.store.settings import StoredSettings
from tfdist.store.store import Store
from tfdist.training.checkpointer import Checkpointer
from tfdist.training.evaluations import Evaluations, first_mode
from tfdist.training.league import League
from tfdist.training.session import Session
from tfdist.training.setup import check_program
from tfdist.training.sources import FirstPolicy
from tfdist.training.starting_point import WarmStart
from tfdist.training.working_copy import WorkingCopy

if TYPE_CHECKING:
    from tfdist.policy.network import Network

_TIMING_SECONDS = 20.0


class ActiveRun:
    """As a context manager, it saves what is whole if the block raises."""

    def __init__(
        self,
        session: Session,
        network: Network | NetworkSet,
        tracked: Mapping[str, Any],
        on_policy: bool = True,
        warm_starts: Mapping[str, WarmStart] | None = None,
        data_hashes: Sequence[str] = (),
    ) -> None:
        """Restores the network and `tracked`, publishes the first version, and lets the members start.

        `data_hashes` are the `Fingerprint` of the stored decisions that the replay starts with.
        """
        self._session, self._statistics, start = session, session.statistics, session.start
        self._league = League(session.config.self_play) if session.config.self_play else None
        tracked = {**tracked, "self_play": self._league} if self._league else tracked
        start.restore(network, tracked, warm_starts or {})
        if isinstance(network, NetworkSet):
            session.log.info(f"Policies: {network.cast}.")
        self._working_copy = WorkingCopy(network, session.plan.session, self._statistics.policy_version, session.log)
        session.cluster.weights.publish(self.snapshot)
        if self._league:
            self._league.note_version(self.snapshot, self.steps)
            self._statistics.rating = self._league.rating
        program = trace(network, self.snapshot, session.config.inference, session.log.info)
        program = in_mode(program, first_mode(session.config, start.resumed))
        check_program(session.config, program)
        start.refuse_another_model(program)
        self._store = _open_store(session, tracked, data_hashes)  # the first write, now that every check has passed
        self._evaluations = Evaluations(session, program, self.snapshot, self._store)
        self._working_copy.show_warnings()
        has_warm_start = start.checkpoint is not None and not start.resumed
        first_policy = FirstPolicy(
            program=self.program,
            snapshot=self.snapshot,
            network_revision=start.network_revision,
            on_policy=on_policy,
            store=self._store,
            steps=self.steps,
            resumed=start.resumed,
            is_trained=has_warm_start or not isinstance(session.config.model, ModelSettings),
        )
        self._inbox = session.source.open(first_policy)
        self._checkpointer = None
        if self._store:
            self._checkpointer = Checkpointer(
                session, self._store, self._working_copy, tracked, self._evaluations, self._inbox
            )
        start.release()
        session.status.note_running()
        self._is_half_updated = self._has_advised = False
        is_timed = start.steps is None and session.source.has_envs and not session.own_loop
        self._first_batch_asked_at = time.monotonic() if is_timed else None

    @property
    def program(self) -> AnyProgram:
        """The acting graph, in the run's mode."""
        return self._evaluations.program

    @property
    def evaluation_cost(self) -> dict[str, int]:
        return self._evaluations.cost

    @property
    def steps(self) -> int:
        return self._statistics.counters.steps

    @property
    def snapshot(self) -> Snapshot:
        """The version that was published last."""
        return self._working_copy.snapshot

    def may_go_on(self, until_steps: int | None = None) -> bool:
        """False once the run has that many steps, or was asked to stop. It waits while evaluation is far behind."""
        self._session.controls.refuse_if_closed()
        if until_steps is not None and self.steps >= until_steps:
            return False
        callbacks, evaluations = self._session.callbacks, self._evaluations
        evaluations.record_results()
        if evaluations.are_far_behind:
            self._wait_for_evaluations(lambda: callbacks.stop_requested or not evaluations.are_far_behind)
        return not callbacks.stop_requested

    def next_batch(
        self, request: BatchRequest, until_steps: int | None = None, meanwhile: Callable[[], None] | None = None
    ) -> Batch:
        """Waits for a batch, and counts it. `meanwhile` is called once, when sampling has started."""
        self._session.controls.refuse_if_closed()
        batch_steps = request.size * (request.unroll_steps or 1)
        batches_left = None if until_steps is None else -(-(until_steps - self.steps) // batch_steps)
        if self._league:
            share = self._session.config.self_play.past_share
            request = dataclasses.replace(request, opponents=self._league.snapshots, past_share=share)
        pending = [meanwhile] if meanwhile else []

        def while_waiting() -> None:
            if pending:
                with self.updating():
                    pending.pop()()
            self._while_waiting()
            self._warn_of_a_long_wait()
            self._attend_to_inbox()

        with self._statistics.waiting("sampling"):
            batch = self._session.source.next_batch(request, batches_left, while_waiting)
        self._count(batch)
        return batch

    def _attend_to_inbox(self) -> None:
        """Counts and saves what live agents have sent, since their next whole batch may be long in coming."""
        if self._inbox:
            with self._session.interrupts.deferred():
                self._count(self._inbox.take_uncounted())
                if self._checkpointer:
                    self._checkpointer.save_inbox_if_due()

    def _warn_of_a_long_wait(self) -> None:
        """Once, as soon as the first steps of a new run show how slow its envs are."""
        if self._first_batch_asked_at is None or time.monotonic() - self._first_batch_asked_at < _TIMING_SECONDS:
            return
        with self._session.coordinator.locked():
            steps = self.steps + self._session.coordinator.scheduler.sampled_steps
        if steps:
            config, rate = self._session.config, steps / (time.monotonic() - self._first_batch_asked_at)
            self._first_batch_asked_at = None
            if warning := long_first_wait(config, rate, steps):
                self._session.log.warning(f"{warning} {fewer_steps(config, self.program.spaces)}".rstrip())

    def _count(self, batch: Batch) -> None:
        session, statistics, reports = self._session, self._statistics, [*batch.dropped, *batch.reports]
        statistics.count(reports)
        self._evaluations.note_episodes(episode for report in reports for episode in report.episodes)
        if self._league:
            self._league.note_episodes(episode for report in reports for episode in report.episodes)
            statistics.rating = self._league.rating
        if not self._has_advised and (advice := about_waiting(statistics, session.config)):
            session.log.info(advice)  # now, since such a run is a long one
            self._has_advised = True
        if session.callbacks:
            for episode in (episode for report in reports for episode in report.episodes):
                session.callbacks.tell("on_episode", episode)
        if not session.config.evaluation and len(statistics.recent_returns) == RECENT_EPISODES:
            session.callbacks.stop_if_solved(statistics.mean_return)

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Round a change of the training state. Signals wait for its end, and if it fails, nothing is saved."""
        with self._session.interrupts.deferred():
            self._is_half_updated = True
            yield
            self._is_half_updated = False

    def publish(self, metrics: Mapping[str, float]) -> None:
        """Makes the working copy the next version, and sends it to the workers."""
        self._session.controls.refuse_if_closed()
        snapshot = self._working_copy.next_version(metrics, self.steps)
        self._count_restarts()
        self._statistics.updated(metrics, snapshot.version)
        self._session.cluster.weights.publish(snapshot)
        self._session.source.published(snapshot)
        if self._league:
            self._league.note_version(snapshot, self.steps)
        if self._checkpointer:
            self._checkpointer.note_published()

    def report_update(self) -> None:
        """Tells the callbacks, and then logs it with what they have added."""
        start, counters = self._session.start, self._statistics.counters
        if self._store and start.steps is not None:
            self._store.adopt_settings(start.changes, start.steps)
        update = Update(
            steps=counters.steps,
            episodes=counters.episodes,
            policy_version=self.snapshot.version,
            metrics=MappingProxyType(self._statistics.last_update),
        )
        self._session.callbacks.tell("on_update", update)
        self._log_metrics(now_or_never=False)

    def evaluate_and_save_if_due(self) -> None:
        steps = self._session.config.steps
        if self._session.own_loop or steps is None or self.steps < steps:  # the last version is left to `finish`
            self._evaluations.start_if_due(self.snapshot)
        if self._checkpointer:
            self._checkpointer.save_if_due()

    def finish(self) -> Result:
        """Evaluates the final policy, and saves."""
        session = self._session
        session.source.stop()
        if self._inbox:
            self._inbox.close()
            self._count(self._inbox.take_uncounted())
        if self._store and session.start.needs_new_score and session.start.changes:
            self._store.adopt_settings(session.start.changes, self.steps)
        self._evaluations.start_final(self.snapshot)
        self._wait_for_evaluations(lambda: self._evaluations.are_done)
        with session.interrupts.deferred():
            self._count_restarts()
            self._log_metrics(now_or_never=True)
            if self._checkpointer:
                self._checkpointer.save_final()
                self._log_metrics(now_or_never=True)  # what on_checkpoint has logged
            result = make_result(session, self.program, self.snapshot, self._evaluations.last)
            if self._store:
                more = {"inference": self.program.engine, **self.evaluation_cost, **self._statistics.summary()}
                self._store.write_summary(result, more)
            session.callbacks.tell("on_end", result)
        return result

    def __enter__(self) -> ActiveRun:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None or self._is_half_updated or not self._checkpointer:
            return
        try:
            with self._session.interrupts.deferred():
                self._count_restarts()
                if self._inbox:
                    self._inbox.close()
                self._checkpointer.save_after_failure(error)
        except TfdistError as failure:
            if str(failure) != str(error):
                self._session.log.warning(str(failure))

    def _wait_for_evaluations(self, is_over: Callable[[], bool]) -> None:
        with self._statistics.waiting("evaluation"):
            self._session.coordinator.wait_for(lambda: is_over() or None, self._while_waiting)

    def _while_waiting(self) -> None:
        self._session.interrupts.raise_held()
        self._evaluations.record_results()

    def _count_restarts(self) -> None:
        self._statistics.note_restarts(self._session.coordinator.membership.worker_restarts)

    def _log_metrics(self, now_or_never: bool) -> None:
        if (row := self._statistics.row(now_or_never)) and self._store:
            self._store.log_metrics(row)


def _open_store(session: Session, tracked: Mapping[str, Any], data_hashes: Sequence[str]) -> Store | None:
    directory, start = session.directory, session.start
    if directory is None:
        return None
    tracking.capture(tracked)  # so that an object that cannot be saved is refused now
    settings = StoredSettings.of(start.config_to_store, session.derived_settings)
    directory.claim()
    first_step = 0 if start.steps is None else start.steps + 1
    tensorboard = TensorBoardWriter(directory.path / "tensorboard", directory.starts, first_step)
    store = Store(directory, session.config, settings, start.resumed, start.network_revision, tensorboard)
    store.about["normalize_observation"] = session.plan.wrapper_rules("evaluator").normalize_observation
    if start.checkpoint:  # a warm start has learned from them too
        store.note_data(start.checkpoint.about.get("data_hashes", ()))
    store.note_data(data_hashes)
    return store


def make_result(session: Session, program: AnyProgram, snapshot: Snapshot, evaluation: Evaluation | None) -> Result:
    counters = session.statistics.counters
    return Result(
        directory=session.config.directory,
        steps=counters.steps,
        episodes=counters.episodes,
        updates=counters.updates,
        policy_version=snapshot.version,
        steps_per_second=session.statistics.steps_per_second,
        worker_restarts=counters.worker_restarts,
        weights_sha256=snapshot.sha256(),
        evaluation=evaluation,
        **_served_policy_fields(session, program, snapshot),
    )


def _served_policy_fields(session: Session, program: AnyProgram, latest: Snapshot) -> dict[str, Any]:
    """A result holds the policy that `load_policy` would give."""
    try:
        served = pinned_or_promoted(session.directory.path) if session.directory else None
    except ServesFallback as error:
        return refused_policy_fields(str(error))
    return policy_fields(served.program, served.snapshot) if served else policy_fields(program, latest)
