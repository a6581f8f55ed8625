"""Starts a run's evaluations when they are due, has their episodes played, and records their results."""

import logging
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

import numpy as np

from tfdist.cluster.control.coordinator import Coordinator, WhileWaiting
from tfdist.config.schema import Config
from tfdist.config.values import DEFAULT_STEPS
from tfdist.core.errors import Warn
from tfdist.core.events import Episode, Evaluation
from tfdist.core.snapshot import Snapshot
from tfdist.envs.factories import EnvFactory
from tfdist.policy.policy import policy_fields
from tfdist.policy.program import Programs
from tfdist.reporting.statistics import RunStatistics
from tfdist.reporting.summary import describe_evaluation, describe_score
from tfdist.reporting.verdict import Comparisons
from tfdist.sampling.evaluation import Played, standard_error
from tfdist.sampling.sampler import EpisodeRequest
from tfdist.store.checkpoints import Checkpoint
from tfdist.store.migrations import migrate_score
from tfdist.store.store import Store
from tfdist.training.callbacks import Callbacks
from tfdist.training.comparing import Comparer
from tfdist.training.evaluation_schedule import DueEvaluation, EvaluationSchedule, TrainingProgress
from tfdist.training.scoring import (
    Assessment,
    Candidate,
    Playing,
    Scorer,
    ScorerCounts,
    final_request,
    fixed_mode,
    training_shows_goal,
)

_SLOW_STEP_SECONDS = 0.002
_SHARE_FOR_A_SLOW_ENV = 0.25
"""The most steps that evaluations of a slow env may take, as a share of training's, unless the user set an interval."""
_RECENT_EPISODES = 20
_MOST_PENDING = 4


@dataclass
class Evaluations:
    """Runs each evaluation of the policy when it is due, logs and stores its result, and tells the callbacks."""

    config: Config
    programs: Programs
    """The policies' graphs for choosing actions, set to act greedily or to sample, as the latest evaluation chose."""
    request_episodes: Callable[[EpisodeRequest], None]
    """A function that asks the evaluator to play episodes. Their results must then be given to `go_on`."""
    statistics: RunStatistics
    callbacks: Callbacks
    store: Store | None
    log: logging.Logger
    last: Evaluation | None = None
    learned: bool | None = None
    """Whether the final evaluation has shown that the run has learned, or None if that is not known."""
    finished_since_start: int = 0
    _reached_return: float | None = None
    """The `stop_at_return` that has stopped the run, now or in an earlier start."""
    _assessment: Playing[tuple[Assessment, float | None]] | None = None
    _longest_episode: int = 0

    def begin(self, snapshot: Snapshot, resumed: Checkpoint | None, reached_return: float | None) -> None:
        """Starts evaluating a new run's untrained policy, or resumes the evaluations that a checkpoint left pending.

        A run that had already stopped at the goal `reached_return` is asked to stop again, and keeps its best policy.
        """
        config = self.config
        seats = len(self.programs.mapping.sides) * len(config.opponents)
        turn = math.lcm(EnvFactory.for_evaluation(config).count or 1, seats or 1)
        self._scorer = Scorer(config, not self.programs.samples, turn)
        self._comparer = Comparer(config, self._scorer, resumed.about.get("compared", {}) if resumed else {})
        self._schedule = _schedule_for(config)
        self._first_steps = self.statistics.counters.steps
        if resumed:
            self._schedule.resume(resumed.about["schedule"], resumed.unevaluated)
            self._scorer.counts = ScorerCounts(**resumed.about["scorer"])
            self._scorer.best = _stored_best(self.store, snapshot, config)
            self._longest_episode = resumed.about["longest_episode"]
            self.last = stored_evaluation(resumed, config)
            self.learned = resumed.about.get("learned") if self.last else None
        else:
            self._schedule.issue(snapshot, TrainingProgress(0, 0))
        if reached_return is not None:
            self._scorer.has_reached_goal = self._scorer.best is not None
            self._stop_at(reached_return)
        if not config.evaluation:
            self._schedule.pending.clear()
        self.go_on(None)

    @property
    def are_far_behind(self) -> bool:
        """True if so many evaluations are pending that training must wait for them."""
        return len(self._schedule.pending) > _MOST_PENDING

    @property
    def are_done(self) -> bool:
        return not self._schedule.pending

    @property
    def cost(self) -> dict[str, int]:
        """The episodes and steps that all of the run's evaluations have played, under their keys in summary.json."""
        counts = self._scorer.counts
        return {"evaluation_episodes": counts.episodes_played, "evaluation_steps": counts.steps_played}

    @property
    def comparisons(self) -> Comparisons:
        """How the final policy compares with the run's start and its baseline. It is empty until that is scored."""
        return self._comparer.final

    @property
    def has_reached_goal(self) -> bool:
        """True if some policy of the run, perhaps the last, has been shown to reach `stop_at_return`."""
        return self._reached_return is not None or self._scorer.final_reaches_goal

    def _stop_at(self, goal: float | None) -> None:
        self._reached_return = goal
        self.callbacks.stop_requested = True

    def note_episodes(self, episodes: Iterable[Episode]) -> None:
        """Notes the longest training episode, which sets the step limit of evaluation episodes."""
        self._longest_episode = max([self._longest_episode, *(episode.length for episode in episodes)])
        if self.store:
            self.store.about["longest_episode"] = self._longest_episode

    def stop_if_training_shows_goal(self) -> None:
        """Asks a run with no evaluation to stop, once its training episodes show that it reaches `stop_at_return`."""
        goal = self.config.stop_at_return
        if goal is None or self.config.evaluation or self.callbacks.stop_requested:
            return
        if training_shows_goal(self.statistics.recent_returns, self.statistics.counters.episodes, goal):
            self.log.info(f"Stopping: the return has reached {goal:g}.")
            self._stop_at(goal)

    def start_if_due(self, snapshot: Snapshot) -> None:
        settings = self.config.evaluation
        if not settings:
            return
        training = self._training_progress()
        has_interval = settings.every_steps or settings.every_episodes
        is_over_budget = self._scorer.counts.steps_played > _SHARE_FOR_A_SLOW_ENV * training.steps
        if training.env_is_slow and (is_over_budget or not self.are_done) and not has_interval:
            self._schedule.pass_to(training)
        else:
            self._schedule.advance(training, snapshot)
        self.go_on(None)

    def start_final(self, snapshot: Snapshot, again: bool) -> None:
        if self.config.evaluation:
            self._schedule.finish(self._training_progress(), snapshot, again)
            self.go_on(None)

    def _training_progress(self) -> TrainingProgress:
        statistics = self.statistics
        steps = statistics.counters.steps
        returns = list(statistics.recent_returns)[-_RECENT_EPISODES:]
        return TrainingProgress(
            steps=steps,
            episodes=statistics.counters.episodes,
            longest_episode=self._longest_episode,
            recent_return=fmean(returns) if returns else None,
            env_is_slow=statistics.worker_seconds["envs"] > max(_SLOW_STEP_SECONDS * (steps - self._first_steps), 1),
        )

    def go_on(self, played: Played | None) -> None:
        """Continues the pending evaluations with the `played` episodes, until one needs more or all are done."""
        if self._assessment and played is None:
            return
        while self._schedule.pending:
            self._assessment = self._assessment or self._evaluate(self._schedule.pending[0])
            try:
                request = next(self._assessment) if played is None else self._assessment.send(played)
            except StopIteration as end:
                findings = end.value
            else:
                self.request_episodes(request)
                return
            self._assessment = None
            played = None
            self._record(*findings)

    def _evaluate(self, due: DueEvaluation) -> Playing[tuple[Assessment, float | None]]:
        """Scores a policy. Returns the findings, and the baseline's mean return unless the run has no baseline."""
        assessment = yield from self._scorer.assess(due)
        baseline_returns = yield from self._comparer.compare(due, assessment)
        return assessment, fmean(baseline_returns) if baseline_returns else None

    def _record(self, assessment: Assessment, baseline_return: float | None) -> None:
        is_final = self._schedule.pending[0].is_final
        evaluation = self._evaluation_of(assessment.candidate, assessment.played, baseline_return)
        if self.store:
            if assessment.best:
                best = assessment.best[0]
                policy = Checkpoint(self.programs.in_mode(best.deterministic), best.snapshot, {})
                self.store.keep_best(self._evaluation_of(*assessment.best, baseline_return), policy)
            # This comes last, so that a resume does the evaluation again if the best policy could not be written.
            self.store.log_evaluation(evaluation, is_final)
        self._schedule.pending.popleft()
        self.programs = self.programs.in_mode(evaluation.deterministic)
        self.last = evaluation
        self.learned = self.comparisons.has_learned(self.config.rule is not None) if is_final else None
        self.finished_since_start += 1
        self.statistics.last_evaluation = vars(evaluation)
        self.log.info(describe_evaluation(evaluation, is_final, self._scorer.is_whole(assessment.played)))
        if assessment.goal_check:
            self._tell_of_goal(assessment.goal_check)
        self.callbacks.tell("on_evaluation", evaluation)

    def _tell_of_goal(self, fresh: Played) -> None:
        score = describe_score(fresh.mean_return, standard_error(fresh.returns))
        result = f"On {len(fresh.episodes):,} fresh episodes, its return is {score}"
        goal = self.config.stop_at_return
        if self._scorer.has_reached_goal:
            self.log.info(
                f"{result}. Stopping: the return has reached {goal:g}. Training has moved on since; that policy is "
                "kept as the best."
            )
            self._stop_at(goal)
        else:
            self.log.info(f"{result}, which does not show that it has reached {goal:g}.")

    def _evaluation_of(self, candidate: Candidate, played: Played, baseline_return: float | None) -> Evaluation:
        return Evaluation(
            steps=candidate.training.steps,
            training_episodes=candidate.training.episodes,
            policy_version=candidate.snapshot.version,
            deterministic=candidate.deterministic,
            baseline_return=baseline_return,
            **policy_fields(self.programs.in_mode(candidate.deterministic), candidate.snapshot),
            **played.scores(),
        )

    def state(self, version: int) -> tuple[dict[str, Any], list[Snapshot]]:
        """Returns the evaluation state to put in a checkpoint, and the policy snapshots that still await evaluation."""
        schedule, waiting = self._schedule.state()
        about: dict[str, Any] = {"schedule": schedule, "scorer": asdict(self._scorer.counts)}
        about["compared"] = self._comparer.state()
        about["reached_return"] = self._reached_return
        if self.last and self.last.policy_version == version:  # the result, if the run is started again
            about["evaluation"] = {**vars(self.last), "policy": None, "policies": None}
            about["learned"] = self.learned
        return about, waiting


def first_mode(config: Config, resumed: Checkpoint | None) -> bool:
    """Returns whether the policy acts greedily at launch. A resume keeps its earlier choice, unless that is set."""
    if resumed and not config.evaluation:
        return not resumed.programs.samples
    fixed = fixed_mode(config)
    return not (resumed and resumed.programs.samples) if fixed is None else fixed


def stored_evaluation(checkpoint: Checkpoint, config: Config) -> Evaluation | None:
    """Returns the score that a checkpoint holds, or None if it holds none or evaluation is off."""
    if not (config.evaluation and (stored := checkpoint.about.get("evaluation"))):
        return None
    score = migrate_score(stored, deterministic=fixed_mode(config) is not False)
    policies = policy_fields(checkpoint.programs, checkpoint.snapshot)
    return Evaluation(**{**score, "returns": tuple(score["returns"]), **policies})


def stored_score_holds(
    checkpoint: Checkpoint, coordinator: Coordinator, while_waiting: WhileWaiting, warn: Warn
) -> bool:
    """Plays a finished run's final episodes again, and returns whether the env still gives the same returns."""
    config = coordinator.plan.config
    stored = stored_evaluation(checkpoint, config)
    if stored is None:
        return False
    policy = Candidate(checkpoint.snapshot, stored.deterministic, TrainingProgress(0, 0))
    number = checkpoint.about["schedule"]["issued"] - 1
    # An evaluator on another host may have gone for good when the run finished.
    patience = math.inf if coordinator.plan.placement.is_local("evaluator") else config.timeouts.lease
    deadline = time.monotonic() + patience

    def is_over() -> bool | None:
        is_absent = time.monotonic() > deadline and not coordinator.members.present("evaluator")
        return coordinator.scheduler.evaluations.is_ready or is_absent or None

    longest_episode = checkpoint.about["longest_episode"]
    coordinator.request_episodes(final_request(config, policy, stored.episodes, number, longest_episode))
    coordinator.wait_for(is_over, while_waiting)
    played = coordinator.take_episodes()
    if played is None:
        warn("no evaluator has joined, so the stored score is not checked against the env as it is now.")
    return played is None or np.allclose(played.returns, stored.returns, rtol=1e-6, atol=0)


def _stored_best(store: Store | None, current: Snapshot, config: Config) -> Candidate | None:
    """Returns the best policy that the run saved before it resumed, or None if it has none or its shapes differ now."""
    stored = store.read_best() if store else None
    if not stored or [array.shape for array in stored.snapshot.weights] != [array.shape for array in current.weights]:
        return None
    training = TrainingProgress(stored.about["steps"], stored.about["training_episodes"])
    fixed = fixed_mode(config)
    return Candidate(stored.snapshot, not stored.programs.samples if fixed is None else fixed, training)


def _schedule_for(config: Config) -> EvaluationSchedule:
    settings = config.evaluation
    if not settings:
        return EvaluationSchedule(None, None)
    if settings.every_episodes or settings.every_steps:
        return EvaluationSchedule(settings.every_episodes, settings.every_steps)
    batch = config.algorithm.unrolls * config.algorithm.unroll_steps
    return EvaluationSchedule(None, max((config.steps or DEFAULT_STEPS) // 10, batch))
