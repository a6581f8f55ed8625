"""The decisions that are not yet sent. A plain state machine: it has no lock, and time is passed in."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np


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
    """Whether the policy decided, with `explore` off."""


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
        self._capacity, self._timeout, self._missing_reward = capacity, timeout, missing_reward
        self._first_id = first_id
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

    def open(self, entry: OpenDecision) -> int:
        """With no stream, the decision is a whole episode."""
        entry.id = number = self._first_id + self.counts.decisions
        self.counts.decisions += 1
        if entry.stream is None:
            entry.following, entry.terminated = entry.frame, True
        else:
            if before := self.latest.pop(entry.stream, None):
                before.following, before.successor = entry.frame, number
                self._promote(before)
            self.latest[entry.stream] = entry
        self.held[number] = self.unrewarded[number] = entry
        if len(self.held) > self._capacity:
            self._forget(next(iter(self.held.values())))
            self.counts.dropped += 1
        return number

    def issued(self, number: int) -> bool:
        return 0 <= number - self._first_id < self.counts.decisions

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
        """Transitions to send. The caller counts each as sent or dropped."""
        entries = list(itertools.islice(self.ready.values(), most))
        for entry in entries:
            del self.ready[entry.id], self.held[entry.id]
        return entries

    def drop_all(self) -> None:
        self.counts.dropped += len(self.held)
        for waiting in (self.held, self.unrewarded, self.ready, self.latest):
            waiting.clear()

    def _promote(self, entry: OpenDecision) -> None:
        if entry.reward is not None and entry.following is not None:
            self.ready[entry.id] = entry

    def _forget(self, entry: OpenDecision) -> None:
        del self.held[entry.id]
        self.unrewarded.pop(entry.id, None)
        self.ready.pop(entry.id, None)
        if self.latest.get(entry.stream) is entry:
            del self.latest[entry.stream]
