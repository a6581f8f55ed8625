"""Holds the transitions that live agents have sent. Checkpoints keep them, so that each counts exactly once.

An agent numbers its packets, and keeps each until it is told that a checkpoint holds it. A trainer that was killed
comes back with the numbers of its checkpoint, and the agents send the later packets again. The ledger of
unfinished decisions is filled only from packets, and is in the same checkpoint, so the same holds for it.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import InitVar, dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from tfdist.cluster.control.queues import MAX_QUEUED_BYTES
from tfdist.cluster.source import Inbox
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.core.chunk import PER_STEP, Chunk, Sums
from tfdist.core.events import Episode
from tfdist.core.experience import NOT_SAMPLED, Experience, flatten, join_rows, map_rows
from tfdist.core.formats import ONLY_POLICY
from tfdist.core.spaces import Spaces
from tfdist.live.gate.rows import RowCodec
from tfdist.live.trainer.ledger import AgentClocks, Ledger
from tfdist.sampling.batches import Batch
from tfdist.store.checkpoints import under

_QUEUED_BATCHES = 4
_FIRST_LIMIT = 8192

DropReason = Literal["unsampled", "stale", "paused", "behind"]


class Transitions(NamedTuple):
    """A sequence of one agent's transitions, shaped `[n, 1, ...]`, whose last is terminated or truncated."""

    sender: str
    experience: Experience

    @property
    def rows(self) -> int:
        return len(self.experience.rewards)

    def select(self, rows: slice) -> Transitions:
        return Transitions(self.sender, map_rows(lambda array: array[rows], self.experience))

    def keep(self, is_kept: np.ndarray) -> Transitions:
        """Returns the transitions that `is_kept` marks. One before a transition that is left out is truncated."""
        if is_kept.all():
            return self
        is_cut = np.append(~is_kept[1:], False)[:, None] & ~self.experience.terminated
        cut = replace(self.experience, truncated=self.experience.truncated | is_cut)
        return Transitions(self.sender, map_rows(lambda array: array[is_kept], cut))


class DecodedPacket(NamedTuple):
    """An agent's packet as it was sent, with its transitions as arrays, or None if it holds no transitions."""

    message: pb.Packet
    experience: Experience | None


def _join(pieces: Sequence[Transitions]) -> Experience:
    return join_rows([piece.experience for piece in pieces])


@dataclass
class TransitionQueue:
    """Queues the agents' transitions for the learner, and drops those that an on-policy learner cannot use."""

    lag: int
    on_policy: bool
    on_dropped: Callable[[str, int, DropReason], None]  # takes the sender, and the number of transitions
    is_paused: bool = False
    """True while agents are pinned to one policy version, so that an on-policy learner has nothing to learn from."""
    agents_wait: bool = False
    """True while an agent waits for room. The queue is then kept short, and drops nothing for room."""
    pieces: deque[Transitions] = field(default_factory=deque)
    rows: int = 0
    _bytes: int = 0
    _limit: int = _FIRST_LIMIT
    _wanted: int = 1

    @property
    def has_room(self) -> bool:
        """True if agents may send more. Unless they wait, that is always so on-policy, where the oldest are dropped."""
        if self.agents_wait:
            return self.rows < self._wanted and not (self.on_policy and self.is_paused)
        return self.on_policy or not self._is_full()

    def _is_full(self) -> bool:
        return self.rows > self._limit or (self._bytes > MAX_QUEUED_BYTES and self.rows > self._limit // 2)

    def put(self, piece: Transitions) -> None:
        if not self.on_policy:
            self.append(piece)
        elif self.is_paused:
            self.on_dropped(piece.sender, piece.rows, "paused")
        else:
            self.append(self._keep(piece, piece.experience.policy_versions[:, 0] != NOT_SAMPLED, "unsampled"))
            while self._is_full() and not self.agents_wait:
                oldest = self._pop()
                self.on_dropped(oldest.sender, oldest.rows, "behind")

    def append(self, piece: Transitions) -> None:
        """Adds transitions to the queue, even if it is full."""
        if piece.rows:
            self.pieces.append(piece)
            self._tally(piece, +1)

    def _pop(self) -> Transitions:
        self._tally(self.pieces[0], -1)
        return self.pieces.popleft()

    def _tally(self, piece: Transitions, sign: int) -> None:
        self.rows += sign * piece.rows
        self._bytes += sign * sum(array.nbytes for array in flatten(piece.experience))

    def take(self, version: int, wanted: int) -> list[Transitions] | None:
        """Removes and returns the `wanted` oldest transitions that policy `version` can use, or None if too few."""
        self._wanted = wanted
        self._limit = max(_QUEUED_BATCHES * wanted, _FIRST_LIMIT // 8)
        if self.on_policy and self.rows >= wanted:
            self._drop_stale(version)
        if self.rows < wanted or (self.on_policy and self.is_paused):
            return None
        taken = []
        while wanted > 0:
            taken.append(self._pop())
            wanted -= taken[-1].rows
        if wanted < 0:
            self.pieces.appendleft(taken[-1].select(slice(wanted, None)))
            self._tally(self.pieces[0], +1)
            taken[-1] = taken[-1].select(slice(wanted))
        return taken

    def _drop_stale(self, version: int) -> None:
        for _ in range(len(self.pieces)):
            piece = self._pop()
            versions = piece.experience.policy_versions[:, 0]
            self.append(self._keep(piece, (versions >= max(version - self.lag, 0)) & (versions <= version), "stale"))

    def _keep(self, piece: Transitions, is_kept: np.ndarray, reason: DropReason) -> Transitions:
        if not is_kept.all():
            self.on_dropped(piece.sender, int((~is_kept).sum()), reason)
        return piece.keep(is_kept)


_MOST_SENDERS = 4096


@dataclass(frozen=True)
class Receipt:
    """Tells an agent which of its packets the trainer has received and saved, and how many transitions it dropped."""

    taken: int = 0
    """The number of the last packet of transitions that the trainer has accepted from this agent."""
    saved: int = 0
    """The number of this agent's last packet of transitions that a checkpoint holds."""
    dropped: int = 0
    """The number of the sender's transitions that will never be learned from."""


@dataclass(eq=False)
class AgentInbox(Inbox):
    """Takes each packet of the live agents once, and makes batches of their transitions. It is thread-safe."""

    spaces: Spaces
    lag: InitVar[int]
    on_policy: InitVar[bool]
    is_stored: bool
    """False if no checkpoint will ever be written, so that a packet counts as saved once it is taken."""
    lock: contextlib.AbstractContextManager[Any]  # reentrant
    session: str
    """The id of this launch of the trainer. An action that another launch sampled counts as not sampled."""

    def __post_init__(self, lag: int, on_policy: bool) -> None:
        self.queue = TransitionQueue(lag, on_policy, self._note_dropped)
        self.ledger = Ledger(self.spaces.frame_bytes)
        self.clocks = AgentClocks()
        self._codec = RowCodec(self.spaces)
        self.drop_reasons: Counter[DropReason] = Counter()
        self.uncounted_drops = 0
        self.mean_reward: float | None = None
        """The mean reward of the latest batch. A service's episodes may never end, so it may have no returns."""
        self._receipts: dict[str, Receipt] = {}
        self._present: set[str] = set()
        self._uncounted_episodes: list[Episode] = []
        self._last_batch: list[Transitions] = []
        self._captured: dict[str, Receipt] = {}
        self._packets = self._captured_packets = self._saved_packets = 0
        self._is_closed = False

    @property
    def has_room(self) -> bool:
        return self.queue.has_room and not self._is_closed

    @property
    def is_unsaved(self) -> bool:
        return self._packets != self._saved_packets

    def receipt(self, sender: str) -> Receipt:
        return self._receipts.get(sender, Receipt())

    def put(self, sender: str, number: int, packet: DecodedPacket) -> bool:
        """Takes an agent's packet. Returns False if it is a duplicate, or if there is no room."""
        message = packet.message
        with self.lock:
            if number <= self.receipt(sender).taken or not self.has_room:
                return False
            self.mark_taken(sender, number)
            is_new = {decision: self.ledger.claim(decision) for decision in message.ids}
            if packet.experience is not None:
                self.queue.put(Transitions(sender, packet.experience).keep(np.array([*is_new.values()])))
            episodes = zip(message.episode_ids, message.episode_returns, message.episode_lengths, strict=True)
            self._uncounted_episodes += [
                Episode(total, length, 0) for key, total, length in episodes if not key or is_new.get(key)
            ]
            for copy in message.copies:
                self.ledger.add_copy(copy)
            for note in message.notes:
                self.ledger.add_note(note)
            self._queue_completed()
            return True

    def advance(self, now: float, clock: float) -> float:
        """Completes the decisions whose streams are known by now. Returns the time up to which they are, or 0."""
        with self.lock:
            present = self.clocks.present(now)
            for sender in self._present - present.keys():  # it may have been killed, and cannot send anything again
                self.ask_to_save(sender)
            self._present = set(present)
            until = 0.0 if self._is_closed else self.clocks.heard_until(now, clock)
            self.ledger.advance(until)
            self._queue_completed()
            return until

    def _queue_completed(self) -> None:
        copies, episodes = self.ledger.take_completed()
        self._uncounted_episodes += episodes
        if copies:
            copies.sort(key=lambda copy: (copy.stream, copy.clock))
            self.queue.put(Transitions(copies[0].holder, self._as_experience(copies)))

    def _as_experience(self, copies: Sequence[pb.DecisionCopy]) -> Experience:
        """Joins complete decisions into one trajectory, and marks each break in it as a truncation."""
        leaves = {
            "frame": self._codec.decode_frames([copy.frame for copy in copies]),
            "next": self._codec.decode_frames([copy.sequel.frame or copy.frame for copy in copies]),
            "action": self._codec.decode_actions([copy.action for copy in copies]),
        }
        terminated = np.array([copy.sequel.terminated for copy in copies])
        ends = np.array([copy.sequel.successor != later.id for copy, later in itertools.pairwise(copies)] + [True])
        versions = [copy.version if copy.session == self.session else NOT_SAMPLED for copy in copies]
        arrays = _named(leaves) | {
            "rewards": np.array([copy.reward for copy in copies], np.float32),
            "terminated": terminated,
            "truncated": ends & ~terminated,
            "log_probs": np.array([copy.log_prob for copy in copies], np.float32),
            "policy_versions": np.array(versions, np.int64),
            "discounts": np.ones(len(copies), np.float32),
            "elapsed": np.ones(len(copies), np.float32),
        }
        return _from_arrays({name: array[:, None] for name, array in arrays.items()}, self.spaces)

    def mark_taken(self, sender: str, number: int) -> None:
        """Records an agent's packet as received, so that the agent goes on to its next one."""
        with self.lock:
            receipt = self._receipts.pop(sender, Receipt())  # so that the first is the one that was heard longest ago
            taken = max(number, receipt.taken)
            self._receipts[sender] = replace(receipt, taken=taken, saved=receipt.saved if self.is_stored else taken)
            if len(self._receipts) > _MOST_SENDERS:
                del self._receipts[next(iter(self._receipts))]
            self._packets += 1

    def _note_dropped(self, sender: str, count: int, reason: DropReason) -> None:
        self.uncounted_drops += count
        self.drop_reasons[reason] += count
        if receipt := self._receipts.get(sender):
            self._receipts[sender] = replace(receipt, dropped=receipt.dropped + count)

    def ask_to_save(self, sender: str) -> None:
        with self.lock:
            receipt = self.receipt(sender)
            self.is_save_wanted |= receipt.saved < receipt.taken

    def close(self) -> None:
        with self.lock:
            self._is_closed = True

    def take_batch(self, version: int, steps: int, columns: int) -> Batch | None:
        """Removes and returns a `[steps, columns]` batch that policy `version` can learn from, or None if too few."""
        with self.lock:
            if not (pieces := self.queue.take(version, steps * columns)):
                return None
            self._last_batch = pieces
        batch = map_rows(lambda array: array.reshape(columns, steps, *array.shape[2:]).swapaxes(0, 1), _join(pieces))
        sampled = batch.policy_versions[batch.policy_versions != NOT_SAMPLED]
        self.mean_reward = float(batch.rewards.mean(dtype=np.float64))
        size = steps * columns
        chunk = Chunk(
            version=round(sampled.mean()) if sampled.size else version,
            steps=size,
            columns=columns,
            sums=Sums({"info/reward": (self.mean_reward * size, size)}),
        )
        experience = {ONLY_POLICY: replace(batch, env_indices=np.zeros(columns, np.int64))}
        return replace(self.take_uncounted(), chunks=[chunk], experience=experience)

    def take_uncounted(self) -> Batch:
        with self.lock:
            chunk = Chunk(steps=self.uncounted_drops, episodes=self._uncounted_episodes)
            self.uncounted_drops = 0
            self._uncounted_episodes = []
        return Batch(dropped=[chunk])

    def capture(self, with_last_batch: bool) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        with self.lock:
            pieces = [*(self._last_batch if with_last_batch else ()), *self.queue.pieces]
            self._captured = dict(self._receipts)
            self._captured_packets = self._packets
            about = {
                "senders": {sender: [one.taken, one.dropped] for sender, one in self._captured.items()},
                "pieces": [[piece.sender, piece.rows] for piece in pieces],
                "dropped": self.uncounted_drops,
                "episodes": [[episode.total_reward, episode.length] for episode in self._uncounted_episodes],
            }
            ledger = {f"ledger/{name}": array for name, array in self.ledger.capture().items()}
        return about, ledger | (_as_arrays(_join(pieces), self.spaces) if pieces else {})

    def note_saved(self) -> None:
        """Records that the latest checkpoint is on disk, so that agents may delete the packets that it holds."""
        with self.lock:
            self.is_save_wanted = False
            self._saved_packets = self._captured_packets
            for sender in self._captured.keys() & self._receipts.keys():
                self._receipts[sender] = replace(self._receipts[sender], saved=self._captured[sender].taken)

    def restore(self, about: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        """Restores the inbox from the plain data and the arrays of a checkpoint."""
        self._receipts = {name: Receipt(taken, taken, dropped) for name, (taken, dropped) in about["senders"].items()}
        self.uncounted_drops = about["dropped"]
        self._uncounted_episodes = [Episode(total, length, 0) for total, length in about["episodes"]]
        if ledger := under(arrays, "ledger/"):
            self.ledger.restore(ledger)
        if pieces := about["pieces"]:
            whole = _from_arrays(arrays, self.spaces)
            ends = itertools.accumulate(rows for _, rows in pieces)
            for (sender, rows), end in zip(pieces, ends, strict=True):
                self.queue.append(Transitions(sender, whole).select(slice(end - rows, end)))


def _as_arrays(experience: Experience, spaces: Spaces) -> dict[str, np.ndarray]:
    leaves = {
        "frame": spaces.join(experience.observations, experience.action_masks),
        "next": spaces.join(experience.next_observations, experience.next_action_masks),
        "action": spaces.action.flatten(experience.actions),
    }
    return _named(leaves) | {name: getattr(experience, name) for name in PER_STEP}


def _named(leaves: Mapping[str, Sequence[np.ndarray]]) -> dict[str, np.ndarray]:
    return {f"{stem}{position}": array for stem, arrays in leaves.items() for position, array in enumerate(arrays)}


def _from_arrays(arrays: Mapping[str, np.ndarray], spaces: Spaces) -> Experience:
    def leaves(stem: str, count: int) -> list[np.ndarray]:
        return [arrays[f"{stem}{position}"] for position in range(count)]

    observations, masks = spaces.split(leaves("frame", len(spaces.frame_specs)))
    next_observations, next_masks = spaces.split(leaves("next", len(spaces.frame_specs)))
    return Experience(
        observations=observations,
        actions=spaces.action.nest(leaves("action", len(spaces.action_specs))),
        next_observations=next_observations,
        action_masks=masks,
        next_action_masks=next_masks,
        initial_state=None,
        env_indices=np.zeros(1, np.int64),
        **{name: arrays[name] for name in PER_STEP},
    )
