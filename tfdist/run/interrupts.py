"""Turns Ctrl-C and SIGTERM into exceptions, and holds them back while the training state is half changed."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Interrupts:
    """Takes over only the signals that have their default handlers, and gives them back at `close`."""

    def __init__(self) -> None:
        self._depth = 0
        self._held: int | None = None
        self._replaced: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    self._replaced[number] = signal.signal(number, self._handle)

    def _handle(self, number: int, _: Any = None) -> None:
        if self._depth and (self._held is None or number != signal.SIGINT):  # only a second Ctrl-C insists
            self._held = self._held or number
        else:
            self._raise(number)

    def _raise(self, number: int) -> NoReturn:
        self._held = None
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
        if not self._depth:
            self.raise_held()

    def raise_held(self) -> None:
        """Call it where the state is whole, inside a long `deferred` block."""
        if number := self._held:
            self._raise(number)

    def close(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, handler in self._replaced.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, handler)
