"""Who samples what. A `Round` is lock-step, and a `Stream` overlaps learning. Both are plain state machines."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tfdist.experience import Delivery
from tfdist.policy.program import Function

MAX_QUEUED_BYTES = 2**30


@dataclass(frozen=True)
class Order:
    """What is wanted of each env."""

    unroll_steps: int | None
    """None asks for a whole episode."""
    function: Function | None = None
    arguments: Callable[[], Sequence[float]] = list


@dataclass(frozen=True)
class Pass:
    """One trip of a worker through some of its envs, which rise."""

    envs: Sequence[int]
    tickets: Sequence[int] = ()


@dataclass
class Rotation:
    """Where the next ticket goes, so that over the rounds every env does an equal share."""

    position: int = 0


@dataclass(eq=False)
class Round:
    """A fixed number of tickets, dealt out in advance, so the result does not depend on who is quickest."""

    order: Order
    size: int
    reset_options: Sequence[str] = ()
    _hands: dict[Hashable, list[tuple[int, int]]] = field(default_factory=dict)  # (ticket, env), not yet started
    _done: list[tuple[Pass, Delivery]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.loose, self._missing = list(range(self.size)), self.size

    @property
    def has_work(self) -> bool:
        return bool(self._hands)

    @property
    def has_batch(self) -> bool:
        return self._missing <= 0

    def deal(self, envs: Mapping[Hashable, int], rotation: Rotation) -> None:
        """Gives the loose tickets to the workers in `envs`, which says how many envs each has."""
        most = max(envs.values(), default=0)
        places = [(worker, env) for env in range(most) for worker, count in envs.items() if env < count]
        if places:
            dealt, self.loose = sorted(self.loose), []
            for position, ticket in enumerate(dealt, rotation.position):
                worker, env = places[position % len(places)]
                self._hands.setdefault(worker, []).append((ticket, env))
            rotation.position = (rotation.position + len(dealt)) % len(places)

    def start(self, worker: Hashable) -> Pass | None:
        first: dict[int, int] = {}
        later = []
        for ticket, env in self._hands.pop(worker, ()):
            if first.setdefault(env, ticket) != ticket:
                later.append((ticket, env))
        if later:
            self._hands[worker] = later
        return Pass(sorted(first), [first[env] for env in sorted(first)]) if first else None

    def complete(self, work: Pass, delivery: Delivery) -> None:
        self._done.append((work, delivery))
        self._missing -= delivery.columns

    def release(self, work: Pass) -> None:
        self.loose += work.tickets

    def take_back(self, worker: Hashable) -> None:
        """Loosens the tickets that a lost worker had not started."""
        self.loose += [ticket for ticket, _ in self._hands.pop(worker, ())]

    @property
    def sampled_steps(self) -> int:
        return sum(delivery.steps for _, delivery in self._done)

    def take(self) -> list[tuple[Pass, Delivery]] | None:
        """Everything, in the order of the tickets, once it is all in."""
        return sorted(self._done, key=lambda done: min(done[0].tickets)) if self.has_batch else None


@dataclass(eq=False)
class Stream:
    """Batches of `size` unrolls, first come first served. Workers run ahead by as much as can still be used."""

    order: Order
    size: int
    lag: int
    unroll_bytes: int = 1
    drops_stale: bool = True
    each_report: bool = False
    """Whether each report is a batch by itself, whatever its size."""

    def __post_init__(self) -> None:
        self._queue: deque[Delivery] = deque()
        self._dropped: list[Delivery] = []
        self._queued = self._in_flight = 0
        self.starved = True
        """Whether the learner is waiting."""

    @property
    def has_work(self) -> bool:
        promised = self._queued + self._in_flight
        has_room = promised < self.size * self.lag and not (self.each_report and self._queued)  # or it goes stale
        # While the learner waits, a slow worker's promise must not keep a quick one idle.
        is_wanted = has_room or (self.starved and not self.has_batch)
        return is_wanted and (promised - self.size) * self.unroll_bytes < MAX_QUEUED_BYTES

    def start(self, envs: int, first: int) -> Pass | None:
        """A pass for a worker with this many envs, from env `first` on."""
        if not self.has_work:
            return None
        count = min(envs, self.size)
        self._in_flight += count
        return Pass(sorted((first + env) % envs for env in range(count)))

    def complete(self, work: Pass, delivery: Delivery) -> None:
        self._in_flight -= len(work.envs)
        self._queue.append(delivery)
        self._queued += delivery.columns

    def release(self, work: Pass) -> None:
        self._in_flight -= len(work.envs)

    @property
    def has_batch(self) -> bool:
        return self._queued >= (1 if self.each_report else self.size)

    @property
    def sampled_steps(self) -> int:
        return self._queued * (self.order.unroll_steps or 0)

    def take(self, version: int) -> list[Delivery] | None:
        """The next batch, after whatever was dropped as too old for `version`."""
        self._drop_older_than(version - self.lag)
        self.starved = not self.has_batch
        if self.starved:
            return None
        taken, self._dropped, missing = self._dropped, [], 1 if self.each_report else self.size
        while missing > 0:
            delivery = self._queue.popleft()
            self._queued -= delivery.columns
            if delivery.columns > missing and not self.order.function:  # a gradient cannot be split
                delivery, rest = delivery.split(missing)
                self._queue.appendleft(rest)
                self._queued += rest.columns
            taken.append(delivery)
            missing -= delivery.columns
        return taken

    def _drop_older_than(self, version: int) -> None:
        stale = [delivery for delivery in self._queue if self.drops_stale and delivery.version < version]
        if stale:
            self._queue = deque(delivery for delivery in self._queue if delivery.version >= version)
        for delivery in stale:
            self._queued -= delivery.columns
            self._dropped.append(replace(delivery, experience=(), outputs=(), dropped=True))
