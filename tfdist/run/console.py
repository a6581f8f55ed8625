"""What a run says: on standard error, and in its log file."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
import time
from collections import deque
from pathlib import Path
from typing import IO, Any

from rich.console import Console as RichConsole
from rich.live import Live
from rich.text import Text

from tfdist.run.streams import fill_closed_descriptors

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Shows control characters as escapes, so that an env's or a peer's text cannot drive the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _own_stderr() -> IO[str] | None:
    """A second handle on the real standard error, which stays audible while `quiet.muffled` holds the first."""
    with contextlib.suppress(Exception):
        if sys.stderr.fileno() == 2:
            return os.fdopen(os.dup(2), "w", buffering=1, encoding=sys.stderr.encoding, errors="backslashreplace")
    return None


class Console:
    """Thread-safe, and never raises: a closed terminal or a full disk must not end a run."""

    def __init__(self, verbose: bool) -> None:
        fill_closed_descriptors()
        self.verbose = verbose
        self._own = _own_stderr()
        self._stream = self._own or sys.stderr
        self._log: Path | None = None
        self._unlogged: deque[str] = deque(maxlen=100)
        self._lock = threading.RLock()
        self._live: Live | None = None
        terminal = RichConsole(file=self._stream, force_jupyter=False)
        self.is_terminal = bool(self._own and self._own.isatty()) and not terminal.is_dumb_terminal
        self._terminal = terminal

    def log_to(self, path: Path) -> None:
        """What has been said so far goes there too."""
        with self._lock:
            self._log = path
            self._append("".join(self._unlogged))

    def _append(self, lines: str) -> None:
        if self._log:
            with contextlib.suppress(OSError), self._log.open("a", encoding="utf-8") as file:
                file.write(lines)
        else:
            self._unlogged.append(lines)

    def note(self, text: str) -> None:
        self._say(text, self.verbose)

    def warn(self, text: str) -> None:
        self._say(f"Warning: {text}", True)

    def record(self, text: str) -> None:
        """For the log file alone."""
        self._say(text, False)

    def _say(self, text: str, aloud: bool) -> None:
        text = printable(text)
        with self._lock:
            self._append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")
            with contextlib.suppress(OSError, ValueError):
                if aloud and self._live:
                    self._terminal.print(Text(text), soft_wrap=True)
                elif aloud and self._stream:
                    print(text, file=self._stream, flush=True)

    def redraw(self, renderable: Any) -> None:
        """Shows `renderable` below the messages, in place of the last one. For a terminal only."""
        with self._lock, contextlib.suppress(OSError, ValueError):
            if not self._live:
                options: Any = {"redirect_stdout": False, "redirect_stderr": False, "auto_refresh": False}
                self._live = Live(console=self._terminal, transient=True, **options)
                self._live.start()
                self._terminal.show_cursor(True)  # a SIGKILL would leave it hidden
            self._live.update(renderable, refresh=True)

    def stop_drawing(self) -> None:
        with self._lock, contextlib.suppress(OSError, ValueError):
            live, self._live = self._live, None
            if live:
                live.stop()

    def close(self) -> None:
        self.stop_drawing()
        with self._lock, contextlib.suppress(OSError):
            if self._own:
                self._own.close()
