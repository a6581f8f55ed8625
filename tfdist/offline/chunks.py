"""Cuts a table into chunks of decisions, and reads their cells as numbers, times or text."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pyarrow
import pyarrow.compute as compute

from tfdist.config.data import DataSettings
from tfdist.core import cells
from tfdist.core.encoding import UNLIKELY_TIME, TimeFeature
from tfdist.core.errors import ConfigError
from tfdist.offline.tables import CsvTable, Table

T = TypeVar("T")

CHUNK_ROWS = 8192

_ROW = "Row number"  # no column key has a capital or a space
_EMPTY = pyarrow.scalar("")
_NULL = pyarrow.scalar(None, pyarrow.string())
_MOST_LABEL_COLUMNS = 8


class TableReader:
    """Reads chosen columns of one table in chunks, and infers their decimal mark and date order from their cells."""

    def __init__(
        self,
        table: Table,
        constants: Mapping[str, str],
        columns: Iterable[str],
        settings: DataSettings,
        currencies: dict[str, str],
    ) -> None:
        self.table = table
        self.columns = list(dict.fromkeys(columns))
        self.constants = constants
        """Further columns that have one value in all rows, such as those of a Hive partition."""
        self.settings = settings
        self.currencies = currencies
        """The currency sign of each column of money that has been read. All the tables of a dataset share this."""
        self._day_orders: dict[str, bool | None] = {}
        self._positions = {name: position for position, name in enumerate(table.columns)}
        stored = sorted((name for name in self.columns if name in self._positions), key=self._positions.__getitem__)
        self.leftmost = [*table.columns[:1], *stored[:_MOST_LABEL_COLUMNS]]
        """The table's first columns, which are searched for a word such as "Total" that marks a summary row."""
        counts = Counter(table.columns)
        for name in self.columns:
            if counts[name] > 1:
                raise ConfigError(f"data: {table.name} has {counts[name]} columns named {name}; rename all but one")

    def chunks(self, rows: int = CHUNK_ROWS) -> Iterator[TableChunk]:
        """Yields the rows in order, without a CSV file's empty rows and repeated headers."""
        table = self.table
        stored = [name for name in self.columns if name in self._positions]
        # The label of a total is usually in the first column, whether or not that column is read.
        is_stored = set(stored)
        needs_first = isinstance(table, CsvTable) or not stored
        names = list(dict.fromkeys([*stored, *table.columns[:needs_first]]))
        positions = [self._positions[name] if name in is_stored else 0 for name in names]
        waiting = None
        first = table.first_row
        for batch in table.batches(positions, rows):
            arrays = pyarrow.table([*batch.columns, np.arange(first, first + len(batch))], names=[*names, _ROW])
            first += len(batch)
            if isinstance(table, CsvTable):
                arrays = self._without_filler_rows(arrays, stored)
            waiting = arrays if waiting is None else pyarrow.concat_tables([waiting, arrays])
            while len(waiting) > rows:
                yield TableChunk(self, waiting.slice(0, rows), is_last=False)
                waiting = waiting.slice(rows)
        if waiting is not None and len(waiting):
            yield TableChunk(self, waiting, is_last=True)

    def _without_filler_rows(self, arrays: Any, names: Sequence[str]) -> Any:
        """Leaves out each row in which the cells that are read are all empty, or all repeat the header."""
        header = set(self.table.columns)
        suspects = np.arange(len(arrays))
        for name in names:
            texts, positions = _distinct(arrays[name].take(suspects))
            is_suspect = [not text.strip() or (not text[0].isdigit() and _header_key(text) in header) for text in texts]
            suspects = suspects[np.array([*is_suspect, False])[positions]]
            if not len(suspects):
                return arrays
        is_kept = np.ones(len(arrays), bool)
        for suspect, row in zip(suspects, arrays.take(suspects).to_pylist(), strict=True):
            keys = [_header_key(row[name] or "") for name in names]
            is_kept[suspect] = any(keys) and keys != list(names)
            if is_kept[suspect] and len(names) > 1 and all(keys) and len(set(keys)) == len(keys):
                problem = "a second header has the columns in another order; keep the joined files apart, in a folder"
                raise self.table.fault(row[_ROW], names[0], problem)
        return arrays.filter(is_kept)

    def decimal_mark(self, column: str, number: str) -> str | None:
        """Returns the decimal mark ("." or ",") of an ambiguous number such as 1.250, or None if it is unknown."""
        if self.settings.decimal:
            return self.settings.decimal_mark
        marks = self._proven_marks.get(column) or self._all_proven_marks
        if not marks:
            return self.table.usual_decimal_mark(number)
        return next(iter(marks)) if len(marks) == 1 else None

    @cached_property
    def _all_proven_marks(self) -> set[str]:
        return set().union(*self._proven_marks.values())

    @cached_property
    def _proven_marks(self) -> dict[str, set[str]]:
        """The decimal marks ("." or ",") that each column uses, judged by the first chunk of rows that shows any."""
        for chunk in self.chunks():
            marks = {column: chunk.decimal_marks(column) for column in self.columns}
            if any(marks.values()):
                return marks
        return {}

    def day_first(self, column: str) -> bool | None:
        """Returns whether a column's dates have the day before the month, or None if no date proves either order."""
        if column not in self._day_orders:
            orders = (cells.day_first_of(text) for chunk in self.chunks() for text in chunk.distinct(column)[0])
            self._day_orders[column] = next((order for order in orders if order is not None), None)
        return self._day_orders[column]


def _header_key(text: str) -> str:
    return cells.column_key(text.lstrip("\ufeff# "))


def _distinct(array: Any) -> tuple[list[str], np.ndarray]:
    array = array.combine_chunks() if isinstance(array, pyarrow.ChunkedArray) else array
    encoded = compute.dictionary_encode(array, null_encoding="encode")
    texts = ["" if value is None or value != value else str(value) for value in encoded.dictionary.to_pylist()]
    return texts, encoded.indices.to_numpy()


def _cast(texts: Any, kind: Any) -> Any:
    """Casts an Arrow array of text to the type `kind`, with null for an empty cell. Raises ArrowInvalid."""
    texts = compute.if_else(compute.equal(texts, _EMPTY), _NULL, texts)
    texts[:1].cast(kind)  # Arrow goes on to the end after a bad cell, so most failures are found sooner here
    return texts.cast(kind)


class TableChunk:
    """Holds consecutive rows of a table, and parses their columns as numbers, times or text."""

    def __init__(self, reader: TableReader, arrays: Any, is_last: bool) -> None:
        self.is_last = is_last
        self.currencies = reader.currencies
        self._reader = reader
        self._arrays = arrays
        self._constants = reader.constants
        self._names = {name: position for position, name in enumerate(arrays.column_names)}

    def __len__(self) -> int:
        return len(self._arrays)

    def filtered(self, is_kept: np.ndarray) -> TableChunk:
        return TableChunk(self._reader, self._arrays.filter(is_kept), self.is_last)

    def fault(self, row: int, column: str, problem: str) -> ConfigError:
        """Returns an error that points at a cell. `row` counts from the start of the chunk."""
        return self._reader.table.fault(self._arrays[_ROW][int(row)].as_py(), column, problem)

    def _array(self, column: str) -> Any:
        if column not in self._names:
            return pyarrow.repeat(self._constants[column], len(self))
        array = self._arrays.column(self._names[column]).combine_chunks()
        if array.null_count and isinstance(self._reader.table, CsvTable):
            row = compute.index(array.is_null(), True).as_py()
            raise self.fault(row, column, "the row ends before this column; mend the row, or delete it")
        return array

    def is_text(self, column: str) -> bool:
        """Checks whether a column is stored as text, which may still spell numbers."""
        return column not in self._names or pyarrow.types.is_string(self._arrays.column(self._names[column]).type)

    def values(self, column: str) -> list[Any]:
        """Returns a column's cells as Python values, as they are stored. A null cell is None."""
        return self._array(column).to_pylist()

    def distinct(self, column: str) -> tuple[list[str], np.ndarray]:
        """Returns a column's distinct values as text, and for each row the index of its value among them."""
        array = self._array(column)
        if pyarrow.types.is_nested(array.type):
            raise self.fault(0, column, "expected one value in each cell, but it holds lists")
        texts, positions = _distinct(array)
        if "\ufffd" in "".join(texts) and isinstance(self._reader.table, CsvTable):
            row = np.argmax(positions == next(i for i, text in enumerate(texts) if "\ufffd" in text))
            problem = "its text is not UTF-8, or not in data.encoding; name the encoding, as in data.encoding=cp1252"
            raise self.fault(int(row), column, f"{texts[positions[row]]!r:.80} is garbled: {problem}")
        return texts, positions

    def read_each(self, column: str, read: Callable[[str], T]) -> tuple[list[T], np.ndarray]:
        """Parses each distinct text of a column with `read`. Returns the results, and each row's index among them."""
        texts, positions = self.distinct(column)
        values: list[T] = []
        try:
            for text in texts:
                values.append(read(text))
        except ValueError as error:
            raise self.fault(int(np.argmax(positions == len(values))), column, str(error)) from None
        return values, positions

    def decimal_marks(self, column: str) -> set[str]:
        """Returns the decimal marks ("." or ",") that a column's first unambiguous numbers use."""
        if not self.is_text(column) or column not in self._names:
            return set()
        array = self._arrays.column(self._names[column])
        is_marked = compute.match_substring_regex(array, "[.,]")
        is_ambiguous = compute.match_substring_regex(array, rf"^\D*{cells.AMBIGUOUS_NUMBER}\D*$")
        texts = array.filter(compute.and_not(is_marked, is_ambiguous))[:20].to_pylist()
        return {mark for text in texts if (mark := cells.decimal_mark_of(text))}

    def decimal_mark(self, column: str) -> str:
        """Returns the decimal mark that the table uses in a column, or "." if nothing shows it."""
        return self._reader.decimal_mark(column, ".,") or "."

    def _first_text(self, column: str) -> str:
        """Returns the first cell of a column of text that is neither missing nor 0, or "" if there is none."""
        texts = (cell.as_py() or "" for cell in self._array(column))
        return next((text for text in texts if not cells.is_gap_or_zero(text)), "")

    def plain_numbers(self, column: str) -> np.ndarray | None:
        """Converts a whole column to `[rows, width]` numbers at once, or returns None if its cells need parsing."""
        array = self._array(column)
        if not self.is_text(column):
            return self._typed_numbers(column, array)
        with contextlib.suppress(pyarrow.ArrowInvalid):
            numbers = _cast(array, pyarrow.float64())
            reads_points = (
                not compute.any(compute.match_substring(array, ".")).as_py()
                or self._reader.decimal_mark(column, ".") == "."
            )
            if reads_points:
                return numbers.to_numpy(zero_copy_only=False)[:, None]
        return None

    def numbers(self, column: str) -> np.ndarray:
        """Parses a column as an array `[rows, numbers in a cell]`. A missing value is NaN, and true is 1."""
        if (plain := self.plain_numbers(column)) is not None:
            return plain
        sign, _ = cells.split_currency(self._first_text(column))
        currency = sign and self.currencies.setdefault(column, sign)

        def read(text: str) -> list[float]:
            text = cells.without_currency(text, currency) if currency else text
            try:
                return cells.read_numbers(text, None)
            except cells.AmbiguousCell:
                return cells.read_numbers(text, self._reader.decimal_mark(column, text))

        lists, positions = self.read_each(column, read)
        width = len(next((found for found in lists if found), [0]))
        for position, found in enumerate(lists):
            if found and len(found) != width:
                problem = f"it has {len(found)} numbers, but others have {width}"
                raise self.fault(int(np.argmax(positions == position)), column, problem)
        return np.array([found or [np.nan] * width for found in lists])[positions]

    def _typed_numbers(self, column: str, array: Any) -> np.ndarray:
        rows = np.flatnonzero(array.is_valid().to_numpy(zero_copy_only=False))
        values = array.drop_null()
        while hasattr(values, "value_lengths") and len(values):  # a list, perhaps of lists
            lengths = values.value_lengths().to_numpy(zero_copy_only=False)
            if (uneven := np.flatnonzero(lengths != lengths[0])).size:
                problem = f"a list has {lengths[uneven[0]]} numbers, but others have {lengths[0]}"
                raise self.fault(rows[uneven[0] * len(rows) // len(lengths)], column, problem)
            values = values.flatten()
        if not len(values):
            return np.full((len(self), 1), np.nan)
        flat = values.cast(pyarrow.float64(), safe=False).to_numpy(zero_copy_only=False).reshape(len(rows), -1)
        numbers = np.full((len(self), flat.shape[1]), np.nan)
        numbers[rows] = flat
        return numbers

    def plain_times(self, column: str) -> np.ndarray | None:
        """Converts a column of ISO 8601 times to seconds since 1970 at once. Returns None for any other column."""
        array = self._array(column)
        for zone in (None, "UTC"):
            with contextlib.suppress(pyarrow.ArrowInvalid):
                times = _cast(array, pyarrow.timestamp("us", zone)).cast(pyarrow.int64())
                return times.cast(pyarrow.float64(), safe=False).to_numpy(zero_copy_only=False) // 1e6
        return None

    def times(self, column: str, feature: TimeFeature) -> np.ndarray:
        """Parses a column of times as seconds since 1970, with NaN for a missing one.

        `feature` is the column's encoder. It converts times that are given as numbers, and says whether the day comes
        before the month if the table does not show that.
        """
        if not self.is_text(column) or cells.is_number(self._first_text(column)):
            seconds = feature.seconds_of(self.numbers(column)[:, 0])
            if np.isinf(seconds).any():
                raise self.fault(int(np.argmax(np.isinf(seconds))), column, UNLIKELY_TIME)
            return seconds
        if (plain := self.plain_times(column)) is not None:
            return plain
        given_order = self._reader.settings.day_first

        def read(text: str) -> float:
            if given_order is not None:
                cells.refuse_other_date_order(text, given_order)
            try:
                return cells.read_time(text, given_order)
            except cells.AmbiguousCell:
                own = self._reader.day_first(column)
                return cells.read_time(text, feature.day_first if own is None else own)

        distinct_seconds, positions = self.read_each(column, read)
        return np.array(distinct_seconds)[positions]

    def labels(self, column: str) -> list[str]:
        """Returns a column's cells as text, with no spaces round them. An absent cell is empty, and none is refused."""
        return compute.utf8_trim_whitespace(self._arrays[column].fill_null("")).to_pylist()

    def has_label(self, column: str, pattern: str) -> np.ndarray:
        """Returns, for each row, whether its whole cell matches `pattern`, in any case and with or without a colon."""
        if column not in self._names:
            return np.zeros(len(self), bool)
        matches = compute.match_substring_regex(self._arrays[column], rf"(?i)^\s*({pattern}):?\s*$")
        return matches.fill_null(False).to_numpy(zero_copy_only=False)

    def is_blank(self, row: int, column: str) -> bool:
        """Checks whether a cell is empty or absent."""
        text = (self._arrays[column][int(row)].as_py() or "") if column in self._names else self._constants[column]
        return not text.strip()
