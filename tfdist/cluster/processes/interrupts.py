"""Turns Ctrl-C, SIGTERM and SIGHUP into exceptions, and delays them while the training state is being changed."""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from tfdist.core.errors import is_debugger_quit

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_open: list[Interrupts] = []  # the main thread's instances, since no other thread receives signals
_replaced: dict[int, Any] = {}


def _handle(number: int, _: Any = None) -> None:
    for interrupts in _open:
        if interrupts.hold(number):
            return
    raise _exception_for(number)


def _exception_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


class _Resender:
    """A `sys.unraisablehook` that sends a signal again if Python has ignored its exception, as in a finalizer."""

    def __init__(self) -> None:
        self.replaced = sys.unraisablehook

    def __call__(self, ignored: sys.UnraisableHookArgs) -> None:
        for number in _SIGNALS:
            if repr(ignored.exc_value) == repr(_exception_for(number)):
                # From another thread, so that this hook has returned by then. `threading` takes locks that may be held.
                _thread.start_new_thread(os.kill, (os.getpid(), number))
                return
        self.replaced(ignored)


@contextlib.contextmanager
def debugger_quit_as_ctrl_c() -> Iterator[None]:
    """Raises KeyboardInterrupt from a `with` block in which the user quits pdb, as at a breakpoint in an env."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if is_debugger_quit(error):
            raise KeyboardInterrupt from None
        raise


class Interrupts:
    """Turns Ctrl-C, SIGTERM and SIGHUP into exceptions during one run, and can delay those exceptions.

    Signals for which the user has set a handler are left alone. Closing the last instance restores the old handlers.
    """

    def __init__(self) -> None:
        self._depth = 0
        self._held: int | None = None
        if threading.current_thread() is threading.main_thread():
            if not _open:
                sys.unraisablehook = _Resender()
            _open.append(self)
            for number in _SIGNALS:
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    _replaced[number] = signal.signal(number, _handle)

    def hold(self, number: int) -> bool:
        """Delays the signal `number` if a `deferred` block is running, and returns whether it did.

        A Ctrl-C is never delayed if another signal is already waiting.
        """
        if self._depth and (self._held is None or number != signal.SIGINT):
            self._held = self._held or number
            return True
        self._held = None
        return False

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Delays the exception for a stop signal until the `with` block has ended."""
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
        if not self._depth and (number := self._held):
            self._held = None
            _handle(number)  # another chief's block may enclose this one

    @property
    def is_holding(self) -> bool:
        """True if a signal waits for the end of a `deferred` block."""
        return self._held is not None

    def raise_held(self) -> None:
        """Raises the exception for a delayed signal, if there is one. Call this at safe points in a long block."""
        if number := self._held:
            self._held = None
            raise _exception_for(number)

    def close(self) -> None:
        if self in _open:
            _open.remove(self)
        if not _open and threading.current_thread() is threading.main_thread():
            if isinstance(sys.unraisablehook, _Resender):
                sys.unraisablehook = sys.unraisablehook.replaced
            while _replaced:
                number, handler = _replaced.popitem()
                if signal.getsignal(number) is _handle:
                    signal.signal(number, handler)
