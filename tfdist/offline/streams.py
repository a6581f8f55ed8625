"""Finds each logged decision's next observation, in the next row with the same stream id, such as an episode's."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from tfdist.offline.rows import Rows, Spool, parts

_MOST_WAITING_ROWS = 2**15
_MOST_WAITING_BYTES = 2**25
_PARTITION_BITS = 4


def link_streams(chunks: Iterable[Rows], depth: int = 0) -> Iterator[Rows]:
    """Yields the rows with next observations filled in, each from the next row with the same stream (sequence) id.

    A stream's last row is marked as truncated unless it already ends an episode.
    If too many streams are open at once, the remaining rows are split by stream among temporary files, and each file is
    linked by itself. So neither the memory nor the time for one row grows with the number of streams.
    """
    chunks = iter(chunks)
    waiting = None  # the last row of each stream that may go on, oldest first
    for chunk in chunks:
        linked, waiting = _link(chunk if waiting is None else np.concatenate([waiting, chunk]))
        yield linked
        if len(waiting) > min(_MOST_WAITING_ROWS, max(_MOST_WAITING_BYTES // waiting.itemsize, 16)):
            yield from _link_in_partitions(itertools.chain([waiting], chunks), waiting.dtype, depth)
            return
    if waiting is not None:
        waiting["truncated"] = True
        yield waiting


def _link(arrived: Rows) -> tuple[Rows, Rows]:
    """Fills in next observations within each stream id. Returns the finished rows, and those that await a next row."""
    order = np.argsort(arrived["stream"], kind="stable")
    rows = arrived[order]
    goes_on = ~(rows["terminated"] | rows["truncated"])
    has_next = np.zeros(len(rows), bool)
    has_next[:-1] = rows["stream"][1:] == rows["stream"][:-1]
    linked = np.flatnonzero(goes_on & has_next)
    for following, frame in zip(parts(rows, "next"), parts(rows, "frame"), strict=True):
        following[linked] = frame[linked + 1]
    waits = goes_on & ~has_next
    return rows[~waits], arrived[np.sort(order[waits])]


def _link_in_partitions(chunks: Iterable[Rows], row_type: np.dtype, depth: int) -> Iterator[Rows]:
    with contextlib.ExitStack() as stack:
        spools = [stack.enter_context(contextlib.closing(Spool(row_type))) for _ in range(2**_PARTITION_BITS)]
        for rows in chunks:
            partitions = (rows["stream"] >> np.uint64(depth * _PARTITION_BITS)) % np.uint64(len(spools))
            for partition, spool in enumerate(spools):
                spool.add(rows[partitions == partition])
        for spool in spools:
            yield from link_streams(spool.chunks(), depth + 1)
