"""Measures how the chief spends its time, to find the bottleneck of a run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator


class Stopwatch:
    """Adds up the time that the chief spends starting, waiting for samples, learning, evaluating and saving."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._since = clock()
        self.activity = "starting"
        self.totals = dict.fromkeys(("starting", "sampling", "learning", "evaluation", "saving"), 0.0)
        self._lately = dict(self.totals)

    def switch(self, activity: str) -> None:
        now = self._clock()
        spent = now - self._since
        self._since = now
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
        """Returns "envs", "learner" or "evaluation", whichever has limited the run lately, or `overall`."""
        spent = dict(self.totals if overall else self._lately)
        spent[self.activity] += self._clock() - self._since
        if not spent["sampling"]:
            return None
        # When sampling overlaps learning, any real wait shows that the envs cannot keep up.
        shares = {"envs": spent["sampling"] * (4 if overlapped else 1), "learner": spent["learning"]}
        shares["evaluation"] = spent["evaluation"] * (4 if overlapped else 1)
        return max(shares, key=shares.__getitem__)
