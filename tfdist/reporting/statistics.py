"""Counts a run's steps and episodes, averages its metrics, and measures where its time goes."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from tfdist.core.chunk import Chunk, Sums
from tfdist.core.events import Episode
from tfdist.envs.info import MAX_INFO_KEYS

RECENT_EPISODES = 100
NOTABLE_NETWORK_SHARE = 0.1
"""The share of the workers' time that their waits for the network must take to be mentioned."""
_LEAST_ROWS = 50
"""The number of rows of metrics that even a short run aims to write, since one a second would be too few to plot."""


@dataclass
class Counters:
    """A run's totals, such as its steps, episodes and updates, including those from before any resume."""

    steps: int = 0
    episodes: int = 0
    updates: int = 0
    dropped_steps: int = 0
    worker_restarts: int = 0
    seconds: float = 0.0


ALWAYS_LOGGED = frozenset(vars(Counters())) | {
    *("policy_version", "policy_lag", "steps_per_second", "mean_return", "episode_return", "episode_length")
}
"""The names of the metrics that every run logs, whatever its algorithm."""


@dataclass
class _Interval:
    """The measurements that a run has collected since its last update, or since its last row of metrics."""

    started: float
    first_step: int
    sums: Sums = field(default_factory=Sums)
    logged: dict[str, float] = field(default_factory=dict)
    """The latest value of each number that the user has logged."""


class RunStatistics:
    """Keeps a run's counters, and turns its sampled steps and its updates into rows of metrics."""

    def __init__(self, clock: Callable[[], float] = time.monotonic, total_steps: int | None = None) -> None:
        self.counters = Counters()
        self.policy_version = 0
        self.earlier_restarts = 0  # of workers, before this start
        self.last_evaluation: Mapping[str, Any] = {}
        self.rating: float | None = None  # in self-play
        self.stopwatch = Stopwatch(clock)
        self.recent_returns: deque[float] = deque(maxlen=RECENT_EPISODES)
        self.mean_return: float | None = None
        self.worker_seconds: dict[str, float] = dict.fromkeys(("envs", "envs_waiting", "acting", "network"), 0.0)
        self._recent_worker_seconds = dict(self.worker_seconds)
        self.last_update: dict[str, float] = {}
        """The metrics of the latest update alone."""
        self.own_names = set(ALWAYS_LOGGED)
        """The names of the metrics that the run itself logs, which the user may not log."""
        self._clock = clock
        self._steps_a_row = (total_steps or math.inf) / _LEAST_ROWS
        self._since_row = self._new_interval()
        self._since_update = self._new_interval()
        self._info_keys: dict[str, set[str]] = {"info": set(), "final": set()}
        """The keys of the envs' `info` that have become metrics, for steps and for the ends of episodes."""
        self._marks: deque[tuple[float, int]] = deque(maxlen=20)  # the time and the steps of some recent updates
        self._first_update: tuple[float, int] | None = None  # its time, and the version that it made
        self._steady_steps = 0
        self._steady_seconds = 0.0

    def state(self) -> dict[str, Any]:
        """Returns the plain data that a checkpoint keeps of these statistics."""
        info_keys = {kind: sorted(keys) for kind, keys in self._info_keys.items()}
        return {"counters": vars(self.counters), "recent_returns": list(self.recent_returns), "info_keys": info_keys}

    def resume(self, about: Mapping[str, Any], policy_version: int) -> None:
        self.counters = Counters(**about["counters"])
        self.policy_version = policy_version
        self.earlier_restarts = self.counters.worker_restarts
        self._since_row = self._new_interval()
        self._since_update = self._new_interval()
        self.recent_returns.extend(about["recent_returns"])
        self.mean_return = fmean(self.recent_returns) if self.recent_returns else None
        self._info_keys |= {kind: set(keys) for kind, keys in about["info_keys"].items()}
        self.last_evaluation = about.get("evaluation") or {}

    def waiting(self, activity: str) -> contextlib.AbstractContextManager[None]:
        """Returns a context that times a wait as `activity`, or as starting if no update has been made yet."""
        return self.stopwatch.timing(activity if self.has_updated else "starting")

    def summary(self) -> dict[str, Any]:
        times = {"chief_seconds": self.stopwatch.totals, "worker_seconds": self.worker_seconds}
        return {"dropped_steps": self.counters.dropped_steps, **times}

    def count(self, chunks: Sequence[Chunk], dropped: Sequence[Chunk] = ()) -> None:
        """Adds newly sampled steps, episodes and measurements to the totals. `dropped` were too old to train on."""
        self.counters.dropped_steps += sum(chunk.steps for chunk in dropped)
        for chunk in chunks:
            self.counters.steps += chunk.steps
            lag = (self.policy_version - chunk.version) * chunk.steps + chunk.sums.total("backlog_lag")
            self._add("policy_lag", lag, chunk.steps)
            if self._first_update and chunk.version >= self._first_update[1]:
                self._steady_steps += chunk.steps
        self._recent_worker_seconds = {key: 0.8 * seconds for key, seconds in self._recent_worker_seconds.items()}
        for chunk in (*dropped, *chunks):
            for episode in chunk.episodes:
                self._count_episode(episode)
            for name, (total, count) in chunk.sums.items():
                group, _, key = name.partition("/")
                if group == "seconds" and key in self.worker_seconds:
                    self.worker_seconds[key] += total
                    self._recent_worker_seconds[key] += total
                elif group == "info":
                    self._add_info("info", key, total, count)
                else:
                    self._add(name, total, count)
        self.mean_return = fmean(self.recent_returns) if self.recent_returns else None

    def _count_episode(self, episode: Episode) -> None:
        self.counters.episodes += 1
        self.recent_returns.append(episode.total_reward)
        self._add("episode_return", episode.total_reward, 1)
        self._add("episode_length", episode.length, 1)
        for name, value in episode.policy_returns.items():
            self._add(f"returns/{name}", value, 1)
        for key, value in episode.info.items():
            self._add_info("final", key, value, 1)
        if "is_success" in episode.info:
            self._add("success_rate", episode.info["is_success"], 1)

    def updated(self, metrics: Mapping[str, float], version: int) -> None:
        now = self._clock()
        self.counters.updates += 1
        self.counters.seconds += now - self._since_update.started
        self.policy_version = version
        if self._first_update is None:
            self._first_update = (now, version)
            self.stopwatch.switch("learning")
        self._steady_seconds = now - self._first_update[0]
        if len(self._marks) > 2 and now - self._marks[-2][0] < 0.5:
            self._marks.pop()
        self._marks.append((now, self.counters.steps))
        for name, value in metrics.items():
            self._add(name, value, 1)
        self.own_names.update(name for name in self._since_update.sums if "/" not in name)
        row = self._row_of(self._since_update)
        self.last_update = {name: value for name, value in row.items() if value is not None}
        self._since_update = self._new_interval()

    def log(self, numbers: Mapping[str, float]) -> None:
        self._since_row.logged.update(numbers)
        self._since_update.logged.update(numbers)

    def _add(self, name: str, total: float, count: int) -> None:
        if count:
            self._since_row.sums.add(name, total, count)
            self._since_update.sums.add(name, total, count)

    def _add_info(self, kind: str, key: str, total: float, count: int) -> None:
        """Records a number from an env's `info` as a metric. New keys past the first `MAX_INFO_KEYS` are ignored."""
        keys = self._info_keys[kind]
        if key in keys or len(keys) < MAX_INFO_KEYS:
            keys.add(key)
            self._add(f"{kind}/{key}", total, count)

    def _new_interval(self) -> _Interval:
        return _Interval(self._clock(), self.counters.steps)

    @property
    def has_updated(self) -> bool:
        """True once the run has made an update since it was started or resumed."""
        return self._first_update is not None

    @property
    def steps_per_second(self) -> float | None:
        """The env steps sampled per second since this process's first update, so start-up and backlog do not count."""
        return self._steady_steps / self._steady_seconds if self._steady_steps and self._steady_seconds else None

    def network_share(self, overall: bool = False) -> float:
        """Returns the share of the workers' time that went on waits for the network. Unless `overall`, only lately."""
        seconds = self.worker_seconds if overall else self._recent_worker_seconds
        return seconds["network"] and seconds["network"] / (seconds["network"] + seconds["envs"] + seconds["acting"])

    def bottleneck(self, overlapped: bool) -> str | None:
        """Returns what has lately limited the run's speed: "envs", "network", "learner" or "evaluation"."""
        found = self.stopwatch.bottleneck(overlapped)
        return "network" if found == "envs" and self.network_share() > 0.5 else found

    @property
    def recent_rate(self) -> float | None:
        marks = list(self._marks)
        return (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0]) if len(marks) > 1 else None

    def row(self, now_or_never: bool = False) -> dict[str, Any] | None:
        """Returns a row of the mean metrics since the last row, or None if no row is due or nothing is new."""
        interval = self._since_row
        is_new = self.counters.steps != interval.first_step or interval.logged
        is_due = self._clock() - interval.started >= 1 or self.counters.steps - interval.first_step >= self._steps_a_row
        if not (is_new and (is_due or now_or_never)):
            return None
        self._since_row = self._new_interval()
        return self._row_of(interval)

    def _row_of(self, interval: _Interval) -> dict[str, Any]:
        seconds = self._clock() - interval.started
        steps = self.counters.steps - interval.first_step
        means = {name: total / count for name, (total, count) in interval.sums.items()}
        ours = {**vars(self.counters), "policy_version": self.policy_version, "mean_return": self.mean_return}
        ours["steps_per_second"] = steps / seconds if steps and seconds else None
        ours |= {} if self.rating is None else {"rating": self.rating}
        return {**ours, **means, **interval.logged, **ours}  # ours come first, and cannot be replaced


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
        """Returns what limits the run's speed: "envs", "learner" or "evaluation". Unless `overall`, only lately."""
        spent = dict(self.totals if overall else self._lately)
        spent[self.activity] += self._clock() - self._since
        if not spent["sampling"]:
            return None
        # When sampling overlaps learning, any real wait shows that the envs cannot keep up.
        shares = {"envs": spent["sampling"] * (4 if overlapped else 1), "learner": spent["learning"]}
        shares["evaluation"] = spent["evaluation"] * (4 if overlapped else 1)
        return max(shares, key=shares.__getitem__)
