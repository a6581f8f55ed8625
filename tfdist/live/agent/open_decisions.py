"""Tracks an agent's decisions until they are packed for sending. The caller holds the lock and passes in the time."""

import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from tfdist.core.gate_state import FALLBACK
from tfdist.live.gate.routing import OverdueWatch, RewardTally, Streak

LATE_TIMEOUTS = 10
"""How long an agent still accepts a late reward, as a multiple of `reward_timeout`."""
_RECENT_REWARDS = 1000


@dataclass(slots=True, eq=False)
class _EpisodeTally:
    """The running return and length of a stream's episode, whose rewards may come in any order."""

    total: float = 0.0
    length: int = 0
    unfinished: int = 0
    is_over: bool = False
    is_whole: bool = True


@dataclass(slots=True, eq=False)
class OpenDecision:
    """A decision that waits for its reward and for the next observation, which together make it a transition."""

    frame: Sequence[np.ndarray]
    action: Sequence[np.ndarray]
    log_prob: float
    source: tuple[str, int] | None
    """The trainer session and policy version that sampled the action, or None if the action was not sampled."""
    stream: Hashable
    time: float
    id: int = 0
    reward: float | None = None
    is_guessed: bool = False
    """True if no reward came, so that `reward` holds the worst recent reward in its place."""
    following: Sequence[np.ndarray] | None = None
    terminated: bool = False
    successor: int | None = None
    greedy: bool = False
    """True if the newest policy took its best action, and did not sample one, because `explore` was off."""
    streak: Streak | None = None
    """The run of decisions that this one's reward is added to in a live test of policies, or None outside one."""
    decider: str = FALLBACK
    """The name of the policy to which this decision was assigned in a live test of policies."""
    reward_tally: RewardTally | None = None
    episode: _EpisodeTally | None = None
    completes: tuple[float, int] | None = None
    """The return and length of the stream's episode, if this decision was the last of it to finish."""
    # The remaining fields are for the record.
    clock: float = 0.0
    """The time of the decision, in seconds since 1970."""
    probability: float | None = None
    version: int | None = None
    explored: bool = False
    has_row: bool = False
    packet: int = 0
    """The number of the packet in which the decision is sent to the trainer, or 0 if it is in none yet."""
    is_restored: bool = False
    """True if an earlier process made the decision, and this one has read it from the journal."""
    is_gone: bool = False
    """True if the decision has expired or was dropped."""

    @property
    def is_transition(self) -> bool:
        return self.reward is not None and self.following is not None

    @property
    def known_reward(self) -> float | None:
        return None if self.is_guessed else self.reward


@dataclass
class DecisionCounts:
    """The counters that `Agent.stats` reports."""

    decisions: int = 0
    sent: int = 0
    expired: int = 0
    dropped: int = 0
    missing_rewards: int = 0
    ignored_rewards: int = 0


class OpenDecisions:
    """Buffers up to `capacity` of an agent's decisions, until each is sent as a transition, expires or is dropped."""

    def __init__(self, capacity: int, timeout: float, missing_reward: float | None, first_id: int = 0) -> None:
        self.capacity = capacity
        self.next_id = first_id
        self.counts = DecisionCounts()
        # In order of arrival. Unlike a dict, an OrderedDict finds its oldest item at once after many deletions.
        self.held: OrderedDict[int, OpenDecision] = OrderedDict()
        self.unrewarded: OrderedDict[int, OpenDecision] = OrderedDict()
        self.ready: OrderedDict[int, OpenDecision] = OrderedDict()
        self.latest: OrderedDict[Hashable, OpenDecision] = OrderedDict()
        """The last decision of each stream, which waits for the stream's next observation."""
        self.idle_streams = 0
        """The number of streams that were truncated because they had no next decision within `timeout`."""
        self.on_finished: list[Callable[[OpenDecision], None]] = []
        """Listeners that are called once for each decision, when it becomes a transition or is given up."""
        self.changed: set[OpenDecision] | None = None
        """The decisions that have changed since the journal was last written, or None if there is no journal."""
        self._timeout = timeout
        self._missing_reward = missing_reward
        self._first_id: int | None = first_id
        self._recent_rewards: deque[float] = deque(maxlen=_RECENT_REWARDS)
        self._overdue = OverdueWatch(timeout, LATE_TIMEOUTS * timeout)

    def restore(self, entries: Sequence[OpenDecision], first_id: int | None, next_id: int, now: float) -> None:
        """Adds the decisions that an earlier process left unfinished. `first_id` is the first id issued, if known."""
        self._first_id = first_id
        self.next_id = next_id
        self.counts.decisions += len(entries)
        for entry in entries:
            entry.time = now  # so each reward gets its whole time again
            entry.is_restored = True
            if entry.packet:
                continue
            self.held[entry.id] = entry
            if entry.reward is None:
                self.unrewarded[entry.id] = entry
            if entry.following is None:
                self.end_episode(entry.stream, None, terminated=False)  # if two streams have come to share a name
                self.latest[entry.stream] = entry
            elif entry.reward is not None:
                self.ready[entry.id] = entry

    def open(self, entry: OpenDecision) -> int:
        """Adds a new decision and returns its id. A decision with no stream is a whole episode."""
        entry.id = number = self.next_id
        self.next_id += 1
        self.counts.decisions += 1
        if entry.streak:
            entry.reward_tally = self._overdue.add(entry.decider, entry.time)
        if entry.stream is None:
            entry.following = entry.frame
            entry.terminated = True
        else:
            self._add_to_stream(entry)
        self.held[number] = self.unrewarded[number] = entry
        self._note_change(entry)
        if len(self.held) > self.capacity:
            self._forget(next(iter(self.held.values())))
            self.counts.dropped += 1
        return number

    def _add_to_stream(self, entry: OpenDecision) -> None:
        before = self.latest.pop(entry.stream, None)
        self.latest[entry.stream] = entry
        entry.episode = before.episode if before else _EpisodeTally()
        if entry.episode:
            entry.episode.length += 1
            entry.episode.unfinished += 1
        if before:
            before.following = entry.frame
            before.successor = entry.id
            self._promote(before)

    def may_have_issued(self, number: int) -> bool:
        return self._first_id is None or self._first_id <= number < self.next_id

    def reward(self, number: int, value: float, now: float) -> bool:
        """Gives a decision its reward. Returns False if the decision has had one, or has stopped waiting."""
        self.expire(now)
        if (entry := self.unrewarded.pop(number, None)) is None:
            self.counts.ignored_rewards += 1
            return False
        entry.reward = value
        self._recent_rewards.append(value)
        self._promote(entry)
        return True

    def end_episode(self, stream: Hashable, frame: Sequence[np.ndarray] | None, terminated: bool) -> None:
        """Ends a stream's episode. With no final observation in `frame`, the last decision's observation is used."""
        if entry := self.latest.pop(stream, None):
            entry.following = entry.frame if frame is None else frame
            entry.terminated = terminated
            if entry.episode:
                entry.episode.is_over = True
            self._promote(entry)

    def expire(self, now: float) -> None:
        """Gives a default reward to decisions whose reward is too late, and truncates episodes that are idle."""
        worst = None
        while self.unrewarded and self._is_too_late(entry := next(iter(self.unrewarded.values())), now):
            self.counts.missing_rewards += 1
            if entry.is_restored:  # the restart may have lost its reward, which says nothing of its action
                self._forget(entry)
                self.counts.expired += 1
                continue
            del self.unrewarded[entry.id]
            if worst is None:
                worst = min([0.0, *self._recent_rewards])
            entry.is_guessed = self._missing_reward is None
            entry.reward = worst if entry.is_guessed else self._missing_reward
            self._promote(entry)
        while self.latest and now - (entry := next(iter(self.latest.values()))).time > self._timeout:
            self.end_episode(entry.stream, None, terminated=False)
            self.idle_streams += 1

    def _is_too_late(self, entry: OpenDecision, now: float) -> bool:
        """Checks whether to give up a reward. The wait is shorter if unrewarded decisions fill half the buffer."""
        is_crowded = 2 * len(self.unrewarded) > self.capacity
        return now - entry.time > self._timeout * (1 if is_crowded else LATE_TIMEOUTS)

    def hanging_policies(self, incumbent: str, now: float) -> frozenset[str]:
        """Returns the policies under test whose rewards are overdue clearly more often than the serving policy's.

        The fallback is never among them. There are none if `missing_reward` says that no reward is a good outcome.
        """
        hanging = self._overdue.hanging_policies(incumbent, now) - {FALLBACK}
        missing = self._missing_reward
        recent = self._recent_rewards
        return frozenset() if hanging and missing is not None and recent and missing >= fmean(recent) else hanging

    def cut_all_streams(self) -> None:
        """Truncates every unfinished episode. Those episodes are not reported, since their returns are not known."""
        for stream, entry in list(self.latest.items()):
            if entry.episode:
                entry.episode.is_whole = False
            self.end_episode(stream, None, terminated=False)

    def take(self, most: int) -> list[OpenDecision]:
        """Removes and returns up to `most` of the oldest transitions, for a packet."""
        entries = list(itertools.islice(self.ready.values(), most))
        for entry in entries:
            del self.ready[entry.id], self.held[entry.id]
        return entries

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
        if entry.streak:
            entry.streak.settle(entry.known_reward)
        if entry.reward_tally:
            entry.reward_tally.awaited -= 1
        if tally := entry.episode:
            tally.unfinished -= 1
            tally.total += entry.reward or 0.0
            tally.is_whole &= entry.reward is not None
            if tally.is_over and tally.is_whole and not tally.unfinished:
                entry.completes = (tally.total, tally.length)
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
