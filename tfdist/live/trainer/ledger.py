"""Joins each live decision to its reward and to the next decision of its stream, whichever agents those reach.

Agents send copies of the decisions that wait, and notes of the rewards and ends of episodes that are not their own. Any
of these may come twice. The ledger knows the id of each decision that is finished, so that each counts once.
"""

from __future__ import annotations

import bisect
import heapq
import itertools
import math
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.core.events import Episode
from tfdist.live.gate.messages import SILENT_SECONDS
from tfdist.live.gate.routing import LONGEST_STREAK

_STUCK_SECONDS = 60.0
"""The time after which the trainer stops waiting for an agent that calls, has room to send, and gets no further."""
_GATHERING_SECONDS = 3.0
"""The time that all agents get to call again, after the trainer has started or has heard from none of them."""
_MOST_RANGES = 2**17
_MOST_HELD_BYTES = 2**30
_BOOKKEEPING_BYTES = 1000
_LEAST_LINKS = 50
_REMEMBERED_LINKS = 5000

_Message = TypeVar("_Message", pb.DecisionCopy, pb.Note)
_first = operator.itemgetter(0)


class FinishedIds:
    """A set of decision ids. It is stored as ranges, since each agent's ids are consecutive."""

    def __init__(self, ranges: Sequence[list[int]] = ()) -> None:
        self.ranges = list(ranges)
        """The start, the end and the time of last change of each range, in order. Time is counted in additions."""
        self._additions = max((changed for _, _, changed in ranges), default=0)

    def __contains__(self, number: int) -> bool:
        after = bisect.bisect(self.ranges, number, key=_first)
        return after > 0 and number < self.ranges[after - 1][1]

    def add(self, number: int) -> bool:
        """Adds an id, and returns whether it is new. Past a limit, the ranges that changed longest ago are dropped."""
        ranges = self.ranges
        after = bisect.bisect(ranges, number, key=_first)
        if after and number < ranges[after - 1][1]:
            return False
        self._additions += 1
        is_followed = after < len(ranges) and ranges[after][0] == number + 1
        end = ranges.pop(after)[1] if is_followed else number + 1
        if after and ranges[after - 1][1] == number:
            ranges[after - 1][1:] = end, self._additions
        else:
            ranges.insert(after, [number, end, self._additions])
        if len(ranges) > _MOST_RANGES:
            self.ranges = sorted(heapq.nlargest(_MOST_RANGES // 2, ranges, key=operator.itemgetter(2)))
        return True


@dataclass
class _AgentClock:
    heard_at: float
    posted_until: float
    furthest: float = -math.inf
    """The latest `posted_until` that the agent has reported."""
    advanced_at: float = -math.inf


class AgentClocks:
    """Tracks the time up to which every agent has sent its decisions and rewards, so that they can be sorted."""

    def __init__(self) -> None:
        self._agents: dict[str, _AgentClock] = {}  # by sender
        self._heard_at = -math.inf
        self._gathered_at = math.inf

    def note_call(self, sender: str, posted_until: float, now: float, has_room: bool = True) -> None:
        """Notes an agent's call. Unless the trainer `has_room`, it is not the agent's fault that it gets no further."""
        if now - self._heard_at > _GATHERING_SECONDS:
            self._gathered_at = now + _GATHERING_SECONDS
        agent = self._agents.setdefault(sender, _AgentClock(now, posted_until))
        agent.heard_at = self._heard_at = now
        agent.posted_until = posted_until
        if posted_until > agent.furthest or not has_room:
            agent.advanced_at = now
        if posted_until < math.inf:  # an agent that has closed may come back from its record
            agent.furthest = max(agent.furthest, posted_until)

    def present(self, now: float) -> dict[str, float]:
        """Returns, for each agent that is not silent, stuck or closed, the time up to which it has sent everything."""
        self._agents = {name: one for name, one in self._agents.items() if now - one.heard_at < SILENT_SECONDS}
        return {
            name: one.posted_until
            for name, one in self._agents.items()
            if one.posted_until < math.inf and now - one.advanced_at < _STUCK_SECONDS
        }

    def heard_until(self, now: float, clock: float) -> float:
        """Returns the time up to which all agents have sent everything, or 0 if unknown. `clock` is the time of day."""
        return min(self.present(now).values(), default=clock) if now >= self._gathered_at else 0.0


@dataclass
class StreamCrossings:
    """Measures how often a stream's next decision is made by another agent, and how long such episodes last."""

    links: float = 0.0
    crossings: float = 0.0
    seconds: float = 0.0
    episodes: float = 0.0

    def add_link(self, has_crossed: bool, seconds: float) -> None:
        self.links += 1
        self.crossings += has_crossed
        self.seconds += seconds
        if self.links > _REMEMBERED_LINKS:
            vars(self).update({name: value / 2 for name, value in vars(self).items()})

    @property
    def share(self) -> float:
        """The fraction of recent decisions whose stream went on at another agent, or 0 until there are enough."""
        return self.crossings / self.links if self.links >= _LEAST_LINKS else 0.0

    @property
    def episode_seconds(self) -> float:
        """The mean duration of an episode, or of the longest run of its decisions that one policy is given."""
        return self.seconds / max(self.episodes, self.links / LONGEST_STREAK, 1e-9)


@dataclass
class _RunningEpisode:
    """The return and length so far of an episode that may span several agents."""

    total: float = 0.0
    length: int = 0
    unfinished: int = 0
    is_over: bool = False


class Ledger:
    """Holds the agents' unfinished decisions, and completes each once. The caller holds a lock, and gives the time."""

    def __init__(self, frame_bytes: int) -> None:
        self.crossings = StreamCrossings()
        self.unmatched_rewards = 0
        """The number of rewards that were given up, because no agent sent the decision that they name."""
        self._capacity = _MOST_HELD_BYTES // (2 * frame_bytes + _BOOKKEEPING_BYTES)
        self._finished = FinishedIds()
        self._open: OrderedDict[int, pb.DecisionCopy] = OrderedDict()
        self._early_rewards: OrderedDict[int, pb.Note] = OrderedDict()
        self._unordered: list[tuple[float, int, pb.DecisionCopy | pb.Note]] = []  # a heap, by clock
        self._arrivals = itertools.count()
        self._latest: OrderedDict[int, tuple[pb.DecisionCopy, _RunningEpisode | None]] = OrderedDict()  # by stream
        self._episode_of: dict[int, _RunningEpisode] = {}
        self._outcomes: OrderedDict[int, pb.DecisionCopy] = OrderedDict()
        self._outcomes_of: defaultdict[str, OrderedDict[int, pb.DecisionCopy]] = defaultdict(OrderedDict)
        self._completed: list[pb.DecisionCopy] = []
        self._episodes: list[Episode] = []

    def claim(self, number: int) -> bool:
        """Marks a decision as finished by its own agent. Returns False if it has been counted already."""
        for waiting in (self._open, self._early_rewards, self._episode_of):
            waiting.pop(number, None)
        return self._finished.add(number)

    def add_copy(self, copy: pb.DecisionCopy) -> None:
        """Stores an unfinished decision that an agent has sent, or updates it if that decision is held already."""
        if copy.id in self._finished:
            outcome = self._remove_outcome(copy.id) or pb.DecisionCopy(id=copy.id)
            self._post_outcome(outcome, copy.holder, copy.expires)
            return
        if (held := self._open.pop(copy.id, None)) is None:
            held = _detached(copy)
            if held.HasField("stream") and not held.HasField("sequel"):
                self._await_turn(held)
        self._open[held.id] = held
        held.holder = copy.holder
        held.expires = copy.expires
        if copy.HasField("sequel") and not held.HasField("sequel"):
            held.sequel.CopyFrom(copy.sequel)
        if early := self._early_rewards.pop(held.id, None):
            held.reward = early.reward
        elif copy.HasField("reward") and not held.HasField("reward"):
            held.reward = copy.reward
        self._complete_if_whole(held)

    def add_note(self, note: pb.Note) -> None:
        """Takes a reward, or the end of an episode, from an agent that may not have made the decision."""
        if note.HasField("stream"):
            self._await_turn(_detached(note))
        elif held := self._open.get(note.id):
            if not held.HasField("reward"):
                held.reward = note.reward
                self._complete_if_whole(held)
        elif note.id not in self._finished and note.id not in self._early_rewards:
            self._early_rewards[note.id] = _detached(note)

    def _await_turn(self, event: pb.DecisionCopy | pb.Note) -> None:
        heapq.heappush(self._unordered, (event.clock, next(self._arrivals), event))

    def advance(self, until: float) -> None:
        """Sorts each episode's decisions, and gives up expired ones, once the agents have sent all to `until`."""
        while self._unordered and (self._unordered[0][0] < until or len(self._unordered) > self._capacity):
            self._follow_stream(heapq.heappop(self._unordered)[2])
        while self._latest:
            stream, (last, _) = next(iter(self._latest.items()))
            if last.clock + last.idle_seconds >= until and len(self._latest) <= self._capacity:
                break
            self._end_episode(stream, pb.Sequel())
        while expired := self._first_expired(self._open, until):  # its agent is gone, so it is left out
            del self._open[expired.id]
            self._episode_of.pop(expired.id, None)
        while unmatched := self._first_expired(self._early_rewards, until):
            del self._early_rewards[unmatched.id]
            self.unmatched_rewards += 1
        while unclaimed := self._first_expired(self._outcomes, until):
            self._remove_outcome(unclaimed.id)

    def _first_expired(self, held: Mapping[int, _Message], until: float) -> _Message | None:
        first = next(iter(held.values()), None)
        return first if first and (first.expires < until or len(held) > self._capacity) else None

    def _follow_stream(self, event: pb.DecisionCopy | pb.Note) -> None:
        """Links a new decision, or the end of an episode, to the previous decision of the same stream."""
        last, _ = self._latest.get(event.stream, (None, None))
        if last and event.clock < last.clock:  # its agent was silent for so long that the stream has gone on
            if isinstance(event, pb.DecisionCopy):
                self._give_sequel(event, pb.Sequel())
            return
        if last and (last.HasField("sequel") or event.clock - last.clock > last.idle_seconds):
            self._end_episode(event.stream, pb.Sequel())
        if isinstance(event, pb.Note):
            self._end_episode(event.stream, event.end)
            return
        last, episode = self._latest.pop(event.stream, (None, None if event.is_midway else _RunningEpisode()))
        self._latest[event.stream] = (event, episode)
        if episode:
            episode.length += 1
            episode.unfinished += 1
            if event.id in self._open:
                self._episode_of[event.id] = episode
        if last:
            self.crossings.add_link(last.holder != event.holder, event.clock - last.clock)
            self._give_sequel(last, pb.Sequel(frame=event.frame, successor=event.id, clock=event.clock))

    def _end_episode(self, stream: int, end: pb.Sequel) -> None:
        last, episode = self._latest.pop(stream, (None, None))
        if episode:
            episode.is_over = True
        if last:
            self.crossings.episodes += last.id in self._open
            self._give_sequel(last, end)

    def _give_sequel(self, copy: pb.DecisionCopy, sequel: pb.Sequel) -> None:
        if self._open.get(copy.id) is copy and not copy.HasField("sequel"):
            copy.sequel.CopyFrom(sequel)
            self._complete_if_whole(copy)

    def _complete_if_whole(self, copy: pb.DecisionCopy) -> None:
        if not (copy.HasField("reward") and copy.HasField("sequel")):
            return
        if not copy.HasField("stream"):
            self._episodes.append(Episode(copy.reward, 1, 0))
        elif episode := self._episode_of.get(copy.id):
            episode.total += copy.reward
            episode.unfinished -= 1
            if episode.is_over and not episode.unfinished:
                self._episodes.append(Episode(episode.total, episode.length, 0))
        self.claim(copy.id)
        self._completed.append(copy)
        outcome = pb.DecisionCopy(id=copy.id, reward=copy.reward, sequel=copy.sequel)
        self._post_outcome(outcome, copy.holder, copy.expires)

    def _post_outcome(self, outcome: pb.DecisionCopy, holder: str, expires: float) -> None:
        outcome.holder = holder
        outcome.expires = expires
        self._outcomes[outcome.id] = self._outcomes_of[holder][outcome.id] = outcome

    def _remove_outcome(self, number: int) -> pb.DecisionCopy | None:
        if outcome := self._outcomes.pop(number, None):
            del self._outcomes_of[outcome.holder][number]
            if not self._outcomes_of[outcome.holder]:
                del self._outcomes_of[outcome.holder]
        return outcome

    def take_completed(self) -> tuple[list[pb.DecisionCopy], list[Episode]]:
        """Removes and returns the decisions that have become transitions, and the episodes that they complete."""
        taken = (self._completed, self._episodes)
        self._completed = []
        self._episodes = []
        return taken

    def outcomes_for(self, holder: str, settled: Sequence[int], most: int) -> list[pb.DecisionCopy]:
        """Returns how an agent's decisions have ended, leaving out for good those that it reports as `settled`."""
        for number in settled:
            if number in self._outcomes_of.get(holder, ()):
                self._remove_outcome(number)
        return list(itertools.islice(self._outcomes_of.get(holder, {}).values(), most))

    def has_streams_of_others(self, holder: str) -> bool:
        """Checks whether a decision of any agent but `holder` waits for the next decision of its stream."""
        return any(copy.holder != holder and not copy.HasField("sequel") for copy in self._open.values())

    def capture(self) -> dict[str, np.ndarray]:
        """Returns all that the ledger holds as arrays, for a checkpoint."""
        events = [event for _, _, event in self._unordered]
        ends = [event for event in events if isinstance(event, pb.Note)]
        waiting = pb.Packet(copies=self._open.values(), notes=[*self._early_rewards.values(), *ends])
        outcomes = pb.Packet(copies=self._outcomes.values())
        # Though these are finished, each may yet be the sequel of a decision that is not.
        sequels = pb.Packet(
            copies=[one for one in events if isinstance(one, pb.DecisionCopy) and one.id not in self._open]
        )
        return {
            "finished": np.array(self._finished.ranges, np.int64),
            "waiting": np.frombuffer(waiting.SerializeToString(), np.uint8),
            "sequels": np.frombuffer(sequels.SerializeToString(), np.uint8),
            "outcomes": np.frombuffer(outcomes.SerializeToString(), np.uint8),
        }

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Fills an empty ledger from the arrays that `capture` gave."""
        self._finished = FinishedIds(arrays["finished"].tolist())
        waiting = pb.Packet.FromString(arrays["waiting"].tobytes())
        for copy in waiting.copies:
            copy.is_midway = True  # the return of its episode so far was not saved
            self.add_copy(copy)
        for note in waiting.notes:
            self.add_note(note)
        for copy in pb.Packet.FromString(arrays["sequels"].tobytes()).copies:
            self._await_turn(_detached(copy))
        for outcome in pb.Packet.FromString(arrays["outcomes"].tobytes()).copies:
            self._post_outcome(_detached(outcome), outcome.holder, outcome.expires)


def _detached(message: _Message) -> _Message:
    """Returns a copy of a part of a message. The part itself would keep the whole message in memory."""
    copy = type(message)()
    copy.CopyFrom(message)
    return copy
