"""Writes files that are private, and that survive a kill or a full disk."""

import contextlib
import errno
import itertools
import json
import math
import os
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from tfdist.core.errors import ConfigError, TfdistError, one_line

PARTIAL = ".partial"


class WriteError(TfdistError):
    """A file could not be written."""


class FolderGone(WriteError):
    """A file could not be written because its folder does not exist."""


class Damaged(ConfigError):
    """The error for a stored file whose bytes have changed since it was written."""


@contextlib.contextmanager
def explaining(path: Path) -> Iterator[None]:
    """Turns an OSError inside the block into a `WriteError` that names `path` and says what to do."""
    try:
        yield
    except OSError as error:
        problem = f"cannot write {one_line(path)}: {error.strerror or error}."
        if isinstance(error, FileNotFoundError):
            raise FolderGone(f"{problem} Its folder has been deleted or moved, or never existed.") from error
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            advice = "What was saved before is whole; make room, and run the same command again."
        else:
            advice = "Check the path, its permissions and the disk, and run the same command again."
        raise WriteError(f"{problem} {advice}") from error


def open_private(path: Path, mode: str) -> IO[bytes]:
    """Opens a file in a binary mode. A new file is its owner's alone, unless its folder is shared with a group."""
    is_new = not path.exists()
    file = open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
    if is_new:
        _share_like_its_folder(path, 0o600)
    return file


def make_folder(path: Path) -> None:
    """Makes a folder, unless it exists. A new one is its owner's alone, unless its parent is shared with a group."""
    if not path.is_dir():
        path.mkdir(mode=0o700, exist_ok=True)
        _share_like_its_folder(path, 0o700)


def group_access(folder: Path) -> int:
    """Returns the group's permission bits of a folder if the folder is shared with its group, and otherwise 0.

    A folder is shared if it has the setgid bit, as a Kubernetes volume with an fsGroup has, or if its group has more
    permissions than other users. So modes 2775 and 750 are shared, but `mkdir`'s default of 755 is not.
    """
    mode = folder.stat().st_mode
    is_shared = mode & stat.S_ISGID or (mode >> 3) & ~mode & stat.S_IRWXO
    return mode & stat.S_IRWXG if is_shared else 0


def _share_like_its_folder(path: Path, owner_bits: int) -> None:
    with contextlib.suppress(OSError):  # some file systems have no modes, and the owner may not be in the group
        if group_bits := group_access(path.parent) & (owner_bits >> 3):
            folder = path.parent.stat()
            if path.stat().st_gid != folder.st_gid:
                os.chown(path, -1, folder.st_gid)
            path.chmod(owner_bits | group_bits | (folder.st_mode & stat.S_ISGID if path.is_dir() else 0))


def set_aside(path: Path, reason: str) -> Path:
    """Renames a file that is no longer used to `NAME.REASON`, or to `NAME.REASON-2` and so on, so that it is kept."""
    names = (f"{path.name}.{reason}" + f"-{number}" * (number > 1) for number in itertools.count(1))
    kept = next(other for name in names if not (other := path.with_name(name)).exists())
    with explaining(kept):
        return path.rename(kept)


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True, *, private: bool = True) -> Iterator[IO[bytes]]:
    """Opens a temporary file for writing, and atomically renames it to `path` if the `with` block succeeds.

    With `durable`, the file is synced to disk. With `private`, only its owner can read it, unless its folder is shared
    with a group. Otherwise its permissions follow the umask.
    """
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")  # agents' processes may share a cache
    try:
        with explaining(path):
            with open_private(partial, "wb") if private else partial.open("wb") as file:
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
    """Returns a value as standard JSON, in which NaN and infinity become null."""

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
    """Appends rows to a JSON Lines file. It first cuts the file to `keep_bytes`, its size at the resumed checkpoint."""

    def __init__(self, path: Path, keep_bytes: int) -> None:
        self._path = path
        with explaining(path):
            open_private(path, "ab").close()
            with path.open("r+b") as file:
                file.seek(max(min(keep_bytes, file.seek(0, os.SEEK_END)) - 1, 0))
                if file.tell() + 1 != keep_bytes or file.read(1) != b"\n":  # it is damaged: cut at the last whole row
                    file.seek(0)
                    keep_bytes = file.read(keep_bytes).rfind(b"\n") + 1
                file.truncate(keep_bytes)
        self.size = keep_bytes

    def append(self, row: Mapping[str, Any]) -> None:
        line = f"{strict_json(row)}\n".encode()
        with explaining(self._path), open_private(self._path, "ab") as file:
            if file.tell() > self.size:  # a full disk tore the last row
                file.truncate(self.size)
            self.size = min(self.size, file.tell())  # someone may have deleted the log, or emptied it
            file.write(line)
        self.size += len(line)


def iterate_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the rows of a JSON Lines file one at a time, and skips any row that is incomplete or damaged."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if isinstance(row, dict) and line.endswith(b"\n"):
                yield row
