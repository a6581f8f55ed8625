"""Recognises decisions that a policy has learned from, in a file of any name or format."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from tfdist.offline.rows import Rows, parts

_WINDOW = 128
"""So many consecutive decisions are hashed together, since single ones may be alike in two logs by chance."""
_KEPT = 128
_LEAST_MATCHES = 3
_BYTES_OF_AN_ARRAY = 256
_FACTOR = np.uint64(0x9E3779B97F4A7C15)


class Fingerprint:
    """Takes a log's rows in order. It keeps its windows' smallest hashes, and one that ignores their order."""

    def __init__(self, known: Iterable[str] = ()) -> None:
        """`known` are the `hashes` of other logs, which `overlaps_known` looks for."""
        self._known = np.array([int(text, 16) for text in known], np.uint64)
        self._found: set[int] = set()
        self._smallest = np.zeros(0, np.uint64)
        self._tail = np.zeros(0, np.uint64)
        self._total = 0

    def add(self, rows: Rows) -> None:
        hashes = np.zeros(len(rows), np.uint64)
        for array in (*parts(rows, "frame"), *parts(rows, "action")) if len(rows) else ():
            data = np.ascontiguousarray(array).reshape(len(rows), -1).view(np.uint8)
            data = data[:, :: -(-data.shape[1] // _BYTES_OF_AN_ARRAY)]
            weights = _mixed(np.arange(1, data.shape[1] + 1, dtype=np.uint64))
            hashes = _mixed(hashes + data @ weights + np.uint64(1))
        self._total = (self._total + int(hashes.sum())) % 2**64
        windows = np.concatenate([self._tail, hashes])
        self._tail = windows[1 - _WINDOW :]
        width = 1
        while width < _WINDOW:
            windows = _mixed(windows[:-width] * _FACTOR + windows[width:])
            width *= 2
        self._smallest = np.union1d(self._smallest, windows)[:_KEPT]
        self._found.update(np.intersect1d(self._known, windows).tolist())

    @property
    def hashes(self) -> list[str]:
        return [f"{number:x}" for number in (self._total, *self._smallest.tolist())]

    @property
    def overlaps_known(self) -> bool:
        return self._total in self._known.tolist() or len(self._found) >= _LEAST_MATCHES


def _mixed(numbers: np.ndarray) -> np.ndarray:
    for _ in range(2):
        numbers = numbers * _FACTOR
        numbers ^= numbers >> np.uint64(32)
    return numbers
