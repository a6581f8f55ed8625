"""Reports errors from an agent's background threads, where an exception would reach nobody."""

import contextlib
import time
from collections.abc import Iterator

from tfdist.core.errors import TfdistError
from tfdist.reporting.log import package_log

_REPEAT_SECONDS = 600.0
_MOST_REMEMBERED = 64


class Problems:
    """Logs an agent's background errors without repeating them, and keeps the latest one for `Agent.stats`."""

    def __init__(self) -> None:
        self.latest: str | None = None
        self._logged_at: dict[str, float] = {}

    def report(self, problem: str) -> None:
        """Logs an error message, unless it was logged recently, and keeps it as the latest for `Agent.stats`."""
        self.latest = problem
        self.warn(problem)

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Catches a `TfdistError` from the `with` block, logs it, and keeps it as the agent's latest error."""
        try:
            yield
        except TfdistError as error:
            self.report(str(error))

    def warn(self, problem: str) -> None:
        """Logs a problem, unless the same one was logged in the last ten minutes."""
        now = time.monotonic()
        logged_at = self._logged_at
        if problem not in logged_at or now - logged_at[problem] > _REPEAT_SECONDS:
            self._logged_at = {**(logged_at if len(logged_at) < _MOST_REMEMBERED else {}), problem: now}
            package_log.warning("tfdist: %s", problem)

    def forget(self, problem: str | None) -> None:
        """Clears an error that is over, so that `Agent.stats` stops showing it and a repeat is logged at once."""
        self._logged_at = {other: at for other, at in self._logged_at.items() if other != problem}
        if self.latest == problem:
            self.latest = None
