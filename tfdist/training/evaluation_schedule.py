"""Decides when a run's policy is due for evaluation. Episodes and steps are counted over all workers."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tfdist.core.snapshot import Snapshot


class TrainingProgress(NamedTuple):
    """The counts and returns that training had reached when an evaluation fell due."""

    steps: int
    episodes: int
    longest_episode: int = 0
    recent_return: float | None = None
    """The mean return of the latest training episodes, whose actions were sampled."""
    env_is_slow: bool = False


@dataclass(frozen=True)
class DueEvaluation:
    number: int
    snapshot: Snapshot
    training: TrainingProgress
    is_final: bool = False


@dataclass
class EvaluationSchedule:
    """Queues an evaluation each time a set number of steps or episodes has passed, and one for the final policy."""

    every_episodes: int | None
    every_steps: int | None
    pending: deque[DueEvaluation] = field(default_factory=deque)
    _steps: int = 0
    _episodes: int = 0
    _issued: int = 0
    _final_version: int | None = None

    def advance(self, training: TrainingProgress, snapshot: Snapshot) -> None:
        for _ in range(self.pass_to(training)):
            self.issue(snapshot, training)

    def pass_to(self, training: TrainingProgress) -> int:
        """Advances to the given training progress, and returns how many evaluations fell due, without queueing them."""
        counts = (
            (self.every_steps, self._steps, training.steps),
            (self.every_episodes, self._episodes, training.episodes),
        )
        self._steps = training.steps
        self._episodes = training.episodes
        return sum(now // every - before // every for every, before, now in counts if every)

    def finish(self, training: TrainingProgress, snapshot: Snapshot, again: bool = False) -> None:
        """Queues the final evaluation of the policy `snapshot`, in place of the last regular one that is due.

        A version that has already had a final evaluation gets another only if `again` is True.
        """
        for _ in range(self.pass_to(training) - 1):
            self.issue(snapshot, training)
        if again or self._final_version != snapshot.version:
            self._final_version = snapshot.version
            self.issue(snapshot, training, is_final=True)

    def issue(self, snapshot: Snapshot, training: TrainingProgress, is_final: bool = False) -> None:
        self.pending.append(DueEvaluation(self._issued, snapshot, training, is_final))
        self._issued += 1

    def state(self) -> tuple[dict[str, Any], list[Snapshot]]:
        snapshots = {due.snapshot.version: due.snapshot for due in self.pending}
        pending = [
            [due.number, *due.training[:2], due.snapshot.version, due.is_final, *due.training[2:]]
            for due in self.pending
        ]
        counts = {"steps": self._steps, "episodes": self._episodes, "issued": self._issued}
        return {**counts, "final_version": self._final_version, "pending": pending}, list(snapshots.values())

    def resume(self, state: dict[str, Any], snapshots: Sequence[Snapshot]) -> None:
        self._steps = state["steps"]
        self._episodes = state["episodes"]
        self._issued = state["issued"]
        self._final_version = state["final_version"]
        by_version = {snapshot.version: snapshot for snapshot in snapshots}
        for number, steps, episodes, version, is_final, *more in state["pending"]:
            training = TrainingProgress(steps, episodes, *more)
            self.pending.append(DueEvaluation(number, by_version[version], training, is_final))
