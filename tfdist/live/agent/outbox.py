"""Packs an agent's transitions into packets, and keeps each packet until a checkpoint of the trainer holds it."""

import itertools
import math
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.codec import decode_unrolls, encode_unrolls
from tfdist.core.chunk import Unrolls
from tfdist.core.experience import NOT_SAMPLED
from tfdist.core.key_order import Reordering
from tfdist.core.spaces import ArraySpec, Spaces
from tfdist.live.agent.open_decisions import DecisionCounts, OpenDecision


@dataclass(slots=True)
class Packet:
    """A numbered message for the trainer, with finished decisions, unfinished ones, and rewards for other agents."""

    number: int
    decisions: int
    data: bytes
    relayed: int = 0
    """The number of unfinished decisions, forwarded rewards and episode ends in the packet."""
    last_note: int = 0
    """The sequence number of the packet's last forwarded reward or episode end, or 0 if it has none."""
    since: float = math.inf
    """A time up to which earlier packets hold all of the agent's unfinished decisions and forwarded rewards."""
    is_sent: bool = False
    """True once any trainer has taken the packet. A trainer that is killed before it saves needs the packet again."""


class Outbox:
    """Keeps an agent's packets of transitions until the trainer has saved them. The caller holds the lock."""

    def __init__(self, counts: DecisionCounts) -> None:
        """Makes an empty outbox, which adds to `counts.sent` when a trainer first takes a packet."""
        self.decisions = 0
        self.unsent_decisions = 0
        self.relayed = 0
        self.saved_note = 0
        """The sequence number of the last forwarded reward or episode end that the trainer has saved."""
        self.last_number = 0
        self._counts = counts
        self._taken: deque[Packet] = deque()
        self._waiting: deque[Packet] = deque()

    @property
    def next_packet(self) -> Packet | None:
        """The oldest packet of transitions that the trainer has not received, or None if it has them all."""
        return self._waiting[0] if self._waiting else None

    def add(self, packet: Packet) -> None:
        self._waiting.append(packet)
        self.decisions += packet.decisions
        self.unsent_decisions += packet.decisions
        self.relayed += packet.relayed
        self.last_number = packet.number

    def note_receipt(self, taken: int, saved: int) -> None:
        """Applies the trainer's acknowledgement: deletes packets up to `saved`, and queues those after `taken`."""
        self.last_number = max(self.last_number, taken)
        while self._taken and self._taken[-1].number > taken:  # the trainer has gone back to a checkpoint
            self._waiting.appendleft(self._taken.pop())
        while self._waiting and self._waiting[0].number <= taken:
            self._taken.append(packet := self._waiting.popleft())
            if not packet.is_sent:
                packet.is_sent = True
                self.unsent_decisions -= packet.decisions
                self._counts.sent += packet.decisions
        while self._taken and self._taken[0].number <= saved:
            packet = self._taken.popleft()
            self.decisions -= packet.decisions
            self.relayed -= packet.relayed
            self.saved_note = max(self.saved_note, packet.last_note)

    def give_up(self, trainer_is_there: bool) -> int:
        """Empties the outbox. Counts as dropped, and returns, the number of decisions that no trainer has."""
        lost = [*self._waiting] if trainer_is_there else [*self._taken, *self._waiting]
        count = sum(packet.decisions for packet in lost)
        self._counts.sent -= count - self.unsent_decisions
        self._counts.dropped += count
        self._taken.clear()
        self._waiting.clear()
        self.decisions = self.unsent_decisions = self.relayed = 0
        return count


def join_rows(rows: Sequence[Sequence[np.ndarray]], specs: Sequence[ArraySpec]) -> list[np.ndarray]:
    """Joins rows into one batch for each array spec. `np.concatenate` would wait for the GIL after each row."""
    joined = []
    for spec, *leaves in zip(specs, *rows, strict=True):
        data = bytearray().join([leaf.astype(spec.dtype, copy=False).tobytes() for leaf in leaves])
        joined.append(np.frombuffer(data, spec.dtype).reshape(len(leaves), *spec.shape))
    return joined


def encode_packet(
    entries: Sequence[OpenDecision],
    spaces: Spaces,
    copies: Sequence[pb.DecisionCopy] = (),
    notes: Sequence[pb.Note] = (),
) -> bytes:
    """Serialises an agent's transitions, from any episodes, as one trajectory in a packet for the trainer.

    Policy versions are valid only within one session of the chief, so only the newest session's are passed on.
    """
    entries = sorted(entries, key=lambda entry: (entry.clock, entry.id))
    session = next((entry.source[0] for entry in reversed(entries) if entry.source), "")
    streams: dict[Hashable, list[OpenDecision]] = {}
    for entry in entries:
        streams.setdefault(entry.stream, []).append(entry)
    rows = [entry for stream in streams.values() for entry in stream]
    packet = pb.Packet(session=session, ids=[entry.id for entry in rows], copies=copies, notes=notes)
    if rows:
        encode_unrolls(_as_unrolls(rows, spaces, session), packet.transitions)
    for entry in entries:
        if episode := (entry.reward or 0.0, 1) if entry.stream is None else entry.completes:
            packet.episode_returns.append(episode[0])
            packet.episode_lengths.append(episode[1])
            packet.episode_ids.append(entry.id if entry.stream is None else 0)
    return packet.SerializeToString()


def reorder_packet(data: bytes, order: Reordering) -> bytes:
    """Serialises a packet again, for a trainer whose Dict spaces have their keys in another order than the agent's."""
    packet = pb.Packet.FromString(data)
    if not packet.ids:
        return data
    old = decode_unrolls(packet.transitions, order.source, 0, None, [0])
    new = replace(
        old, frames=order.frame(old.frames), finals=order.frame(old.finals), actions=order.action(old.actions)
    )
    packet.ClearField("transitions")
    encode_unrolls(new, packet.transitions)
    return packet.SerializeToString()


def _as_unrolls(rows: Sequence[OpenDecision], spaces: Spaces, session: str) -> Unrolls:
    """Joins transitions into one trajectory, and marks each break in it as a truncation."""
    ends = [entry.successor != later.id for entry, later in itertools.pairwise(rows)] + [True]
    frames = [entry.frame for entry in rows] + [rows[-1].following or rows[-1].frame]
    finals = [entry.following or entry.frame for entry, ended in zip(rows, ends, strict=True) if ended]
    versions = [entry.source[1] if entry.source and entry.source[0] == session else NOT_SAMPLED for entry in rows]
    terminated = np.array([entry.terminated for entry in rows])[:, None]
    return Unrolls(
        frames=[leaf[:, None] for leaf in join_rows(frames, spaces.frame_specs)],
        finals=join_rows(finals, spaces.frame_specs),
        actions=[leaf[:, None] for leaf in join_rows([entry.action for entry in rows], spaces.action_specs)],
        rewards=np.array([entry.reward for entry in rows], np.float32)[:, None],
        terminated=terminated,
        truncated=np.array(ends)[:, None] & ~terminated,
        log_probs=np.array([entry.log_prob for entry in rows], np.float32)[:, None],
        policy_versions=np.array(versions, np.int64)[:, None],
        discounts=np.ones(terminated.shape, np.float32),
        elapsed=np.ones(terminated.shape, np.float32),
        initial_state=None,
        env_indices=np.zeros(1, np.int64),
    )
