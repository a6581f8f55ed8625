"""Reads logged decisions from tables: one file, all the files in a folder, or a table in memory."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from gymnasium.spaces import Discrete, Space

from tfdist.config.data import DataSettings, TableInMemory
from tfdist.core.cells import column_key
from tfdist.core.encoding import features_of, has_encoding
from tfdist.core.errors import ConfigError, one_line
from tfdist.core.sets import DEFAULT_MAX_ITEMS, SetRules
from tfdist.core.space_data import space_to_json
from tfdist.core.spaces import Spaces
from tfdist.offline import survey
from tfdist.offline.chunks import CHUNK_ROWS, TableChunk, TableReader
from tfdist.offline.columns import RowDecoder, Tally
from tfdist.offline.files import ending_of, find_files, partition_values, starts_with_json
from tfdist.offline.roles import Roles, advice_for_column, is_header
from tfdist.offline.rows import Rows, chunk_rows
from tfdist.offline.set_columns import infer_space_with_sets
from tfdist.offline.streams import link_streams
from tfdist.offline.tables import CsvTable, JsonTable, MemoryTable, ParquetTable, Table, TypedTable
from tfdist.offline.totals import TotalsFilter

_SURVEYED_CELLS = 2**20
_COLUMNS_PER_CHUNK = 256
_ROWS_TO_FIND_SETS = 64


class _Part:
    """One file or in-memory table of a dataset, with which of its columns hold the observation, action and so on."""

    def __init__(
        self, table: Table, constants: dict[str, str], settings: DataSettings, currencies: dict[str, str]
    ) -> None:
        self.table = table
        self.roles = Roles(table.name, [*table.columns, *constants], settings)
        self._constants = constants
        self._currencies = currencies

    def chunks(
        self, columns: Iterable[str], rows: int = CHUNK_ROWS, tally: Tally | None = None
    ) -> Iterator[TableChunk]:
        """Yields chunks of the given columns, plus the action and the reward, without a CSV file's summary rows."""
        roles = self.roles
        # The action and the reward are always read, so that every pass finds the same rows.
        actions = roles.find("action")[:1]
        rewards = (roles.find("reward") or roles.find("cost"))[:1]
        settings = roles.settings
        reader = TableReader(self.table, self._constants, [*columns, *actions, *rewards], settings, self._currencies)
        if not isinstance(self.table, CsvTable) or settings.as_release_0_2 or not reader.columns:
            yield from reader.chunks(rows)
            return
        without_totals = TotalsFilter(reader, (actions or reader.columns)[0], rewards[0] if rewards else None)
        yield from filter(len, map(without_totals, reader.chunks(rows)))
        if tally:
            tally.totals += without_totals.left_out


class TableDataset:
    """A `Dataset` of decisions in one or more tables."""

    def __init__(self, settings: DataSettings, elapsed: str | None = None) -> None:
        self._settings = settings
        self._elapsed = elapsed
        self.features: list[str] = []
        self._found: dict[str, list[str]] = {}
        self._skipped_files: list[Path] = []
        self._possible_times: list[str] | None = None
        currencies: dict[str, str] = {}
        if isinstance(settings.path, TableInMemory):
            self._parts = [_Part(MemoryTable(settings.path), {}, settings, currencies)]
        else:
            root = Path(settings.path).expanduser()
            files, self._skipped_files = find_files(root, settings.as_release_0_2)
            # Rotating a log leaves an empty file behind.
            files = [file for file in files if file.stat().st_size or ending_of(file) in ("parquet", "pq")] or files
            self._parts = [
                _Part(self._open(file), partition_values(file, root), settings, currencies) for file in files
            ]
        if not any(isinstance(part.table, CsvTable | JsonTable) for part in self._parts) and settings.encoding:
            raise ConfigError(f"data.encoding is for text files, and {one_line(settings.path)} has none; unset it")

    def _open(self, path: Path) -> Table:
        settings = self._settings
        ending = ending_of(path)
        if ending in ("parquet", "pq"):
            return ParquetTable(path)
        if ending in ("jsonl", "ndjson", "json") or (ending is None and starts_with_json(path, settings.encoding)):
            return JsonTable(path, settings.encoding)
        return CsvTable(path, settings.encoding, lambda cells: is_header(cells, settings), settings.as_release_0_2)

    def needs_renaming(self, role: str) -> bool:
        """Checks whether the dataset's first table needs the `data.columns` entry for `role`, such as "reward".

        A table that a live agent wrote never does, because its columns have the standard names.
        """
        first = self._parts[0]
        return not first.table.spaces and not first.roles.can_do_without_renaming(role)

    def has_columns_for(self, *roles: str) -> bool:
        """Checks whether the dataset's first table has a column for any of `roles`, such as "reward" and "cost"."""
        return any(map(self._parts[0].roles.find, roles))

    def count(self) -> int:
        return sum(len(chunk) for part in self._parts for chunk in part.chunks(()))

    def spaces(self, observation_space: Space | None, action_space: Space | None, sets: SetRules) -> Spaces:
        first = self._parts[0]
        masks = first.roles.find("action_mask")
        if first.table.spaces:
            own = Spaces.from_json(json.loads(first.table.spaces))
            observation_space = observation_space or own.observation.space
            action_space = action_space or own.action.space
        observation_space = observation_space or self._space_with_sets(sets)
        if sets.choose and observation_space and action_space is None:
            action_space = Discrete(sets.max_items or DEFAULT_MAX_ITEMS)
        if masks and action_space is None:
            chunk = next((chunk for part in self._parts for chunk in part.chunks(masks, 16)), None)
            action_space = Discrete(sum(chunk.numbers(column).shape[1] for column in masks) if chunk else 1)
        features = first.roles.require("observation") if observation_space is None else []
        actions = first.roles.require("action") if action_space is None else []
        surveys = self._survey(features, actions) if features or actions else []
        return Spaces(
            observation_space or survey.observation_space(surveys[: len(features)]),
            action_space or survey.action_space(surveys[len(features) :]),
            bool(masks),
            sets=sets,
        )

    def _space_with_sets(self, sets: SetRules) -> Space | None:
        """Infers the observation space from the first rows if they hold a set of items, and otherwise returns None."""
        first = self._parts[0]
        columns = first.roles.require("observation")
        chunk = next(first.chunks(columns, _ROWS_TO_FIND_SETS), None)
        return infer_space_with_sets(chunk, columns, sets) if chunk else None

    def _survey(self, features: Sequence[str], actions: Sequence[str]) -> list[survey.ColumnSurvey]:
        names = [*features, *actions]
        categories = set(map(column_key, self._settings.categories))
        for name in categories.difference(names):
            raise ConfigError(f"data.categories: {name} is no feature and no action; {advice_for_column(name, names)}")
        surveys = [survey.ColumnSurvey(name, name in categories, self._settings.day_first) for name in names]
        rows = self._rows_to_survey(names)
        for part in self._parts:
            part.roles.features = features
            own = part.roles.require("observation") if features else []
            own += part.roles.require("action") if actions else []
            if len(own) != len(names):
                raise ConfigError(
                    f"data: {part.table.name} has the columns {', '.join(own):.300}, but "
                    f"{self._parts[0].table.name} has {', '.join(names):.300}. List those that all the files share "
                    "in data.columns."
                )
            for chunk in part.chunks(own, rows):
                for one, column in zip(surveys, own, strict=True):
                    one.add(chunk, column)
        if surveys[0].is_empty:
            raise ConfigError(f"data: {one_line(self._settings.path)} holds no decision, only a header")
        return surveys

    def _rows_to_survey(self, names: Sequence[str]) -> int:
        """Returns how many rows to scan at a time to infer the spaces: fewer if a cell is large, as an image is."""
        first = next(self._parts[0].chunks(names, 16), None) if isinstance(self._parts[0].table, TypedTable) else None
        widest = max(1 if not first or first.is_text(name) else first.numbers(name).shape[1] for name in names)
        return min(max(_SURVEYED_CELLS // widest, 1), CHUNK_ROWS)

    def rows(self, spaces: Spaces, tally: Tally, needs_rewards: bool, is_scoring: bool) -> Iterator[Rows]:
        self._refuse_unused_categories(spaces)
        decoded = (
            pair for part in self._parts for pair in self._decode(part, spaces, tally, needs_rewards, is_scoring)
        )
        for has_next, pairs in itertools.groupby(decoded, lambda pair: pair[0]):
            chunks = (rows for _, rows in pairs)
            if has_next:
                yield from (rows[np.argsort(rows["stream"], kind="stable")] for rows in chunks)
            else:
                yield from link_streams(chunks)

    def _refuse_unused_categories(self, spaces: Spaces) -> None:
        """Raises ConfigError if `data.categories` names a column that `spaces` take as numbers or times."""
        others = [feature.name for feature in features_of(spaces.observation.space) if feature.kind != "text"]
        takes_only_numbers = not has_encoding(spaces.observation.space) and not has_encoding(spaces.action.space)
        for name in map(column_key, self._settings.categories):
            if takes_only_numbers or name in others:
                raise ConfigError(
                    f"data.categories: the policy's spaces are already fixed, and in them {name} is no category. "
                    "Unset it, or start a new run with no env, spaces or warm start."
                )

    def _decode(
        self, part: _Part, spaces: Spaces, tally: Tally, needs_rewards: bool, is_scoring: bool
    ) -> Iterator[tuple[bool, Rows]]:
        """Yields a table's transitions in chunks, each with a flag that says if the table has next observations."""
        part.roles.features = self.features
        decoder = RowDecoder(
            part.roles,
            spaces,
            tally,
            needs_rewards=needs_rewards,
            is_scoring=is_scoring,
            recorded=self._recorded_spaces(part.table, spaces),
            elapsed=self._elapsed,
        )
        self.features = self.features or decoder.found.get("observation", [])
        self._found = decoder.found | self._found
        columns = list(itertools.chain(*decoder.found.values()))
        size = chunk_rows(spaces)
        # Each column of a chunk costs some time, so a table with very many columns is decoded in longer chunks.
        length = size * max(len(columns) // _COLUMNS_PER_CHUNK, 1)
        for chunk in part.chunks(columns, length, tally):
            rows = decoder.read(chunk)
            if self._possible_times is None:
                self._possible_times = _possible_times(chunk, decoder.found.get("observation", []), spaces)
            yield from ((decoder.has_next, rows[start : start + size]) for start in range(0, len(rows), size))

    @staticmethod
    def _recorded_spaces(table: Table, spaces: Spaces) -> Spaces | None:
        """Returns the spaces of the live agent that wrote the table, or None if no agent wrote it.

        Raises ConfigError if its encoding differs from that of `spaces`.
        """
        if not table.spaces:
            return None
        own = Spaces.from_json(json.loads(table.spaces))
        if (chosen := own.observation.chosen_set) and not spaces.observation.chosen_set:
            raise ConfigError(f"data: each action in {table.name} is an item of {chosen.whole.name}; set `choose` too")
        for theirs, ours in ((own.observation, spaces.observation), (own.action, spaces.action)):
            is_encoded = has_encoding(theirs.space) or has_encoding(ours.space)
            if is_encoded and space_to_json(theirs.space) != space_to_json(ours.space):
                raise ConfigError(
                    f"data: {table.name} was recorded with another encoding of text, times and names than this "
                    "policy's. Use a policy that started from the same run as the agent, or learned from the record."
                )
        return own

    def describe(self) -> list[str]:
        files = [part.table.name for part in self._parts]
        lines = [f"Read: {files[0]}" if len(files) == 1 else f"Read: {len(files):,} files, {files[0]} to {files[-1]}"]
        if self._skipped_files:
            lines.append(f"Files left out: {_listed([file.name for file in self._skipped_files])}")
        roles = [role if names == [role] else f"{role} from {_listed(names)}" for role, names in self._found.items()]
        lines.append(f"Columns used: {'; '.join(roles)}")
        used = set(itertools.chain(*self._found.values()))
        columns = dict.fromkeys(column for part in self._parts for column in part.roles.columns)
        if left_out := [column or "(no name)" for column in columns if column not in used]:
            lines.append(f"Columns left out: {_listed(left_out)}")
        if self._possible_times:
            lines.append(
                f"Read as numbers, but could be times: {_listed(self._possible_times)}. For the policy to see hours, "
                'weekdays and seasons, write them as 2024-12-31 23:59:00, as pandas does with date_format="iso".'
            )
        return lines


def _possible_times(chunk: TableChunk, columns: Sequence[str], spaces: Spaces) -> list[str]:
    """Returns the observation columns that are read as plain numbers, although their values could be timestamps."""
    if spaces.observation.sets:
        return []
    others = {feature.name for feature in features_of(spaces.observation.space) if feature.kind != "number"}
    numbers = ((column, chunk.plain_numbers(column)) for column in columns if column not in others)
    return [column for column, plain in numbers if plain is not None and survey.could_be_times(column, plain)]


def _listed(names: Sequence[str], most: int = 20) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
