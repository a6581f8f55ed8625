"""Joins the agents' reports of the same blocks of time. They share one random assignment, and so count once."""

from __future__ import annotations

import math
from dataclasses import replace

from tfdist.live.gate.plan import Comparison

_SILENT_SECONDS = 10.0
"""An agent that has not been heard for this long is not waited for."""


class BlockMerger:
    def __init__(self) -> None:
        self._waiting: dict[tuple[float, float, str, str, int], Comparison] = {}
        self._agents: dict[str, tuple[float, float]] = {}  # when each was heard, and up to when it had reported
        self._released_until = -math.inf

    def add(self, agent: str, comparisons: list[Comparison], reported_until: float, now: float) -> list[Comparison]:
        """Returns the comparisons that every agent has now reported, in order."""
        whole = [comparison for comparison in comparisons if not comparison.block_seconds]
        for new in comparisons:
            if new.block_seconds and new.ended > self._released_until:
                key = (new.ended, new.block_seconds, new.incumbent, new.challenger, len(new.totals))
                self._waiting[key] = _joined(self._waiting[key], new) if key in self._waiting else new
        self._agents[agent] = (now, reported_until)
        if self._waiting or len(self._agents) > 4096:
            self._agents = {name: heard for name, heard in self._agents.items() if now - heard[0] < _SILENT_SECONDS}
            until = min(reported for _, reported in self._agents.values())
            for key in sorted(key for key in self._waiting if key[0] <= until):
                whole.append(self._waiting.pop(key))
                self._released_until = max(self._released_until, key[0])
        return whole


def _joined(one: Comparison, other: Comparison) -> Comparison:
    return replace(
        one,
        totals=one.totals + other.totals,
        counts=one.counts + other.counts,
        missing=one.missing + other.missing,
        lowest=min(one.lowest, other.lowest),
        highest=max(one.highest, other.highest),
    )
