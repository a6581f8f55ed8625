"""Finds the files of a log, puts them in order, and opens them as text."""

from __future__ import annotations

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

import pyarrow

from tfdist.core.cells import column_key
from tfdist.core.errors import ConfigError, one_line

_TABLE_NAME = re.compile(
    r"(?P<stem>.*)\.(?P<ending>csv|tsv|jsonl|ndjson|json|parquet|pq)(?P<rotation>[._-]\d[\d_T-]*)?(\.(gz|bz2|xz|zip|zst))?",
    re.IGNORECASE | re.DOTALL,
)
_ENDINGS_OF_RELEASE_0_2 = (".parquet", ".pq", ".csv", ".tsv")
_VERSIONED_TABLES = {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata/*.metadata.json": "Iceberg"}
_MOST_ROTATIONS = 1000


def find_files(path: Path, as_release_0_2: bool = False) -> tuple[list[Path], list[Path]]:
    """Returns the table files at or under a path, oldest first by name, and a list of the other files there."""
    if not path.exists():
        problem = "is an address, and tfdist reads only local files" if ":/" in str(path) else "does not exist"
        raise ConfigError(
            f"data: {one_line(path)} {problem}; name a record, a CSV, JSON Lines or Parquet file, a folder of "
            "those, or minari:ID"
        )
    if path.is_file():
        return [path], []
    if not path.is_dir():
        raise ConfigError(f"data: {one_line(path)} is read more than once, so it cannot be a pipe; save it as a file")
    # Names that begin with a dot or an underscore are other tools' own files.
    files = [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file() and not any(part.startswith((".", "_")) for part in file.relative_to(path).parts)
    ]
    if as_release_0_2:
        tables = [file for file in files if file.suffix.lower() in _ENDINGS_OF_RELEASE_0_2]
    else:
        _refuse_versioned_table(path)
        tables = [file for file in files if ending_of(file)]
        # Beside tables of another format, a .json file is their description.
        tables = sorted([file for file in tables if ending_of(file) != "json"] or tables, key=_age)
    if not tables:
        raise ConfigError(
            f"data: {one_line(path)} holds no CSV, JSON Lines or Parquet file; a record has one after a reward"
        )
    return tables, sorted(set(files) - set(tables))


def _refuse_versioned_table(folder: Path) -> None:
    for pattern, kind in _VERSIONED_TABLES.items():
        if marker := next(folder.rglob(pattern), None):
            raise ConfigError(
                f"data: {one_line(marker)} marks a {kind} table, whose files also hold rows that were deleted or "
                "replaced. Export the table as Parquet, or in Python pass it as an Arrow table."
            )


def ending_of(path: Path) -> str | None:
    """Returns the format in a file's name, such as "csv" for log.csv.2.gz."""
    found = _TABLE_NAME.fullmatch(path.name)
    return found["ending"].lower() if found else None


def _age(path: Path) -> tuple[Any, ...]:
    """Returns a sort key under which day2 precedes day10, and log.csv.2 precedes log.csv.1 and then log.csv."""
    found = _TABLE_NAME.fullmatch(path.name)
    assert found
    rotation = (found["rotation"] or "")[1:]
    count = int(rotation) if rotation.isdigit() and int(rotation) < _MOST_ROTATIONS else 0
    return [*map(_natural, path.parent.parts), _natural(found["stem"])], not rotation, -count, _natural(rotation)


def _natural(name: str) -> list[str | int]:
    return [int(part) if position % 2 else part.lower() for position, part in enumerate(re.split(r"(\d+)", name))]


def partition_values(file: Path, root: Path) -> dict[str, str]:
    """Returns the columns that Hive-style folders such as `day=3/` give to every row of a file."""
    pairs = (part.split("=", 1) for part in file.relative_to(root).parts[:-1] if "=" in part)
    return {column_key(unquote(key)): unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "") for key, value in pairs}


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """Opens a file that may be compressed. Bytes that do not fit the encoding become U+FFFD."""
    try:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(_open_bytes(path, stack))
            is_utf16 = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            yield io.TextIOWrapper(file, encoding or ("utf-16" if is_utf16 else "utf-8-sig"), "replace")
    except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        raise ConfigError(f"data: {one_line(path)} cannot be unpacked ({error}); restore it, or move it away") from None
    except UnicodeError as error:
        raise ConfigError(f"data: {one_line(path)} is not in {encoding} ({error}); correct data.encoding") from None


def starts_with_json(path: Path, encoding: str | None) -> bool:
    with open_text(path, encoding) as file:
        return file.read(100).lstrip().startswith("{")


def _open_bytes(path: Path, stack: contextlib.ExitStack) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".zst":
        return io.BufferedReader(pyarrow.input_stream(path, compression="zstd"))
    if suffix == ".zip":
        archive = stack.enter_context(zipfile.ZipFile(path))
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if len(names) != 1:
            raise ConfigError(f"data: {one_line(path)} holds {len(names)} files; unpack it, and name the folder")
        return archive.open(names[0])
    openers: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
    return openers.get(suffix, open)(path, "rb")
