"""Decisions from tables: one file, or all those in a folder."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Space

from tfdist.config.data import DataSettings
from tfdist.core.errors import ConfigError
from tfdist.core.spaces import Spaces
from tfdist.offline.columns import Columns, find_columns, read_numbers, refuse, require_columns
from tfdist.offline.csv_table import CsvTable
from tfdist.offline.parquet_table import ParquetTable
from tfdist.offline.rows import Rows, chunk_rows, row_type
from tfdist.offline.streams import StreamLinker
from tfdist.offline.tables import Table, column_key

_PARQUET_ENDINGS, _CSV_ENDINGS = (".parquet", ".pq"), (".csv", ".tsv")
_MOST_GUESSED_CHOICES = 1000


class TableDataset:
    def __init__(self, settings: DataSettings) -> None:
        self._renames, path = settings.columns, Path(settings.path).expanduser()
        self._paths = _tables_under(path) if path.is_dir() else [path]
        if not path.exists():
            raise ConfigError(f"data: {path} does not exist; name a record, a Parquet or CSV file, or minari:ID")
        if not self._paths:
            raise ConfigError(f"data: {path} holds no Parquet or CSV file; a record has one once a reward has come")
        if not path.is_dir() and not path.is_file():
            raise ConfigError(f"data: {path} is read more than once, so it cannot be a pipe; save it as a file")
        self._first = self._open(self._paths[0])

    def _open(self, path: Path) -> Table:
        if path.suffix.lower() in _PARQUET_ENDINGS:
            return ParquetTable(path)
        renamed = {name: column_key(theirs[0]) for name, theirs in self._renames.items() if theirs}
        action, observation = (
            next((theirs for name, theirs in renamed.items() if name.startswith(stem)), stem)
            for stem in ("action", "observation")
        )

        def is_header(cells: Sequence[str]) -> bool:
            """Any two will do, so that a later error can name the one that is missing."""
            stems = {action, observation, renamed.get("reward", "reward")}
            return sum(any(cell.startswith(stem) for cell in cells) for stem in stems) >= 2

        return CsvTable(path, is_header, f"the columns {observation} and {action}")

    def spaces(self, observation_space: Space | None, action_space: Space | None) -> Spaces:
        """Those that are not given are a record's own, or are told from the cells."""
        masked = bool(find_columns(self._first, self._renames, "action_mask"))
        if self._first.spaces:
            own = Spaces.from_json(json.loads(self._first.spaces))
            return Spaces(observation_space or own.observation.space, action_space or own.action.space, masked)
        observations = observation_space or Box(-np.inf, np.inf, (self._width("observation"),))
        return Spaces(observations, action_space or self._guess_actions(masked), masked)

    def count(self) -> int:
        return sum(len(chunk) for table in map(self._open, self._paths) for chunk in table.chunks((), 8192))

    def has_renamed_columns(self) -> bool:
        return all(find_columns(self._first, self._renames, name) for name in self._renames)

    def _width(self, name: str) -> int:
        columns = require_columns(self._first, self._renames, name)
        for chunk in self._first.chunks(columns, 16):
            return read_numbers(chunk, columns).shape[1]
        raise ConfigError(f"data: {self._first.path} has no rows")

    def _guess_actions(self, masked: bool) -> Space:
        if masked:
            return Discrete(self._width("action_mask"))
        low, high, are_whole = np.full(self._width("action"), np.inf), -np.inf, True
        for table in map(self._open, self._paths):
            columns = require_columns(table, self._renames, "action")
            for chunk in table.chunks(columns, 8192):
                actions = read_numbers(chunk, columns)
                refuse(chunk, columns, actions, ~np.isfinite(actions), "a finite number")
                if actions.shape[1] != len(low):
                    raise chunk.fault(0, columns[0], f"it has {actions.shape[1]} numbers, but others have {len(low)}")
                low, high = np.minimum(low, actions.min(0)), np.maximum(high, actions.max(0))
                are_whole &= bool((actions == actions.round()).all())
        if not are_whole:
            return Box(low.astype(np.float32), np.asarray(high, np.float32))
        counts = (high - low + 1).astype(np.int64)
        if counts.max() > _MOST_GUESSED_CHOICES:
            raise ConfigError("data: its actions could be choices or amounts; say which, with action_space")
        return Discrete(counts[0], start=int(low[0])) if len(low) == 1 else MultiDiscrete(counts, start=low.astype(int))

    def rows(self, spaces: Spaces, needs_rewards: bool, warn: Callable[[str], None]) -> Iterator[Rows]:
        linker = StreamLinker(row_type(spaces))
        for table in map(self._open, self._paths):
            columns = Columns(table, self._renames, spaces, needs_rewards)
            for rows in map(columns.read, table.chunks(columns.used, chunk_rows(spaces))):
                yield rows[np.argsort(rows["stream"], kind="stable")] if columns.has_next else linker.add(rows)
        yield linker.end()
        if linker.ended_early:
            warn(
                f"data: so many streams were open at once that {linker.ended_early:,} were truncated. Mark each "
                "one's last row as terminated, or sort the table by stream."
            )


def _tables_under(folder: Path) -> list[Path]:
    """Names that begin with a dot or an underscore are those of other tools' own files."""
    paths = (path for path in sorted(folder.rglob("*")) if path.suffix.lower() in _PARQUET_ENDINGS + _CSV_ENDINGS)
    return [
        path
        for path in paths
        if path.is_file() and not any(part.startswith((".", "_")) for part in path.relative_to(folder).parts)
    ]
