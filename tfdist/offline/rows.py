"""Stored transitions as the rows of a structured array, and a temporary file that holds such rows."""

from __future__ import annotations

import itertools
import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
from gymnasium.spaces import Box

from tfdist.core.errors import TfdistError
from tfdist.core.experience import NOT_SAMPLED, Experience
from tfdist.core.spaces import Spaces

Rows: TypeAlias = np.ndarray
"""A NumPy structured array with a row for each decision: observation, action, reward, next observation and flags."""

NO_STREAM = 0
"""The stream id of a decision that is part of no sequence, and so is a one-step episode, as in a bandit."""

_CHUNK_ROWS = 8192
_CHUNK_BYTES = 2**22
_GOLDEN_SECTION = (math.sqrt(5) - 1) / 2
_SCALARS = {
    "reward": "f8",  # NaN if it is not known
    "probability": "f8",  # NaN if it is not known, or if the action was not sampled
    "elapsed": "f4",
    "stream": "u8",
    "terminated": "?",
    "truncated": "?",
    "interrupted": "?",  # a restart lost the reward
    "is_guessed": "?",  # the reward was missing, and the worst one stands in for it
    "is_foreign": "?",  # the action is outside the space, and the space's first one stands in for it
    "version": "f8",  # of the live policy that took its best action here, or else NaN
}


def row_type(spaces: Spaces) -> np.dtype:
    # Discrete actions are counted from 0, wherever their space starts.
    arrays = {"frame": spaces.frame_specs, "next": spaces.frame_specs, "action": spaces.action_specs}
    fields = [(f"{stem}{i}", spec.dtype, spec.shape) for stem, specs in arrays.items() for i, spec in enumerate(specs)]
    return np.dtype([*fields, *_SCALARS.items()])


def chunk_rows(spaces: Spaces) -> int:
    """Returns how many transitions to hold in memory at a time, which is fewer if the observations are large."""
    return max(min(_CHUNK_ROWS, _CHUNK_BYTES // spaces.frame_bytes), 1)


def parts(rows: Rows, stem: str) -> list[np.ndarray]:
    """Returns views of the rows' arrays of one kind. `stem` is "frame" (observation), "next" (next one) or "action"."""
    return [rows[name] for name in rows.dtype.names or () if name.startswith(stem)]


def set_parts(rows: Rows, stem: str, arrays: Sequence[np.ndarray]) -> None:
    for view, array in zip(parts(rows, stem), arrays, strict=True):
        view[...] = array


def env_actions(rows: Rows, spaces: Spaces) -> list[np.ndarray]:
    pairs = zip(spaces.action.leaves, parts(rows, "action"), strict=True)
    return [array if isinstance(leaf.space, Box) else array + getattr(leaf.space, "start", 0) for leaf, array in pairs]


def as_experience(rows: Rows, spaces: Spaces) -> Experience:
    """Converts `[T, B]` stored transitions to an `Experience`.

    A step is marked as truncated if the row after it does not continue its episode.
    """
    frames, following, actions = ([part.copy() for part in parts(rows, stem)] for stem in ("frame", "next", "action"))
    goes_on = np.zeros(rows.shape, bool)
    goes_on[:-1] = rows["stream"][:-1] == rows["stream"][1:]
    for frame, after in zip(frames, following, strict=True):
        goes_on[:-1] &= (after[:-1] == frame[1:]).all(tuple(range(2, frame.ndim)))
    observations, masks = spaces.split(frames)
    next_observations, next_masks = spaces.split(following)
    batch = Experience(
        observations=observations,
        actions=spaces.action.nest(actions),
        rewards=np.nan_to_num(rows["reward"]).astype(np.float32),
        next_observations=next_observations,
        terminated=rows["terminated"].copy(),
        truncated=rows["truncated"].copy(),
        log_probs=np.log(rows["probability"]).astype(np.float32),
        policy_versions=np.full(rows.shape, NOT_SAMPLED, np.int64),
        discounts=np.ones(rows.shape, np.float32),
        elapsed=rows["elapsed"].copy(),
        action_masks=masks,
        next_action_masks=next_masks,
        initial_state=None,
        env_indices=np.zeros(rows.shape[1], np.int64),
    )
    truncated = (batch.truncated | ~goes_on) & ~batch.terminated
    return replace(batch, truncated=truncated, log_probs=np.nan_to_num(batch.log_probs))


class Spool:
    """A temporary file of rows, which can be read in any order without being held in memory."""

    def __init__(self, row_type: np.dtype, folder: Path | None = None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._folder = folder or tempfile.gettempdir()
        self._type = row_type
        self.size = 0

    def add(self, rows: Rows) -> None:
        try:
            self._file.seek(self.size * self._type.itemsize)
            self._file.write(rows.tobytes())
            self._file.flush()
        except OSError as error:
            raise TfdistError(f"data: {self._folder} cannot hold a working copy of it: {error.strerror}") from None
        self.size += len(rows)

    def read(self, first: int, count: int) -> Rows:
        """Returns `count` consecutive rows from index `first`, wrapping round at the end of the file."""
        first %= self.size
        self._file.seek(first * self._type.itemsize)
        rows = np.frombuffer(self._file.read(min(count, self.size - first) * self._type.itemsize), self._type)
        if len(rows) == count:
            return rows
        return np.concatenate([rows, np.resize(self.read(0, min(count - len(rows), self.size)), count - len(rows))])

    def chunks(self, most_rows: int = _CHUNK_ROWS) -> Iterator[Rows]:
        """Yields all the rows of the temporary file in order, in chunks of bounded size."""
        length = max(min(most_rows, 2 * _CHUNK_BYTES // self._type.itemsize), 1)
        for first in range(0, self.size, length):
            yield self.read(first, min(length, self.size - first))

    def unrolls(self, numbers: range, length: int) -> Rows:
        """Returns the unrolls with the indices `numbers`, each of `length` consecutive rows, as `[length, N]`.

        The indices follow a fixed shuffle of the file, so consecutive indices give unrolls that lie far apart.
        """
        count = -(-self.size // length)
        stride = next(n for n in itertools.count(round(count * _GOLDEN_SECTION)) if math.gcd(n, count) == 1)
        return np.stack([self.read(number * stride % count * length, length) for number in numbers], 1)

    def close(self) -> None:
        self._file.close()
