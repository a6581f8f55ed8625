"""Finds what followed each decision of a table: the next row of the same stream. A plain state machine."""

from __future__ import annotations

import numpy as np

from tfdist.offline.rows import Rows, parts

_MOST_WAITING_BYTES = 2**25


class StreamLinker:
    """A stream whose rows stop with neither flag is truncated, since nothing says that its episode was over."""

    def __init__(self, row_type: np.dtype) -> None:
        self._waiting: Rows = np.zeros(0, row_type)  # the last row of each stream that may go on, oldest first
        self._most = max(_MOST_WAITING_BYTES // row_type.itemsize, 1024)
        self.ended_early = 0
        """How many were ended because too many others were open."""

    def add(self, chunk: Rows) -> Rows:
        """Returns the rows that are now whole, with those of each stream together and in order."""
        arrived = np.concatenate([self._waiting, chunk])
        order = np.argsort(arrived["stream"], kind="stable")
        rows = arrived[order]
        goes_on = ~(rows["terminated"] | rows["truncated"])
        has_next = np.append(rows["stream"][1:] == rows["stream"][:-1], False)
        linked = np.flatnonzero(goes_on & has_next)
        for following, frame in zip(parts(rows, "next"), parts(rows, "frame"), strict=True):
            following[linked] = frame[linked + 1]
        waits = goes_on & ~has_next
        self._waiting = arrived[np.sort(order[waits])]
        surplus = max(len(self._waiting) - self._most, 0)
        self.ended_early += surplus
        return np.concatenate([rows[~waits], self.end(surplus)])

    def end(self, count: int | None = None) -> Rows:
        """Truncates the oldest streams, or all."""
        ended = self._waiting[:count].copy()
        ended["truncated"] = True
        self._waiting = self._waiting[len(ended) :]
        return ended
