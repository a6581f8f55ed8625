"""Tells the user which settings would make a run finish sooner."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from gymnasium.spaces import Box

from tfdist.config.env_counts import envs_at_a_time, how_to_step
from tfdist.config.schema import Config
from tfdist.config.sections import ModelSettings
from tfdist.core.env_spaces import EnvSpaces
from tfdist.reporting.progress import clock_time
from tfdist.reporting.statistics import RunStatistics
from tfdist.sampling.hindsight import has_goals

SLOW_STEP_SECONDS = 0.01
"""The seconds per env step, over all workers, above which an env counts as slower than a gradient step."""

_LONG_WAIT_SECONDS = 120
_MUCH_NETWORK = 0.2
_TIMING_SECONDS = 20.0
_LEAST_SECONDS_TO_JUDGE = 1.0
_LARGE_SHARE = 0.2
_MOSTLY_WAITING = 0.6
_MORE_WAITING_ENVS = 4  # times as many
_MANY_CORES = 16


@dataclass
class Advisor:
    """Logs advice on speeding up a run while that run is still going. Each piece of advice is given once."""

    config: Config
    env: EnvSpaces
    statistics: RunStatistics
    log: logging.Logger
    cpus: int
    times_first_batch: bool
    _started: float = field(default_factory=time.monotonic)
    _has_told_of_waiting: bool = False

    def while_waiting(self, sampled_steps: Callable[[], int]) -> None:
        """Warns if the first steps show that learning will begin only after a long time."""
        seconds = time.monotonic() - self._started
        if self.times_first_batch and seconds >= _TIMING_SECONDS and (steps := sampled_steps()):
            self.times_first_batch = False
            if warning := long_first_wait(self.config, steps / seconds, steps):
                self.log.warning(f"{warning} {fewer_steps(self.config, self.env)}".rstrip())

    def after_batch(self) -> None:
        if not self._has_told_of_waiting and (text := about_waiting(self.statistics, self.config, self.cpus)):
            self._has_told_of_waiting = True
            self.log.info(text)


def fewer_steps(config: Config, env: EnvSpaces) -> str:
    """Returns advice on settings that learn from fewer env steps, or an empty string if there are none."""
    if env.is_game:  # among agents that all learn, a replay goes out of date
        return ""
    (spaces,) = env.distinct
    settings = config.algorithm
    changes = []
    is_recurrent = isinstance(config.model, ModelSettings) and config.model.memory
    is_bounded = all(isinstance(leaf.space, Box) and leaf.space.is_bounded() for leaf in spaces.action.leaves)
    best = "ppo"
    if not is_recurrent and not spaces.action.has_box:
        best = "dqn"
    elif not is_recurrent and is_bounded:
        best = "crossq"
    if settings.name != best:
        changes.append(f"algorithm={best}")
    if best == "dqn" and getattr(settings, "samples_per_insert", 0) < 128:
        changes.append("algorithm.samples_per_insert=128")
    if best == "ppo" and getattr(settings, "epochs", 0) < 20:
        changes.append("algorithm.epochs=20")
    if has_goals(spaces) and best != "ppo" and not (getattr(settings, "hindsight", False) or config.vector_env):
        changes.append("algorithm.hindsight=true")
    reason = "The learner has time to spare, so a run that needs fewer steps should finish sooner"
    return f"{reason}: try {' '.join(changes)}." if changes else ""


def long_first_wait(config: Config, steps_per_second: float, steps_so_far: int = 0) -> str:
    """Returns a warning that says when learning will begin, or an empty string if that is soon."""
    settings = config.algorithm
    batch_steps = settings.unrolls * settings.unroll_steps
    steps = max(batch_steps, getattr(settings, "learning_starts", 0))
    key = "batch_steps" if steps == batch_steps else "learning_starts"
    if steps_so_far >= steps or steps / steps_per_second < _LONG_WAIT_SECONDS:
        return ""
    return (
        f"at {steps_per_second:.3g} steps a second, learning begins only after {clock_time(steps / steps_per_second)}, "
        f"when {steps:,} steps are in. To begin sooner, lower algorithm.{key}."
    )


def is_large_part(statistics: RunStatistics, seconds: float) -> bool:
    """Returns True if `seconds` are so much of a run's whole time that advice on their cause is worth giving."""
    return seconds >= max(_LARGE_SHARE * sum(statistics.stopwatch.totals.values()), _LEAST_SECONDS_TO_JUDGE)


class _Counts(NamedTuple):
    """A run's worker processes, its training envs, and how many of those envs a batch lets step at the same time."""

    workers: int
    envs: int
    at_a_time: int

    @classmethod
    def of(cls, config: Config) -> "_Counts":
        workers = _worker_tasks(config) * (1 if config.cluster.worker is None else config.worker_processes)
        envs = config.envs or workers * (config.envs_per_worker or 1)
        return cls(workers, envs, envs_at_a_time(config, envs))

    @property
    def busy_workers(self) -> int:
        return min(self.workers, self.at_a_time)


def _worker_tasks(config: Config) -> int:
    return len(config.cluster.worker or ()) or config.workers or 1


def _setting_for_workers(config: Config, workers: int) -> str:
    """Returns the `key=value` that gives a run at least this many worker processes."""
    if config.cluster.worker is None:
        return f"workers={workers}"
    return f"worker_processes={-(-workers // _worker_tasks(config))}"


def advice(statistics: RunStatistics, config: Config, cpus: int) -> str:
    """Returns a sentence on what limited a run's speed and what to change, or an empty string."""
    bottleneck = statistics.stopwatch.bottleneck(overlapped=config.policy_lag > 0, overall=True)
    totals = statistics.stopwatch.totals
    dropped = statistics.counters.dropped_steps
    if dropped and config.source.is_served:
        return f"{dropped:,} decisions were dropped: it learns only from recent ones that its own policy sampled."
    if dropped > 0.1 * statistics.counters.steps:
        return f"{dropped:,} steps were dropped as too old: raise max_policy_lag, or algorithm.batch_steps."
    large = {name for name, seconds in totals.items() if is_large_part(statistics, seconds)}
    if bottleneck == "evaluation" and "evaluation" in large:
        return "The bottleneck was evaluation: set a larger evaluation.every_steps, or fewer evaluation.episodes."
    could_overlap = not config.policy_lag and config.source.has_envs and large >= {"sampling", "learning"}
    overlap = " max_policy_lag=1 would let sampling overlap learning." if could_overlap else ""
    if bottleneck == "learner" and "learning" in large:
        return f"The bottleneck was the learner: use fewer or larger gradient steps, or a GPU.{overlap}"
    if bottleneck != "envs" or "sampling" not in large or not config.source.has_envs:
        return ""
    if statistics.network_share(overall=True) >= _MUCH_NETWORK:
        return _about_the_network(statistics, config)
    if waiting := about_waiting(statistics, config, cpus):
        return waiting
    if (share := _waiting_share(statistics, config, cpus)) >= _MOSTLY_WAITING:
        return _describe_waiting(share, "the cores were too busy for more, so stop other programs or add machines")
    counts = _Counts.of(config)
    envs, acting = (statistics.worker_seconds[name] / counts.busy_workers for name in ("envs", "acting"))
    if not is_large_part(statistics, envs + acting):  # the rest went on messages, which more workers would add to
        return overlap.lstrip()
    if acting > envs:
        more = how_to_step(config, 2 * counts.at_a_time)
        return f"The bottleneck was the envs, mostly in acting: shrink the model, or {more}.{overlap}"
    return f"The bottleneck was the envs: {_about_computing(config, counts, cpus)}.{overlap}"


def _about_the_network(statistics: RunStatistics, config: Config) -> str:
    """Returns advice for a run whose workers often wait for their reports, assignments or weights to travel."""
    change = "set max_policy_lag=2, so that they sample meanwhile"
    if config.policy_lag:
        change = "raise max_policy_lag or algorithm.batch_steps, or move them nearer to the chief and the ps"
    return (
        f"The workers waited for the network for {statistics.network_share(overall=True):.0%} of their time: {change}."
    )


def _about_computing(config: Config, counts: _Counts, cpus: int) -> str:
    """Returns advice on the setting that would give more cores to envs whose steps are limited by the CPU."""
    is_local = config.cluster.worker is None
    if config.workers == 0:
        return "unset workers=0, so that they run in several processes"
    if is_local and counts.workers < min(cpus, counts.at_a_time):
        return f"there are {cpus} cores, so set workers={min(cpus, counts.at_a_time)}"
    available, what = (cpus, "cores") if is_local else (counts.workers, "workers")
    if counts.at_a_time < available:
        return f"only {counts.at_a_time} of the {available} {what} stepped them, so {how_to_step(config, available)}"
    more = "add cores or machines" if is_local and cpus < _MANY_CORES else "add machines"
    return more if counts.at_a_time > available else f"{more}, and raise envs to match"


def about_waiting(statistics: RunStatistics, config: Config, cpus: int) -> str:
    """Returns advice for a run that is held up by envs which mostly wait rather than compute, or an empty string."""
    seconds = statistics.worker_seconds
    counts = _Counts.of(config)
    working = seconds["envs"] + seconds["acting"]
    # Until the first update, the wait for a batch counts as starting.
    sampling = statistics.stopwatch.totals["sampling"] or working / counts.at_a_time
    share = _waiting_share(statistics, config, cpus)
    if share < _MOSTLY_WAITING or not is_large_part(statistics, sampling):
        return ""
    more_envs = _MORE_WAITING_ENVS * counts.at_a_time
    has_idle_cores = _MORE_WAITING_ENVS * (working - seconds["envs_waiting"]) < cpus * sampling
    if counts.workers < counts.at_a_time and not (config.env_threads or config.vector_env):
        setting = _setting_for_workers(config, counts.at_a_time) if config.envs else "env_threads=true"
        change = f"set {setting}, so that they wait at the same time"
    elif has_idle_cores or config.cluster.worker is not None:
        change = f"{how_to_step(config, more_envs)}, so that more wait at the same time"
    elif not config.policy_lag and is_large_part(statistics, sampling - working / counts.at_a_time):
        change = "set max_policy_lag=2, so that the quick ones need not wait for the slow"
    else:
        return ""
    return _describe_waiting(share, change)


def _waiting_share(statistics: RunStatistics, config: Config, cpus: int) -> float:
    """Returns the share of the workers' time in which their envs waited, as for I/O, and did not compute."""
    seconds = statistics.worker_seconds
    waiting = seconds["envs_waiting"]
    computing = seconds["envs"] + seconds["acting"] - waiting
    if config.cluster.worker is None:  # any more than the cores could do was spent queueing for one
        computing = min(computing, cpus * sum(statistics.stopwatch.totals.values()))
    return waiting / max(waiting + computing, 1.0)


def _describe_waiting(share: float, change: str) -> str:
    return f"The envs spend {share:.0%} of their time waiting, not computing: {change}."
