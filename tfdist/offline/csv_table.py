"""A CSV file as a table."""

from __future__ import annotations

import contextlib
import csv
import itertools
import math
import re
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from pathlib import Path

import numpy as np

from tfdist.core.errors import ConfigError
from tfdist.offline.tables import cell_fault, column_key, refuse_repeats

_SEPARATORS = ",;\t|"
_MOST_TITLE_ROWS = 50
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0} | dict.fromkeys(
    ("", "na", "n/a", "#n/a", "null", "none", "\\n"), math.nan
)
_LIST = re.compile(r"\s*(\[|\(.*,[ )])")
"""As Python, JSON or NumPy writes one. (1.5) is none, since an accountant means -1.5 by it."""
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


class CsvTable:
    spaces: str | None = None

    def __init__(self, path: Path, is_header: Callable[[Sequence[str]], bool], expected: str) -> None:
        """The header is the first row that `is_header` accepts. `expected` says what that is, for an error."""
        self.path, self._decimal_mark = path, ""
        for self.separator in _SEPARATORS:
            with contextlib.closing(self._rows()) as rows, contextlib.suppress(csv.Error):
                for self._header_line, cells in itertools.islice(rows, _MOST_TITLE_ROWS):
                    self.columns: Sequence[str] = list(map(column_key, cells))
                    if len(cells) > 1 and is_header(self.columns):
                        return
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            first = file.readline(200).strip()
        raise ConfigError(
            f"data: {path} has no header row with {expected}; it begins {first!r}. If its columns have other names, "
            "give those in data.columns. If that line is garbled, save it as CSV in UTF-8."
        )

    def _rows(self) -> Generator[tuple[int, list[str]], None, None]:
        """With each one's line. Bytes that are not UTF-8 may stand in the columns that are not read."""
        with self.path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            reader = csv.reader(file, delimiter=self.separator, skipinitialspace=True)
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield reader.line_num, cells

    def chunks(self, columns: Collection[str], rows: int) -> Iterator[CsvChunk]:
        refuse_repeats(self.path, self.columns, columns)
        body = ((line, cells) for line, cells in self._rows() if line > self._header_line)
        try:
            while taken := list(itertools.islice(body, rows)):
                for line, cells in taken:
                    if len(cells) != len(self.columns):
                        self._fit_to_header(line, cells, columns)
                yield CsvChunk(self, *zip(*taken, strict=True))
        except csv.Error as error:
            raise ConfigError(f"data: {self.path} cannot be read as CSV ({error}); look for a lone quote") from None

    def _fit_to_header(self, line: int, cells: list[str], wanted: Collection[str]) -> None:
        width = len(self.columns)
        if any(map(str.strip, cells[width:])):
            problem = f"{len(cells)} cells are more than the header's {width}; quote a cell with {self.separator!r}"
            raise cell_fault(self.path, line, str(width + 1), problem)
        for name in self.columns[len(cells) :]:
            if name in wanted:
                raise cell_fault(self.path, line, name, "the row ends before it; mend the row, or delete it")
        cells[:] = [*cells, *[""] * width][:width]

    def note_decimal_mark(self, cells: Sequence[str]) -> None:
        """1,234 and 1.234 can each be read in two ways, but a number such as 0,5 tells which is the file's."""
        if not self._decimal_mark:
            marks = (re.fullmatch(r"[-+]?\d*([.,])\d+", c.strip()) for c in cells)
            self._decimal_mark = next((m[1] for m in marks if m and not _MAY_BE_THOUSANDS.fullmatch(m[0])), "")

    def number(self, cell: str) -> float:
        """Raises ValueError."""
        text = cell.strip().replace("\N{MINUS SIGN}", "-")
        if text.lower() in _WORDS:
            return _WORDS[text.lower()]
        usual = self._decimal_mark or ("," if self.separator == ";" and "," in text else ".")
        if _MAY_BE_THOUSANDS.fullmatch(text) and usual not in text:
            raise ValueError(f"{text} could be a thousand times more or less; save numbers with no thousands separator")
        try:
            return float(text.replace(",", "."))
        except ValueError:
            raise ValueError(f"expected a plain number, but got {cell!r:.80}") from None

    @property
    def has_decimal_commas(self) -> bool:
        return self._decimal_mark == ","


class CsvChunk:
    def __init__(self, table: CsvTable, lines: Sequence[int], rows: Sequence[list[str]]) -> None:
        self._table, self._lines = table, lines
        self._cells: dict[str, Sequence[str]] = dict(zip(table.columns, zip(*rows, strict=True), strict=True))
        table.note_decimal_mark([cell for row in rows[:100] for cell in row])

    def __len__(self) -> int:
        return len(self._lines)

    def numbers(self, column: str) -> np.ndarray:
        cells = self._cells[column]
        if not self._table.has_decimal_commas:
            with contextlib.suppress(ValueError):
                return np.array(cells, np.float64)[:, None]
        self._table.note_decimal_mark(cells)
        lists = [self._read(row, column, cell) for row, cell in enumerate(cells)]
        numbers = np.full((len(cells), len(next((found for found in lists if found), [0]))), np.nan)
        for row, found in enumerate(lists):
            if found and len(found) != numbers.shape[1]:
                raise self.fault(row, column, f"it has {len(found)} numbers, but others have {numbers.shape[1]}")
            numbers[row, : len(found)] = found
        return numbers

    def _read(self, row: int, column: str, cell: str) -> list[float]:
        try:
            if _LIST.match(cell):
                return [self._table.number(word) for word in re.findall(r"[^][(),;\s]+", cell)]
            return [number] if not math.isnan(number := self._table.number(cell)) else []
        except ValueError as error:
            raise self.fault(row, column, str(error)) from None

    def labels(self, column: str) -> list[str]:
        return [cell.strip() for cell in self._cells[column]]

    def fault(self, row: int, column: str, problem: str) -> ConfigError:
        return cell_fault(self._table.path, self._lines[row], column, problem)
