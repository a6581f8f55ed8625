"""When the global policy is evaluated. Episodes and steps are counted over all workers."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tfdist.policy.snapshot import Snapshot

QUEUE_LENGTH = 4
"""Training waits while more evaluations than this are due."""


@dataclass(frozen=True)
class DueEvaluation:
    number: int
    steps: int
    training_episodes: int
    snapshot: Snapshot


class EvaluationSchedule:
    """One evaluation for each multiple of the interval that is passed, and one of the final policy."""

    def __init__(self, every_episodes: int | None, every_steps: int | None) -> None:
        self._every_episodes, self._every_steps = every_episodes, every_steps
        self._steps = self._episodes = self._issued = 0
        self._last_version: int | None = None
        self.pending: deque[DueEvaluation] = deque()

    def advance(self, steps: int, episodes: int, snapshot: Snapshot) -> list[DueEvaluation]:
        pairs = ((self._every_steps, self._steps, steps), (self._every_episodes, self._episodes, episodes))
        passed = sum(now // every - before // every for every, before, now in pairs if every)
        self._steps, self._episodes = steps, episodes
        return [self._issue(snapshot) for _ in range(passed)]

    def finish(self, steps: int, episodes: int, snapshot: Snapshot) -> list[DueEvaluation]:
        due = self.advance(steps, episodes, snapshot)
        return due if self._last_version == snapshot.version else [self._issue(snapshot)]

    def _issue(self, snapshot: Snapshot) -> DueEvaluation:
        self.pending.append(DueEvaluation(self._issued, self._steps, self._episodes, snapshot))
        self._issued, self._last_version = self._issued + 1, snapshot.version
        return self.pending[-1]

    @property
    def full(self) -> bool:
        return len(self.pending) > QUEUE_LENGTH

    def state(self) -> tuple[dict[str, Any], list[Snapshot]]:
        snapshots = {due.snapshot.version: due.snapshot for due in self.pending}
        pending = [[due.number, due.steps, due.training_episodes, due.snapshot.version] for due in self.pending]
        counts = {"steps": self._steps, "episodes": self._episodes, "issued": self._issued}
        return {**counts, "last_version": self._last_version, "pending": pending}, list(snapshots.values())

    def resume(self, state: dict[str, Any], snapshots: Sequence[Snapshot]) -> None:
        self._steps, self._episodes, self._issued = state["steps"], state["episodes"], state["issued"]
        self._last_version = state["last_version"]
        by_version = {snapshot.version: snapshot for snapshot in snapshots}
        for number, steps, episodes, version in state["pending"]:
            self.pending.append(DueEvaluation(number, steps, episodes, by_version[version]))
