"""Caps the files that tasks print into."""

from __future__ import annotations

import contextlib
import os
from typing import IO

MAX_LOG_BYTES = 4 * 2**20


def open_log(path: str, mode: str) -> IO[bytes]:
    """Opens a log. A new one can be read only by those who can read its folder, and never by everybody."""
    access = os.stat(os.path.dirname(path)).st_mode & 0o660
    return open(path, mode, opener=lambda name, flags: os.open(name, flags, access))


def rotate(path: str) -> None:
    """Moves the end of a log that is too long to `PATH.1`, and empties it.

    It is cut in place, because the task and its simulators keep it open. They append, so they follow the cut.
    """
    with contextlib.suppress(OSError):
        if os.path.getsize(path) > MAX_LOG_BYTES:
            with open(path, "r+b") as log:
                log.seek(-MAX_LOG_BYTES, os.SEEK_END)
                tail = log.read(2 * MAX_LOG_BYTES)
                log.truncate(0)
            with open_log(f"{path}.1", "wb") as older:
                older.write(tail[-MAX_LOG_BYTES:])
