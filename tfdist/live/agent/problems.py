"""Reports errors from an agent's background threads, where an exception would reach nobody."""

from __future__ import annotations

import time

from tfdist.reporting.log import package_log

_REPEAT_SECONDS = 600.0
_MOST_REMEMBERED = 64


class Problems:
    """Logs an agent's problems without repeating them, and keeps the latest one for `Agent.stats`."""

    def __init__(self) -> None:
        self.latest: str | None = None
        self._logged_at: dict[str, float] = {}

    def report(self, problem: str) -> None:
        """Logs a problem as `warn` does, and keeps it as the latest."""
        self.latest = problem
        self.warn(problem)

    def warn(self, problem: str) -> None:
        """Logs a problem, unless the same one was logged in the last ten minutes."""
        now = time.monotonic()
        logged_at = self._logged_at
        if problem not in logged_at or now - logged_at[problem] > _REPEAT_SECONDS:
            self._logged_at = {**(logged_at if len(logged_at) < _MOST_REMEMBERED else {}), problem: now}
            package_log.warning("tfdist: %s", problem)

    def forget(self, problem: str | None) -> None:
        """Records that a problem is over."""
        self._logged_at = {other: at for other, at in self._logged_at.items() if other != problem}
        if self.latest == problem:
            self.latest = None
