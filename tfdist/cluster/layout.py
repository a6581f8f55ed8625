"""Chooses how many processes a run's envs are spread over, from the timing of one env and the machine's limits."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from tfdist.cluster.env_timing import EnvTiming
from tfdist.cluster.processes.resources import spare_memory, spare_threads, usable_cpus
from tfdist.cluster.processes.supervised_tasks import forks
from tfdist.cluster.spec import Placement
from tfdist.config.env_counts import envs_at_a_time
from tfdist.config.limits import MAX_TASKS
from tfdist.config.schema import Config
from tfdist.core.env_spaces import EnvSpaces

# Rough costs. Only their orders of magnitude matter.
_WAKING_SECONDS = 1.5e-4  # for a process to wake, and to run a small policy once
_SECONDS_PER_OBSERVED_NUMBER = 2e-8  # that a policy takes for each number of an observation
_REPORT_SECONDS = 1e-3  # of the chief's time
_FORK_SECONDS = 0.1
_EXEC_SECONDS = 5.0
_FORK_BYTES = 30 * 2**20
_EXEC_BYTES = 400 * 2**20
_THREADS_PER_PROCESS = 32

_ROWS_PER_BLOCK = 8  # with `envs` set, a policy always acts for so many envs at once
_UNEVENNESS = 3  # a batch waits for its slowest env, whose waits are longer than the mean
_STEPS_OF_AN_ENDLESS_RUN = 10**6


@dataclass(frozen=True)
class Machine:
    """The cores, bytes of memory and threads that a run's processes may use. None means that no limit is known."""

    cores: int
    memory: int | None = None
    threads: int | None = None

    @classmethod
    def here(cls) -> Machine:
        return cls(usable_cpus(), spare_memory(), spare_threads())


class Layout(NamedTuple):
    """The tasks that a run's envs are spread over, and the reason for that choice, in words for the user."""

    placement: Placement
    reason: str

    def describe(self) -> str:
        """Returns the line of the log that says what was chosen, and why."""
        placement = self.placement
        workers = len(placement.tasks("worker"))
        evaluators = len(placement.tasks("evaluator"))
        more = f", and {evaluators} evaluators" if evaluators > 1 else ""
        counts = f"{workers} worker{'s' * (workers != 1)} for {placement.training_envs} env"
        return f"Layout: {counts}{'s' * (placement.training_envs != 1)}{more}. {self.reason}"


def choose_layout(config: Config, usual: Placement, timing: EnvTiming | None, machine: Machine) -> Layout:
    """Spreads the envs of the `usual` placement over as many processes as pay. The envs stay the same."""
    if timing is None:
        return Layout(usual, "The env could not be timed.")
    if timing.uses_global_generators and config.is_repeatable:
        return Layout(
            usual,
            "It stays fixed, since the env draws from a global random generator, so other workers would give other "
            "weights. Draw from self.np_random, or set workers.",
        )
    step_seconds = timing.cpu_seconds + timing.waiting_seconds
    waits = timing.waiting_seconds > timing.cpu_seconds + _acting_seconds(config, timing)
    room = _room_for_processes(config, sum(usual.envs[task] for task in usual.local), timing, machine)
    counts = _worker_counts(config, usual)
    wanted = _workers_that_pay(config, usual.training_envs, timing, machine.cores, waits)
    worthwhile = [count for count in counts if waits or count <= machine.cores]
    best = next((count for count in worthwhile if count >= wanted), worthwhile[-1])
    workers = max(count for count in counts if count <= min(best, room))
    evaluation_envs = sum(usual.envs[task] for task in usual.tasks("evaluator"))
    spreads_evaluation = waits and usual.is_local("evaluator") and workers + evaluation_envs <= room

    reason = (
        f"A step takes {1000 * step_seconds:.2g} ms" if step_seconds < 0.1 else f"A step takes {step_seconds:.2g} s"
    )
    reason += f", and waits for {timing.waiting_seconds / step_seconds:.0%} of that" if waits else ""
    reason += ". There is no room for more processes." if workers < best else "."
    return Layout(usual.spread(workers, spreads_evaluation), reason)


def _acting_seconds(config: Config, timing: EnvTiming) -> float:
    """Estimates the CPU time that a worker with one env needs for each step, outside of the env."""
    spaces = EnvSpaces.from_json(timing.spaces).distinct if timing.spaces else ()
    numbers = sum(leaf.size for one in spaces for leaf in one.observation.leaves)
    return _WAKING_SECONDS + numbers * _SECONDS_PER_OBSERVED_NUMBER * (_ROWS_PER_BLOCK if config.envs else 1)


def _worker_counts(config: Config, usual: Placement) -> list[int]:
    """Returns, in rising order, the numbers of workers that share the envs evenly and can all be kept busy."""
    envs = usual.training_envs
    counts = {math.ceil(envs / each) for each in range(1, envs + 1)}
    if not (config.envs or isinstance(config.env, list)):  # then each worker has the same number of envs
        counts = {count for count in counts if envs % count == 0}
    return sorted({usual.planned_workers, *(count for count in counts if count <= envs_at_a_time(config, envs))})


def _workers_that_pay(config: Config, envs: int, timing: EnvTiming, cores: int, waits: bool) -> float:
    """Returns the number of workers that fills the cores, or fewer if more would cost more time than they save."""
    acting = _acting_seconds(config, timing)
    step_seconds = timing.cpu_seconds + timing.waiting_seconds + acting - _WAKING_SECONDS
    to_fill_cores = cores * (1 + waits * _UNEVENNESS * timing.waiting_seconds / (timing.cpu_seconds + acting))
    # Work of w seconds, on n workers that each cost c, takes w / n + c * n. That is least where n = sqrt(w / c).
    for_reports = math.sqrt(config.algorithm.batch_steps * step_seconds / _REPORT_SECONDS)
    start_seconds = timing.import_seconds + (_FORK_SECONDS if forks(config.start_method) else _EXEC_SECONDS)
    for_starting = math.sqrt((config.steps or _STEPS_OF_AN_ENDLESS_RUN) * step_seconds * cores / start_seconds)
    for_a_large_policy = min(cores, math.ceil(envs / _ROWS_PER_BLOCK))  # the policy does not exist yet, to be timed
    return max(min(to_fill_cores, for_reports, for_starting), for_a_large_policy)


def _room_for_processes(config: Config, envs: int, timing: EnvTiming, machine: Machine) -> int:
    """Returns how many processes fit beside `envs` envs, in half of the spare memory, and in the limit on threads."""
    limits = [MAX_TASKS // 2]
    if machine.memory is not None:
        each = timing.process_bytes + (_FORK_BYTES if forks(config.start_method) else _EXEC_BYTES)
        limits.append(min(machine.memory // 2, machine.memory - envs * timing.env_bytes) // each)
    if machine.threads is not None:
        limits.append(machine.threads // _THREADS_PER_PROCESS)
    return max(min(limits), 1)
