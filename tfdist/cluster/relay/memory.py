"""Memory that a host's processes share. It has no name, so it is private, and ends with its last holder."""

import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Sequence

import numpy as np

from tfdist.cluster.wire.framing import Part

_ALIGNMENT = 64

Span = tuple[int, int]
"""The start and the end of a range of bytes."""


class SharedFile:
    """A file with no name, which another process can map only if it is sent the descriptor."""

    def __init__(self, size: int) -> None:
        if hasattr(os, "memfd_create"):  # unlike /dev/shm, it has no small limit in a container
            self.descriptor = os.memfd_create("tfdist")
        else:
            self.descriptor, path = tempfile.mkstemp(prefix="tfdist")
            os.unlink(path)
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, size)

    @classmethod
    def holding(cls, data: bytes) -> "SharedFile":
        file = cls(len(data))
        with open(file.descriptor, "wb", closefd=False) as writer:
            writer.write(data)
        return file


def map_to_read(descriptor: int) -> mmap.mmap:
    """Maps the whole of a shared file that another process has sent, and closes the descriptor."""
    try:
        return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    finally:
        os.close(descriptor)


class ReportBuffer:
    """The shared memory in which a worker writes one report after another. It grows to fit the largest."""

    def __init__(self) -> None:
        self._replace(mmap.PAGESIZE)

    def _replace(self, size: int) -> None:
        self.file = SharedFile(size)
        self._memory = mmap.mmap(self.file.descriptor, size)
        self._clear()

    def _clear(self) -> None:
        self._used = 0
        self._lent: dict[int, tuple[np.ndarray, Span]] = {}  # by the array's id

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Returns an uninitialised array that lies in the shared memory. It is valid until the next report is begun."""
        start = self._used + -self._used % _ALIGNMENT
        end = start + math.prod(shape) * dtype.itemsize
        if end > len(self._memory):
            return np.empty(shape, dtype)
        array: np.ndarray = np.ndarray(shape, dtype, self._memory, start)
        self._lent[id(array)] = (array, (start, end))
        self._used = end
        return array

    def write(self, parts: Sequence[Part]) -> list[Span]:
        """Completes a report, and returns the ranges of `file` that hold its parts, in order."""
        if self._used + size_of([part for part in parts if id(part) not in self._lent]) > len(self._memory):
            self._replace(self._used + 2 * size_of(parts))  # only the pages that are written take memory
        spans: list[Span] = []
        for part in parts:
            start, end = self._lent[id(part)][1] if id(part) in self._lent else self._append(part)
            if spans and spans[-1][1] == start:
                start, _ = spans.pop()
            spans.append((start, end))
        self._clear()
        return spans

    def _append(self, part: Part) -> Span:
        start = self._used
        self._used += size_of([part])
        self._memory[start : self._used] = part  # type: ignore[assignment, unused-ignore]
        return start, self._used


def size_of(parts: Sequence[Part]) -> int:
    """Returns the number of bytes in the parts of a report."""
    return sum(len(part) if isinstance(part, bytes) else part.nbytes for part in parts)
