"""An agent's record: a thread that writes its finished decisions as Parquet, and the others to a journal."""

from __future__ import annotations

import contextlib
import math
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

import filelock

from tfdist.envs.spaces import Spaces
from tfdist.errors import ConfigError, TfdistError
from tfdist.live.journal import Journal
from tfdist.live.open_decisions import OpenDecision, OpenDecisions
from tfdist.live.record_files import RecordFiles
from tfdist.shutdown import holding_exit

_WRITING_SECONDS = 0.5
"""The docs say that a kill loses up to about a second, which leaves the writing itself as long again."""
_LATE_SECONDS, _WAY_SECONDS = 0.05, 0.0001
_MOST_WRITERS = 1024
_LEAST_ROOM = 100_000
"""For the decisions that wait to be written. Past it, as when the disk has failed, the oldest are lost."""


class Record:
    def __init__(
        self, folder: Path, most_bytes: int, spaces: Spaces, decisions: OpenDecisions, lock: threading.Lock
    ) -> None:
        """Puts back into `decisions` what an earlier process left. `lock` guards those."""
        self._folder, self._decisions, self._lock = folder, decisions, lock
        self._files = RecordFiles(folder, spaces, most_bytes)
        self._finished: deque[OpenDecision] = deque(maxlen=max(decisions.capacity, _LEAST_ROOM))
        self._writing, self._stopping = threading.Lock(), threading.Event()
        with contextlib.ExitStack() as stack:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                self._writer = self._claim_a_journal(stack)
                self._journal = stack.enter_context(contextlib.closing(Journal(self._journal_path, spaces)))
                entries = self._read_the_journal()
            except OSError as error:
                raise ConfigError(f"record: cannot write in {folder}: {error.strerror}; name another folder") from None
            except TfdistError:
                raise
            except (sqlite3.Error, ValueError) as error:
                raise ConfigError(
                    f"record: cannot use {self._journal_path} ({error}); if it is damaged, delete it"
                ) from None
            self._stack = stack.pop_all()
        self.sender: str = self._journal.name
        self.packet = [entry for entry in entries if entry.packet]
        """That which was on its way to the trainer."""
        decisions.restore(entries, self._journal.first_id, self._journal.next_id, time.monotonic())
        self._finished.extend(entry for entry in entries if entry.is_transition and not entry.has_row)
        decisions.changed = set()
        decisions.on_finished.append(self._finished.append)
        self._thread: threading.Thread | None = None
        self._late_at = math.inf

    def _claim_a_journal(self, stack: contextlib.ExitStack) -> int:
        """Processes that share the folder take one each, and a process that replaces one finds its journal free."""
        for writer in range(_MOST_WRITERS):
            with contextlib.suppress(filelock.Timeout):
                stack.enter_context(filelock.FileLock(self._folder / f".{writer}.lock", timeout=0, thread_local=False))
                self._journal_path = self._folder / f".{writer}.sqlite"
                return writer
        raise ConfigError(f"record: {_MOST_WRITERS:,} agents write in {self._folder} already; name another folder")

    def _read_the_journal(self) -> list[OpenDecision]:
        """Rows are written first, so after a kill it may not know of the newest file's."""
        entries, newest = self._journal.read(), self._files.newest_ids(self._writer)
        unnoted = [entry for entry in entries if entry.id in newest and not entry.has_row]
        for entry in unnoted:
            entry.has_row = True
        self._journal.write(unnoted, self._journal.next_id)
        return entries

    def start(self, complain: Callable[[str], None]) -> None:
        self._complain = complain
        self._thread = threading.Thread(target=self._run, name="tfdist-record", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        is_last, due = False, time.monotonic()
        while not is_last:
            due = max(due + _WRITING_SECONDS, time.monotonic())
            self._late_at = due + _LATE_SECONDS
            is_last = self._stopping.wait(due - time.monotonic())
            try:
                self._write()
            except Exception as error:  # the service goes on whatever has happened here
                self._complain(f"record: some decisions were lost, after {error!r}")
        with self._writing:
            self._stack.close()

    def make_way(self) -> None:
        """A thread that lets go of the GIL only for instants, as NumPy does, can keep it from ours for seconds."""
        if time.monotonic() > self._late_at:
            time.sleep(_WAY_SECONDS)

    @holding_exit()
    def _write(self) -> None:
        decisions = self._decisions
        with self._lock:
            decisions.expire(time.monotonic())
            finished, changed, decisions.changed = list(self._finished), list(decisions.changed or ()), set()
            self._finished.clear()
        if rows := [entry for entry in finished if not entry.has_row]:
            try:
                self._files.add(rows, self._writer)
            except TfdistError as error:
                self._complain(f"record: {error}")
                with self._lock:
                    self._finished.extendleft(reversed(rows))
            else:
                for entry in rows:
                    entry.has_row = True
                changed = list({*changed, *rows})
        if changed and not self._in_journal(lambda: self._journal.write(changed, decisions.next_id)):
            with self._lock:
                decisions.changed.update(changed[: self._finished.maxlen])

    def note_packet(self, packet: Sequence[OpenDecision], sequence: int) -> None:
        """Before it is sent. If a later process sends it again, the trainer then knows it by its number."""

        def write() -> None:
            for entry in packet:
                entry.packet = sequence
            self._journal.write_packet(packet)

        self._in_journal(write)

    def _in_journal(self, write: Callable[[], None]) -> bool:
        try:
            with self._writing:
                write()
        except sqlite3.Error as error:
            self._complain(f"record: cannot write {self._journal_path} ({error}), so a restart would lose decisions")
            return False
        return True

    def close(self) -> None:
        self._stopping.set()
        if self._thread:
            self._thread.join(30)
        else:
            self._stack.close()
