"""Writes an agent's finished decisions as Parquet files (see docs/formats.md), and its waiting ones to a journal."""

import contextlib
import errno
import json
import math
import os
import shutil
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from gymnasium.spaces import Box

from tfdist.core.errors import ConfigError, TfdistError
from tfdist.core.formats import RECORD_FORMAT
from tfdist.core.key_order import Reordering, fits_in_any_order
from tfdist.core.spaces import Leaf, Spaces, tensor_names
from tfdist.core.threads import holding_exit
from tfdist.live.agent.forks import ForkBarrier
from tfdist.live.agent.forwarder import Forwarder
from tfdist.live.agent.journal import DecisionJournal, exact_specs
from tfdist.live.agent.open_decisions import OpenDecision, OpenDecisions
from tfdist.live.agent.options import Buffering
from tfdist.live.agent.outbox import join_rows
from tfdist.live.agent.problems import Problems
from tfdist.offline.seal import ACTION_PART_NAMED_MASK, FORMAT_KEY, SPACES_KEY, sealed
from tfdist.store.files import WriteError, explaining, make_folder, open_private, replacing, set_aside

_WRITING_SECONDS = 0.5
"""The time between writes of an agent's decisions to disk. It is half of the one second that a kill may lose."""
_LATE_SECONDS = 0.05
_WAY_SECONDS = 0.0001
_MOST_WRITERS = 1024
_ADOPTING_SECONDS = 2.0
_DISK_FAULTS = ("disk is full", "disk I/O error", "unable to open")
"""Phrases in SQLite's errors that blame the disk, and not the file. Before Python 3.11 the errors have no code."""

_FILE_PATTERN = "decisions-*T*-*.parquet"
_FILE_BYTES = 2**21
_FILE_SECONDS = 3600.0
_REWRITTEN_BYTES_PER_SECOND = 2**15
_REWRITTEN_BYTES_PER_NEW_BYTE = 4
_LOW_DISK_BYTES = 2**30
_LOW_DISK_SHARE = 0.02


class Record:
    """A background thread that writes an agent's decisions to a folder. Disk errors are reported, and never raised."""

    def __init__(
        self,
        buffering: Buffering,
        spaces: Spaces,
        decisions: OpenDecisions,
        forwarder: Forwarder,
        lock: threading.Lock,
        problems: Problems,
    ) -> None:
        """Starts recording, and restores an earlier process's waiting decisions into `decisions`."""
        self.unrecorded = 0
        """The number of decisions that were never written, because too many waited for the disk."""
        assert buffering.record
        self._folder = buffering.record
        self._most_waiting_rows = buffering.most_unwritten_rows
        self._spaces = spaces
        self._decisions = decisions
        self._forwarder = forwarder
        self._lock = lock
        self._problems = problems
        self._files = RecordFiles(buffering.record, spaces, buffering.record_bytes)
        self._writer = _MOST_WRITERS + os.getpid()  # until a journal is claimed
        self._journal_path: Path | None = None
        self._saved_packets = 0
        self._deleted_packets = 0
        self._saved_note = 0
        self._deleted_note = 0
        self._adopt_at = time.monotonic() + _ADOPTING_SECONDS
        self._disk_problem: str | None = None
        self._writing = threading.Lock()
        self._stopping = threading.Event()
        self._late_at = math.inf
        with contextlib.ExitStack() as stack:
            entries = self._open(stack)
            forwarder.restore(self._journal.read_notes())
            self._stack = stack.pop_all()
        self.sender: str = self._journal.name
        self._packed = sorted((entry for entry in entries if entry.packet), key=lambda entry: entry.packet)
        self._finished: list[OpenDecision] = []
        decisions.changed = set()
        decisions.on_finished.append(lambda entry: self._finished.append(entry))
        decisions.continue_ids(self._journal.earlier_ids, self._journal.next_id)
        forwarder.unwritten = deque(maxlen=decisions.capacity)
        self._restore(entries)
        self._thread = threading.Thread(target=self._run, name="tfdist-record", daemon=True)
        self._thread.start()

    def _restore(self, entries: Sequence[OpenDecision]) -> None:
        self._finished += [entry for entry in entries if (entry.is_transition or entry.is_gone) and not entry.has_row]
        self._decisions.restore([entry for entry in entries if not entry.is_gone], time.monotonic())
        self._forwarder.reward_adopted_decisions()

    def _open(self, stack: contextlib.ExitStack) -> list[OpenDecision]:
        """Opens a database of waiting decisions that no other process uses, and returns the decisions in it."""
        try:
            self._folder.parent.mkdir(parents=True, exist_ok=True)
            make_folder(self._folder)
            path = self._claim_a_journal(stack)
            try:
                return self._open_journal(path, stack)
            except (sqlite3.Error, ValueError, KeyError, TypeError) as error:
                if isinstance(error, TfdistError) or any(fault in str(error) for fault in _DISK_FAULTS):
                    raise
                kept = set_aside(path, "damaged")
                self._problems.report(f"record: {kept} is damaged ({error}), so the decisions that waited are lost")
            return self._open_journal(path, stack)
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
        return self._open_journal(None, stack)

    def _claim_a_journal(self, stack: contextlib.ExitStack) -> Path:
        """Locks the folder's first database of waiting decisions that no other process uses, and returns its path."""
        for writer in range(_MOST_WRITERS):
            with contextlib.suppress(filelock.Timeout):
                stack.enter_context(self._lock_of(writer))
                self._writer = writer
                return self._folder / f".{writer}.sqlite"
        raise ConfigError(f"record: {_MOST_WRITERS:,} agents write in {self._folder} already; name another folder")

    def _lock_of(self, writer: int) -> filelock.BaseFileLock:
        return filelock.FileLock(self._folder / f".{writer}.lock", timeout=0, mode=0o600, thread_local=False)

    def _open_journal(self, path: Path | None, stack: contextlib.ExitStack) -> list[OpenDecision]:
        if path:
            open_private(path, "ab").close()  # SQLite gives its other files the mode of this one
        with contextlib.ExitStack() as closing:
            self._journal = closing.enter_context(contextlib.closing(DecisionJournal(path, self._spaces)))
            entries = self._read_journal(self._journal, self._writer)
            stack.push(closing.pop_all())
        self._journal_path = path
        return entries

    def _read_journal(self, journal: DecisionJournal, writer: int) -> list[OpenDecision]:
        entries, damaged = journal.read()
        # Rows are written first, so after a kill the journal may not know of the newest file's.
        newest = self._files.newest_ids(writer)
        unnoted = [entry for entry in entries if entry.id in newest and not entry.has_row]
        for entry in unnoted:
            entry.has_row = True
        journal.write(unnoted, journal.next_id)
        if damaged:
            self._problems.report(f"record: {damaged:,} of the decisions in {self._folder} were damaged, and are lost")
        return entries

    def _adopt_journals(self) -> None:
        """Takes over the waiting decisions of each process that has left the folder since this one opened it."""
        self._adopt_at = time.monotonic() + _ADOPTING_SECONDS
        for path in self._folder.glob(".*.sqlite") if self._journal_path else ():
            if path != self._journal_path and (writer := path.stem[1:]).isdecimal():
                # One that cannot be read is left for the next process that starts, which says so.
                unreadable = (OSError, sqlite3.Error, ValueError, KeyError, TypeError, TfdistError)
                with contextlib.suppress(filelock.Timeout, *unreadable), self._lock_of(int(writer)):
                    if path.exists():
                        self._adopt(path, int(writer))

    def _adopt(self, path: Path, writer: int) -> None:
        with contextlib.closing(DecisionJournal(path, self._spaces)) as journal:
            entries = self._read_journal(journal, writer)
            notes = journal.read_notes()
        for entry in entries:
            if entry.packet:
                entry.completes = None  # the trainer may have counted the episode
            entry.packet = 0  # it is sent again, and the trainer leaves it out if it has had it
        with self._writing:
            self._journal.write_packet(entries)
        with self._lock:
            for _, note in notes:
                self._forwarder.add(note)
            self._restore([entry for entry in entries if entry.id not in self._decisions.held])
        self._write_notes()
        path.unlink()

    def take_packed(self) -> list[OpenDecision]:
        """Removes and returns the decisions that an earlier process had already packed for sending, in order."""
        packed = self._packed
        self._packed = []
        return packed

    def _run(self) -> None:
        barrier = ForkBarrier()
        is_last = False
        due = time.monotonic()
        while not is_last:
            due = max(due + _WRITING_SECONDS, time.monotonic())
            self._late_at = due + _LATE_SECONDS
            is_last = self._stopping.wait(due - time.monotonic())
            try:
                with barrier:
                    if time.monotonic() > self._adopt_at or (is_last and self._forwarder.notes):
                        self._adopt_journals()
                    self._write(at_once=is_last)
                    self._write_notes()
            except Exception as error:  # the service goes on whatever has happened here
                self._problems.report(f"record: some decisions were lost, after {error!r}")
        with self._writing:
            self._stack.close()

    def make_way(self) -> None:
        """Sleeps briefly if the recording thread is late, so that a busy service does not starve it of the GIL."""
        if time.monotonic() > self._late_at:
            time.sleep(_WAY_SECONDS)

    @holding_exit()
    def _write(self, at_once: bool = True) -> None:
        """Writes finished decisions to Parquet if that is due, and then saves the waiting ones to SQLite."""
        decisions = self._decisions
        with self._lock:
            decisions.expire(time.monotonic())
            finished = self._finished
            self._finished = []
            changed = decisions.changed or set()
            decisions.changed = set()
            saved_packets = self._saved_packets
            next_id = decisions.next_id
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
        with self._in_journal():
            self._journal.write(list(changed), next_id, packets)
            self._deleted_packets = packets
            return
        with self._lock:  # the write has failed, so it is tried again
            decisions.changed.update(list(changed)[: self._most_waiting_rows])

    def _write_notes(self) -> None:
        """Saves the rewards for other agents' decisions, and the ends of episodes, until the trainer has saved them."""
        unwritten = self._forwarder.unwritten
        assert unwritten is not None
        with self._lock:
            notes = list(unwritten)
        # The outbox and the queue each hold at most a buffer's size, so any older note has been dropped.
        finished = max(self._saved_note, notes[-1][0] - 2 * self._decisions.capacity if notes else 0)
        if notes or finished > self._deleted_note:
            with self._in_journal():
                self._journal.write_notes(notes, finished)
                self._deleted_note = finished
                with self._lock:
                    while notes and unwritten and unwritten[0][0] <= notes[-1][0]:
                        unwritten.popleft()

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
        """Saves which packet holds these decisions before it is sent, so that a resend after a restart counts once."""
        with self._in_journal():
            for entry in entries:
                entry.packet = number
            self._journal.write_packet(entries)

    def note_saved(self, packet: int, note: int) -> None:
        """Takes the numbers of the last packet and note that the trainer has saved, so the journal can delete them."""
        self._saved_packets = packet
        self._saved_note = note

    @contextlib.contextmanager
    def _in_journal(self) -> Iterator[None]:
        """Lets one thread at a time write the journal, and reports SQLite's errors in place of raising them."""
        try:
            with self._writing:
                yield
        except sqlite3.Error as error:
            path = self._journal_path
            self._problems.report(f"record: cannot write {path} ({error}), so a restart would lose decisions")

    def close(self) -> None:
        self._stopping.set()
        self._thread.join(30)


class RecordFiles:
    """Writes an agent's decisions as Parquet files. Parquet has no append, so the newest is rewritten until full."""

    def __init__(self, folder: Path, spaces: Spaces, most_bytes: int | None) -> None:
        """Prepares to write in `folder`. With `most_bytes`, the oldest files are deleted to stay near that size."""
        import pyarrow.parquet  # here, since that takes long, and most agents have no record

        self._arrow = pyarrow
        self._folder = folder
        self._spaces = self._in_the_folders_order(spaces)
        self._to_files = Reordering.between(spaces, self._spaces)
        self._most_bytes = most_bytes
        self._full_bytes = min(_FILE_BYTES, (most_bytes or math.inf) / 8)
        self._table: Any = None
        self._path = folder
        self._began = self._written_at = 0.0
        self._written_bytes = 0
        # Arrow imports more at its first use. In the thread of a busy service, that would take many seconds.
        self._arrow.array([0]).take([0])

    def _in_the_folders_order(self, spaces: Spaces) -> Spaces:
        """Orders a Dict action's keys as the folder's newest file does, since they order the flags of each mask."""
        with contextlib.suppress(self._arrow.ArrowException, OSError, ValueError, KeyError, TypeError):
            metadata = self._arrow.parquet.read_schema(max(self._folder.glob(_FILE_PATTERN))).metadata
            stored = Spaces.from_json(json.loads(metadata[SPACES_KEY]))
            if fits_in_any_order(stored, spaces) and not stored.fits(spaces):
                return Spaces(spaces.observation.space, stored.action.space, spaces.masked)
        return spaces

    def newest_ids(self, writer: int) -> set[int]:
        """Returns the ids of the decisions in the newest Parquet file of the process that is numbered `writer`."""
        for path in sorted(self._folder.glob(f"decisions-*-{writer}.parquet"))[-1:]:
            with contextlib.suppress(self._arrow.ArrowException, OSError):
                table = self._arrow.parquet.read_table(path, columns=["id"], page_checksum_verification=True)
                return set(table["id"].to_pylist())
        return set()

    def is_worth_writing(self, new_rows: int) -> bool:
        """Checks whether enough new rows or time have gathered to justify rewriting the newest Parquet file."""
        if self._table is None or self._table.nbytes >= self._full_bytes:
            return True
        new_bytes = new_rows * self._written_bytes / self._table.num_rows
        seconds = time.monotonic() - self._written_at
        return _REWRITTEN_BYTES_PER_NEW_BYTE * new_bytes + _REWRITTEN_BYTES_PER_SECOND * seconds >= self._written_bytes

    def add(self, entries: Sequence[OpenDecision], writer: int) -> None:
        """Writes a Parquet row for each decision, or raises and writes none. `writer` is this process's number."""
        now = time.time()
        if self._table is None or self._table.nbytes >= self._full_bytes or now - self._began > _FILE_SECONDS:
            self._table = None
            self._began = now
            began = datetime.fromtimestamp(now, timezone.utc)
            self._path = self._folder / f"decisions-{began:%Y%m%dT%H%M%S%f}-{writer}.parquet"
            self._prune()
        self._refuse_low_disk()
        table = self._as_table(entries)
        if self._table is not None:
            table = self._arrow.concat_tables([self._table, table]).combine_chunks()
        stream = self._arrow.BufferOutputStream()
        self._arrow.parquet.write_table(table, stream, compression="zstd", write_page_checksum=True)
        data = sealed(stream.getvalue().to_pybytes())
        with replacing(self._path, durable=False) as file:
            file.write(data)
        self._table = table
        self._written_bytes = len(data)
        self._written_at = time.monotonic()

    def _refuse_low_disk(self) -> None:
        """Raises WriteError if the disk is nearly full, to leave the remaining space to the service."""
        with explaining(self._folder):
            disk = shutil.disk_usage(self._folder)
        if disk.free < (least := min(_LOW_DISK_BYTES, _LOW_DISK_SHARE * disk.total)):
            raise WriteError(
                f"recording has stopped, because the disk of {self._folder} has under {least / 2**20:,.1f} MiB free. "
                "It goes on once there is room. Move old files away, or set record_bytes to have them deleted."
            )

    def _prune(self) -> None:
        if self._most_bytes is None:
            return
        total = 0
        with explaining(self._folder):
            for path in sorted(self._folder.glob(_FILE_PATTERN), reverse=True):
                with contextlib.suppress(FileNotFoundError):  # another process may prune too
                    total += path.stat().st_size
                    if total > self._most_bytes:
                        path.unlink()

    def _as_table(self, entries: Sequence[OpenDecision]) -> Any:
        arrow = self._arrow
        spaces = self._spaces
        if self._to_files:
            entries = [entry.reordered(self._to_files) for entry in entries]

        def column(name: str, kind: Any) -> Any:
            return arrow.array([getattr(entry, name) for entry in entries], kind)

        sampled = join_rows([entry.action for entry in entries], exact_specs(spaces.action_specs, spaces.action))
        actions = map(_env_actions, spaces.action.leaves, sampled)
        names = tensor_names("action", spaces.action.leaves)
        names = [ACTION_PART_NAMED_MASK if name == "action_mask" else name for name in names]
        following = [entry.following or entry.frame for entry in entries]
        columns = {
            "id": column("id", arrow.int64()),
            "time": arrow.array([round(1e6 * entry.clock) for entry in entries], arrow.timestamp("us", "UTC")),
            "stream": arrow.array([None if e.stream is None else _text(e.stream) for e in entries], arrow.string()),
            **self._frames("", [entry.frame for entry in entries], np.ones(len(entries), bool)),
            **dict(zip(names, map(self._cells, actions), strict=True)),
            "probability": column("probability", arrow.float64()),
            "explored": column("explored", arrow.bool_()),
            "policy_version": column("version", arrow.int64()),
            "reward": column("known_reward", arrow.float64()),
            "interrupted": arrow.array([entry.reward is None for entry in entries]),
            "terminated": column("terminated", arrow.bool_()),
            "truncated": arrow.array([not e.terminated and e.successor is None for e in entries]),
            **self._frames("next_", following, np.array([not entry.terminated for entry in entries])),
        }
        return arrow.table(columns, metadata={SPACES_KEY: json.dumps(spaces.to_json()), FORMAT_KEY: str(RECORD_FORMAT)})

    def _frames(self, prefix: str, frames: Sequence[Sequence[np.ndarray]], is_kept: np.ndarray) -> dict[str, Any]:
        names = tensor_names("observation", self._spaces.observation.leaves)
        if self._spaces.masked:
            names.append("action_mask")
        positions = self._arrow.array(np.arange(len(frames)), mask=~is_kept)
        specs = exact_specs(self._spaces.frame_specs, self._spaces.observation)
        arrays = zip(names, join_rows(frames, specs), strict=True)
        return {prefix + name: self._cells(array).take(positions) for name, array in arrays}

    def _cells(self, array: np.ndarray) -> Any:
        """Converts an array to an Arrow column that holds a number, or a flat list of numbers, in each row."""
        if array.ndim == 1:
            return self._arrow.array(array)
        offsets = np.arange(len(array) + 1, dtype=np.int32) * array[0].size
        return self._arrow.ListArray.from_arrays(offsets, array.ravel())


def _env_actions(leaf: Leaf, sampled: np.ndarray) -> np.ndarray:
    space = leaf.space
    if not isinstance(space, Box):
        return sampled + getattr(space, "start", 0)
    clipped = np.clip(sampled, space.low, space.high)
    return clipped if np.dtype(space.dtype).kind == "f" else clipped.round()


def _text(stream: object) -> str:
    return str(stream).encode(errors="backslashreplace").decode()
