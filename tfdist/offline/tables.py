"""What a CSV file and a Parquet file both give: chunks of named columns, whose cells can be pointed at."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from tfdist.core.errors import ConfigError


class Chunk(Protocol):
    def __len__(self) -> int: ...

    def numbers(self, column: str) -> np.ndarray:
        """`[rows, numbers in a cell]`. An empty cell is NaN, and true is 1."""

    def labels(self, column: str) -> list[str]:
        """An empty cell is empty text."""

    def fault(self, row: int, column: str, problem: str) -> ConfigError: ...


class Table(Protocol):
    path: Path
    columns: Sequence[str]
    """As `column_key` spells them."""
    spaces: str | None
    """As JSON, if the file says which it is for."""

    def chunks(self, columns: Collection[str], rows: int) -> Iterator[Chunk]: ...


def column_key(name: str) -> str:
    """A column's name, without the letter case and the spacing that people vary."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def cell_fault(path: Path, row: int, column: str, problem: str) -> ConfigError:
    return ConfigError(f"data: {path}, row {row:,}, column {column}: {problem}")


def refuse_repeats(path: Path, columns: Sequence[str], wanted: Collection[str]) -> None:
    for name in wanted:
        if columns.count(name) > 1:
            raise ConfigError(f"data: {path} has {columns.count(name)} columns named {name}; rename all but one")
