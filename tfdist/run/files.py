"""Writing that survives a kill or a full disk."""

from __future__ import annotations

import contextlib
import errno
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from tfdist.errors import TfdistError

PARTIAL = ".partial"


class WriteError(TfdistError):
    """A file could not be written."""


@contextlib.contextmanager
def explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, FileNotFoundError):
            advice = "Its folder has been deleted or moved, or never existed."
        elif error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            advice = "What was saved before is whole; make room, and run the same command again."
        else:
            advice = "Check the path, its permissions and the disk, and run the same command again."
        raise WriteError(f"cannot write {path}: {error.strerror or error}. {advice}") from error


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")  # agents' processes may share a cache
    try:
        with explaining(path):
            with partial.open("wb") as file:
                yield file
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            partial.replace(path)
        if durable:
            _sync_folder(path.parent)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # not every system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def strict_json(value: Any, indent: int | None = None) -> str:
    """NaN and infinity become null, since JSON has neither."""

    def clean(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {key: clean(part) for key, part in item.items()}
        if isinstance(item, list | tuple):
            return [clean(part) for part in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(clean(value), indent=indent, allow_nan=False)


def write_json(path: Path, value: Any, durable: bool = True) -> None:
    with replacing(path, durable) as file:
        file.write(f"{strict_json(value, indent=2)}\n".encode())


class JsonLines:
    """A log of rows that a resume winds back to where its checkpoint was."""

    def __init__(self, path: Path, keep_bytes: int) -> None:
        self._path = path
        with explaining(path):
            path.touch()
            with path.open("r+b") as file:
                file.seek(max(min(keep_bytes, file.seek(0, os.SEEK_END)) - 1, 0))
                if file.tell() + 1 != keep_bytes or file.read(1) != b"\n":  # it is damaged: cut at the last whole row
                    file.seek(0)
                    keep_bytes = file.read(keep_bytes).rfind(b"\n") + 1
                file.truncate(keep_bytes)
        self.size = keep_bytes

    def append(self, row: Mapping[str, Any]) -> None:
        line = f"{strict_json(row)}\n".encode()
        with explaining(self._path), self._path.open("ab") as file:
            if file.tell() > self.size:  # a full disk tore the last row
                file.truncate(self.size)
            file.write(line)
        self.size += len(line)


def read_rows(path: Path) -> list[dict[str, Any]]:
    """The whole rows of a log that may still be growing. A torn row is skipped."""
    rows = []
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else []:
        with contextlib.suppress(ValueError):
            if isinstance(row := json.loads(line), dict):
                rows.append(row)
    return rows
