"""Blanks out the secrets that tasks print into a run's `logs` folder."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

from tfdist.config.secrets import known_secrets


class LogScrubber:
    """Overwrites each known secret with asterisks.

    An env, a library written in C or a simulator's own process may print a secret straight into its task's log. The
    asterisks are written in place and have the secret's length, so the task can go on appending meanwhile.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._scrubbed: dict[Path, tuple[int, int]] = {}
        """The size and the time of change that each file had when it was last read."""

    def scrub_all(self) -> None:
        """Reads each log whole, since one may have been emptied and have grown again between two calls of `scrub`."""
        self._scrubbed.clear()
        self.scrub()

    def scrub(self) -> None:
        """Reads only what has been added to each log."""
        if not (secrets := known_secrets()):
            return
        pattern = re.compile(secrets.pattern.encode(errors="replace"))
        with contextlib.suppress(OSError):
            for path in self._folder.glob("*.log*"):
                with contextlib.suppress(OSError):
                    self._scrub_file(path, pattern)

    def _scrub_file(self, path: Path, pattern: re.Pattern[bytes]) -> None:
        status = path.stat()
        size, changed_at = self._scrubbed.get(path, (0, 0))
        if (size, changed_at) == (status.st_size, status.st_mtime_ns):
            return
        longest_secret = len(pattern.pattern)  # one may have been half written at the last reading
        start = max(size - longest_secret, 0) if status.st_size > size else 0
        with path.open("r+b") as file:
            file.seek(start)
            for match in pattern.finditer(file.read()):
                file.seek(start + match.start())
                file.write(b"*" * len(match[0]))
        self._scrubbed[path] = (status.st_size, status.st_mtime_ns)
