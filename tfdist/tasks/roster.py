"""Who belongs to a run. A plain state machine: it has no threads, and time is passed in."""

from __future__ import annotations

import itertools
import uuid
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tfdist.cluster.spec import Task

LOCAL = "local"
"""The host id of the chief's own children. Their supervisor watches them, so they need no lease."""

_MOST_SEATS = 20_000


@dataclass(eq=False)
class Seat:
    """A name's place in the run, which outlasts the processes that take it."""

    number: int
    name: str
    job: str
    env_indices: range
    expected: bool
    joins: int = 0
    failures: int = 0
    """Crashes since it last delivered anything."""
    sequence: int = 0
    """Of the last transitions that an agent was credited with."""
    ended: deque[tuple[str, int]] = field(default_factory=lambda: deque(maxlen=8))
    """The host and pid of its last few processes, since a heartbeat that tells of a death may come twice."""


@dataclass(eq=False)
class Lane:
    """Those of a member's envs that do one job together."""

    member: Member
    env_indices: range
    job: Any = None
    progress: int = 0
    """Steps of its job so far."""
    next_env: int = 0
    has_delivered: bool = False


@dataclass(eq=False)
class Member:
    seat: Seat
    index: int
    host: str
    hostname: str
    pid: int
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    ready: bool = False
    """Whether it has its envs and the acting graph."""
    env_threads: bool = False

    def __post_init__(self) -> None:
        envs = self.seat.env_indices
        parts = [range(env, env + 1) for env in envs] if self.env_threads and envs else [envs]
        self.lanes = [Lane(self, part) for part in parts]
        self.marks: deque[tuple[float, int]] = deque(maxlen=16 * len(parts))

    @property
    def progress(self) -> int:
        return sum(lane.progress for lane in self.lanes)

    def __str__(self) -> str:
        return self.seat.name if self.host == LOCAL else f"{self.seat.name} on {self.hostname}"

    def count(self, now: float, steps: int) -> None:
        self.marks.append((now, steps + (self.marks[-1][1] if self.marks else 0)))

    def rate(self, now: float) -> float:
        if not self.marks or now <= self.marks[0][0]:
            return 0.0
        return (self.marks[-1][1] + self.progress - self.marks[0][1]) / (now - self.marks[0][0])


class Roster:
    def __init__(self, expected: Mapping[Task, int], lease_seconds: float) -> None:
        self._lease_seconds = lease_seconds
        self.seats: dict[str, Seat] = {}
        self.members: dict[str, Member] = {}
        self._seated: dict[str, Member] = {}
        self._silence: dict[str, float] = {}  # for each remote host that holds a lease
        self._next_env, self._numbers = 0, itertools.count()
        for task, envs in expected.items():
            self.seat(task.name, task.job, envs).expected = True

    def seat(self, name: str, job: str, envs: int) -> Seat:
        """Finds or adds a seat. No two seats share an env index."""
        if name not in self.seats:
            if len(self.seats) >= _MOST_SEATS:  # each process of a service, ever, has had a name
                del self.seats[next(n for n, old in self.seats.items() if not old.expected and n not in self._seated)]
            indices = range(self._next_env, self._next_env + envs)
            self.seats[name] = Seat(next(self._numbers), name, job, indices, expected=False)
            self._next_env += envs
        return self.seats[name]

    def holder(self, name: str) -> Member | None:
        return self._seated.get(name)

    def admit(self, member: Member) -> None:
        """The seat must be free."""
        self.members[member.id] = self._seated[member.seat.name] = member
        member.seat.joins += 1
        self.renew(member.host)

    def remove(self, member: Member) -> None:
        del self.members[member.id], self._seated[member.seat.name]

    def renew(self, host: str) -> None:
        if host != LOCAL:
            self._silence[host] = 0.0

    def release(self, host: str) -> list[Member]:
        """Ends a host's lease, and returns its members for the caller to remove."""
        self._silence.pop(host, None)
        return [member for member in self.members.values() if member.host == host]

    def pass_time(self, seconds: float) -> list[str]:
        """Returns the hosts whose leases have run out."""
        for host in self._silence:
            self._silence[host] += seconds
        return [host for host, silence in self._silence.items() if silence > self._lease_seconds]

    @property
    def lanes(self) -> int:
        return sum(len(member.lanes) for member in self.members.values())

    @property
    def hosts(self) -> set[str]:
        return set(self._silence)

    def present(self, job: str) -> list[Member]:
        found = [member for member in self.members.values() if member.seat.job == job]
        return sorted(found, key=lambda member: member.seat.number)

    def awaited(self, job: str) -> list[str]:
        """The expected seats of a job that are empty, or whose members are not ready."""
        seats = [seat for seat in self.seats.values() if seat.expected and seat.job == job]
        return [seat.name for seat in seats if not getattr(self.holder(seat.name), "ready", False)]
