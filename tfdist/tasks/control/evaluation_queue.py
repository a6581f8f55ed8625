"""The evaluations that wait for an evaluator. A plain state machine."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from tfdist.config.schema import Config
from tfdist.envs.evaluation import EvaluationProgress
from tfdist.experience import Report
from tfdist.tasks.control.evaluation_schedule import DueEvaluation
from tfdist.wire import chief_pb2 as pb

_EVALUATION_SEEDS = 2**32  # apart from the numbers of tasks, which seed the workers


class EvaluationQueue:
    """One evaluation runs at a time, so that the results come in order."""

    def __init__(self, config: Config) -> None:
        self._seed, self._settings = config.seed, config.evaluation
        self._waiting: deque[tuple[DueEvaluation, EvaluationProgress]] = deque()
        self._finished: deque[tuple[DueEvaluation, EvaluationProgress]] = deque()
        self._is_running = False

    def add(self, evaluations: Iterable[DueEvaluation]) -> None:
        for due in evaluations:
            episodes, seed = self._settings.episodes, (self._seed, _EVALUATION_SEEDS, due.number)
            self._waiting.append((due, EvaluationProgress(episodes, seed, first_env=due.number * episodes)))

    @property
    def is_empty(self) -> bool:
        return not self._waiting

    @property
    def has_work(self) -> bool:
        return bool(self._waiting) and not self._is_running

    @property
    def has_results(self) -> bool:
        return bool(self._finished)

    def start(self) -> pb.Assignment:
        self._is_running = True
        due, progress = self._waiting[0]
        part = progress.next_part()
        work = pb.EvaluationWork(
            snapshot=due.snapshot.data,
            episodes=part.episodes,
            seed=part.seed,
            first_env=part.first_env,
            max_steps=self._settings.max_episode_steps,
            deterministic=self._settings.deterministic,
        )
        return pb.Assignment(policy_version=due.snapshot.version, evaluation=work)

    def complete(self, report: Report) -> None:
        self._is_running, progress = False, self._waiting[0][1]
        progress.add(report.episodes, report.capped_episodes)
        if progress.is_done:
            self._finished.append(self._waiting.popleft())

    def release(self) -> None:
        """The evaluator was lost."""
        self._is_running = False
        self._waiting[0][1].note_crash()

    def take_result(self) -> tuple[DueEvaluation, EvaluationProgress]:
        return self._finished.popleft()
