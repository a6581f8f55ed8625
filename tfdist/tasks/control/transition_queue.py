"""Cuts the transitions that live agents send into batches. A plain state machine."""

from __future__ import annotations

from collections import deque
from dataclasses import replace

import numpy as np

from tfdist.experience import NOT_SAMPLED, Experience, Report, flatten, map_rows
from tfdist.tasks.control.stream import MAX_QUEUED_BYTES
from tfdist.tasks.control.work import Batch

_QUEUED_BATCHES = 4
_FIRST_LIMIT = 8192
_UNSAMPLED_SECONDS = 10.0


def _rows(batch: Experience) -> int:
    return len(batch.rewards)


def _keeping(piece: Experience, keep: np.ndarray) -> Experience:
    """A row whose successor is left out bootstraps from its own next observation."""
    cut = np.append(~keep[1:], False)[:, None] & ~piece.terminated
    return map_rows(lambda array: array[keep], replace(piece, truncated=piece.truncated | cut))


class TransitionQueue:
    """Each piece is one column, `[n, 1, ...]`, whose last row ends an episode or is marked as truncated."""

    def __init__(self, lag: int, on_policy: bool) -> None:
        """An `on_policy` learner can use only the actions that a recent version sampled."""
        self._lag, self.on_policy, self.paused = lag, on_policy, False
        self.rows = 0
        self._pieces: deque[Experience] = deque()
        self._bytes = self.dropped = 0
        self._limit = _FIRST_LIMIT

    def set_paused(self, paused: bool) -> None:
        """While a version is pinned, an on-policy learner has nothing to learn from."""
        self.paused = paused

    def put(self, piece: Experience) -> bool:
        """When it is full, a replay pushes back, and an on-policy learner sheds what arrived first."""
        if self.on_policy and self.paused:
            self.dropped += _rows(piece)
            return True
        if self._is_full() and not self.on_policy:
            return False
        self._push(piece, front=False)
        while self.on_policy and self._is_full():
            self.dropped += _rows(self._pop())
        return True

    def _is_full(self) -> bool:
        return self.rows > self._limit or (self._bytes > MAX_QUEUED_BYTES and self.rows > self._limit // 2)

    def _push(self, piece: Experience, front: bool) -> None:
        (self._pieces.appendleft if front else self._pieces.append)(piece)
        self._tally(piece, +1)

    def _pop(self) -> Experience:
        self._tally(self._pieces[0], -1)
        return self._pieces.popleft()

    def _tally(self, piece: Experience, sign: int) -> None:
        self.rows += sign * _rows(piece)
        self._bytes += sign * sum(array.nbytes for array in flatten(piece))

    def take(self, version: int, steps: int, columns: int) -> Batch | None:
        """A `[steps, columns]` batch."""
        wanted = steps * columns
        self._limit = max(_QUEUED_BATCHES * wanted, _FIRST_LIMIT // 8)
        if self.rows < wanted or (self.on_policy and self.paused):
            return None
        pieces, missing = [], wanted
        while missing > 0 and self._pieces:
            pieces.append(self._usable(self._pop(), version))
            missing -= _rows(pieces[-1])
        joined = map_rows(lambda *arrays: np.concatenate(arrays), *pieces)
        if missing:  # what is left over, or all of it if there is too little
            self._push(joined if missing > 0 else map_rows(lambda array: array[wanted:], joined), front=True)
        if missing > 0:
            return None
        batch = map_rows(lambda array: array[:wanted].reshape(columns, steps, *array.shape[2:]).swapaxes(0, 1), joined)
        sampled = batch.policy_versions[batch.policy_versions != NOT_SAMPLED]
        dropped, self.dropped = self.dropped, 0
        report = Report(
            version=round(sampled.mean()) if sampled.size else version,
            steps=wanted,
            columns=columns,
            experience=[replace(batch, env_indices=np.zeros(columns, np.int64))],
            info={"reward": (float(batch.rewards.sum(dtype=np.float64)), wanted)},
        )
        return Batch([report], [Report(version=version, steps=dropped, columns=0, dropped=True)])

    def _usable(self, piece: Experience, version: int) -> Experience:
        versions = piece.policy_versions[:, 0]
        keep = (versions >= max(version - self._lag, 0)) & (versions <= version)
        if not self.on_policy or keep.all():
            return piece
        self.dropped += int((~keep).sum())
        return _keeping(piece, keep)


class UnsampledWatch:
    """Notices that an on-policy learner gets nothing that it can use. A plain state machine: time is passed in."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._has_warned = False

    def received(self, policy_versions: np.ndarray, now: float) -> str | None:
        """Returns a warning, once. It waits, since an agent that has just joined sends its fallback's backlog."""
        if (policy_versions != NOT_SAMPLED).any():
            self._since = None
        elif self._since is None:
            self._since = now
        elif now - self._since >= _UNSAMPLED_SECONDS and not self._has_warned:
            self._has_warned = True
            return (
                f"for {now - self._since:.0f} s no agent has sent an action that the policy sampled, and this "
                "algorithm learns from no other. Set explore=True on the agents, or use dqn or sac."
            )
        return None
