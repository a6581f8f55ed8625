"""When the global policy is evaluated. Episodes and steps are counted over all workers."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tfdist.core.snapshot import Snapshot

QUEUE_LENGTH = 4
"""Training waits while more evaluations than this are due."""


class TrainingProgress(NamedTuple):
    """What training had seen when an evaluation fell due."""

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


class EvaluationSchedule:
    """Issues an evaluation of the first policy, one for each multiple of the interval, and one of the final policy."""

    def __init__(self, every_episodes: int | None, every_steps: int | None) -> None:
        self._every_episodes = every_episodes
        self._every_steps = every_steps
        self._steps = 0
        self._episodes = 0
        self.issued = 0
        self._final_version: int | None = None
        self.pending: deque[DueEvaluation] = deque()

    def begin(self, snapshot: Snapshot) -> None:
        self._issue(snapshot, TrainingProgress(0, 0))

    def advance(self, training: TrainingProgress, snapshot: Snapshot) -> None:
        for _ in range(self.pass_to(training)):
            self._issue(snapshot, training)

    def pass_to(self, training: TrainingProgress) -> int:
        """Moves on without issuing anything, and returns how many multiples of the interval that has passed."""
        counts = (
            (self._every_steps, self._steps, training.steps),
            (self._every_episodes, self._episodes, training.episodes),
        )
        self._steps = training.steps
        self._episodes = training.episodes
        return sum(now // every - before // every for every, before, now in counts if every)

    def finish(self, training: TrainingProgress, snapshot: Snapshot, again: bool = False) -> None:
        """Issues the final evaluation, which also stands for the last multiple. Only `again` repeats it."""
        for _ in range(self.pass_to(training) - 1):
            self._issue(snapshot, training)
        if again or self._final_version != snapshot.version:
            self._final_version = snapshot.version
            self._issue(snapshot, training, is_final=True)

    def _issue(self, snapshot: Snapshot, training: TrainingProgress, is_final: bool = False) -> None:
        self.pending.append(DueEvaluation(self.issued, snapshot, training, is_final))
        self.issued += 1

    @property
    def full(self) -> bool:
        return len(self.pending) > QUEUE_LENGTH

    def state(self) -> tuple[dict[str, Any], list[Snapshot]]:
        snapshots = {due.snapshot.version: due.snapshot for due in self.pending}
        pending = [
            [due.number, *due.training[:2], due.snapshot.version, due.is_final, *due.training[2:]]
            for due in self.pending
        ]
        counts = {"steps": self._steps, "episodes": self._episodes, "issued": self.issued}
        return {**counts, "final_version": self._final_version, "pending": pending}, list(snapshots.values())

    def resume(self, state: dict[str, Any], snapshots: Sequence[Snapshot]) -> None:
        """Releases 0.1 and 0.2 stored no final version, and only the first four items of a pending evaluation."""
        self._steps = state["steps"]
        self._episodes = state["episodes"]
        self.issued = state["issued"]
        self._final_version = state.get("final_version")
        by_version = {snapshot.version: snapshot for snapshot in snapshots}
        for number, steps, episodes, version, *more in state["pending"]:
            training = TrainingProgress(steps, episodes, *more[1:])
            self.pending.append(DueEvaluation(number, by_version[version], training, *more[:1]))
