"""Where the chief's time goes, and so what the bottleneck is."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator


class Stopwatch:
    """Divides the chief's time between starting, sampling (waiting for it), learning, evaluation and saving."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._since = clock, clock()
        self.activity = "starting"
        self.totals = dict.fromkeys(("starting", "sampling", "learning", "evaluation", "saving"), 0.0)
        self._lately = dict(self.totals)

    def switch(self, activity: str) -> None:
        now = self._clock()
        spent, self._since = now - self._since, now
        self.totals[self.activity] += spent
        self._lately = {name: seconds * 0.95 for name, seconds in self._lately.items()}
        self._lately[self.activity] += spent
        self.activity = activity

    @contextlib.contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        before = self.activity
        self.switch(activity)
        try:
            yield
        finally:
            self.switch(before)

    def bottleneck(self, overlapped: bool, overall: bool = False) -> str | None:
        spent = dict(self.totals if overall else self._lately)
        spent[self.activity] += self._clock() - self._since
        if not spent["sampling"]:
            return None
        # When sampling overlaps learning, any real wait shows that the envs cannot keep up.
        shares = {"envs": spent["sampling"] * (4 if overlapped else 1), "learner": spent["learning"]}
        shares["evaluation"] = spent["evaluation"] * (4 if overlapped else 1)
        return max(shares, key=shares.__getitem__)
