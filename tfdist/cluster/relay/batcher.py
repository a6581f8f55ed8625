"""Joins the reports of a host's workers into few messages, since each message costs the chief time."""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator

_FULL_BYTES = 2**21


class ReportBatcher:
    """Gathers framed reports, and yields them joined when they are large enough, or when one has waited long enough."""

    def __init__(self) -> None:
        self._reports: deque[bytes] = deque()
        self._size = 0
        self._due = math.inf
        self._is_closed = False
        self._changed = threading.Condition()
        self.messages = 0
        """The number of joined messages that have been taken for sending to the chief."""

    def add(self, report: bytes, longest_delay: float) -> None:
        """Adds a report, which may wait `longest_delay` seconds for others."""
        with self._changed:
            self._reports.append(report)
            self._size += len(report)
            due = time.monotonic() + (longest_delay if self._size < _FULL_BYTES else 0)
            if due < self._due:
                self._due = due
                self._changed.notify()

    def __iter__(self) -> Iterator[bytes]:
        while reports := self._take():
            yield b"".join(reports)

    def _take(self) -> list[bytes]:
        with self._changed:
            while not self._is_closed and (seconds := self._due - time.monotonic()) > 0:
                self._changed.wait(seconds if self._reports else None)
            if self._is_closed:
                return []
            taken = [self._reports.popleft()]
            size = len(taken[0])
            while self._reports and size + len(self._reports[0]) <= 2 * _FULL_BYTES:
                taken.append(self._reports.popleft())
                size += len(taken[-1])
            self._size -= size
            self._due = self._due if self._reports else math.inf
            self.messages += 1
            return taken

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
