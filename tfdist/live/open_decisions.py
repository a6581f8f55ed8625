"""The decisions that are not yet sent. A plain state machine: it has no lock, and time is passed in."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from tfdist.gate.routing import Unit


@dataclass(slots=True, eq=False)
class OpenDecision:
    """A decision, which becomes a transition once it has a reward and knows what followed."""

    frame: Sequence[np.ndarray]
    action: Sequence[np.ndarray]
    log_prob: float
    source: tuple[str, int] | None
    """The session and version of the policy that sampled it, or None if none did."""
    stream: Hashable
    time: float
    id: int = 0
    reward: float | None = None
    following: Sequence[np.ndarray] | None = None
    terminated: bool = False
    successor: int | None = None
    greedy: bool = False
    """Whether the learner decided, with `explore` off."""
    unit: Unit | None = None
    """Under a gate, what it counts towards."""
    # The rest is for a record.
    clock: float = 0.0
    """Seconds since 1970."""
    probability: float | None = None
    version: int | None = None
    explored: bool = False
    has_row: bool = False
    packet: int = 0
    """The number of the packet that it is being sent in."""
    is_gone: bool = False
    """Whether it has been sent, has expired or was dropped."""

    @property
    def is_transition(self) -> bool:
        return self.reward is not None and self.following is not None


@dataclass
class Counts:
    decisions: int = 0
    sent: int = 0
    expired: int = 0
    dropped: int = 0
    missing_rewards: int = 0
    ignored_rewards: int = 0


class OpenDecisions:
    """Each decision ends as exactly one of sent, expired or dropped. At most `capacity` wait at a time."""

    def __init__(self, capacity: int, timeout: float, missing_reward: float | None, first_id: int = 0) -> None:
        self.capacity, self._timeout, self._missing_reward = capacity, timeout, missing_reward
        self._first_id = self.next_id = first_id
        self.counts = Counts()
        # Each is in order of arrival. An OrderedDict finds its oldest at once, however many have left.
        self.held: OrderedDict[int, OpenDecision] = OrderedDict()
        self.unrewarded: OrderedDict[int, OpenDecision] = OrderedDict()
        self.ready: OrderedDict[int, OpenDecision] = OrderedDict()
        self.latest: OrderedDict[Hashable, OpenDecision] = (
            OrderedDict()
        )  # of each stream, while it waits for what follows
        self.idle_streams = 0
        """How many were ended, after a reward, because nothing followed within `timeout`."""
        self.on_finished: list[Callable[[OpenDecision], None]] = []
        """Each is called once for each decision: when it is a whole transition, or is known never to become one."""
        self.changed: set[OpenDecision] | None = None
        """If it is set, it gathers the decisions that change."""

    def restore(self, entries: Sequence[OpenDecision], first_id: int, next_id: int, now: float) -> None:
        """Takes over from an earlier process, whose ids began at `first_id`. Each reward gets its whole time again."""
        self._first_id, self.next_id = first_id, next_id
        self.counts.decisions += len(entries)
        for entry in entries:
            entry.time = now
            if entry.packet:
                continue
            self.held[entry.id] = entry
            if entry.reward is None:
                self.unrewarded[entry.id] = entry
            if entry.following is None:
                self.end_episode(entry.stream, None, terminated=True)  # if two streams have come to share a name
                self.latest[entry.stream] = entry
            elif entry.reward is not None:
                self.ready[entry.id] = entry

    def open(self, entry: OpenDecision) -> int:
        """With no stream, the decision is a whole episode."""
        entry.id = number = self.next_id
        self.next_id += 1
        self.counts.decisions += 1
        if entry.stream is None:
            entry.following, entry.terminated = entry.frame, True
        else:
            if before := self.latest.pop(entry.stream, None):
                before.following, before.successor = entry.frame, number
                self._promote(before)
            self.latest[entry.stream] = entry
        self.held[number] = self.unrewarded[number] = entry
        self._note_change(entry)
        if len(self.held) > self.capacity:
            self._forget(next(iter(self.held.values())))
            self.counts.dropped += 1
        return number

    def issued(self, number: int) -> bool:
        return self._first_id <= number < self.next_id

    def reward(self, number: int, value: float, now: float) -> bool:
        """False if the decision has had its reward, or has ended without one."""
        self.expire(now)
        if (entry := self.unrewarded.pop(number, None)) is None:
            self.counts.ignored_rewards += 1
            return False
        entry.reward = value
        self._promote(entry)
        return True

    def end_episode(self, stream: Hashable, frame: Sequence[np.ndarray] | None, terminated: bool) -> None:
        if entry := self.latest.pop(stream, None):
            entry.following, entry.terminated = entry.frame if frame is None else frame, terminated
            self._promote(entry)

    def expire(self, now: float) -> None:
        while self.unrewarded and now - (entry := next(iter(self.unrewarded.values()))).time > self._timeout:
            self.counts.missing_rewards += 1
            if self._missing_reward is None:
                self._forget(entry)
                self.counts.expired += 1
            else:
                self.unrewarded.pop(entry.id).reward = self._missing_reward
                self._promote(entry)
        while self.latest and now - (entry := next(iter(self.latest.values()))).time > self._timeout:
            self.end_episode(entry.stream, None, terminated=True)
            self.idle_streams += 1

    def end_all_streams(self) -> None:
        for stream in list(self.latest):
            self.end_episode(stream, None, terminated=True)

    def take(self, most: int) -> list[OpenDecision]:
        """Transitions to send. Each then needs a `settle`."""
        entries = list(itertools.islice(self.ready.values(), most))
        for entry in entries:
            del self.ready[entry.id], self.held[entry.id]
        return entries

    def settle(self, entries: Sequence[OpenDecision], sent: bool) -> None:
        """Counts those from `take` as sent or dropped."""
        self.counts.sent += len(entries) * sent
        self.counts.dropped += len(entries) * (not sent)
        for entry in entries:
            entry.is_gone = True
            self._note_change(entry)

    def drop_all(self) -> None:
        self.counts.dropped += len(self.held)
        for waiting in (self.held, self.unrewarded, self.ready, self.latest):
            waiting.clear()

    def _promote(self, entry: OpenDecision) -> None:
        self._note_change(entry)
        if entry.is_transition:
            self.ready[entry.id] = entry
            self._finish(entry)

    def _note_change(self, entry: OpenDecision) -> None:
        if self.changed is not None:
            self.changed.add(entry)

    def _finish(self, entry: OpenDecision) -> None:
        for listener in self.on_finished:
            listener(entry)

    def _forget(self, entry: OpenDecision) -> None:
        del self.held[entry.id]
        self.unrewarded.pop(entry.id, None)
        entry.is_gone = True
        self._note_change(entry)
        if self.ready.pop(entry.id, None) is None:
            self._finish(entry)
        if self.latest.get(entry.stream) is entry:
            del self.latest[entry.stream]
