"""Logging. A run or a command has a logger of its own; code inside the user's process uses `package_log`."""

from __future__ import annotations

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
from tfdist.reporting.streams import fill_closed_descriptors
from tfdist.store.files import open_private

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Masks secrets, and shows control characters as escapes so that an env's text cannot drive the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), mask(text))


def _escape(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


package_log = logging.getLogger("tfdist")
"""The user's own logging configuration decides where this goes."""
package_log.addFilter(_escape)


class RunLog(logging.Logger):
    """Warnings always reach standard error, and `info` does if `verbose`. `debug` is for the log file alone.

    It stands outside logging's tree of loggers, so two runs in one process do not mix. It never raises: a closed
    terminal or a full disk must not end a run.
    """

    def __init__(self, verbose: bool) -> None:
        super().__init__("tfdist")
        fill_closed_descriptors()
        self.terminal, self._file = Terminal(logging.INFO if verbose else logging.WARNING), _LogFile()
        self.addFilter(_escape)
        self.addHandler(self.terminal)
        self.addHandler(self._file)

    def isEnabledFor(self, level: int) -> bool:
        """People call `logging.disable` to quieten TensorFlow, and still need the run's warnings."""
        return True

    def write_to(self, path: Path) -> None:
        """What has been logged so far goes there too."""
        self._file.open(path)

    def close(self) -> None:
        self.terminal.release_stream()


def _line(record: logging.LogRecord) -> str:
    return f"Warning: {record.msg}" if record.levelno >= logging.WARNING else str(record.msg)


class _LogFile(logging.Handler):
    """Opens the file for each line, so that it follows a run directory that was deleted and made again."""

    def __init__(self) -> None:
        super().__init__()
        self._path: Path | None = None
        self._unwritten: deque[str] = deque(maxlen=100)

    def open(self, path: Path) -> None:
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        self._unwritten.append(f"{logging.Formatter().formatTime(record, '%Y-%m-%d %H:%M:%S')} {_line(record)}\n")
        if self._path:
            with contextlib.suppress(OSError), open_private(self._path, "ab") as file:
                file.write("".join(self._unwritten).encode())
                self._unwritten.clear()


def _duplicate_stderr() -> IO[str] | None:
    """A second handle on the real standard error, which still works while `quiet.silenced` holds the first."""
    with contextlib.suppress(Exception):
        if sys.stderr.fileno() == 2:
            return os.fdopen(os.dup(2), "w", buffering=1, encoding=sys.stderr.encoding, errors="backslashreplace")
    return None


class Terminal(logging.Handler):
    """Prints to standard error, above a progress display if that is a terminal."""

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
        """Shows `renderable` below the messages, in place of the last one."""
        with self._locked():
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

    def release_stream(self) -> None:
        """Not `close`, which logging calls on every handler when the user configures it."""
        self.stop_drawing()
        with self._locked():
            if self._duplicate:
                self._duplicate.close()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        assert self.lock
        with self.lock, contextlib.suppress(OSError, ValueError):
            yield
