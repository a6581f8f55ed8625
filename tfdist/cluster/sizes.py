"""Refuses a run that cannot fit in memory or in a message, before anything large is made."""

from tfdist.cluster.processes.resources import free_memory, memory_for_one_process
from tfdist.cluster.processes.supervised_tasks import forks
from tfdist.cluster.spec import Placement
from tfdist.cluster.wire.calls import MAX_MESSAGE_BYTES
from tfdist.config.algorithms import PPOSettings, ReplaySettings
from tfdist.config.limits import MAX_TASKS
from tfdist.config.schema import Config
from tfdist.core.errors import ConfigError
from tfdist.policy.mapping import PolicyMapping

# The least memory that a task takes for itself. Forked tasks share TensorFlow's pages.
_FORKED_TASK_BYTES = 60 * 2**20
_FRESH_TASK_BYTES = 300 * 2**20
_NUMBERS_A_STEP = 32  # bytes: the reward, the flags, the log-probability and the version
_MOST_SHUFFLED_STEPS = 2**29
_COPIES_OF_A_BATCH = 4  # the reports, the observations, the next observations, and their tensors


def refuse_too_many_processes(config: Config, placement: Placement) -> None:
    lanes = sum(max(envs, 1) if config.env_threads else 1 for envs in placement.envs.values())
    if lanes > MAX_TASKS:
        raise ConfigError(
            f"the run has {lanes:,} tasks, counting each env thread as one, which is over the limit of {MAX_TASKS:,}; "
            "lower workers, worker_processes or envs_per_worker"
        )
    each = _FORKED_TASK_BYTES if forks(config.start_method) else _FRESH_TASK_BYTES
    free = free_memory()
    if free is not None and not placement.is_in_process and len(placement.first_tasks) * each > free:
        raise ConfigError(
            f"workers: {len(placement.local):,} processes take at least {_size(len(placement.local) * each)}, but "
            f"{_size(free)} of memory is free. Lower workers; envs_per_worker adds envs far more cheaply."
        )


def refuse_oversized_report(mapping: PolicyMapping, envs: int, unroll_steps: int) -> None:
    if (size := envs * (unroll_steps + 1) * mapping.frame_bytes) > MAX_MESSAGE_BYTES:
        raise ConfigError(
            f"a report of {envs} unrolls of {unroll_steps:,} steps would take {size / 2**20:,.0f} MiB, over the "
            f"limit of {MAX_MESSAGE_BYTES // 2**20:,} MiB; lower unroll_steps or envs_per_worker"
        )


def refuse_oversized_batch(mapping: PolicyMapping, key: str, steps: int, waiting_batches: int = 0) -> None:
    """Raises ConfigError about the setting `key` if a batch of `steps` and the waiting batches exceed free memory."""
    step_bytes = mapping.frame_bytes + mapping.action_bytes + _NUMBERS_A_STEP
    size = (_COPIES_OF_A_BATCH + 2 * waiting_batches) * steps * step_bytes
    free = memory_for_one_process()
    if free is not None and size > free:
        raise ConfigError(
            f"{key}: {steps:,} steps take about {_size(size)} while they are learned from, but {_size(free)} of "
            f"memory is free; at most {steps * free // size:,} would fit"
        )


def refuse_oversized_training(config: Config, placement: Placement, mapping: PolicyMapping) -> None:
    settings = config.algorithm
    if placement.tasks("worker") and not placement.is_in_process:
        refuse_oversized_report(mapping, min(placement.envs_per_worker, settings.unrolls), settings.unroll_steps)
    steps = settings.unrolls * settings.unroll_steps
    refuse_oversized_batch(mapping, "algorithm.batch_steps", steps)
    if isinstance(settings, ReplaySettings):
        refuse_oversized_batch(mapping, "algorithm.minibatch_steps", settings.minibatch_steps)
    if isinstance(settings, PPOSettings) and steps * settings.epochs > _MOST_SHUFFLED_STEPS:
        raise ConfigError(
            f"algorithm.epochs: {settings.epochs:,} passes over {steps:,} steps are over the limit of "
            f"{_MOST_SHUFFLED_STEPS:,} in one update; lower epochs or batch_steps"
        )


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB"
