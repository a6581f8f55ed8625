"""An agent's record: a thread that writes its finished decisions as Parquet, and the others to a journal."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import filelock

from tfdist.core.errors import ConfigError, TfdistError
from tfdist.core.shutdown import holding_exit
from tfdist.core.spaces import Spaces
from tfdist.live.agent.journal import Journal
from tfdist.live.agent.open_decisions import OpenDecision, OpenDecisions
from tfdist.live.agent.problems import Problems
from tfdist.live.agent.record_files import RecordFiles
from tfdist.store.files import explaining, make_folder, open_private, set_aside

_WRITING_SECONDS = 0.5
"""The docs say that a kill loses up to about a second, which leaves the writing itself as long again."""
_LATE_SECONDS = 0.05
_WAY_SECONDS = 0.0001
_MOST_WRITERS = 1024
_DISK_FAULTS = ("disk is full", "disk I/O error", "unable to open")
"""How SQLite says that the disk is at fault, and not the file. Before Python 3.11, its errors have no code."""


class Record:
    """No fault of the disk or of the journal stops the service. Each is reported to `problems`."""

    def __init__(
        self,
        folder: Path,
        most_bytes: int | None,
        most_waiting_rows: int,
        spaces: Spaces,
        decisions: OpenDecisions,
        lock: threading.Lock,
        problems: Problems,
    ) -> None:
        """Puts back into `decisions` what an earlier process left. `lock` guards those."""
        self.unrecorded = 0
        """How many decisions were given up, because more than `most_waiting_rows` waited for the disk."""
        self._folder = folder
        self._most_waiting_rows = most_waiting_rows
        self._decisions = decisions
        self._lock = lock
        self._problems = problems
        self._files = RecordFiles(folder, spaces, most_bytes)
        self._writer = _MOST_WRITERS + os.getpid()  # unless it gets a journal's number
        self._journal_path: Path | None = None
        self._saved_packets = self._deleted_packets = 0
        self._disk_problem: str | None = None
        self._writing = threading.Lock()
        self._stopping = threading.Event()
        self._late_at = math.inf
        with contextlib.ExitStack() as stack:
            entries, first_id = self._open(spaces, stack)
            self._stack = stack.pop_all()
        self.sender: str = self._journal.name
        self._packed = sorted((entry for entry in entries if entry.packet), key=lambda entry: entry.packet)
        self._finished = [entry for entry in entries if (entry.is_transition or entry.is_gone) and not entry.has_row]
        waiting = [entry for entry in entries if not entry.is_gone]
        decisions.changed = set()
        decisions.on_finished.append(lambda entry: self._finished.append(entry))
        decisions.restore(waiting, first_id, self._journal.next_id, time.monotonic())
        self._thread = threading.Thread(target=self._run, name="tfdist-record", daemon=True)
        self._thread.start()

    def _open(self, spaces: Spaces, stack: contextlib.ExitStack) -> tuple[list[OpenDecision], int | None]:
        """Returns what the journal holds, and the first of its ids, or None if an earlier journal is out of reach."""
        try:
            self._folder.parent.mkdir(parents=True, exist_ok=True)
            make_folder(self._folder)
            path = self._claim_a_journal(stack)
            try:
                return self._open_journal(path, spaces, stack), self._journal.first_id
            except (sqlite3.Error, ValueError, KeyError, TypeError) as error:
                if isinstance(error, TfdistError) or any(fault in str(error) for fault in _DISK_FAULTS):
                    raise
                kept = set_aside(path, "damaged")
                self._problems.report(f"record: {kept} is damaged ({error}), so the decisions that waited are lost")
            return self._open_journal(path, spaces, stack), None
        except (OSError, sqlite3.Error) as error:
            if isinstance(error, OSError) and error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise ConfigError(
                    f"record: cannot write in {self._folder}: {error.strerror}; name another folder"
                ) from None
            self._problems.report(
                f"record: cannot write in {self._folder} ({error}). Rows are written once there is room, but until the "
                "next start, the decisions that wait are kept only in memory."
            )
        self._writer = _MOST_WRITERS + os.getpid()  # so that the journal's own newest file stays its newest
        return self._open_journal(None, spaces, stack), None

    def _claim_a_journal(self, stack: contextlib.ExitStack) -> Path:
        """Processes that share the folder take one each, and a process that replaces one finds its journal free."""
        for writer in range(_MOST_WRITERS):
            with contextlib.suppress(filelock.Timeout):
                lock = filelock.FileLock(self._folder / f".{writer}.lock", timeout=0, mode=0o600, thread_local=False)
                stack.enter_context(lock)
                self._writer = writer
                return self._folder / f".{writer}.sqlite"
        raise ConfigError(f"record: {_MOST_WRITERS:,} agents write in {self._folder} already; name another folder")

    def _open_journal(self, path: Path | None, spaces: Spaces, stack: contextlib.ExitStack) -> list[OpenDecision]:
        if path:
            open_private(path, "ab").close()  # SQLite gives its other files the mode of this one
        with contextlib.ExitStack() as closing:
            self._journal = closing.enter_context(contextlib.closing(Journal(path, spaces)))
            entries, damaged = self._journal.read()
            # Rows are written first, so after a kill the journal may not know of the newest file's.
            newest = self._files.newest_ids(self._writer)
            unnoted = [entry for entry in entries if entry.id in newest and not entry.has_row]
            for entry in unnoted:
                entry.has_row = True
            self._journal.write(unnoted, self._journal.next_id)
            stack.push(closing.pop_all())
        if damaged:
            self._problems.report(f"record: {damaged:,} of the decisions in {path} were damaged, and are lost")
        self._journal_path = path
        return entries

    def take_packed(self) -> list[OpenDecision]:
        """Returns, once, the decisions that an earlier process had put into packets, in the order of those."""
        packed, self._packed = self._packed, []
        return packed

    def _run(self) -> None:
        is_last, due = False, time.monotonic()
        while not is_last:
            due = max(due + _WRITING_SECONDS, time.monotonic())
            self._late_at = due + _LATE_SECONDS
            is_last = self._stopping.wait(due - time.monotonic())
            try:
                self._write(at_once=is_last)
            except Exception as error:  # the service goes on whatever has happened here
                self._problems.report(f"record: some decisions were lost, after {error!r}")
        with self._writing:
            self._stack.close()

    def make_way(self) -> None:
        """A thread that lets go of the GIL only for instants, as NumPy does, can keep it from ours for seconds."""
        if time.monotonic() > self._late_at:
            time.sleep(_WAY_SECONDS)

    @holding_exit()
    def _write(self, at_once: bool = True) -> None:
        """Writes the rows if they are due, and then the journal, which keeps each decision until it has its row."""
        decisions = self._decisions
        with self._lock:
            decisions.expire(time.monotonic())
            finished, self._finished = self._finished, []
            changed, decisions.changed = decisions.changed or set(), set()
            saved_packets = self._saved_packets
        rows = [entry for entry in finished if not entry.has_row]
        is_written = bool(rows) and (at_once or self._files.is_worth_writing(len(rows))) and self._add_rows(rows)
        done = len(rows) if is_written else max(len(rows) - self._most_waiting_rows, 0)
        self.unrecorded += 0 if is_written else done
        for entry in rows[:done]:
            entry.has_row = True
        changed.update(rows[:done])
        with self._lock:
            self._finished[:0] = rows[done:]
        packets = min([saved_packets, *(entry.packet - 1 for entry in rows[done:] if entry.packet)])
        if not changed and packets <= self._deleted_packets:
            return
        if self._in_journal(lambda: self._journal.write(list(changed), decisions.next_id, packets)):
            self._deleted_packets = packets
        else:
            with self._lock:
                decisions.changed.update(list(changed)[: self._most_waiting_rows])

    def _add_rows(self, rows: Sequence[OpenDecision]) -> bool:
        try:
            if not self._journal_path:  # a full disk may have had no room for the folder either
                with explaining(self._folder):
                    make_folder(self._folder)
            self._files.add(rows, self._writer)
        except TfdistError as error:
            self._disk_problem = f"record: {error}"
            self._problems.report(self._disk_problem)
            return False
        if self._disk_problem:
            self._problems.forget(self._disk_problem)
            self._disk_problem = None
        return True

    def note_packet(self, entries: Sequence[OpenDecision], number: int) -> None:
        """Stores a packet before it is sent. If a later process sends it again, the trainer knows it by its number."""

        def write() -> None:
            for entry in entries:
                entry.packet = number
            self._journal.write_packet(entries)

        self._in_journal(write)

    def note_saved(self, number: int) -> None:
        """Takes the number of the last packet that a checkpoint holds, which the journal then need not keep."""
        self._saved_packets = number

    def _in_journal(self, write: Callable[[], None]) -> bool:
        try:
            with self._writing:
                write()
        except sqlite3.Error as error:
            self._problems.report(
                f"record: cannot write {self._journal_path} ({error}), so a restart would lose decisions"
            )
            return False
        return True

    def close(self) -> None:
        self._stopping.set()
        self._thread.join(30)
