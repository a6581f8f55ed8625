"""Tells the user which settings would make a run finish sooner."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from gymnasium.spaces import Box, Discrete

from tfdist.config.schema import Config
from tfdist.config.sections import ModelSettings
from tfdist.core.env_spaces import EnvSpaces
from tfdist.reporting.progress import clock_time
from tfdist.reporting.statistics import RunStatistics
from tfdist.sampling.hindsight import has_goals

SLOW_STEP_SECONDS = 0.01
"""The seconds per env step, over all workers, above which an env counts as slower than a gradient step."""

_LONG_WAIT_SECONDS = 120
_TIMING_SECONDS = 20.0
_LEAST_SECONDS_TO_JUDGE = 1.0


@dataclass
class Advisor:
    """Logs advice on speeding up a run while that run is still going. Each piece of advice is given once."""

    config: Config
    env: EnvSpaces
    statistics: RunStatistics
    log: logging.Logger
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
        if not self._has_told_of_waiting and (text := about_waiting(self.statistics, self.config)):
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
    if not is_recurrent and isinstance(spaces.action.space, Discrete):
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
        f"when {steps:,} steps are in. To begin sooner, lower algorithm.{key}, or add workers."
    )


def advice(statistics: RunStatistics, config: Config, cpus: int) -> str:
    """Returns a sentence on what limited a run's speed and what to change, or an empty string."""
    bottleneck = statistics.stopwatch.bottleneck(overlapped=config.policy_lag > 0, overall=True)
    totals = statistics.stopwatch.totals
    dropped = statistics.counters.dropped_steps
    if dropped and config.source.is_served:
        return f"{dropped:,} decisions were dropped: it learns only from recent ones that its own policy sampled."
    if dropped > 0.1 * statistics.counters.steps:
        return f"{dropped:,} steps were dropped as too old: raise max_policy_lag, or algorithm.batch_steps."
    if max(totals["sampling"], totals["learning"], totals["evaluation"]) < _LEAST_SECONDS_TO_JUDGE:
        return ""
    if bottleneck == "evaluation":
        return "The bottleneck was evaluation: evaluate less often, or lower evaluation.episodes."
    could_overlap = not config.policy_lag and min(totals["sampling"], totals["learning"]) > 0.3 * totals["sampling"]
    overlap = " max_policy_lag=1 would let sampling overlap learning." if could_overlap else ""
    if bottleneck == "learner":
        return f"The bottleneck was the learner: use fewer or larger gradient steps, or a GPU.{overlap}"
    if bottleneck != "envs" or not config.source.has_envs:
        return ""
    if statistics.worker_seconds["acting"] > statistics.worker_seconds["envs"]:
        return f"The bottleneck was the envs, mostly in acting: {_more_envs(config)}, or shrink the model.{overlap}"
    if waiting := about_waiting(statistics, config):
        return waiting
    if config.workers == 0:
        return "The bottleneck was the envs: unset workers=0, so that they run in several processes."
    count = config.workers or cpus
    more = f"raise workers; there are {cpus} cores" if count < cpus else "add cores or machines"
    return f"The bottleneck was the envs: {more}{_for_more_than(count, config)}.{overlap}"


def about_waiting(statistics: RunStatistics, config: Config) -> str:
    """Returns advice for a run whose envs mostly wait rather than compute, or else an empty string."""
    seconds = statistics.worker_seconds
    each = -(-config.envs // (config.workers or 1)) if config.envs else config.envs_per_worker or 1
    share = seconds["envs_waiting"] / max(seconds["envs"] + seconds["acting"], 1.0)
    if share < 0.6:
        return ""
    if each > 1 and not (config.env_threads or config.vector_env):
        change = "set env_threads=true, so that those of a worker wait together"
    elif not config.policy_lag:
        change = "set max_policy_lag=2, so that the quick ones need not wait for the slow"
    else:
        more = _more_envs(config) if config.env_threads else "raise workers, past the number of cores"
        change = more + _for_more_than(each * (config.workers or 1), config)
    return f"The envs spend {share:.0%} of their time waiting, not computing: {change}."


def _more_envs(config: Config) -> str:
    return "raise envs" if config.envs else "raise envs_per_worker"


def _for_more_than(count: int, config: Config) -> str:
    unrolls = config.algorithm.unrolls
    return f", and lower algorithm.unroll_steps, since a batch takes only {unrolls} unrolls" if count >= unrolls else ""
