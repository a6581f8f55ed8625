"""Writes and reads the arrays in a checkpoint's zip file, in pieces, since a replay buffer may take gigabytes."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Mapping
from typing import IO

import numpy as np

_PIECE_BYTES = 2**20


def write_array(entry: IO[bytes], array: np.ndarray) -> None:
    """Writes an array in the .npy format, without copying it if it is contiguous."""
    array = np.asarray(array, order="C")
    if array.dtype.kind not in "biuf":
        np.lib.format.write_array(entry, array, allow_pickle=False)
        return
    np.lib.format.write_array_header_1_0(entry, np.lib.format.header_data_from_array_1_0(array))
    for piece in _pieces(array):
        entry.write(piece)


def _pieces(array: np.ndarray) -> Iterator[memoryview]:
    data = array.reshape(-1).view(np.uint8).data
    for start in range(0, len(data), _PIECE_BYTES):
        yield data[start : start + _PIECE_BYTES]


def verify(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> None:
    """Raises if a zip entry's checksum is wrong. `zipfile` checks that only once the entry is read to its end."""
    with archive.open(entry) as file:
        while file.read(_PIECE_BYTES):
            pass


class StoredArrays(Mapping[str, np.ndarray]):
    """A checkpoint's arrays by name, each read on demand. The file stays open, so the run may delete it meanwhile."""

    def __init__(self, archive: zipfile.ZipFile, entries: Mapping[str, zipfile.ZipInfo]) -> None:
        self._archive = archive
        self._entries = entries

    def __getitem__(self, name: str) -> np.ndarray:
        with self._archive.open(self._entries[name]) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def under(self, prefix: str) -> StoredArrays:
        """Returns the arrays whose names start with `prefix`, with that prefix removed from their names."""
        entries = {name.removeprefix(prefix): entry for name, entry in self._entries.items() if name.startswith(prefix)}
        return StoredArrays(self._archive, entries)

    def read_into(self, name: str, target: np.ndarray) -> None:
        """Reads a stored array into `target`, with no second copy in memory if their layouts agree."""
        with self._archive.open(self._entries[name]) as file:
            if np.lib.format.read_magic(file) == (1, 0) and target.flags.c_contiguous:
                shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
                if (shape, fortran_order, dtype) == (target.shape, False, target.dtype):
                    for piece in _pieces(target):
                        piece[:] = file.read(len(piece))
                    return
        target[...] = self[name]


def under(state: Mapping[str, np.ndarray], prefix: str) -> Mapping[str, np.ndarray]:
    """Returns the arrays whose names start with `prefix`, with that prefix removed from their names."""
    if isinstance(state, StoredArrays):
        return state.under(prefix)
    return {key.removeprefix(prefix): array for key, array in state.items() if key.startswith(prefix)}
