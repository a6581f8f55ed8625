"""Reads CSV, JSON Lines, Parquet, pandas and Arrow tables with DuckDB, as batches of named columns."""

from __future__ import annotations

import contextlib
import csv
import itertools
import json
import math
import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import IO, Any

import duckdb
import pyarrow
import pyarrow.compute as compute

from tfdist.config.data import TableInMemory
from tfdist.core.cells import column_key, is_number
from tfdist.core.errors import ConfigError, one_line
from tfdist.core.formats import RECORD_FORMAT, check_format
from tfdist.offline.files import open_text
from tfdist.offline.seal import FORMAT_KEY, SPACES_KEY, has_broken_seal

_PIECE_CHARACTERS = 2**22
"""About how many characters of a text file DuckDB is given at a time, since it keeps all that it reads in memory."""
_COLUMNS_PER_PIECE = 400
"""For every this many columns of a CSV file, more text is parsed at a time, since each parse has a cost per column."""
_SEPARATORS = ",;\t| "
_MOST_TITLE_ROWS = 50
_MOST_LINES_IN_A_CELL = 10_000
_MOST_SPARE_CELLS = 32
_MOST_CHARACTERS_OF_AN_OBJECT = 2**26
_ONE_OBJECT_A_ROW = 'write one object for each decision, as pandas does with to_json(orient="records", lines=True)'
_NUMBER_TYPE = re.compile(r"(BOOLEAN|FLOAT|DOUBLE|U?(TINYINT|SMALLINT|INTEGER|BIGINT))(\[\d*\])*")


@cache
def _database() -> duckdb.DuckDBPyConnection:
    """Returns the process's in-memory DuckDB database. It loads no extension, and so cannot reach the network."""
    settings: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "enable_external_file_cache": False,
        "temp_directory": "",
        "threads": 1,
    }
    database = duckdb.connect(config=settings)
    database.execute("SET GLOBAL TimeZone = 'UTC'")
    return database


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _descriptor_path(file: IO[Any]) -> str:
    """Returns an open file's /dev/fd path as SQL. DuckDB could mistake the real name for a glob pattern or a URL."""
    return f"'/dev/fd/{file.fileno()}'"


class Table(ABC):
    """The base class for reading one data file, or one table in memory, as batches of named columns."""

    columns: list[str]
    """The names of the table's columns, in lower case and with underscores for spaces, dots and hyphens."""
    spaces: str | None = None
    """The observation and action spaces as JSON, if a live agent wrote the file, and otherwise None."""
    first_row = 1
    """The row number that error messages give to the first row of data, which in a CSV file follows the header."""

    def __init__(self, name: object) -> None:
        self.name = one_line(name)

    @abstractmethod
    def batches(self, positions: Sequence[int], rows: int) -> Iterator[Any]:
        """Yields the columns at `positions` as Arrow tables or record batches, if possible of `rows` rows each."""

    def usual_decimal_mark(self, number: str) -> str | None:
        """Returns the decimal mark to assume for a number such as 1.250, or None if the format leaves it open."""
        return "." if "." in number else None

    def fault(self, row: int, column: str, problem: str) -> ConfigError:
        return ConfigError(f"data: {self.name}, row {row:,}, column {column}: {problem}")


class CsvTable(Table):
    """Reads a CSV file, or one with another separator such as a tab. Every cell is read as text."""

    def __init__(
        self, path: Path, encoding: str | None, is_header: Callable[[Sequence[str]], bool], as_release_0_2: bool
    ) -> None:
        """Finds the file's separator and its header row.

        The header is the first row whose cells `is_header` accepts, or else the first row that looks like column names.
        """
        super().__init__(path)
        self._path = path
        self._encoding = encoding
        self._as_release_0_2 = as_release_0_2
        with open_text(path, encoding) as file:
            filled = ((number, line) for number, line in enumerate(file, 1) if line.strip())
            lines = dict(itertools.islice(filled, _MOST_TITLE_ROWS))
        for separator, number in itertools.product(_SEPARATORS, lines):
            cells = self._cells(lines[number], separator)
            if len(cells) > 1 and is_header(list(map(column_key, cells))):
                break
        else:
            separator, number = self._find_row_of_names(lines)
        self._separator = separator
        self.first_row = number + 1
        self.columns = list(map(column_key, self._cells(lines[number], separator)))

    def _cells(self, line: str, separator: str) -> list[str]:
        names = line if self._as_release_0_2 else re.sub(r"^#\s*", "", line)  # NumPy writes a # before the header
        try:
            return next(csv.reader([names], delimiter=separator, skipinitialspace=True), [])
        except csv.Error:
            return []

    def _find_row_of_names(self, lines: Mapping[int, str]) -> tuple[str, int]:
        """Guesses the header: the first line with no numeric cell and as many cells as the line after it.

        It returns that line's separator and line number.
        """
        first = next(iter(lines.values()), "").strip()
        if not first:
            raise ConfigError(f"data: {self.name} is empty; save it again, or move it away")
        if "\0" in first or "\ufffd" in first:
            is_utf16 = first[1:20:2].strip("\0") == ""
            raise ConfigError(
                f"data: {self.name} is not text in {self._encoding or 'UTF-8'}. Save it as CSV, or name its encoding, "
                f"as in data.encoding={'utf-16-le' if is_utf16 else 'cp1252'}."
            )
        for (number, line), following in zip(lines.items(), [*list(lines.values())[1:], ""], strict=True):
            separator = max(_SEPARATORS.strip(" "), key=line.count) if re.search(r"[,;\t|]", line) else " "
            cells = self._cells(line, separator)
            is_as_wide = not following or len(cells) == len(self._cells(following, separator))
            if is_as_wide and sum(map(bool, cells)) > 1 and not any(map(is_number, cells)):
                return separator, number
        raise ConfigError(
            f"data: {self.name} has no header row; it begins {first!r:.300}. Add a first row that names the columns, "
            "such as observation_0,observation_1,action,reward."
        )

    def usual_decimal_mark(self, number: str) -> str | None:
        if self._as_release_0_2 and "." in number:
            return "."
        mark = {",": ".", " ": ".", ";": ","}.get(self._separator)
        return mark if mark and mark in number else None

    def batches(self, positions: Sequence[int], rows: int) -> Iterator[Any]:
        """Yields the chosen columns as Arrow tables of text, empty lines included. An absent cell is null."""
        row = self.first_row
        with open_text(self._path, self._encoding) as file:
            for _ in range(self.first_row - 1):
                file.readline()
            while lines := file.readlines(_PIECE_CHARACTERS * math.ceil(len(self.columns) / _COLUMNS_PER_PIECE)):
                quotes = "".join(lines).count('"')
                for _ in range(_MOST_LINES_IN_A_CELL):
                    if quotes % 2 == 0 or not (line := file.readline()):
                        break
                    lines.append(line)
                    quotes += line.count('"')
                piece = self._parse(lines, positions, row, has_quotes=quotes > 0)
                row += len(piece)
                yield piece

    def _parse(self, lines: Sequence[str], positions: Sequence[int], row: int, has_quotes: bool) -> Any:
        width = len(self.columns)
        separator = self._separator
        counts = {line.count(separator) + 1 for line in lines if line != "\n"}
        quote = '"' if has_quotes and self._needs_quotes(lines) else ""
        names = [f"c{i}" for i in range(min(max([width, *counts]), width + _MOST_SPARE_CELLS))]
        cells = [names[position] for position in positions]
        if has_quotes:
            unquoted = """CASE WHEN trim({0}) LIKE '"%"' THEN replace(trim({0})[2:-2], '""', '"') ELSE {0} END"""
            cells = list(map(unquoted.format, cells))
        # DuckDB leaves out empty lines, and says nothing of a quote that is still open at the end.
        text = "".join([f"{separator}\n" if line == "\n" else line for line in lines]).removesuffix("\n") + "\n\2\n"
        with _in_a_file(text) as path, _database().cursor() as cursor:
            try:
                piece = cursor.sql(
                    f"SELECT {', '.join(cells)}, trim(concat({', '.join([_literal(''), *names[width:]])})) AS spare, "
                    f"c0 = chr(2) AS is_end FROM read_csv({path}, columns={dict.fromkeys(names, 'VARCHAR')}, "
                    f"delim={_literal(separator)}, quote='{quote}', escape='{quote}', new_line='\\n', nullstr=chr(1), "
                    "auto_detect=false, header=false, null_padding=true, parallel=false, "
                    f"max_line_size={4 * len(text) + 16}, buffer_size={4 * len(text) + 16})"
                ).to_arrow_table()
            except duckdb.Error as error:
                line = re.search(r"Line: (\d+)", str(error))
                raise self._malformed(row + int(line[1]) - 1 if line else row, "Number of Col" in str(error)) from None
        if (too_long := compute.index(compute.not_equal(piece["spare"], ""), True).as_py()) >= 0:
            raise self._malformed(row + too_long, has_spare_cells=True)
        if not (len(piece) and piece["is_end"][-1].as_py()):
            raise self._malformed(row + max(len(piece) - 1, 0), has_spare_cells=False)
        return piece.select(range(len(positions))).slice(0, len(piece) - 1)

    def _needs_quotes(self, lines: Sequence[str]) -> bool:
        """Checks whether quotes protect separators or line ends. They do not if each line is a whole row without them.

        Where a line has a lone quote, only the lines with quotes are judged. Otherwise any ragged row would let two
        lone quotes swallow the rows between them.
        """
        if any(line.count('"') % 2 for line in lines):
            lines = [line for line in lines if '"' in line]
        return any(line.count(self._separator) + 1 != len(self.columns) for line in lines if line != "\n")

    def _malformed(self, row: int, has_spare_cells: bool) -> ConfigError:
        problem = (
            f"it has more cells than the header's {len(self.columns)}; put quotes round a cell with {self._separator!r}"
            if has_spare_cells
            else "a quote opens a cell that it does not close; delete it, or double it and put quotes round the cell"
        )
        return ConfigError(f"data: {self.name}, row {row:,}: {problem}")


@contextlib.contextmanager
def _in_a_file(text: str) -> Iterator[str]:
    """Writes text to a temporary file, and yields the file's path as an SQL string for DuckDB to read."""
    with tempfile.TemporaryFile() as file:
        file.write(text.encode(errors="replace"))
        file.seek(0)
        yield _descriptor_path(file)


class JsonTable(Table):
    """Reads a file with a JSON object on each line, or one list of objects, as a table. Every value is read as text."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        super().__init__(path)
        self._path = path
        self._encoding = encoding
        if self._is_one_object_of_many_rows():
            raise ConfigError(f"data: {self.name} holds a whole table in one JSON object; {_ONE_OBJECT_A_ROW}")
        paths: dict[tuple[str, ...], None] = {}
        for piece in self._query("json_group_structure(json)"):
            structure = json.loads(piece[0][0].as_py() or "{}")
            if not isinstance(structure, dict):
                raise ConfigError(f"data: {self.name} holds JSON that is not an object; {_ONE_OBJECT_A_ROW}")
            paths.update(dict.fromkeys(_leaf_paths(structure)))
        if not paths:
            raise ConfigError(f"data: {self.name} is empty; save it again, or move it away")
        parents = {keys[:length] for keys in paths for length in range(1, len(keys))}
        self._paths = [keys for keys in paths if keys not in parents]
        self.columns = [column_key("_".join(keys)) for keys in self._paths]

    def _is_one_object_of_many_rows(self) -> bool:
        """Checks whether the file is a single object with an entry for each column or row, or with a list of rows."""
        with open_text(self._path, self._encoding) as file:
            text = file.readline(_MOST_CHARACTERS_OF_AN_OBJECT)
            text += file.read(_MOST_CHARACTERS_OF_AN_OBJECT if text.strip() == "{" else 100)
        try:
            whole = json.loads(text)
        except (ValueError, RecursionError):
            return False
        if not isinstance(whole, dict) or not all(isinstance(part, dict | list) for part in whole.values()):
            return False
        shapes = {frozenset(part) if isinstance(part, dict) else len(part) for part in whole.values()}
        return len(shapes) == 1 or isinstance(whole.get("data"), list)

    def batches(self, positions: Sequence[int], rows: int) -> Iterator[Any]:
        escaped = ([key.replace("~", "~0").replace("/", "~1") for key in self._paths[at]] for at in positions)
        pointers = ", ".join(_literal("/" + "/".join(keys)) for keys in escaped)
        for piece in self._query(f"json_extract_string(json, [{pointers}])"):
            cells = [compute.list_element(piece[0], index) for index in range(len(positions))]
            yield pyarrow.table(cells, names=list(map(str, positions)))

    def _query(self, selection: str) -> Iterator[Any]:
        first_line = 1
        with open_text(self._path, self._encoding) as file:
            while text := "".join(file.readlines(_PIECE_CHARACTERS)):
                if is_list := text.lstrip().startswith("["):
                    text += file.read()
                with _in_a_file(text) as path, _database().cursor() as cursor:
                    source = f"read_json_objects({path}, format='{'array' if is_list else 'unstructured'}')"
                    try:
                        piece = cursor.sql(f"SELECT {selection} FROM {source}").to_arrow_table()
                    except duckdb.Error as error:
                        found = re.search(r"(?:line|value) (\d+): ([^.]*)", str(error))
                        place = f"about row {first_line + int(found[1]) - 2:,}: {found[2]}" if found else str(error)
                        raise ConfigError(
                            f"data: {self.name} is not valid JSON ({place:.200}); mend it, and {_ONE_OBJECT_A_ROW}"
                        ) from None
                first_line += text.count("\n")
                yield piece


def _leaf_paths(structure: Mapping[str, Any]) -> Iterator[tuple[str, ...]]:
    for key, part in structure.items():
        yield from ((key, *rest) for rest in _leaf_paths(part)) if isinstance(part, dict) else [(key,)]


class TypedTable(Table):
    """Reads a table with typed columns, such as Parquet. Numbers and lists of them are kept; the rest becomes text."""

    def __init__(self, name: object) -> None:
        super().__init__(name)
        with self._opened() as (cursor, source):
            relation = cursor.sql(f"FROM {source}")
            named = zip(relation.columns, relation.types, strict=True)
            found = [column for name, kind in named for column in _typed_columns(name, _identifier(name), kind)]
        self.columns = [column_key(name) for name, _ in found]
        self._selections = [selection for _, selection in found]

    @abstractmethod
    def _opened(self) -> contextlib.AbstractContextManager[tuple[Any, str]]:
        """Opens the table, as a context that gives a DuckDB cursor and the SQL expression to select from."""

    def batches(self, positions: Sequence[int], rows: int) -> Iterator[Any]:
        selection = ", ".join(f"{self._selections[position]} AS c{position}" for position in positions)
        with self._opened() as (cursor, source):
            yield from cursor.sql(f"SELECT {selection} FROM {source}").to_arrow_reader(rows)


def _typed_columns(name: str, selection: str, kind: Any) -> Iterator[tuple[str, str]]:
    """Yields a column's name and the SQL that selects it as numbers or text, or such a pair for each struct field."""
    if kind.id == "struct":
        for field, field_kind in kind.children:
            yield from _typed_columns(f"{name}_{field}", f"{selection}[{_literal(field)}]", field_kind)
    elif _NUMBER_TYPE.fullmatch(str(kind)):
        yield name, selection
    elif kind.id in ("list", "array") and str(kind).startswith(("STRUCT", "MAP")):
        yield name, f"to_json({selection})::VARCHAR"
    elif kind.id == "interval":
        yield name, f"epoch({selection})"
    else:
        yield name, f"{selection}::{'DOUBLE' if kind.id == 'decimal' and not str(kind).endswith(',0)') else 'VARCHAR'}"


class ParquetTable(TypedTable):
    """Reads a Parquet file as a table, such as one of the files in which a live agent logs its decisions."""

    def __init__(self, path: Path) -> None:
        self._path = path
        if has_broken_seal(path):
            raise self._damaged("its checksum does not match")
        super().__init__(path)
        with self._opened() as (cursor, source):
            query = source.replace("read_parquet", "SELECT key, value FROM parquet_kv_metadata")
            metadata = dict(cursor.sql(query).fetchall())
        version = metadata.get(FORMAT_KEY, b"0")
        check_format(int(version) if version.isdigit() else version, path, RECORD_FORMAT)
        self.spaces = metadata.get(SPACES_KEY, b"").decode() or None

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[Any, str]]:
        with self._path.open("rb") as file, _database().cursor() as cursor:
            try:
                yield cursor, f"read_parquet({_descriptor_path(file)})"
            except (duckdb.Error, pyarrow.ArrowException, OSError, UnicodeError) as error:
                raise self._damaged(re.sub(r" ?['\"]/dev/fd/\d+['\"]", "", str(error))) from None

    def _damaged(self, reason: str) -> ConfigError:
        return ConfigError(
            f"data: {one_line(self._path)} is not a whole Parquet file ({reason:.200}); restore it, or move it away"
        )


class MemoryTable(TypedTable):
    """Reads a pandas or Arrow table that is in memory. The named levels of a pandas index count as columns."""

    def __init__(self, given: TableInMemory) -> None:
        self._table = given.table
        if levels := [name for name in getattr(getattr(given.table, "index", None), "names", ()) if name]:
            self._table = given.table.reset_index([name for name in levels if name not in given.table.columns])
        super().__init__(given)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[Any, str]]:
        with _database().cursor() as cursor:
            try:
                cursor.register("given", self._table)
                yield cursor, "given"
            except (duckdb.Error, pyarrow.ArrowException) as error:
                raise ConfigError(f"data: {self.name} cannot be read ({error!s:.200}); save it as Parquet") from None
