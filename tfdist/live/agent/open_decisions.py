"""Tracks an agent's decisions until they are packed for sending. The caller holds the lock and passes in the time."""

import itertools
import math
import secrets
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from tfdist.core.gate_state import FALLBACK
from tfdist.core.key_order import Reordering
from tfdist.live.gate.overdue import OverdueWatch, RewardTally
from tfdist.live.gate.routing import Streak

LATE_TIMEOUTS = 10
"""How long an agent still accepts a late reward, as a multiple of `reward_timeout`."""
_RECENT_REWARDS = 1000
POSSIBLE_IDS = range(2**32, 2**53)
"""The numbers that can be a decision's id. JavaScript holds each exactly, and no action or counter is taken for one."""
IDS_OF_A_START = 2**32
"""The number of decision ids that an agent skips at each start, so that it reuses none of a killed process's."""


def random_first_id() -> int:
    """Returns the first id of a new agent's decisions. It is drawn at random, so that no two agents share an id."""
    return POSSIBLE_IDS.start + secrets.randbits(52)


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
    successor_clock: float = math.inf
    awaits_sequel: bool = False
    """True if this decision's episode may go on at another agent, so that its next observation is not sure yet."""
    is_copied: bool = False
    """True while the trainer holds a copy of this unfinished decision, and so must be told of each change to it."""
    is_finished: bool = False
    """True once the decision has been counted for its trial and its episode, and handed to the record."""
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
        return self.reward is not None and self.following is not None and not self.awaits_sequel

    @property
    def known_reward(self) -> float | None:
        return None if self.is_guessed else self.reward

    def reordered(self, order: Reordering) -> "OpenDecision":
        """Returns a copy whose arrays follow another order of the keys of the Dict spaces."""
        following = self.following and order.frame(self.following)
        return replace(self, frame=order.frame(self.frame), action=order.action(self.action), following=following)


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
        self.timeout = timeout
        self.is_shared = False
        """True once the run has had other agents, at which this one's rewards and streams may arrive."""
        self.heard_until = -math.inf
        """The time up to which the trainer has passed on all that the other agents have received."""
        self.cut_off_until = -math.inf
        """The time before which the trainer may have dropped this agent's rewards, since the agent was out of reach."""
        self._missing_reward = missing_reward
        self._first_id = first_id
        self._earlier_ids = range(0)
        self._next_to_copy = first_id
        self._stale_copies: OrderedDict[int, float] = OrderedDict()  # when each decision changed, by id
        self._awaiting_sequels: OrderedDict[int, OpenDecision] = OrderedDict()
        self._now = -math.inf
        self._foreign_reward_at = -math.inf
        self._recent_rewards: deque[float] = deque(maxlen=_RECENT_REWARDS)
        self._overdue = OverdueWatch(timeout, LATE_TIMEOUTS * timeout)

    def continue_ids(self, earlier_ids: range, next_id: int) -> None:
        """Goes on from a journal's ids. A decision among `earlier_ids` that is not restored has finished."""
        self._earlier_ids = earlier_ids
        self._first_id = self._next_to_copy = self.next_id = next_id

    def restore(self, entries: Sequence[OpenDecision], now: float) -> None:
        """Adds the decisions that another process left unfinished."""
        self.counts.decisions += len(entries)
        for entry in entries:
            entry.time = now  # so each reward gets its whole time again
            entry.is_restored = True
            entry.is_finished = entry.is_transition or entry.has_row
            if entry.packet:
                continue
            self.held[entry.id] = entry
            if entry.reward is None:
                self.unrewarded[entry.id] = entry
            if entry.awaits_sequel or (entry.following is None and self.is_shared):
                self._await_sequel(entry)
            elif entry.following is None:
                self._restore_stream(entry)
            if entry.is_transition:
                self.ready[entry.id] = entry
            else:  # it may be of any age, so the trainer must put no stream in order until it has the copy
                self._stale_copies[entry.id] = -math.inf
                self._stale_copies.move_to_end(entry.id, last=False)

    def _restore_stream(self, entry: OpenDecision) -> None:
        """Makes a decision the latest of its stream. If the stream has one already, the older of the two ends it."""
        if (other := self.latest.get(entry.stream)) and other.clock > entry.clock:
            entry.following = entry.frame
            self._promote(entry)
        else:
            self.end_episode(entry.stream, None, terminated=False)
            self.latest[entry.stream] = entry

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
        if self.is_shared:  # the trainer then counts the episodes
            entry.awaits_sequel = True
            self._awaiting_sequels[entry.id] = entry
        else:
            entry.episode = before.episode if before else _EpisodeTally()
        if entry.episode:
            entry.episode.length += 1
            entry.episode.unfinished += 1
        if before:
            before.following = entry.frame
            before.successor = entry.id
            before.successor_clock = entry.clock
            self._promote(before, is_news=not before.awaits_sequel)

    def knows(self, number: int) -> bool:
        """Checks whether a decision is this agent's own, or one that it has taken over."""
        return self._first_id <= number < self.next_id or number in self.held or number in self._earlier_ids

    def is_unissued(self, number: int) -> bool:
        """Checks whether an id is one that only this agent could give, and that it has not given yet."""
        return 0 <= number - self.next_id < IDS_OF_A_START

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
            self._promote(entry, is_news=not entry.awaits_sequel)

    def expire(self, now: float) -> None:
        """Gives a default reward to decisions whose reward is too late, and truncates episodes that are idle."""
        self._now = now
        heard_until = self._heard_until(now)
        stand_in = None
        while self.unrewarded and self._is_too_late(entry := next(iter(self.unrewarded.values())), heard_until):
            self.counts.missing_rewards += 1
            if entry.is_restored or entry.time < self.cut_off_until:  # a lost reward says nothing of the action
                self._forget(entry)
                self.counts.expired += 1
                continue
            del self.unrewarded[entry.id]
            if stand_in is None:
                stand_in = self._reward_if_missing()
            entry.is_guessed = self._missing_reward is None
            entry.reward = stand_in
            self._promote(entry)
        while self.latest and now - (entry := next(iter(self.latest.values()))).time > self.timeout:
            self.end_episode(entry.stream, None, terminated=False)
            self.idle_streams += not entry.awaits_sequel
        while self._awaiting_sequels:  # the trainer answers long before this, unless it has lost the decision
            entry = next(iter(self._awaiting_sequels.values()))
            if heard_until - entry.time <= (LATE_TIMEOUTS + 1) * self.timeout:
                break
            self.settle(entry, None)

    def _reward_if_missing(self) -> float:
        return min([0.0, *self._recent_rewards]) if self._missing_reward is None else self._missing_reward

    def _heard_until(self, now: float) -> float:
        """Returns the time before which no reward for this agent can still be on its way from another agent."""
        may_be_shared = self.is_shared or now - self._foreign_reward_at < LATE_TIMEOUTS * self.timeout
        return min(self.heard_until, now) if may_be_shared else now

    def note_foreign_reward(self, now: float) -> None:
        """Notes that a reward for another agent has come here, so this agent's own rewards may go elsewhere too."""
        self._foreign_reward_at = now

    @property
    def awaits_sequels(self) -> bool:
        """True if any decision waits for the trainer to say which observation came next in its episode."""
        return bool(self._awaiting_sequels)

    def share(self, is_first_contact: bool) -> None:
        """Leaves the order of all streams to the trainer from now on, since other agents may decide in them too.

        Before its first contact, an agent has only guessed that it was alone, so the order since its start is in doubt.
        """
        self.is_shared = True
        for entry in self.held.values():
            if entry.stream is not None and (entry.following is None or (is_first_contact and not entry.is_restored)):
                self._await_sequel(entry)

    def hand_over_streams(self) -> None:
        """Leaves it to the trainer to say what follows each stream's latest decision."""
        for entry in self.latest.values():
            self._await_sequel(entry)

    def _await_sequel(self, entry: OpenDecision) -> None:
        if entry.id not in self._awaiting_sequels:
            entry.awaits_sequel = True
            self._awaiting_sequels[entry.id] = entry
            self.ready.pop(entry.id, None)
            self._stale_copies.setdefault(entry.id, entry.time)
            self._note_change(entry)

    def take_copies(self, most: int, made_before: float) -> list[OpenDecision]:
        """Returns up to `most` waiting decisions of which the trainer has no copy, or a copy that is out of date."""
        taken: dict[int, OpenDecision] = {}
        while self._stale_copies and len(taken) < most:
            if entry := self.held.get(self._stale_copies.popitem(last=False)[0]):
                taken[entry.id] = entry
        while len(taken) < most and (entry := self._oldest_uncopied()) and entry.time <= made_before:
            taken[entry.id] = entry
            self._next_to_copy += 1
        for entry in taken.values():
            entry.is_copied = True
        return list(taken.values())

    def copied_until(self, now: float) -> float:
        """Returns the time of the oldest unfinished decision, or change to one, that is still unsent, or else `now`."""
        oldest = self._oldest_uncopied()
        return min(oldest.time if oldest else now, next(iter(self._stale_copies.values()), now))

    def _oldest_uncopied(self) -> OpenDecision | None:
        self._next_to_copy = max(self._next_to_copy, self.next_id - 2 * self.capacity)
        while self._next_to_copy < self.next_id:
            if (entry := self.held.get(self._next_to_copy)) and entry.id not in self.ready:
                return entry
            self._next_to_copy += 1
        return None

    def settle(self, entry: OpenDecision, reward: float | None) -> None:
        """Finishes a decision with the reward that the trainer has used. With None, it keeps its own or expires."""
        if entry.id in self.ready:
            return
        self._stop_waiting(entry)
        entry.awaits_sequel = entry.is_copied = False
        entry.following = entry.following or entry.frame
        if reward is not None and reward != entry.reward:
            entry.reward = reward
            entry.is_guessed = False
            self._recent_rewards.append(reward)
        if entry.reward is None:
            self._forget(entry)
            self.counts.expired += 1
        else:
            self._promote(entry)

    def _is_too_late(self, entry: OpenDecision, now: float) -> bool:
        """Checks whether to give up a reward. The wait is shorter if unrewarded decisions fill half the buffer."""
        is_crowded = 2 * len(self.unrewarded) > self.capacity
        return now - entry.time > self.timeout * (1 if is_crowded else LATE_TIMEOUTS)

    def hanging_policies(self, incumbent: str, now: float) -> frozenset[str]:
        """Returns the policies that should get no traffic for now, because too many of their rewards are overdue.

        The fallback is never among them. There are none if `missing_reward` says that no reward is a good outcome.
        """
        hanging = self._overdue.hanging_trials(incumbent, now)
        if incumbent != FALLBACK and self._overdue.promoted_policy_hangs(incumbent, now, self._reward_if_missing()):
            hanging |= {incumbent}
        missing = self._missing_reward
        recent = self._recent_rewards
        return frozenset() if hanging and missing is not None and recent and missing >= fmean(recent) else hanging

    def cut_all_streams(self) -> None:
        """Truncates every unfinished episode. Those episodes are not reported, since their returns are not known."""
        for stream, entry in list(self.latest.items()):
            if entry.episode:
                entry.episode.is_whole = False
            self.end_episode(stream, None, terminated=False)

    def finish_handed_over(self) -> None:
        """Gives the record each rewarded decision whose stream has not gone on, as truncated."""
        for entry in self._awaiting_sequels.values():
            if entry.reward is not None and entry.successor is None:
                self._finish(entry)

    def take(self, most: int) -> list[OpenDecision]:
        """Removes and returns up to `most` of the oldest transitions, for a packet."""
        entries = list(itertools.islice(self.ready.values(), most))
        for entry in entries:
            del self.ready[entry.id], self.held[entry.id]
        return entries

    def give_up(self, trainer_has_copies: bool) -> None:
        """Empties the buffer. A decision counts as sent if the trainer can finish it, and otherwise as dropped."""
        sent = sum(entry.is_copied for entry in self.held.values()) if trainer_has_copies else 0
        self.counts.sent += sent
        self.counts.dropped += len(self.held) - sent
        for waiting in (self.held, self.unrewarded, self.ready, self.latest, self._awaiting_sequels):
            waiting.clear()

    def _promote(self, entry: OpenDecision, is_news: bool = True) -> None:
        """Notes a change in a decision, which may complete it. `is_news` is False if the trainer need not know."""
        self._note_change(entry)
        if entry.is_transition:
            self.ready[entry.id] = entry
            self._finish(entry)
        if entry.is_copied and is_news and entry.stream is not None:
            self._stale_copies.setdefault(entry.id, self._now)

    def _note_change(self, entry: OpenDecision) -> None:
        if self.changed is not None:
            self.changed.add(entry)

    def _finish(self, entry: OpenDecision) -> None:
        if entry.is_finished:
            return
        entry.is_finished = True
        if entry.streak:
            entry.streak.settle(entry.known_reward, entry.successor_clock)
        if entry.reward_tally:
            entry.reward_tally.settle(entry.reward or 0.0)
        if tally := entry.episode:
            tally.unfinished -= 1
            tally.total += entry.reward or 0.0
            tally.is_whole &= entry.reward is not None
            if tally.is_over and tally.is_whole and not tally.unfinished:
                entry.completes = (tally.total, tally.length)
        for listener in self.on_finished:
            listener(entry)

    def _stop_waiting(self, entry: OpenDecision) -> None:
        for waiting in (self.unrewarded, self.ready, self._awaiting_sequels, self._stale_copies):
            waiting.pop(entry.id, None)
        if self.latest.get(entry.stream) is entry:
            del self.latest[entry.stream]

    def _forget(self, entry: OpenDecision) -> None:
        del self.held[entry.id]
        self._stop_waiting(entry)
        entry.is_gone = True
        self._note_change(entry)
        self._finish(entry)
