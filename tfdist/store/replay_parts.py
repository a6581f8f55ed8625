"""Stores a large replay buffer as files of consecutive rows ("parts"), which successive checkpoints share.

The buffer is a ring: row n, counted from the start of the run, lies at index n modulo its capacity. A written row never
changes, except for a few "open" rows whose episode is still running. So each checkpoint writes parts only for new rows.
It holds in its own file the current values of rows that were open when their part was written ("amendments").
"""

from __future__ import annotations

import io
import math
import os
import threading
import uuid
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfdist.core.errors import ConfigError, one_line
from tfdist.store.files import Damaged, explaining, make_folder, replacing

FOLDER = "replay"
LARGE_BYTES = 16 * 2**20
"""The size from which a replay buffer is saved in separate files. A smaller one goes into the checkpoint's file."""

_ROWS = "rows"
_USUAL_PARTS = 256
_LEAST_PART_BYTES = 2**20
_MOST_PART_BYTES = 32 * 2**20


class OverwriteGuard:
    """Keeps a circular replay buffer from overwriting rows that another thread has yet to save."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._first_needed = math.inf

    def protect_from(self, row: float) -> None:
        """Keeps the replay buffer from overwriting `row` and all later rows.

        If `row` is infinity, none is protected.
        """
        with self._changed:
            self._first_needed = row
            self._changed.notify_all()

    def wait_to_overwrite(self, row: int) -> None:
        """Waits until the replay buffer may overwrite `row` and all earlier rows, because no save still needs them."""
        if row >= self._first_needed:
            with self._changed:
                self._changed.wait_for(lambda: row < self._first_needed)


@dataclass(frozen=True)
class Ring:
    """Refers to a circular replay buffer's arrays, without copying them, and records how far they were filled."""

    columns: Mapping[str, np.ndarray]
    """The replay buffer's arrays by name, each `[capacity, ...]`."""
    written: int
    """The number of rows that have ever been written to the replay buffer, including those since overwritten."""
    open_rows: Sequence[int]
    """The numbers of the replay buffer's rows whose values may still change, because their episode is still running."""
    final_columns: Collection[str]
    """The names of the arrays whose values never change once written, even while the row's episode is running."""
    guard: OverwriteGuard

    @property
    def capacity(self) -> int:
        return len(next(iter(self.columns.values())))

    @property
    def oldest(self) -> int:
        return max(self.written - self.capacity, 0)

    @property
    def row_bytes(self) -> int:
        return sum(array[:1].nbytes for array in self.columns.values())

    @property
    def is_large(self) -> bool:
        return (self.written - self.oldest) * self.row_bytes >= LARGE_BYTES

    def shapes(self) -> dict[str, list[Any]]:
        """Returns each array's dtype, followed by the shape of one row, as plain data."""
        return {name: [array.dtype.str, *array.shape[1:]] for name, array in self.columns.items()}


class RingBuffer(ABC):
    """The base class of a circular buffer, such as a replay buffer, that checkpoints can save incrementally."""

    @abstractmethod
    def ring(self) -> Ring:
        """Returns the buffer's circular arrays, which are a subset of its `state()`, and how far they are filled."""


class ReplayPart(NamedTuple):
    """Describes a replay buffer's saved rows from `start` up to `stop`. Each of `files` is a full copy of them."""

    start: int
    stop: int
    crc32: int
    files: Sequence[str]


@dataclass(frozen=True)
class StoredRing:
    """Describes how one checkpoint stores a large replay buffer: as files of rows, plus later changes to some rows."""

    folder: Path
    capacity: int
    written: int
    shapes: Mapping[str, list[Any]]
    parts: Sequence[ReplayPart]
    amendments: Mapping[str, np.ndarray]
    """The newer values of rows that may have changed since their file was written.

    The key "rows" holds the rows' numbers, and each array's name holds that array's values in those rows.
    """

    def to_json(self) -> dict[str, Any]:
        return {"capacity": self.capacity, "written": self.written, "shapes": self.shapes, "parts": self.parts}

    @classmethod
    def from_json(cls, data: Mapping[str, Any], folder: Path, amendments: Mapping[str, np.ndarray]) -> StoredRing:
        parts = [ReplayPart(*part) for part in data["parts"]]
        return cls(folder, data["capacity"], data["written"], data["shapes"], parts, dict(amendments))

    @cached_property
    def _whole_files(self) -> list[list[str]]:
        """For each saved range of rows, the names of its undamaged files. Raises `Damaged` if a range has none."""
        found = [[name for name in part.files if _crc32(self.folder / name) == part.crc32] for part in self.parts]
        for part, whole in zip(self.parts, found, strict=True):
            if not whole:
                raise Damaged(f"its replay needs {one_line(self.folder / part.files[0])}, which is missing or damaged")
        return found

    def damaged_files(self) -> set[str]:
        """Returns the replay buffer's files that are missing or corrupt. Raises `Damaged` if one has no intact copy."""
        return {name for part in self.parts for name in part.files}.difference(*self._whole_files)

    def read(self, column: str, target: np.ndarray | None = None) -> np.ndarray:
        """Returns the filled rows of the replay buffer's array `column`.

        They are read into `target`, if it is given.
        """
        dtype, *shape = self.shapes[column]
        array = np.empty((min(self.written, self.capacity), *shape), dtype) if target is None else target
        for part, whole in zip(self.parts, self._whole_files, strict=True):
            first = max(part.start, self.written - self.capacity)
            with np.load(self.folder / whole[0]) as arrays:
                array[np.arange(first, part.stop) % self.capacity] = arrays[column][first - part.start :]
        if column in self.amendments:
            array[self.amendments[_ROWS] % self.capacity] = self.amendments[column]
        return array


def _crc32(path: Path) -> int | None:
    try:
        return zlib.crc32(path.read_bytes())
    except FileNotFoundError:
        return None
    except OSError as error:  # it may be whole, so no checkpoint is given up for it
        raise ConfigError(f"cannot read {one_line(path)}: {error.strerror}. If it is lost, delete it.") from None


class RingSave:
    """Saves a replay buffer once. Create it in the thread that fills the buffer; any thread may then call `write`."""

    def __init__(self, ring: Ring, earlier: StoredRing | None, folder: Path, copies: int, damaged: set[str]) -> None:
        """Finds the rows of `ring` that still need saving, and keeps them from being overwritten until they are saved.

        A row is already saved if the `earlier` save left it in `copies` files in `folder`, none of which is `damaged`.
        """
        self._ring = ring
        self._folder = folder
        self._copies = copies
        part_bytes = np.clip(ring.capacity * ring.row_bytes // _USUAL_PARTS, _LEAST_PART_BYTES, _MOST_PART_BYTES)
        self._part_rows = max(int(part_bytes) // ring.row_bytes, 1)
        self.kept_parts: list[ReplayPart] = []
        amended: np.ndarray = np.zeros(0, np.int64)
        if earlier and earlier.shapes == ring.shapes():
            self.kept_parts = self._usable(earlier.parts, set(_files_in(folder)) - damaged)
            amended = earlier.amendments[_ROWS]
        self._new_ranges = list(self._missing_ranges())
        for start, stop in self._new_ranges:
            amended = amended[(amended < start) | (amended >= stop)]
        rows = np.union1d(amended, np.array(ring.open_rows, np.int64))
        rows = rows[rows >= ring.oldest]
        changing = (name for name in ring.columns if name not in ring.final_columns)
        self._amendments = {_ROWS: rows, **{name: ring.columns[name][rows % ring.capacity] for name in changing}}
        self._protect_from(0)

    def _usable(self, parts: Sequence[ReplayPart], present: set[str]) -> list[ReplayPart]:
        """Returns the ranges of rows from an earlier save whose files can be reused.

        A short last range is not reused if new rows follow it, so that small files do not pile up.
        """
        last = parts[-1]
        is_growing = last.stop - last.start < self._part_rows and last.stop < self._ring.written
        return [
            part
            for part in (parts[:-1] if is_growing else parts)
            if part.stop > self._ring.oldest and len(part.files) >= self._copies and present.issuperset(part.files)
        ]

    def _missing_ranges(self) -> Iterator[tuple[int, int]]:
        gap_starts = [self._ring.oldest, *(part.stop for part in self.kept_parts)]
        gap_stops = [*(part.start for part in self.kept_parts), self._ring.written]
        for gap_start, gap_stop in zip(gap_starts, gap_stops, strict=True):
            for start in range(gap_start, gap_stop, self._part_rows):
                yield start, min(start + self._part_rows, gap_stop)

    def _protect_from(self, position: int) -> None:
        is_done = position >= len(self._new_ranges)
        self._ring.guard.protect_from(math.inf if is_done else self._new_ranges[position][0])

    def release(self) -> None:
        """Lets the replay buffer overwrite any row again. Call this when the save is over, even if it failed."""
        self._protect_from(len(self._new_ranges))

    def write(self) -> StoredRing:
        """Writes the replay buffer's unsaved rows, oldest first, and returns a description of the saved buffer."""
        ring = self._ring
        parts = list(self.kept_parts)
        with explaining(self._folder):
            make_folder(self._folder)
        for position, (start, stop) in enumerate(self._new_ranges):
            indices = np.arange(start, stop) % ring.capacity
            rows: dict[str, Any] = {name: array[indices] for name, array in ring.columns.items()}
            self._protect_from(position + 1)
            data = io.BytesIO()
            np.savez(data, **rows)
            stem = f"rows-{start:012d}-{uuid.uuid4().hex[:8]}"
            files = [f"{stem}-{copy}.npz" for copy in range(self._copies)]
            for name in files:
                with replacing(self._folder / name) as file:
                    file.write(data.getbuffer())
            parts.append(ReplayPart(start, stop, zlib.crc32(data.getbuffer()), files))
        return StoredRing(self._folder, ring.capacity, ring.written, ring.shapes(), sorted(parts), self._amendments)


def remove_other_files(folder: Path, needed: Collection[str]) -> None:
    """Deletes the replay buffer files in `folder` whose names are not in `needed`, including half-written ones."""
    for name in _files_in(folder):
        if name.lstrip(".").startswith("rows-") and name not in needed:
            with suppress(FileNotFoundError):
                (folder / name).unlink()


def file_stamps(folder: Path) -> dict[str, tuple[int, int]]:
    """Returns the size and the time of last change of each file in `folder`, by name."""
    stamps = {}
    for name in _files_in(folder):
        with suppress(FileNotFoundError):
            status = (folder / name).stat()
            stamps[name] = (status.st_size, status.st_mtime_ns)
    return stamps


def _files_in(folder: Path) -> list[str]:
    return os.listdir(folder) if folder.is_dir() else []
