"""A Parquet file as a table."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfdist.core.errors import ConfigError, import_extra
from tfdist.core.formats import RECORD_FORMAT, check_format
from tfdist.offline.seal import has_broken_seal
from tfdist.offline.tables import cell_fault, column_key, refuse_repeats

SPACES_KEY, FORMAT_KEY = b"tfdist.spaces", b"tfdist.format"
"""In the metadata of a record's files."""


class ParquetTable:
    def __init__(self, path: Path) -> None:
        self.path, self._parquet = path, import_extra("pyarrow.parquet", "parquet", "Reading Parquet")
        if has_broken_seal(path):
            raise self._damaged("its checksum does not match")
        with self._opened() as file:
            schema = file.schema_arrow
        self._names = schema.names
        self.columns: Sequence[str] = list(map(column_key, self._names))
        metadata = schema.metadata or {}
        check_format(int(metadata.get(FORMAT_KEY, 0)), path, RECORD_FORMAT)
        self.spaces: str | None = metadata.get(SPACES_KEY, b"").decode() or None

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        import pyarrow

        try:
            with self._parquet.ParquetFile(
                self.path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
            ) as file:
                yield file
        except (pyarrow.ArrowException, OSError) as error:
            raise self._damaged(str(error)) from None

    def _damaged(self, reason: str) -> ConfigError:
        return ConfigError(f"data: {self.path} is not a whole Parquet file ({reason}); restore it, or move it away")

    def chunks(self, columns: Collection[str], rows: int) -> Iterator[ParquetChunk]:
        refuse_repeats(self.path, self.columns, columns)
        names, first = [self._names[self.columns.index(column)] for column in columns], 1
        with self._opened() as file:
            for batch in file.iter_batches(rows, columns=names, use_threads=False):
                yield ParquetChunk(self.path, batch, first)
                first += len(batch)


class ParquetChunk:
    def __init__(self, path: Path, batch: Any, first_row: int) -> None:
        self._path, self._first_row, self._rows = path, first_row, len(batch)
        self._arrays = dict(zip(map(column_key, batch.schema.names), batch.columns, strict=True))

    def __len__(self) -> int:
        return self._rows

    def numbers(self, column: str) -> np.ndarray:
        import pyarrow

        array = self._arrays[column]
        is_filled, values = array.is_valid().to_numpy(zero_copy_only=False), array.drop_null()
        rows = np.flatnonzero(is_filled)
        while hasattr(values, "value_lengths") and len(values):  # a list, perhaps of lists
            lengths = values.value_lengths().to_numpy(zero_copy_only=False)
            if (uneven := np.flatnonzero(lengths != lengths[0])).size:
                problem = f"a list has {lengths[uneven[0]]} numbers, but others have {lengths[0]}"
                raise self.fault(rows[uneven[0] * len(rows) // len(lengths)], column, problem)
            values = values.flatten()
        if not len(values):
            return np.full((self._rows, 1), np.nan)
        try:
            flat = values.cast(pyarrow.float64(), safe=False).to_numpy(zero_copy_only=False).reshape(len(rows), -1)
        except pyarrow.ArrowException as error:
            raise self.fault(0, column, f"from here on it holds {array.type}, not numbers ({error})") from None
        numbers = np.full((self._rows, flat.shape[1]), np.nan)
        numbers[rows] = flat
        return numbers

    def labels(self, column: str) -> list[str]:
        return ["" if cell is None or cell != cell else str(cell) for cell in self._arrays[column].to_pylist()]

    def fault(self, row: int, column: str, problem: str) -> ConfigError:
        return cell_fault(self._path, self._first_row + int(row), column, problem)
