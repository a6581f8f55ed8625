"""The state of the user's own loop as it was when it last published, since that loop may stop in mid-update."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfdist.reporting.statistics import Counters
from tfdist.store import tracked as tracking

_MOST_DATA_BYTES = 2**20


class PublishedState:
    """Copies each tracked object at each publish, except data so large that it would slow the loop: a replay."""

    def __init__(self, tracked: Mapping[str, Any], counters: Counters) -> None:
        self._tracked = tracked
        self._large: set[str] = set()
        self.keep(counters)

    def keep(self, counters: Counters) -> None:
        self.counters = dataclasses.replace(counters)
        self._copies: dict[str, dict[str, np.ndarray]] = {}
        for name, value in self._tracked.items():
            if name in self._large:
                continue
            state = tracking.capture({name: value})
            if tracking.has_variables(value) or sum(array.nbytes for array in state.values()) <= _MOST_DATA_BYTES:
                self._copies[name] = {key: np.array(array) for key, array in state.items()}
            else:
                self._large.add(name)

    def variables_have_changed(self) -> bool:
        for name, value in self._tracked.items():
            if tracking.has_variables(value):
                then, now = self._copies[name], tracking.capture({name: value})
                if then.keys() != now.keys() or not all(np.array_equal(then[key], now[key]) for key in now):
                    return True
        return False

    def state(self) -> dict[str, np.ndarray]:
        state = tracking.capture({name: self._tracked[name] for name in self._large})
        for copy in self._copies.values():
            state |= copy
        return state
