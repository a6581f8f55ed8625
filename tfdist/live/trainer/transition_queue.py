"""Cuts the transitions that live agents send into batches. A plain state machine."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from tfdist.cluster.control.stream import MAX_QUEUED_BYTES
from tfdist.core.experience import NOT_SAMPLED, Experience, flatten, map_rows

_QUEUED_BATCHES = 4
_FIRST_LIMIT = 8192

DropReason = Literal["unsampled", "stale", "paused", "behind"]


class Transitions(NamedTuple):
    """One sender's transitions as one column, `[n, 1, ...]`, whose last row is terminated or truncated."""

    sender: str
    experience: Experience

    @property
    def rows(self) -> int:
        return len(self.experience.rewards)

    def select(self, rows: slice) -> Transitions:
        return Transitions(self.sender, map_rows(lambda array: array[rows], self.experience))


def join(pieces: Sequence[Transitions]) -> Experience:
    return map_rows(lambda *arrays: np.concatenate(arrays), *(piece.experience for piece in pieces))


class TransitionQueue:
    def __init__(self, lag: int, on_policy: bool, on_dropped: Callable[[str, int, DropReason], None]) -> None:
        """An `on_policy` learner uses only what a recent version sampled. `on_dropped` gets a sender and a count."""
        self.on_policy = on_policy
        self.is_paused = False
        """While a version is pinned, an on-policy learner has nothing to learn from."""
        self.pieces: deque[Transitions] = deque()
        self.rows = 0
        self._lag = lag
        self._on_dropped = on_dropped
        self._bytes = 0
        self._limit = _FIRST_LIMIT

    @property
    def has_room(self) -> bool:
        """When the queue is full, a replay makes the agents wait, and an on-policy learner drops what came first."""
        return self.on_policy or not self._is_full()

    def _is_full(self) -> bool:
        return self.rows > self._limit or (self._bytes > MAX_QUEUED_BYTES and self.rows > self._limit // 2)

    def put(self, piece: Transitions) -> None:
        if not self.on_policy:
            self.append(piece)
        elif self.is_paused:
            self._on_dropped(piece.sender, piece.rows, "paused")
        else:
            self.append(self._keep(piece, piece.experience.policy_versions[:, 0] != NOT_SAMPLED, "unsampled"))
            while self._is_full():
                oldest = self._pop()
                self._on_dropped(oldest.sender, oldest.rows, "behind")

    def append(self, piece: Transitions) -> None:
        """Adds transitions, whatever room there is."""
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
        """Removes the `wanted` oldest transitions that `version` can learn from, if there are so many."""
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
            self.append(self._keep(piece, (versions >= max(version - self._lag, 0)) & (versions <= version), "stale"))

    def _keep(self, piece: Transitions, is_kept: np.ndarray, reason: DropReason) -> Transitions:
        """Drops the other rows. A row whose successor is dropped bootstraps from its own next observation."""
        if is_kept.all():
            return piece
        self._on_dropped(piece.sender, int((~is_kept).sum()), reason)
        experience = piece.experience
        is_cut = np.append(~is_kept[1:], False)[:, None] & ~experience.terminated
        cut = replace(experience, truncated=experience.truncated | is_cut)
        return Transitions(piece.sender, map_rows(lambda array: array[is_kept], cut))
