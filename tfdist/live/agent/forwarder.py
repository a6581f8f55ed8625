"""Tells the trainer of an agent's waiting decisions, and of the rewards that it has received for other agents."""

import math
import time
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.core.experience import NOT_SAMPLED
from tfdist.core.spaces import Spaces
from tfdist.live.agent.open_decisions import LATE_TIMEOUTS, OpenDecision, OpenDecisions
from tfdist.live.gate.messages import SILENT_SECONDS
from tfdist.live.gate.rows import RowCodec, stream_key

NumberedNote = tuple[int, pb.Note]


class Forwarder:
    """Queues the rewards and episode ends that belong to other agents, for the trainer, and applies its answers.

    Each such message is a *note*. The caller holds the lock.
    """

    def __init__(self, spaces: Spaces, decisions: OpenDecisions) -> None:
        self.notes: deque[NumberedNote] = deque(maxlen=decisions.capacity)
        """The forwarded rewards and episode ends that are not packed yet. Past the buffer's size, the oldest goes."""
        self.unwritten: deque[NumberedNote] | None = None
        """The forwarded rewards and episode ends that are not on disk yet, or None if the agent has no record."""
        self._codec = RowCodec(spaces)
        self._decisions = decisions
        self._last_number = 0
        self._answered_at = time.monotonic()
        self._rewards: OrderedDict[int, float] = OrderedDict()  # those that were passed on lately, by id

    def pass_on_reward(self, number: int, value: float) -> bool:
        """Queues a reward for another agent's decision. Returns False if this agent has passed on one for it before."""
        decisions = self._decisions
        if number in self._rewards:
            decisions.counts.ignored_rewards += 1
            return False
        self.add(pb.Note(clock=time.time(), id=number, reward=value))
        decisions.note_foreign_reward(time.monotonic())
        return True

    def pass_on_end(self, stream: Hashable, frame: Sequence[np.ndarray] | None, terminated: bool) -> None:
        """Queues the end of an episode, whose last decision another agent may have made."""
        end = pb.Sequel(frame=self._codec.encode_frame(frame) if frame else b"", terminated=terminated)
        self.add(pb.Note(clock=time.time(), stream=stream_key(stream), end=end))

    def add(self, note: pb.Note) -> None:
        self.restore([(self._last_number + 1, note)])
        if self.unwritten is not None:
            self.unwritten.append(self.notes[-1])

    def restore(self, notes: Iterable[NumberedNote]) -> None:
        """Queues forwarded rewards and episode ends that have sequence numbers already, as those read from disk do."""
        for self._last_number, note in notes:
            if len(self.notes) == self.notes.maxlen:
                self._decisions.counts.ignored_rewards += self.notes[0][1].HasField("id")
            self.notes.append((self._last_number, note))
            if note.HasField("id"):
                note.expires = time.time() + LATE_TIMEOUTS * self._decisions.timeout  # anew after a restart
                self._rewards[note.id] = note.reward
                if len(self._rewards) > self._decisions.capacity:
                    self._rewards.popitem(last=False)

    def reward_adopted_decisions(self) -> None:
        """Gives the rewards that were passed on to those of their decisions that this agent has since taken over."""
        for number in self._rewards.keys() & self._decisions.unrewarded.keys():
            self._decisions.reward(number, self._rewards[number], time.monotonic())

    @property
    def unsent_rewards(self) -> int:
        return sum(note.HasField("id") for _, note in self.notes)

    def take_notes(self, most: int) -> list[NumberedNote]:
        return [self.notes.popleft() for _ in range(min(most, len(self.notes)))]

    def posted_until(self) -> float:
        """Returns the time of the oldest open decision or forwarded message that is not packed yet, or else now."""
        now = time.monotonic()
        oldest_copy = time.time() - (now - self._decisions.copied_until(now))
        return max(0.0, min(oldest_copy, self.notes[0][1].clock if self.notes else math.inf))

    def encode_copy(self, entry: OpenDecision, holder: str) -> pb.DecisionCopy:
        """Returns a waiting decision as a message. This needs no lock, since a later change is sent again."""
        timeout = self._decisions.timeout
        session, version = entry.source or ("", NOT_SAMPLED)
        copy = pb.DecisionCopy(
            id=entry.id,
            holder=holder,
            stream=None if entry.stream is None else stream_key(entry.stream),
            clock=entry.clock,
            idle_seconds=timeout,
            expires=time.time() + (LATE_TIMEOUTS + 2) * timeout + SILENT_SECONDS,  # after this agent has given it up
            frame=self._codec.encode_frame(entry.frame),
            action=self._codec.encode_action(entry.action),
            log_prob=entry.log_prob,
            session=session,
            version=version,
            reward=entry.reward,
            is_midway=entry.episode is not None or entry.is_restored,
        )
        if (following := entry.following) and not entry.awaits_sequel:
            frame = b"" if following is entry.frame else self._codec.encode_frame(following)
            copy.sequel.CopyFrom(pb.Sequel(frame=frame, terminated=entry.terminated, successor=entry.successor))
        return copy

    def settle(self, outcomes: Sequence[pb.DecisionCopy], heard_until: float) -> None:
        """Finishes the decisions that the trainer has completed, so that they reach the record and the gate."""
        decisions = self._decisions
        for outcome in outcomes:
            if entry := decisions.held.get(outcome.id):
                if (entry.awaits_sequel or not entry.following) and outcome.HasField("sequel"):
                    self._take_sequel(entry, outcome.sequel)
                decisions.settle(entry, outcome.reward if outcome.HasField("reward") else None)
        now = time.monotonic()
        patience = LATE_TIMEOUTS * decisions.timeout
        if decisions.is_shared and now - self._answered_at > max(patience, SILENT_SECONDS):
            decisions.cut_off_until = now - patience
        self._answered_at = now
        if heard_until:
            decisions.heard_until = now - (time.time() - heard_until)

    def _take_sequel(self, entry: OpenDecision, sequel: pb.Sequel) -> None:
        if not sequel.frame:
            entry.following = entry.frame
            self._decisions.idle_streams += not (sequel.terminated or entry.is_restored)
        elif not entry.following or self._codec.encode_frame(entry.following) != sequel.frame:  # its own is not rounded
            entry.following = self._codec.decode_frames([sequel.frame])
        entry.terminated = sequel.terminated
        entry.successor = sequel.successor if sequel.HasField("successor") else None
        entry.successor_clock = sequel.clock or math.inf
