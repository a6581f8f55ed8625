"""An SQLite file that keeps an agent's decisions across restarts, until they are in a checkpoint and in Parquet."""

import contextlib
import json
import operator
import sqlite3
import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.core.errors import ConfigError
from tfdist.core.experience import Nest
from tfdist.core.formats import RECORD_FORMAT, check_format
from tfdist.core.key_order import Reordering, fits_in_any_order
from tfdist.core.spaces import ArraySpec, Layout, Spaces
from tfdist.live.agent.forwarder import NumberedNote
from tfdist.live.agent.open_decisions import IDS_OF_A_START, OpenDecision, random_first_id
from tfdist.live.gate.rows import encode_arrays

_MOST_VALUES = 999
"""The most values that one SQL statement may hold, before SQLite 3.32."""
_PLAIN_OF_FORMAT_1 = (
    *("log_prob", "source", "reward", "terminated", "successor", "greedy"),
    *("clock", "probability", "version", "explored", "has_row"),
)
_PLAIN = (*_PLAIN_OF_FORMAT_1, "is_guessed", "completes", "is_gone", "awaits_sequel")
_read_at_once = operator.attrgetter("following", *_PLAIN)
"""Reads a decision's fields in one call, so that no other thread can change the decision in between."""


class DecisionJournal:
    """The SQLite table of an agent's waiting decisions. Not thread-safe. Each method may raise `sqlite3.Error`."""

    def __init__(self, path: Path | None, spaces: Spaces) -> None:
        """Opens or creates the SQLite database of waiting decisions at `path`, or in memory if that is None."""
        self._spaces = spaces
        self._spaces_text = json.dumps(spaces.to_json())
        self._codec = _JournalCodec(spaces)
        self._database = sqlite3.connect(path or ":memory:", check_same_thread=False)
        try:
            check_format(self._database.execute("PRAGMA user_version").fetchone()[0], path, RECORD_FORMAT)
            self._database.executescript(
                "PRAGMA page_size = 1024;"  # each write costs a few whole pages
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                "CREATE TABLE IF NOT EXISTS agent (name TEXT, spaces TEXT, first_id INTEGER, next_id INTEGER);"
                "CREATE TABLE IF NOT EXISTS decisions (id INTEGER PRIMARY KEY, packet INT, plain TEXT, arrays BLOB);"
                "CREATE INDEX IF NOT EXISTS packets ON decisions (packet) WHERE packet > 0;"
                "CREATE TABLE IF NOT EXISTS notes (number INTEGER PRIMARY KEY, note BLOB);"
            )
            self._start(path)
        except BaseException:
            self.close()
            raise

    def _start(self, path: Path | None) -> None:
        with self._database as database:
            if not database.execute("SELECT * FROM agent").fetchone():
                first = random_first_id()
                about = (uuid.uuid4().hex, self._spaces_text, first, first)
                database.execute("INSERT INTO agent VALUES (?, ?, ?, ?)", about)
            self.name, spaces, first_id, written_id = database.execute("SELECT * FROM agent").fetchone()
            self.earlier_ids = range(first_id, written_id)
            """The ids of the earlier processes' decisions that reached the journal."""
            self.next_id = written_id + IDS_OF_A_START
            database.execute("UPDATE agent SET next_id = ?", (self.next_id,))
            stored = self._spaces if spaces == self._spaces_text else Spaces.from_json(json.loads(spaces))
            self._stored_spaces = stored
            if path and not fits_in_any_order(stored, self._spaces):
                raise ConfigError(f"record: {path.parent} is for {stored}, not for {self._spaces}; name another folder")
            database.execute(f"PRAGMA user_version = {RECORD_FORMAT}")

    def read(self) -> tuple[list[OpenDecision], int]:
        """Returns the stored decisions, and the number of damaged rows, which it deletes. Call this before any write.

        If the rows have another order of keys or another precision than the agent's spaces, it writes them anew.
        """
        codec = _JournalCodec(self._stored_spaces)
        entries = []
        damaged = []
        for row in self._database.execute("SELECT id, packet, plain, arrays FROM decisions ORDER BY id"):
            try:
                entries.append(codec.decode(*row))
            except (ValueError, TypeError):
                damaged.append(row[:1])
        if order := Reordering.between(self._stored_spaces, self._spaces):
            entries = [entry.reordered(order) for entry in entries]
        with self._database as database:
            self._for_rows("DELETE FROM decisions WHERE id IN ({})", damaged)
            if self._stored_spaces is not self._spaces:
                self._replace(entries)
                database.execute("UPDATE agent SET spaces = ?", (self._spaces_text,))
        self._stored_spaces = self._spaces
        return entries, len(damaged)

    def write(self, entries: Sequence[OpenDecision], next_id: int, finished_packets: int = 0) -> None:
        """Saves the decisions in `entries`, and deletes those sent in packets numbered up to `finished_packets`."""
        finished = {entry for entry in entries if entry.is_gone and entry.has_row}
        with self._database as database:
            self._replace([entry for entry in entries if entry not in finished])
            self._for_rows("DELETE FROM decisions WHERE id IN ({})", [(entry.id,) for entry in finished])
            database.execute("DELETE FROM decisions WHERE packet > 0 AND packet <= ?", (finished_packets,))
            database.execute("UPDATE agent SET next_id = ?", (next_id,))

    def read_notes(self) -> list[NumberedNote]:
        """Returns the stored rewards for other agents' decisions, and ends of episodes, leaving out damaged ones."""
        notes = []
        for number, data in self._database.execute("SELECT number, note FROM notes ORDER BY number"):
            with contextlib.suppress(DecodeError, TypeError):
                notes.append((number, pb.Note.FromString(data)))
        return notes

    def write_notes(self, notes: Sequence[NumberedNote], finished: int) -> None:
        """Saves rewards for other agents and ends of episodes, and deletes those numbered up to `finished`."""
        with self._database as database:
            self._for_rows("REPLACE INTO notes VALUES {}", [(key, note.SerializeToString()) for key, note in notes])
            database.execute("DELETE FROM notes WHERE number <= ?", (finished,))

    def write_packet(self, entries: Sequence[OpenDecision]) -> None:
        with self._database:
            self._replace(entries)

    def _replace(self, entries: Sequence[OpenDecision]) -> None:
        self._for_rows("REPLACE INTO decisions VALUES {}", list(map(self._codec.encode, entries)))

    def _for_rows(self, statement: str, rows: Sequence[tuple[int | str | bytes, ...]]) -> None:
        """Runs a statement for many rows at once. `executemany` would wait 5 ms for the GIL after each row."""
        if not rows:
            return
        marks = f"({','.join('?' * len(rows[0]))})"
        most = _MOST_VALUES // len(rows[0])
        for start in range(0, len(rows), most):
            some = rows[start : start + most]
            self._database.execute(statement.format(",".join([marks] * len(some))), [x for row in some for x in row])

    def close(self) -> None:
        self._database.close()


class _JournalCodec:
    """Converts a decision in given spaces to a row of the journal, and back."""

    def __init__(self, spaces: Spaces) -> None:
        self._spaces = spaces
        self._frame_specs = exact_specs(spaces.frame_specs, spaces.observation)
        self._action_specs = exact_specs(spaces.action_specs, spaces.action)

    def encode(self, entry: OpenDecision) -> tuple[int, int, str, bytes]:
        """Returns a decision as a table row. The observation after a termination is never used, so it is left out."""
        following, *plain = _read_at_once(entry)
        if following is None or plain[_PLAIN.index("terminated")]:
            following = ()
        stream = entry.stream
        if stream is not None:
            stream = int(stream) if isinstance(stream, int | np.integer) else str(stream)
        specs = (*self._frame_specs, *self._action_specs, *self._frame_specs)
        arrays = (*entry.frame, *entry.action, *following)
        return entry.id, entry.packet, json.dumps([stream, *plain]), encode_arrays(arrays, specs[: len(arrays)])

    def decode(self, number: int, packet: int, text: str, data: bytes) -> OpenDecision:
        stream, *values = json.loads(text)
        names: Sequence[str] = _PLAIN
        frame_specs = self._frame_specs
        action_specs = self._action_specs
        if len(values) == len(_PLAIN_OF_FORMAT_1):
            names = _PLAIN_OF_FORMAT_1
            frame_specs = self._spaces.frame_specs
            action_specs = self._spaces.action_specs
        plain = dict(zip(names, values, strict=True))
        start = 0

        def take(specs: Sequence[ArraySpec]) -> list[np.ndarray]:
            nonlocal start
            pieces = [data[start : (start := start + spec.nbytes)] for spec in specs]
            return [np.frombuffer(x, spec.dtype).reshape(1, *spec.shape) for x, spec in zip(pieces, specs, strict=True)]

        frame = take(frame_specs)
        action = take(action_specs)
        following = take(frame_specs) if start < len(data) else frame if plain["terminated"] else None
        plain |= {name: tuple(plain[name]) for name in ("source", "completes") if plain.get(name)}
        return OpenDecision(
            frame, action, stream=stream, time=0, id=number, following=following, packet=packet, **plain
        )


def float64_leaves(layout: Layout) -> list[int]:
    """Returns the positions of a nested space's `float64` arrays, which a policy rounds but a recording does not."""
    return [position for position, leaf in enumerate(layout.leaves) if leaf.space.dtype == np.float64]


def exact_specs(specs: Sequence[ArraySpec], layout: Layout) -> list[ArraySpec]:
    """Returns the array specs of an observation or action, with `float64` restored where the space has that type."""
    wide = float64_leaves(layout)
    return [replace(spec, dtype=np.dtype(np.float64)) if i in wide else spec for i, spec in enumerate(specs)]


def with_exact_leaves(arrays: Sequence[np.ndarray], given: Nest, layout: Layout, wide: list[int]) -> list[np.ndarray]:
    """Returns a copy of `arrays` in which those at the positions `wide` hold `given`'s exact `float64` values."""
    exact = list(arrays)
    given = layout.padded(given)
    for position in wide:
        exact[position] = np.array(layout.leaves[position].pick(given), np.float64).reshape(arrays[position].shape)
    return exact
