"""Holds each call into an env to a deadline."""

from __future__ import annotations

import contextlib
import faulthandler
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from typing import IO, NoReturn, Protocol

_GRACE_SECONDS = 2.0


class Supervision(Protocol):
    """What a supervised process can tell its supervisor."""

    stacks: IO[str]

    def warn(self, text: str) -> None: ...
    def note_env_thread(self) -> None: ...
    def set_deadline(self, seconds: float | None, overdue: str = "") -> None: ...


class Watchdog:
    """Call `arm` before each call into an env, and `disarm` before waiting for anything else. This one does nothing."""

    renew_at = 0.0
    """Until `time.monotonic()` reaches this, `arm` has nothing to do, so a hot loop need not call it."""

    def arm(self) -> None: ...

    def disarm(self) -> None: ...

    def close_env(self, name: str, close: Callable[[], None]) -> None:
        close()


class _TimeIsUp(BaseException):
    """Not an Exception, so that an env's own handlers let it pass."""


class ProcessWatchdog(Watchdog):
    """Ends the process if an env hangs, and writes down where. It is for the main thread.

    It is built on faulthandler, whose timer fires even while a simulator holds the GIL. Setting that timer
    starts a thread, so it is set again only after a tenth of the timeout, and for that much longer.
    """

    def __init__(self, process: Supervision, seconds: float, close_seconds: float) -> None:
        self.process, self.seconds, self.close_seconds = process, seconds, close_seconds
        process.note_env_thread()

    def arm(self) -> None:
        if (now := time.monotonic()) >= self.renew_at:
            self.renew_at = now + self.seconds / 10
            faulthandler.dump_traceback_later(self.seconds * 1.1, exit=True, file=self.process.stacks)

    def fire(self) -> None:
        faulthandler.dump_traceback_later(0.001, exit=True, file=self.process.stacks)
        time.sleep(10)

    def disarm(self) -> None:
        if self.renew_at:
            self.renew_at = 0.0
            faulthandler.cancel_dump_traceback_later()

    def close_env(self, name: str, close: Callable[[], None]) -> None:
        """An alarm interrupts a close that is late, so that the next env has its turn."""
        try:
            with self.closing(name), _alarm(self.close_seconds):
                close_or_warn(name, close, self.process)
        except _TimeIsUp:
            self.process.warn(self.cut_off(name))

    @contextlib.contextmanager
    def closing(self, name: str) -> Iterator[None]:
        """Code in C may take no notice of an alarm, and then the supervisor ends the process."""
        self.disarm()
        overdue = f"{self.cut_off(name)} Its process was killed, so any envs after it were not closed."
        self.process.set_deadline(self.close_seconds + _GRACE_SECONDS, overdue)
        try:
            yield
        finally:
            self.process.set_deadline(None)

    def cut_off(self, name: str) -> str:
        return (
            f"{name} did not close within {self.close_seconds:g} s, and was cut off. Its simulator may still be "
            "running; raise timeouts.close if it is only slow."
        )


def close_or_warn(name: str, close: Callable[[], None], process: Supervision) -> None:
    """The run's result does not depend on it."""
    try:
        close()
    except (Exception, SystemExit) as error:
        process.warn(f"{name} raised in close:\n{''.join(traceback.format_exception(error)).rstrip()}")


@contextlib.contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    def ring(*_: object) -> NoReturn:
        raise _TimeIsUp

    if not hasattr(signal, "setitimer"):
        yield
        return
    handler = signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
