"""Starts a run's evaluations when they are due, and records their results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tfdist.config.schema import Config
from tfdist.config.values import DEFAULT_STEPS
from tfdist.envs.evaluation import EvaluationProgress
from tfdist.events import Evaluation, scores
from tfdist.policy.policy_set import AnyProgram, policy_fields
from tfdist.policy.snapshot import Snapshot
from tfdist.reporting.progress import amount
from tfdist.run.checkpoints import Checkpoint
from tfdist.run.store import Store
from tfdist.tasks.chief.session import Session
from tfdist.tasks.control.evaluation_schedule import DueEvaluation, EvaluationSchedule


class Evaluations:
    def __init__(self, session: Session, program: AnyProgram, store: Store | None) -> None:
        self._session, self._coordinator, self._program, self._store = session, session.coordinator, program, store
        self._schedule = _schedule_for(session.config)
        self.last: Evaluation | None = None
        self.count = 0
        """How many have finished since this start."""
        if resumed := session.start.resumed:
            self._schedule.resume(resumed.about["schedule"], resumed.unevaluated)
            self.last = stored_evaluation(resumed, session.config)
        if not session.config.evaluation:
            self._schedule.pending.clear()
        self._queue(self._schedule.pending)

    @property
    def are_far_behind(self) -> bool:
        """Then training waits."""
        return self._schedule.full

    @property
    def are_done(self) -> bool:
        return not self._schedule.pending

    def start_if_due(self, snapshot: Snapshot) -> None:
        counters = self._session.statistics.counters
        self._queue(self._schedule.advance(counters.steps, counters.episodes, snapshot))

    def start_final(self, snapshot: Snapshot) -> None:
        counters = self._session.statistics.counters
        if self._session.config.evaluation:
            self._queue(self._schedule.finish(counters.steps, counters.episodes, snapshot))

    def _queue(self, evaluations: Sequence[DueEvaluation]) -> None:
        if evaluations:
            with self._coordinator.changing():
                self._coordinator.evaluations.add(evaluations)

    def record_results(self) -> None:
        while self._coordinator.evaluations.has_results:  # only this thread takes them
            with self._session.interrupts.deferred():
                with self._coordinator.locked():
                    due, played = self._coordinator.evaluations.take_result()
                self._record(due, played)

    def _record(self, due: DueEvaluation, played: EvaluationProgress) -> None:
        session = self._session
        self.last = evaluation = Evaluation(
            steps=due.steps,
            training_episodes=due.training_episodes,
            policy_version=due.snapshot.version,
            **policy_fields(self._program, due.snapshot),
            **scores(played.episodes, played.capped_episodes),
        )
        if self._store:
            self._store.log_evaluation(evaluation, Checkpoint(self._program, due.snapshot, {}))
        self._schedule.pending.remove(due)
        self.count += 1
        session.statistics.evaluated(vars(evaluation))
        session.log.info(_describe(evaluation))
        session.callbacks.stop_if_solved(evaluation.mean_return)
        session.callbacks.tell("on_evaluation", evaluation)

    def state(self, version: int) -> tuple[dict[str, Any], list[Snapshot]]:
        """For a checkpoint of `version`: plain data, and the snapshots that still wait."""
        schedule, waiting = self._schedule.state()
        about: dict[str, Any] = {"schedule": schedule}
        if self.last and self.last.policy_version == version:  # the result, if the run is started again
            about["evaluation"] = {**vars(self.last), "policy": None, "policies": None}
        return about, waiting


def stored_evaluation(checkpoint: Checkpoint, config: Config) -> Evaluation | None:
    if not (config.evaluation and (stored := checkpoint.about.get("evaluation"))):
        return None
    policies = policy_fields(checkpoint.program, checkpoint.snapshot)
    return Evaluation(**{**stored, "returns": tuple(stored["returns"]), **policies})


def _describe(evaluation: Evaluation) -> str:
    text = (
        f"Evaluation at step {evaluation.steps:,}: return {amount(evaluation.mean_return)} "
        f"+- {amount(evaluation.std_return)} over {evaluation.episodes} episodes"
    )
    if evaluation.capped_episodes:
        text += f", of which {evaluation.capped_episodes} did not end and were cut off"
    if evaluation.success_rate is not None:
        text += f", success rate {evaluation.success_rate:.0%}"
    if len(evaluation.policy_returns) > 1:
        text += f" ({', '.join(f'{name} {amount(value)}' for name, value in evaluation.policy_returns.items())})"
    if evaluation.win_rate is not None:
        text += f"; won {evaluation.win_rate:.0%}, drew {evaluation.draw_rate:.0%}, lost {evaluation.loss_rate:.0%}"
    return f"{text}."


def _schedule_for(config: Config) -> EvaluationSchedule:
    settings = config.evaluation
    if not settings:
        return EvaluationSchedule(None, None)
    if settings.every_episodes or settings.every_steps:
        return EvaluationSchedule(settings.every_episodes, settings.every_steps)
    batch = config.algorithm.unrolls * config.algorithm.unroll_steps
    return EvaluationSchedule(None, max((config.steps or DEFAULT_STEPS) // 10, batch))
