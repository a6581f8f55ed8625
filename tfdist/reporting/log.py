"""The loggers: each run or command has a `RunLog`, and other code in the user's process uses `package_log`."""

import contextlib
import logging
import os
import re
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from tfdist.config.secrets import mask
from tfdist.store.files import open_private

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Masks secrets, and shows control characters as escapes so that an env's text cannot drive the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), mask(text))


def _escape(record: logging.LogRecord) -> bool:
    record.msg = printable(record.getMessage())
    record.args = ()
    return True


package_log = logging.getLogger("tfdist")
"""The logger for code outside a run, such as a live agent. The user's logging configuration decides where it writes."""
package_log.addFilter(_escape)


class RunLog(logging.Logger):
    """A run's logger. Warnings go to standard error, `info` does too if `verbose`, and all goes to the log file.

    It stands outside logging's tree of loggers, so two runs in one process do not mix. It never raises: a closed
    terminal or a full disk must not end a run.
    """

    def __init__(self, verbose: bool) -> None:
        super().__init__("tfdist")
        _fill_closed_descriptors()
        self.terminal = Terminal(logging.INFO if verbose else logging.WARNING)
        self._file = _LogFile()
        self.addFilter(_escape)
        self.addHandler(self.terminal)
        self.addHandler(self._file)

    def isEnabledFor(self, level: int) -> bool:
        """Always returns True, since people who call `logging.disable` to quieten TensorFlow still need warnings."""
        return True

    def write_to(self, path: Path) -> None:
        """Writes the log to this file from the next line on, beginning with the lines logged so far."""
        self._file.path = path

    def close(self) -> None:
        self.terminal.release_stream()


def _line(record: logging.LogRecord) -> str:
    return f"Warning: {record.msg}" if record.levelno >= logging.WARNING else str(record.msg)


class _LogFile(logging.Handler):
    """Appends log lines to a file. It opens the file for each, so a deleted directory can be made again."""

    def __init__(self) -> None:
        super().__init__()
        self.path: Path | None = None
        self._unwritten: deque[str] = deque(maxlen=100)

    def emit(self, record: logging.LogRecord) -> None:
        self._unwritten.append(f"{logging.Formatter().formatTime(record, '%Y-%m-%d %H:%M:%S')} {_line(record)}\n")
        if self.path:
            with contextlib.suppress(OSError), open_private(self.path, "ab") as file:
                file.write("".join(self._unwritten).encode())
                self._unwritten.clear()


def _duplicate_stderr() -> IO[str] | None:
    """Returns a duplicate of standard error, which still prints while `quiet.silenced` redirects the original."""
    with contextlib.suppress(Exception):
        if sys.stderr.fileno() == 2:
            return os.fdopen(os.dup(2), "w", buffering=1, encoding=sys.stderr.encoding, errors="backslashreplace")
    return None


class Terminal(logging.Handler):
    """A logging handler that prints to standard error. In a terminal, messages appear above the progress display."""

    def __init__(self, level: int) -> None:
        super().__init__(level)
        self._duplicate = _duplicate_stderr()
        self._stream = self._duplicate or sys.stderr
        self._console = Console(file=self._stream, force_jupyter=False)
        self._display: Live | None = None
        is_terminal = bool(self._duplicate and self._duplicate.isatty()) and not self._console.is_dumb_terminal
        self.can_draw = is_terminal and level <= logging.INFO

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError, ValueError):
            if self._display:
                self._console.print(Text(_line(record)), soft_wrap=True)
            elif self._stream:
                print(_line(record), file=self._stream, flush=True)

    def redraw(self, renderable: RenderableType) -> None:
        """Draws `renderable` as the progress display below the log messages, in place of the previous display."""
        with self._locked():
            if _shows_a_prompt(self._stream):
                return
            if not self._display:
                self._display = Live(
                    console=self._console,
                    transient=True,
                    auto_refresh=False,
                    redirect_stdout=False,
                    redirect_stderr=False,
                )
                self._display.start()
                self._console.show_cursor(True)  # a SIGKILL would leave it hidden
            self._display.update(renderable, refresh=True)

    def stop_drawing(self) -> None:
        with self._locked():
            display, self._display = self._display, None
            if display:
                display.stop()

    def release_stream(self) -> None:  # not `close`, which logging calls whenever the user configures it
        """Stops the progress display, and closes this handler's duplicate of standard error."""
        self.stop_drawing()
        with self._locked():
            if self._duplicate:
                self._duplicate.close()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        assert self.lock
        with self.lock, contextlib.suppress(OSError, ValueError):
            yield


def _shows_a_prompt(terminal: IO[str]) -> bool:
    """Checks whether a line editor, such as a debugger's, is reading keys from a terminal."""
    if sys.platform != "win32":
        import termios
        import tty

        with contextlib.suppress(termios.error):  # the terminal has hung up
            return not termios.tcgetattr(terminal)[tty.LFLAG] & termios.ICANON
    return False


def _fill_closed_descriptors() -> None:
    """Opens the null device on any of descriptors 0 to 2 that is closed, so that no file takes its number."""
    for number in (0, 1, 2):
        try:
            os.fstat(number)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # which takes the lowest free number


def fill_closed_streams() -> None:
    """Replaces any of `sys.stdin`, `sys.stdout` and `sys.stderr` that is closed or None with the null device."""
    _fill_closed_descriptors()
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        stream = getattr(sys, name)
        if stream is None or getattr(stream, "closed", False):
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
