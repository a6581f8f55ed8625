"""Shows a run's status: redrawn in a terminal, and as a plain line now and then elsewhere."""

import logging
import time
from collections.abc import Mapping
from typing import Any

from rich.console import Group
from rich.progress_bar import ProgressBar
from rich.text import Text

from tfdist.reporting.log import RunLog, printable
from tfdist.reporting.statistics import NOTABLE_NETWORK_SHARE

_LINE_SECONDS = 5.0
_LIVE_COUNTS = {"episodes": "episodes", "dropped": "dropped_steps"}
_ENDED = ("finished", "failed", "stopped", "lost")

AT_REST = {"steps_per_second": None, "sampled_steps": 0, "bottleneck": None, "waiting_for": ""}
"""The values that replace a status's measurements of the present, once its run has ended."""


def clock_time(seconds: float) -> str:
    """Formats seconds as M:SS, or from one hour as H:MM:SS."""
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}" if minutes >= 60 else f"{minutes}:{seconds:02d}"


def amount(number: float) -> str:
    """Formats a number with three significant digits, or from 100 as a whole number with thousands separators."""
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"


def without_stale_parts(status: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns a run's status as it is shown. A run that has ended has no tasks, rates or bottleneck."""
    return {**status, **AT_REST, "tasks": [], "network_share": 0} if status["state"] in _ENDED else status


def describe(status: Mapping[str, Any]) -> str:
    """Returns a run's status as one line of text."""
    status = without_stale_parts(status)
    steps = status["steps"]
    total = status["total_steps"]
    rate = status["steps_per_second"]
    unit = "decisions" if status.get("source") == "agents" else "steps"
    parts = [f"{unit} {steps:,}" + (f"/{total:,} ({min(steps / total, 1):.0%})" if total else "")]
    if status["sampled_steps"] and (not rate or status["sampled_steps"] > 2 * rate):
        parts[0] += f" +{status['sampled_steps']:,} sampled"
    if rate:
        parts.append(f"{amount(rate)} {unit}/s")
    if rate and total and status["state"] == "running":
        parts.append(f"{clock_time(max(total - steps, 0) / rate)} left")
    shown = {"return": "mean_return", "reward": "mean_reward", "evaluation": "evaluation_return"}
    if status["state"] == "starting":  # the run does not yet know which scores apply
        shown = {}
    elif status.get("rating") is not None:  # the return of a game against itself says nothing
        shown = {"rating": "rating"}
    elif unit == "decisions" and not 0 < status["episodes"] < steps:  # each decision that stands alone is an episode
        del shown["return"]
    parts += [f"{label} {amount(status[key])}" for label, key in shown.items() if status[key] is not None]
    if status.get("win_rate") is not None:
        parts.append(f"win rate {status['win_rate']:.0%}")
    for job in ("worker", "agent"):
        count = sum(task["job"] == job for task in status["tasks"])
        parts += [f"{job}s {count}"] if count else []
    if unit == "decisions":
        parts += [f"{label} {status[key]:,}" for label, key in _LIVE_COUNTS.items() if status[key]]
    if status["worker_restarts"]:
        parts.append(f"restarts {status['worker_restarts']:,}")
    if status.get("pinned_version") is not None:
        parts.append(f"pinned to version {status['pinned_version']}")
    elif status.get("pins_fallback"):
        parts.append("pinned to the fallback")
    elif status.get("deployment") in ("shadow", "gated"):
        parts.append(_about_the_gate(status))
    if status.get("network_share", 0) >= NOTABLE_NETWORK_SHARE:
        parts.append(f"network waits {status['network_share']:.0%}")
    if status["waiting_for"]:
        parts.append(f"waiting for {status['waiting_for']}")
    elif status["state"] == "starting":
        parts.append("starting")
    elif status["bottleneck"]:
        parts.append(f"bottleneck: {status['bottleneck']}")
    return " | ".join(parts)


def _about_the_gate(status: Mapping[str, Any]) -> str:
    promoted = status["promoted_version"]
    candidate = status["candidate_version"]
    text = f"{status['deployment']}: {'the fallback' if promoted is None else f'version {promoted:,}'} decides"
    if candidate is None:
        return text
    return f"{text}, and version {candidate:,} has {min(status['candidate_evidence'], 1):.0%} of the evidence it needs"


class Progress:
    """Shows a run's status line, with a progress bar in a terminal."""

    def __init__(self, log: RunLog) -> None:
        self._log = log
        self._started = time.monotonic()
        self._next_line = self._started + _LINE_SECONDS

    def show(self, status: Mapping[str, Any]) -> None:
        now = time.monotonic()
        line = f"[{clock_time(now - self._started)}] {describe(status)}"
        if self._log.terminal.can_draw:
            bar = [ProgressBar(status["total_steps"], status["steps"])] if status["total_steps"] else []
            self._log.terminal.redraw(Group(Text(printable(line)), *bar))
        if now >= self._next_line:
            # Lines get rarer as the run goes on, so that a night's log stays short.
            self._next_line = now + min(max(_LINE_SECONDS, (now - self._started) / 20), 60)
            self._log.log(logging.DEBUG if self._log.terminal.can_draw else logging.INFO, line)
