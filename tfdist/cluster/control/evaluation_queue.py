"""The episodes that wait for an evaluator to play them. It is a plain state machine."""

from __future__ import annotations

from dataclasses import dataclass

from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.core.experience import Report
from tfdist.core.snapshot import Snapshot
from tfdist.sampling.evaluation import EvaluationProgress, Played


@dataclass(frozen=True, kw_only=True)
class EpisodeRequest:
    """Asks for the returns of one policy. The same seed gives the same episodes."""

    snapshot: Snapshot
    deterministic: bool
    episodes: int
    seed: tuple[int, ...]
    first_env: int = 0
    max_steps: int | None = None
    longest_episode: int = 0
    """The longest that training has seen. Without `max_steps`, the cap follows this."""
    rivals: tuple[Snapshot, ...] = ()
    """Versions of the run to play against, in place of its opponents."""


class EvaluationQueue:
    """Holds one request at a time, since what is asked next depends on its result."""

    def __init__(self) -> None:
        self._waiting: tuple[EpisodeRequest, EvaluationProgress] | None = None
        self._is_running = False
        self._result: Played | None = None

    def add(self, request: EpisodeRequest) -> None:
        self._waiting = request, EvaluationProgress(request.episodes, request.seed, request.first_env)

    @property
    def is_empty(self) -> bool:
        return self._waiting is None

    @property
    def has_work(self) -> bool:
        return self._waiting is not None and not self._is_running

    @property
    def has_result(self) -> bool:
        return self._result is not None

    def start(self) -> pb.Assignment:
        assert self._waiting
        self._is_running = True
        request, progress = self._waiting
        work = pb.EvaluationWork(
            **progress.next_part()._asdict(),
            snapshot=request.snapshot.data,
            deterministic=request.deterministic,
            max_steps=request.max_steps,
            longest_episode=request.longest_episode,
            rivals=[rival.data for rival in request.rivals],
        )
        return pb.Assignment(policy_version=request.snapshot.version, exact_version=True, evaluation=work)

    def complete(self, report: Report) -> None:
        assert self._waiting
        self._is_running = False
        _, progress = self._waiting
        progress.add(Played(report.episodes, report.capped_episodes, report.crashed_episodes))
        if progress.is_done:
            self._result = progress.played
            self._waiting = None

    def release(self, has_crashed: bool) -> None:
        """Takes the work back from an evaluator that was lost. It `has_crashed` unless only its host has gone."""
        assert self._waiting
        self._is_running = False
        if has_crashed:
            self._waiting[1].note_crash()

    def take_result(self) -> Played:
        assert self._result
        result, self._result = self._result, None
        return result
