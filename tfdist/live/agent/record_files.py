"""The Parquet files of a record: a row for each decision. See docs/formats.md."""

from __future__ import annotations

import contextlib
import json
import math
import shutil
import time
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from tfdist.core.extras import import_extra
from tfdist.core.formats import RECORD_FORMAT
from tfdist.core.spaces import Leaf, Spaces
from tfdist.live.agent.open_decisions import OpenDecision
from tfdist.live.agent.packing import join_rows
from tfdist.live.agent.precision import exact_specs
from tfdist.offline.parquet_table import FORMAT_KEY, SPACES_KEY
from tfdist.offline.seal import sealed
from tfdist.policy.signature import tensor_names
from tfdist.store.files import WriteError, explaining, replacing

_FILE_BYTES = 2**21
_FILE_SECONDS = 3600.0
_REWRITTEN_BYTES_PER_SECOND = 2**15
_REWRITTEN_BYTES_PER_NEW_BYTE = 4
_LOW_DISK_BYTES = 2**30
_LOW_DISK_SHARE = 0.02


class RecordFiles:
    """A Parquet file cannot be appended to, so the newest is replaced whole, until it is full and another begins."""

    def __init__(self, folder: Path, spaces: Spaces, most_bytes: int | None) -> None:
        """With `most_bytes`, the oldest files are deleted to stay near that size."""
        self._parquet = import_extra("pyarrow.parquet", "parquet", "record")
        self._arrow = import_extra("pyarrow", "parquet", "record")
        self._folder = folder
        self._spaces = spaces
        self._most_bytes = most_bytes
        self._full_bytes = min(_FILE_BYTES, (most_bytes or math.inf) / 8)
        self._table: Any = None
        self._path = folder
        self._began = self._written_at = 0.0
        self._written_bytes = 0
        # Arrow imports more at its first use. In the thread of a busy service, that would take many seconds.
        self._arrow.array([0]).take([0])

    def newest_ids(self, writer: int) -> set[int]:
        for path in sorted(self._folder.glob(f"decisions-*-{writer}.parquet"))[-1:]:
            with contextlib.suppress(self._arrow.ArrowException, OSError):
                table = self._parquet.read_table(path, columns=["id"], page_checksum_verification=True)
                return set(table["id"].to_pylist())
        return set()

    def is_worth_writing(self, new_rows: int) -> bool:
        """Checks whether enough rows or time have gathered to pay for writing the newest file again."""
        if self._table is None or self._table.nbytes >= self._full_bytes:
            return True
        new_bytes = new_rows * self._written_bytes / self._table.num_rows
        seconds = time.monotonic() - self._written_at
        return _REWRITTEN_BYTES_PER_NEW_BYTE * new_bytes + _REWRITTEN_BYTES_PER_SECOND * seconds >= self._written_bytes

    def add(self, entries: Sequence[OpenDecision], writer: int) -> None:
        """Adds all the rows, or raises. `writer` tells apart the processes that share the folder."""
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
        self._parquet.write_table(table, stream, compression="zstd", write_page_checksum=True)
        data = sealed(stream.getvalue().to_pybytes())
        with replacing(self._path, durable=False) as file:
            file.write(data)
        self._table = table
        self._written_bytes = len(data)
        self._written_at = time.monotonic()

    def _refuse_low_disk(self) -> None:
        """The service needs the last of the disk more than the record does."""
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
            for path in sorted(self._folder.glob("decisions-*T*-*.parquet"), reverse=True):
                with contextlib.suppress(FileNotFoundError):  # another process may prune too
                    total += path.stat().st_size
                    if total > self._most_bytes:
                        path.unlink()

    def _as_table(self, entries: Sequence[OpenDecision]) -> Any:
        arrow, spaces = self._arrow, self._spaces

        def column(name: str, kind: Any) -> Any:
            return arrow.array([getattr(entry, name) for entry in entries], kind)

        sampled = join_rows([entry.action for entry in entries], exact_specs(spaces.action_specs, spaces.action))
        actions = map(_env_actions, spaces.action.leaves, sampled)
        columns = {
            "id": column("id", arrow.int64()),
            "time": arrow.array([round(1e6 * entry.clock) for entry in entries], arrow.timestamp("us", "UTC")),
            "stream": arrow.array([None if e.stream is None else _text(e.stream) for e in entries], arrow.string()),
            **self._frames("", [entry.frame for entry in entries], np.ones(len(entries), bool)),
            **dict(zip(tensor_names("action", spaces.action.leaves), map(self._cells, actions), strict=True)),
            "probability": column("probability", arrow.float64()),
            "explored": column("explored", arrow.bool_()),
            "policy_version": column("version", arrow.int64()),
            "reward": column("known_reward", arrow.float64()),
            "interrupted": arrow.array([entry.reward is None for entry in entries]),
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
        specs = exact_specs(self._spaces.frame_specs, self._spaces.observation)
        arrays = zip(names, join_rows(frames, specs), strict=True)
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
