"""Detects by hashes whether a log holds decisions that a policy was trained on, whatever its file name or format."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import numpy as np

from tfdist.offline.rows import Rows, parts

_WINDOW = 128
"""The number of consecutive decisions that are hashed together, since one decision may occur in two logs by chance."""
_KEPT = 128
_SAMPLED = 512
_LEAST_MATCHES = 3
_MOST_CHANCE_OF_A_REPEAT = 0.05
_BYTES_OF_AN_ARRAY = 256
_FACTOR = np.uint64(0x9E3779B97F4A7C15)


class Fingerprint:
    """Summarises a log's rows as a few hashes, and detects whether the log overlaps other logs, given their hashes.

    Hashes of consecutive rows detect a copy that keeps the order of the rows. Hashes of single rows detect a shuffled
    copy, provided that the rows are varied enough not to recur by chance.
    """

    def __init__(self, known: Iterable[str] = ()) -> None:
        """Starts an empty fingerprint. `known` holds the `hashes` of other logs, to check this log against."""
        known = list(known)
        self._known = np.array([int(text, 16) for text in known if ":" not in text], np.uint64)
        self._known_samples = [_KnownSample(text) for text in known if ":" in text]
        self._found: set[int] = set()
        self._smallest: np.ndarray = np.zeros(0, np.uint64)
        self._tail = np.zeros(0, np.uint64)
        self._total = 0
        self._samples = {"observations": _RowSample(), "decisions": _RowSample()}

    def add(self, rows: Rows) -> None:
        if not len(rows):
            return
        observations = _hashed(parts(rows, "frame"), np.zeros(len(rows), np.uint64))
        hashes = _hashed(parts(rows, "action"), observations)
        self._add_windows(hashes)
        rewards = np.where(rows["is_guessed"] | np.isnan(rows["reward"]), np.inf, rows["reward"]).astype(np.float32)
        decisions = _hashed([rewards], hashes)
        keys = {"observations": observations, "decisions": decisions}
        for kind, sample in self._samples.items():
            sample.add(keys[kind], decisions)
        for known in self._known_samples:
            known.compare(keys[known.kind], decisions)

    def _add_windows(self, hashes: np.ndarray) -> None:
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
        telling = [f"{kind}:{sample}" for kind, sample in self._samples.items() if sample.is_telling]
        return [f"{number:x}" for number in (self._total, *self._smallest.tolist())] + telling[:1]

    @property
    def overlaps_known(self) -> bool:
        is_copy = self._total in self._known.tolist()
        return is_copy or len(self._found) >= _LEAST_MATCHES or any(known.is_found for known in self._known_samples)


class _RowSample:
    """Keeps a sample of a log's rows: those with the smallest hashes, so that the rows' order does not matter."""

    def __init__(self) -> None:
        self._rows: dict[int, int] = {}
        self._counts: Counter[int] = Counter()
        self._limit = 2**64 - 1

    def add(self, keys: np.ndarray, decisions: np.ndarray) -> None:
        is_small = keys <= np.uint64(self._limit)
        self._rows.update(zip(keys[is_small].tolist(), decisions[is_small].tolist(), strict=True))
        self._counts.update(keys[is_small].tolist())
        if len(self._rows) > _SAMPLED:
            self._rows = dict(sorted(self._rows.items())[:_SAMPLED])
            self._counts = Counter({key: self._counts[key] for key in self._rows})
            self._limit = max(self._rows)

    @property
    def _chance_of_a_repeat(self) -> float:
        """The Good-Turing estimate of the chance that a row seen once also occurs in an unrelated log this large."""
        frequencies = Counter(self._counts.values())
        return 2 * (frequencies[2] + 0.5) / max(frequencies[1], 1)

    @property
    def is_telling(self) -> bool:
        return self._chance_of_a_repeat < _MOST_CHANCE_OF_A_REPEAT

    def __str__(self) -> str:
        single = [(key, decision % 2**16) for key, decision in sorted(self._rows.items()) if self._counts[key] == 1]
        return f"{self._chance_of_a_repeat:.4f}:" + "".join(f"{key:016x}{decision:04x}" for key, decision in single)


class _KnownSample:
    """Holds a sample of another log's row hashes, and counts the rows of the current log that match or conflict."""

    def __init__(self, text: str) -> None:
        self.kind, chance, digits = text.split(":")
        self._chance_of_a_repeat = float(chance)
        self._rows = {int(digits[i : i + 16], 16): int(digits[i + 16 : i + 20], 16) for i in range(0, len(digits), 20)}
        self._sampled = 0
        self._agreeing: set[int] = set()
        self._disagreeing: set[int] = set()

    def compare(self, keys: np.ndarray, decisions: np.ndarray) -> None:
        is_small = keys <= np.uint64(max(self._rows))
        self._sampled += int(is_small.sum())
        for key, decision in zip(keys[is_small].tolist(), decisions[is_small].tolist(), strict=True):
            if key in self._rows:
                (self._agreeing if self._rows[key] == decision % 2**16 else self._disagreeing).add(key)

    @property
    def is_found(self) -> bool:
        """True if the current log contains rows of the sampled log: more match than by chance, and few conflict."""
        by_chance = self._chance_of_a_repeat * self._sampled
        is_repeated = len(self._agreeing) >= _LEAST_MATCHES + 4 * by_chance + 10 * by_chance**0.5
        return is_repeated and len(self._disagreeing - self._agreeing) <= by_chance + 0.02 * len(self._agreeing)


def _hashed(arrays: Iterable[np.ndarray], hashes: np.ndarray) -> np.ndarray:
    """Returns a hash for each row, which combines that row of every array with the row's entry in `hashes`."""
    for array in arrays:
        data = np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8)
        # An even stride could pick the same byte of each number, which may be 0 in all of them.
        data = data[:, :: -(-data.shape[1] // _BYTES_OF_AN_ARRAY) | 1]
        weights = _mixed(np.arange(1, data.shape[1] + 1, dtype=np.uint64))
        hashes = _mixed(hashes + data @ weights + np.uint64(1))
    return hashes


def _mixed(numbers: np.ndarray) -> np.ndarray:
    for _ in range(2):
        numbers = numbers * _FACTOR
        numbers ^= numbers >> np.uint64(32)
    return numbers
