"""Estimates how much of their time a lane's envs wait, and do not compute. The run's advice rests on it."""

from __future__ import annotations

import time

from tfdist.cluster.processes.resources import seconds_blocked

_PAUSE_SECONDS = 5.0  # between measurements, each of which reads a file twice


def _idle_clocks() -> tuple[float, float]:
    """This thread's and the process's. A thread that is blocked while its process computes waits for the GIL."""
    return seconds_blocked(), time.monotonic() - time.process_time()


class WaitingShare:
    """It measures one assignment now and then, and takes those in between to be like it."""

    def __init__(self) -> None:
        self._share, self._due_at = 0.0, 0.0
        self._before: tuple[float, float] | None = None

    def start(self) -> None:
        self._before = _idle_clocks() if time.monotonic() >= self._due_at else None

    def of(self, env_seconds: float) -> float:
        """The part of the `env_seconds` since `start` that was spent waiting."""
        if self._before and env_seconds:
            idle = min(now - before for now, before in zip(_idle_clocks(), self._before, strict=True))
            self._share, self._due_at = min(max(idle / env_seconds, 0.0), 1.0), time.monotonic() + _PAUSE_SECONDS
        return self._share * env_seconds
