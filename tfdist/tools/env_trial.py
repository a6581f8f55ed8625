"""Tries out a worker's envs with random actions, for the `check` command, in a process that is like a worker's."""

import contextlib
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from tfdist.cluster.processes.child import SupervisorLink, stop_on_sigterm
from tfdist.cluster.processes.resources import seconds_blocked
from tfdist.cluster.task_start import PackedEnv, WorkerSetup
from tfdist.cluster.worker.main import supervised_worker
from tfdist.envs.pool import Pool
from tfdist.sampling.factory import make_random_sampler
from tfdist.sampling.sampler import SamplingOptions

_MOST_STEPS = 300
_MOST_SECONDS = 3.0
_EPISODES_TO_JUDGE = 20


def try_as_worker(
    packed: PackedEnv,
    setup: WorkerSetup,
    options: SamplingOptions,
    process: SupervisorLink,
    cleanup: contextlib.ExitStack,
) -> Iterator[dict[str, Any]]:
    """Makes one task's envs, steps them at random, and yields their spaces, first observations, warnings and speed."""
    warnings: list[str] = []
    worker = cleanup.enter_context(contextlib.closing(supervised_worker(process, packed, warnings.append)))
    worker.open(setup)
    stop_on_sigterm()
    frames = {
        agent: [array[None].tolist() for array in frame] for agent, frame in worker.pools[0].first_frames().items()
    }
    speeds = worker.run([partial(_step_at_random, pool, options) for pool in worker.pools])
    yield {
        "spaces": worker.spaces.to_json(),
        "frames": frames,
        "warnings": warnings,
        "speed": speeds[0][1],
        "steps_per_second": sum(rate for rate, _ in speeds),
    }


def _step_at_random(pool: Pool, options: SamplingOptions) -> tuple[float, str]:
    """Steps envs with random actions for a few seconds. Returns the steps per second, and a summary for the user."""
    sampler = make_random_sampler(pool, np.random.default_rng(0))
    deadline = time.monotonic() + _MOST_SECONDS
    blocked_before = seconds_blocked()
    steps = 0
    episodes = 0
    seconds = 0.0
    while steps < _MOST_STEPS * pool.size and time.monotonic() < deadline:
        chunk = sampler.sample(range(pool.size), 1, options)
        steps += chunk.steps
        episodes += len(chunk.episodes)
        seconds += chunk.sums.total("seconds/envs")
    if (idle := pool.idle_agents()) and episodes >= _EPISODES_TO_JUDGE:
        pool.warn(f"{', '.join(idle):.200} never had a turn in random play; see whether the episodes end too early.")
    text = f"{steps} random steps took {1000 * seconds / steps:.3g} ms each, and ended {episodes} episodes."
    if pool.size > 1 and not episodes:
        text += f" Each env took only {steps // pool.size} of them."
    if seconds > 0.001 * steps and seconds_blocked() - blocked_before > 0.6 * seconds:
        text += " It mostly waits, so env_threads=true would suit it, with max_policy_lag=2."
    return steps / seconds, text
