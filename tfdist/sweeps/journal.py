"""The file optuna.log, in which Optuna keeps a sweep's study."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfdist.store.files import explaining, open_private, replacing, set_aside

JOURNAL = "optuna.log"

Row = dict[str, Any]


class Journal:
    """A backend for Optuna's `JournalStorage`, which writes the same file as Optuna's own `JournalFileBackend`.

    It needs no lock of its own, since the sweep holds its directory's. It keeps the rows in memory, so it can write
    them all again if the file is deleted while the sweep is going.
    """

    def __init__(self, path: Path) -> None:
        """Reads the rows up to the first damaged one. It writes nothing until `save` is called."""
        self._path = path
        self.rows: list[Row] = []
        self.rows_read = 0
        """How many rows Optuna has taken. If it raises, the last of those was the cause."""
        self.is_damaged = False
        self._saved_bytes: int | None = None
        with explaining(path):
            lines = path.read_bytes().split(b"\n") if path.exists() else []
        for line in lines[:-1]:  # what follows the last newline was torn by a kill
            try:
                self.rows.append(dict(json.loads(line)))
            except (ValueError, TypeError):
                self.is_damaged = True
                break

    def read_logs(self, log_number_from: int) -> Iterator[Row]:
        for number in range(log_number_from, len(self.rows)):
            self.rows_read = number + 1
            yield self.rows[number]

    def append_logs(self, logs: list[Row]) -> None:
        added = _encoded(logs)
        self.rows += map(json.loads, added.splitlines())
        if self._saved_bytes is None:
            return
        with explaining(self._path), open_private(self._path, "ab") as file:
            if file.tell() >= self._saved_bytes:
                file.write(added)
                file.flush()
                os.fsync(file.fileno())
                self._saved_bytes = file.tell()
                return
        self.save()

    def save(self) -> None:
        """Writes all the rows, and from now on each new one. A damaged file is kept under another name."""
        if self.is_damaged and self._path.exists():
            set_aside(self._path, "damaged")
        self.is_damaged = False
        with replacing(self._path) as file:
            self._saved_bytes = file.write(_encoded(self.rows))


def _encoded(rows: list[Row]) -> bytes:
    return "".join(f"{json.dumps(row, separators=(',', ':'))}\n" for row in rows).encode()
