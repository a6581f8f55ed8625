"""A batch whose columns are given to envs in advance, so that it does not depend on which worker is quickest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tfdist.cluster.control.work import Batch, BatchRequest, Work
from tfdist.core.experience import Report
from tfdist.envs.pool import EnvState


class ReadyEnv(NamedTuple):
    env_index: int
    lane: Hashable
    position: int
    """Among its lane's envs."""


class Round:
    """A plain state machine."""

    def __init__(self, request: BatchRequest, version: int | None = None, env_state: EnvState | None = None) -> None:
        """Exactly `version` samples it, or with None, the newest."""
        self.request, self.version, self.arguments = request, version, request.arguments()
        self.env_state, self.opponents = env_state or {}, request.opponents()
        self.unassigned = list(range(request.size))
        self._waiting: dict[Hashable, list[tuple[int, int]]] = {}  # each lane's (column, position), not yet started
        self._done: list[tuple[Work, Report]] = []
        self._missing = request.size

    @property
    def has_work(self) -> bool:
        return bool(self._waiting)

    @property
    def is_complete(self) -> bool:
        return self._missing <= 0

    @property
    def sampled_steps(self) -> int:
        return sum(report.steps for _, report in self._done)

    def assign(self, envs: Sequence[ReadyEnv], turn: int) -> int:
        """Gives the unassigned columns to `envs`, which take turns from `envs[turn]` on. Returns the next turn.

        The columns go in order of env index, so the batch is the same however the envs are spread over lanes.
        """
        columns, self.unassigned = sorted(self.unassigned), []
        chosen, repeats = [], Counter[int]()
        for position in range(turn, turn + len(columns)):
            env = envs[position % len(envs)]
            chosen.append((repeats[env.env_index], env.env_index, env))
            repeats[env.env_index] += 1
        for column, (_, _, env) in zip(columns, sorted(chosen, key=lambda choice: choice[:2]), strict=True):
            self._waiting.setdefault(env.lane, []).append((column, env.position))
        return (turn + len(columns)) % len(envs)

    def has_work_for(self, lane: Hashable) -> bool:
        return lane in self._waiting

    def start(self, lane: Hashable) -> Work:
        """One column for each of the lane's envs that has any."""
        first: dict[int, int] = {}
        later = []
        for column, position in self._waiting.pop(lane):
            if first.setdefault(position, column) != column:
                later.append((column, position))
        if later:
            self._waiting[lane] = later
        return Work(sorted(first), [first[position] for position in sorted(first)])

    def complete(self, work: Work, report: Report) -> None:
        self._done.append((work, report))
        self._missing -= report.columns

    def release(self, work: Work) -> None:
        self.unassigned += work.columns

    def release_waiting(self, lane: Hashable) -> None:
        """Takes back the columns that a lost lane had not started."""
        self.unassigned += [column for column, _ in self._waiting.pop(lane, ())]

    def batch(self) -> Batch | None:
        if not self.is_complete:
            return None
        done = sorted(self._done, key=lambda pair: min(pair[0].columns))
        return Batch([report for _, report in done], columns=[column for work, _ in done for column in work.columns])
