"""Ends a process whose env hangs, and writes down where."""

from __future__ import annotations

import faulthandler
import time
from typing import IO, Any


class Watchdog:
    """Call `pet` before each call into an env, and `rest` before waiting for anything else.

    It is built on faulthandler, whose timer fires even while a simulator holds the GIL. Setting that timer
    starts a thread, so it is set again only after a tenth of the timeout, and for that much longer.
    """

    def __init__(self, seconds: float | None = None, file: IO[Any] | None = None) -> None:
        self._seconds, self._file = seconds, file
        self._renew_at = 0.0

    def pet(self) -> None:
        if self._seconds and (now := time.monotonic()) >= self._renew_at:
            self._renew_at = now + self._seconds / 10
            faulthandler.dump_traceback_later(self._seconds * 1.1, exit=True, file=self._file or 2)

    def fire(self) -> None:
        faulthandler.dump_traceback_later(0.001, exit=True, file=self._file or 2)
        time.sleep(10)

    def rest(self) -> None:
        if self._renew_at:
            self._renew_at = 0.0
            faulthandler.cancel_dump_traceback_later()
