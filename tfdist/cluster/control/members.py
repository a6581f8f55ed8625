"""Records a run's tasks, the processes that have joined to run them, and when each host was last heard from."""

from __future__ import annotations

import itertools
import uuid
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tfdist.cluster.spec import Slot, Task

LOCAL = "local"
"""The host id that marks the chief's own child processes. A supervisor watches them, so they need no lease."""

_MOST_TASKS_REMEMBERED = 20_000


@dataclass(eq=False)
class TaskRecord:
    """The chief's record of one task, which outlasts the processes that join under the task's name."""

    number: int
    name: str
    job: str
    expected: bool = False
    host: str = ""
    """The host from which the task last joined."""
    joins: int = 0
    crashes_in_a_row: int = 0
    ended: deque[tuple[str, int]] = field(default_factory=lambda: deque(maxlen=8))
    """The host and pid of the task's last few dead processes, since a heartbeat may report a death twice."""


@dataclass(frozen=True, eq=False)
class LaneRecord:
    """The chief's record of a lane: a group of one process's envs, which are given work together."""

    member: Member
    slots: Sequence[Slot]


@dataclass(eq=False)
class Member:
    """The chief's record of one process that has joined the run, such as a worker or a parameter server."""

    task: TaskRecord
    index: int
    host: str
    hostname: str
    pid: int
    slots: Sequence[Slot]
    env_threads: bool
    ready: bool = False
    """True once the process has made its envs and may load the policies, so that it can be given work."""

    def __post_init__(self) -> None:
        self.id = uuid.uuid4().hex
        parts = [[slot] for slot in self.slots] if self.env_threads and self.slots else [self.slots]
        self.lanes = [LaneRecord(self, part) for part in parts]
        self._totals: deque[tuple[float, int]] = deque(maxlen=16 * len(parts))  # (time, steps so far)

    def __str__(self) -> str:
        return self.task.name if self.host == LOCAL else f"{self.task.name} on {self.hostname}"

    def count_steps(self, now: float, steps: int) -> None:
        self._totals.append((now, steps + (self._totals[-1][1] if self._totals else 0)))

    def steps_per_second(self, now: float, unreported_steps: int) -> float:
        if not self._totals or now <= self._totals[0][0]:
            return 0.0
        return (self._totals[-1][1] + unreported_steps - self._totals[0][1]) / (now - self._totals[0][0])


class MemberTable:
    """Holds a run's tasks, its joined processes and the leases of their hosts. Only `Membership` changes this table."""

    def __init__(self, expected: Iterable[Task], lease_seconds: float) -> None:
        self._lease_seconds = lease_seconds
        self._numbers = itertools.count()
        self.tasks = {task.name: TaskRecord(next(self._numbers), task.name, task.job, True) for task in expected}
        self.by_id: dict[str, Member] = {}
        self.by_name: dict[str, Member] = {}
        self.silences: dict[str, float] = {}
        """The seconds since each remote host that holds a lease was last heard from."""

    def expect(self, expected: Iterable[Task]) -> None:
        """Replaces the expected tasks. A task that stays keeps its record, and none of the others may have joined."""
        self.tasks = {
            task.name: self.tasks.get(task.name) or TaskRecord(next(self._numbers), task.name, task.job, True)
            for task in expected
        }

    def task(self, name: str, job: str) -> TaskRecord:
        """Returns the record of the named task, and adds one if the name is new."""
        if name not in self.tasks:
            if len(self.tasks) >= _MOST_TASKS_REMEMBERED:  # each process of a live service has a new name
                gone = (old for old in self.tasks.values() if not old.expected and old.name not in self.by_name)
                del self.tasks[next(gone).name]
            self.tasks[name] = TaskRecord(next(self._numbers), name, job)
        return self.tasks[name]

    def add(self, member: Member) -> None:
        self.by_id[member.id] = self.by_name[member.task.name] = member
        member.task.joins += 1
        member.task.host = member.host
        self.renew_lease(member.host)

    def remove(self, member: Member) -> None:
        del self.by_id[member.id], self.by_name[member.task.name]

    def renew_lease(self, host: str) -> None:
        if host != LOCAL:
            self.silences[host] = 0.0

    def end_lease(self, host: str) -> list[TaskRecord]:
        """Ends a host's lease, and returns the tasks that last joined from that host."""
        self.silences.pop(host, None)
        return [task for task in self.tasks.values() if task.host == host]

    def pass_time(self, seconds: float) -> list[str]:
        """Adds `seconds` to each remote host's time without contact, and returns the hosts whose leases expired."""
        for host in self.silences:
            self.silences[host] += seconds
        return [host for host, silence in self.silences.items() if silence > self._lease_seconds]

    @property
    def lane_count(self) -> int:
        return sum(len(member.lanes) for member in self.by_id.values())

    def present(self, job: str) -> list[Member]:
        found = [member for member in self.by_id.values() if member.task.job == job]
        return sorted(found, key=lambda member: member.task.number)

    def awaited(self, job: str) -> list[str]:
        """Returns the names of the expected tasks of a job that have not joined, or are not ready."""
        names = [task.name for task in self.tasks.values() if task.expected and task.job == job]
        return [name for name in names if name not in self.by_name or not self.by_name[name].ready]
