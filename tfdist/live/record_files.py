"""The Parquet files of a record: a row for each decision. See docs/formats.md."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from tfdist.data.parquet_table import FORMAT_KEY, SPACES_KEY
from tfdist.envs.spaces import Leaf, Spaces
from tfdist.extras import import_extra
from tfdist.formats import RECORD_FORMAT
from tfdist.live.open_decisions import OpenDecision
from tfdist.live.packing import join_rows
from tfdist.policy.signature import tensor_names
from tfdist.run.files import explaining, replacing

_FILE_BYTES, _FILE_SECONDS = 2**21, 3600.0


class RecordFiles:
    """A Parquet file cannot be appended to, so the newest is replaced whole, until it is full and another begins."""

    def __init__(self, folder: Path, spaces: Spaces, most_bytes: int) -> None:
        self._parquet, self._arrow = (
            import_extra("pyarrow.parquet", "parquet", "record"),
            import_extra("pyarrow", "parquet", "record"),
        )
        self._folder, self._spaces, self._most_bytes = folder, spaces, most_bytes
        self._table: Any = None
        self._path, self._began = folder, 0.0
        # Arrow imports more at its first use. In the thread of a busy service, that would take many seconds.
        self._arrow.array([0]).take([0])

    def newest_ids(self, writer: int) -> set[int]:
        for path in sorted(self._folder.glob(f"decisions-*-{writer}.parquet"))[-1:]:
            with contextlib.suppress(self._arrow.ArrowException, OSError):
                return set(self._parquet.read_table(path, columns=["id"])["id"].to_pylist())
        return set()

    def add(self, entries: Sequence[OpenDecision], writer: int) -> None:
        """`writer` tells apart the processes that share the folder. If it raises, it has added nothing."""
        new, now, old = self._as_table(entries), time.time(), self._table
        if old is None or old.nbytes >= min(_FILE_BYTES, self._most_bytes / 8) or now - self._began > _FILE_SECONDS:
            self._table, self._began = None, now
            began = datetime.fromtimestamp(now, timezone.utc)
            self._path = self._folder / f"decisions-{began:%Y%m%dT%H%M%S%f}-{writer}.parquet"
            self._prune()
        table = new if self._table is None else self._arrow.concat_tables([old, new]).combine_chunks()
        with replacing(self._path, durable=False) as file:
            self._parquet.write_table(table, file, compression="zstd")
        self._table = table

    def _prune(self) -> None:
        total = 0
        with explaining(self._folder):
            for path in sorted(self._folder.glob("decisions-*T*-*.parquet"), reverse=True):
                with contextlib.suppress(FileNotFoundError):  # another process may prune too
                    total += path.stat().st_size
                    if total > self._most_bytes:
                        path.unlink()

    def _as_table(self, entries: Sequence[OpenDecision]) -> Any:
        arrow, spaces = self._arrow, self._spaces

        def column(name: str, kind: Any) -> Any:
            return arrow.array([getattr(entry, name) for entry in entries], kind)

        actions = map(_env_actions, spaces.action.leaves, join_rows([entry.action for entry in entries]))
        columns = {
            "id": column("id", arrow.int64()),
            "time": arrow.array([round(1e6 * entry.clock) for entry in entries], arrow.timestamp("us", "UTC")),
            "stream": arrow.array([None if e.stream is None else _text(e.stream) for e in entries], arrow.string()),
            **self._frames("", [entry.frame for entry in entries], np.ones(len(entries), bool)),
            **dict(zip(tensor_names("action", spaces.action.leaves), map(self._cells, actions), strict=True)),
            "probability": column("probability", arrow.float64()),
            "explored": column("explored", arrow.bool_()),
            "policy_version": column("version", arrow.int64()),
            "reward": column("reward", arrow.float64()),
            "terminated": column("terminated", arrow.bool_()),
            "truncated": arrow.array([not e.terminated and e.successor is None for e in entries]),
            **self._frames(
                "next_", [e.following or e.frame for e in entries], np.array([not e.terminated for e in entries])
            ),
        }
        return arrow.table(columns, metadata={SPACES_KEY: json.dumps(spaces.to_json()), FORMAT_KEY: str(RECORD_FORMAT)})

    def _frames(self, prefix: str, frames: Sequence[Sequence[np.ndarray]], is_kept: np.ndarray) -> dict[str, Any]:
        names = tensor_names("observation", self._spaces.observation.leaves)
        if self._spaces.masked:
            names.append("action_mask")
        positions = self._arrow.array(np.arange(len(frames)), mask=~is_kept)
        arrays = zip(names, join_rows(frames), strict=True)
        return {prefix + name: self._cells(array).take(positions) for name, array in arrays}

    def _cells(self, array: np.ndarray) -> Any:
        """A number for each row, or a flat list of them."""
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
