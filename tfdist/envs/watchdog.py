"""Ends a worker's process if a call into an env takes longer than its timeout."""

import contextlib
import faulthandler
import signal
import time
from collections.abc import Callable, Iterator
from typing import IO, NoReturn, Protocol

from tfdist.config.secrets import masked_traceback

_GRACE_SECONDS = 2.0


class Supervision(Protocol):
    """The calls by which a worker's process reports warnings, deadlines and stack traces to its supervisor."""

    stacks: IO[str]

    def warn(self, text: str) -> None: ...
    def note_env_thread(self) -> None: ...
    def set_deadline(self, seconds: float | None, overdue: str = "") -> None: ...


class Watchdog:
    """The interface of a timer for calls into an env. This base class times nothing.

    Call `arm` before each call into an env, and `disarm` before waiting for anything else.
    """

    renew_at = 0.0
    """The `time.monotonic()` value before which the hang timer needs no restart, so a hot loop can skip `arm`."""

    def arm(self) -> None: ...

    def disarm(self) -> None: ...

    def close_env(self, name: str, close: Callable[[], None]) -> None:
        close()


class _TimeIsUp(BaseException):
    """Interrupts an env's `close` at its timeout. An env's own `except Exception` does not catch this class."""


class ProcessWatchdog(Watchdog):
    """A watchdog for the main thread, which writes down the stack traces and ends the process if an env hangs.

    The timer is faulthandler's, which fires even while a simulator holds the GIL. Setting that timer starts a thread,
    so `arm` sets it again only after a tenth of the timeout, and makes it that much longer.
    """

    def __init__(self, process: Supervision, seconds: float, close_seconds: float) -> None:
        self.process = process
        self.seconds = seconds
        self.close_seconds = close_seconds
        process.note_env_thread()

    def arm(self) -> None:
        if (now := time.monotonic()) >= self.renew_at:
            self.renew_at = now + self.seconds / 10
            faulthandler.dump_traceback_later(self.seconds * 1.1, exit=True, file=self.process.stacks)

    def fire(self) -> None:
        """Writes down the stack traces and ends the process at once, as a timeout does."""
        faulthandler.dump_traceback_later(0.001, exit=True, file=self.process.stacks)
        time.sleep(10)

    def disarm(self) -> None:
        if self.renew_at:
            self.renew_at = 0.0
            faulthandler.cancel_dump_traceback_later()

    def close_env(self, name: str, close: Callable[[], None]) -> None:
        """Calls an env's `close`, and interrupts it with a warning if it is late, so that other envs still close."""
        try:
            with self.closing(name), _alarm(self.close_seconds):
                close_or_warn(name, close, self.process)
        except _TimeIsUp:
            self.process.warn(self.cut_off(name))

    @contextlib.contextmanager
    def closing(self, name: str) -> Iterator[None]:
        """Guards a `with` block that closes an env: the supervisor kills the process if the block takes too long."""
        # An alarm is not enough, since code in C may ignore it.
        self.disarm()
        overdue = f"{self.cut_off(name)} Its process was killed, so any envs after it were not closed."
        self.process.set_deadline(self.close_seconds + _GRACE_SECONDS, overdue)
        try:
            yield
        finally:
            self.process.set_deadline(None)

    def cut_off(self, name: str) -> str:
        """Returns the warning for an env that did not close in time."""
        return (
            f"{name} did not close within {self.close_seconds:g} s, and was cut off. Its simulator may still be "
            "running; raise timeouts.close if it is only slow."
        )


def close_or_warn(name: str, close: Callable[[], None], process: Supervision) -> None:
    """Calls an env's `close`, and turns any error into a warning, since the run's result does not depend on it."""
    try:
        close()
    except (Exception, SystemExit) as error:
        process.warn(f"{name} raised in close:\n{masked_traceback(error)}")


@contextlib.contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    """Raises `_TimeIsUp` inside the block once `seconds` have passed, where the platform has SIGALRM."""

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
