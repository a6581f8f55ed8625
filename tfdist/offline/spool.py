"""Checked rows in a temporary file, so that they can be read in any order without being held in memory."""

from __future__ import annotations

import itertools
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tfdist.core.errors import TfdistError
from tfdist.core.spaces import Spaces
from tfdist.offline.rows import Rows, chunk_rows, row_type

_GOLDEN_SECTION = (math.sqrt(5) - 1) / 2


class Spool:
    def __init__(self, spaces: Spaces, folder: Path | None) -> None:
        """The file has no name, and so goes when the process does."""
        self._file, self._folder = tempfile.TemporaryFile(dir=folder), folder or tempfile.gettempdir()  # noqa: SIM115
        self._type, self._chunk_rows = row_type(spaces), chunk_rows(spaces)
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
        """After the last row comes the first."""
        first %= self.size
        self._file.seek(first * self._type.itemsize)
        rows = np.frombuffer(self._file.read(min(count, self.size - first) * self._type.itemsize), self._type)
        if len(rows) == count:
            return rows
        return np.concatenate([rows, np.resize(self.read(0, min(count - len(rows), self.size)), count - len(rows))])

    def chunks(self) -> Iterator[Rows]:
        for first in range(0, self.size, self._chunk_rows):
            yield self.read(first, min(self._chunk_rows, self.size - first))

    def unrolls(self, numbers: range, length: int) -> Rows:
        """`[length, len(numbers)]`. Consecutive numbers lie far apart, and cover all the rows before any repeats."""
        count = -(-self.size // length)
        stride = next(n for n in itertools.count(round(count * _GOLDEN_SECTION)) if math.gcd(n, count) == 1)
        return np.stack([self.read(number * stride % count * length, length) for number in numbers], 1)

    def close(self) -> None:
        self._file.close()
