"""Times a spare copy of a run's env in a process of its own, before any worker makes an env.

The copy is closed afterwards, and never trains. So an env that keeps state across resets starts training untouched.
"""

from __future__ import annotations

import contextlib
import gc
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import pydantic
from gymnasium.envs.registration import EnvSpec, load_env_creator

from tfdist.cluster.processes.child import SupervisorLink, stop_on_sigterm
from tfdist.cluster.processes.resources import own_memory, seconds_blocked
from tfdist.cluster.task_start import PackedEnv, WorkerSetup
from tfdist.cluster.worker.worker import Worker
from tfdist.envs.factories import EnvFactory
from tfdist.envs.global_generators import GlobalGenerators
from tfdist.envs.pool import Pool
from tfdist.envs.watchdog import ProcessWatchdog
from tfdist.sampling.factory import make_random_sampler
from tfdist.sampling.sampler import SamplingOptions

_MOST_SECONDS = 0.5
_MOST_STEPS = 500
_STEPS_OF_A_LONG_EPISODE = 1000


class EnvTiming(pydantic.BaseModel, frozen=True):
    """What one env costs, and whether it draws from random generators that the envs of a process share."""

    cpu_seconds: float
    """The time for which a step computes."""
    waiting_seconds: float
    """The time for which a step is blocked, as on a socket or in a sleep."""
    uses_global_generators: bool = False
    import_seconds: float = 0.0
    """The CPU time that a new process needs to import the env's code."""
    process_bytes: int = 0
    """The memory that a process needs for the env once, however many copies it makes, as for the env's code."""
    env_bytes: int = 0
    """The memory that each copy of the env needs beyond that."""
    spaces: Any = None
    """The env's spaces, as JSON data."""
    attributes: frozenset[str] = frozenset()
    """The attributes that `set_env` can set, or none if they are not known."""


def main(
    argument: tuple[PackedEnv, Sequence[WorkerSetup]], process: SupervisorLink, cleanup: contextlib.ExitStack
) -> None:
    """Times the one env of each `WorkerSetup` in turn, and sends the parent an `EnvTiming` of the slowest.

    That is sent twice. Only closing the env shows which memory is its own, but a simulator may crash as it closes.
    """
    packed, setups = argument
    first = setups[0]
    watchdog = ProcessWatchdog(process, first.env_timeout_seconds, first.close_timeout_seconds)
    watchdog.arm()  # importing a simulator can hang too
    memory_before = own_memory()
    cpu_before = time.process_time()
    factory = _imported(packed)
    import_seconds = time.process_time() - cpu_before
    generators = GlobalGenerators.with_those_of_modules()

    def find_env(setup: WorkerSetup) -> EnvFactory:
        generators.mark()  # the worker has just seeded them, and has not yet made its env
        return factory

    worker = cleanup.enter_context(contextlib.closing(Worker(find_env, lambda _: watchdog, lambda _: None)))
    costs = []
    most_memory = memory_before
    attributes = []
    uses_global_generators = False
    for setup in setups:
        worker.open(setup)
        stop_on_sigterm()
        attributes.append(worker.settable_attributes())
        costs.append(_time_steps(worker.pools[0]))
        most_memory = max(most_memory, own_memory())
        uses_global_generators |= generators.have_changed()
    cpu_seconds, waiting_seconds = max(costs, key=sum)
    timing = EnvTiming(
        cpu_seconds=cpu_seconds,
        waiting_seconds=waiting_seconds,
        uses_global_generators=uses_global_generators,
        import_seconds=import_seconds,
        process_bytes=most_memory - memory_before,
        spaces=worker.spaces.to_json(),
        attributes=frozenset(set.intersection(*attributes)),
    )
    process.send(timing.model_dump(mode="json"))

    worker.close()
    gc.collect()
    env_bytes = max(most_memory - max(own_memory(), memory_before), 0)
    timing = timing.model_copy(update={"process_bytes": timing.process_bytes - env_bytes, "env_bytes": env_bytes})
    process.send(timing.model_dump(mode="json"))


def _imported(packed: PackedEnv) -> EnvFactory:
    """Returns the env's factory, with the module of each registered env imported."""
    factory = EnvFactory.from_pickle(packed.pickled)
    for source in factory.source if factory.count else [factory.source]:
        if isinstance(source, EnvSpec) and isinstance(source.entry_point, str):
            load_env_creator(source.entry_point)
    return factory


def _time_steps(pool: Pool) -> tuple[float, float]:
    """Steps an env with random actions. Returns the seconds for which a step computes, and for which it waits."""
    sampler = make_random_sampler(pool, np.random.default_rng(0))
    options = SamplingOptions()
    sampler.sample([0], 1, options)  # a first step may connect, import or compile
    deadline = time.monotonic() + _MOST_SECONDS
    before = _clocks()
    steps = 0
    episodes = 0
    while steps < _MOST_STEPS and time.monotonic() < deadline:
        chunk = sampler.sample([0], math.isqrt(steps) + 1, options)
        steps += chunk.steps
        episodes += len(chunk.episodes)
    costs = _costs_since(before) / steps
    if not episodes:  # a reset may be the slow part, or the only one that draws from a global generator
        before = _clocks()
        pool.reset([0], [None], [None])
        costs += _costs_since(before) / max(pool.time_limit or _STEPS_OF_A_LONG_EPISODE, steps)
    return float(costs[0]), float(costs[1])


def _clocks() -> np.ndarray:
    return np.array([time.process_time(), time.monotonic(), seconds_blocked()])


def _costs_since(before: np.ndarray) -> np.ndarray:
    """Returns the seconds of computing and of waiting. Waiting for the env's own threads counts as computing."""
    cpu, wall, blocked = _clocks() - before
    return np.array([cpu, max(min(blocked, wall - cpu), 0.0)])
