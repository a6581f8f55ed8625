"""Tries out a worker's envs with random actions, for the `check` command, in a process that is like a worker's."""

import contextlib
import time
import warnings as python_warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tfdist.cluster.processes.child import SupervisorLink, stop_on_sigterm
from tfdist.cluster.processes.resources import seconds_blocked
from tfdist.cluster.task_start import PackedEnv, WorkerSetup
from tfdist.cluster.worker.main import supervised_worker
from tfdist.envs.factories import EnvFactory
from tfdist.envs.lanes import open_pool
from tfdist.envs.pool import Pool
from tfdist.envs.watchdog import Watchdog
from tfdist.sampling.factory import make_random_sampler
from tfdist.sampling.sampler import SamplingOptions
from tfdist.tools.env_notes import notes_on
from tfdist.tools.env_play import RandomPlay, describe_play
from tfdist.tools.env_probe import gather_evidence

_MOST_STEPS = 300
_MOST_SECONDS = 1.5
_EPISODES_TO_JUDGE = 20


def try_as_worker(
    packed: PackedEnv,
    setup: WorkerSetup,
    options: SamplingOptions,
    is_probed: bool,
    process: SupervisorLink,
    cleanup: contextlib.ExitStack,
) -> Iterator[dict[str, Any]]:
    """Makes one task's envs in a child process, steps them at random, and yields what was found.

    Each Python warning is sent to the parent as text, since every process would otherwise print the same ones.
    """

    def send_warning(message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: Any) -> None:
        process.send(python_warnings.formatwarning(message, category, filename, lineno))

    python_warnings.showwarning = send_warning  # type: ignore[assignment]
    warnings: list[str] = []
    worker = cleanup.enter_context(contextlib.closing(supervised_worker(process, packed, warnings.append)))
    worker.open(setup)
    stop_on_sigterm()
    yield _try_pools(worker.pools, worker.run, options, is_probed, warnings)


def try_in_process(
    factory: EnvFactory, setup: WorkerSetup, options: SamplingOptions, is_probed: bool
) -> dict[str, Any]:
    """Makes one task's envs in this process, as `workers=0` does, steps them at random, and returns what was found."""
    warnings: list[str] = []
    factory = replace(factory.resolved(), rules=setup.wrapper_rules)
    indices = setup.env_indices
    offset = 0 if setup.trains else indices[0]
    with contextlib.closing(open_pool(factory, indices, indices, Watchdog(), warnings.append, offset)) as pool:
        return _try_pools([pool], lambda calls: [call() for call in calls], options, is_probed, warnings)


def _try_pools(
    pools: Sequence[Pool],
    run: Callable[[Sequence[Callable[[], Any]]], list[Any]],
    options: SamplingOptions,
    is_probed: bool,
    warnings: list[str],
) -> dict[str, Any]:
    """Steps envs at random, and returns their spaces, first observations, warnings and speed.

    With `is_probed`, it also describes how the first env behaves.
    """
    frames = {agent: [array[None].tolist() for array in frame] for agent, frame in pools[0].first_frames().items()}
    seen, notes = run([partial(_probe, pool) if is_probed and pool is pools[0] else _skip for pool in pools])[0]
    speeds = run([partial(_step_at_random, pool, options) for pool in pools])
    return {
        "spaces": pools[0].env_spaces.to_json(),
        "frames": frames,
        "warnings": warnings,
        "seen": seen,
        "notes": notes,
        "speed": speeds[0][1],
        "steps_per_second": sum(rate for rate, _ in speeds),
    }


def _probe(pool: Pool) -> tuple[list[str], list[str]]:
    """Returns lines that describe random play in a pool's first env, and notes on what may be a mistake in it."""
    seen = []
    notes = []
    found = gather_evidence(pool)
    pool.watchdog.disarm()
    for policy, evidence in found.items():
        if any(map(len, evidence.episodes)):
            play = RandomPlay(evidence)
            whose = f"{policy}: " * bool(policy)
            seen += [whose + line for line in describe_play(play)]
            notes += [whose + note for note in notes_on(play, pool.env_spaces.is_game)]
    return seen, notes


def _skip() -> tuple[list[str], list[str]]:
    return [], []


def _step_at_random(pool: Pool, options: SamplingOptions) -> tuple[float, str]:
    """Steps envs with random actions for a moment. Returns the steps per second, and a summary for the user."""
    sampler = make_random_sampler(pool, np.random.default_rng(0))
    deadline = time.monotonic() + _MOST_SECONDS
    blocked_before = seconds_blocked()
    steps = 0
    episodes = 0
    seconds = 0.0
    while not steps or (steps < _MOST_STEPS * pool.size and time.monotonic() < deadline):
        chunk = sampler.sample(range(pool.size), 1, options)
        steps += chunk.steps
        episodes += len(chunk.episodes)
        seconds += chunk.sums.total("seconds/envs")
    if (idle := pool.idle_agents()) and episodes >= _EPISODES_TO_JUDGE:
        pool.warn(f"{', '.join(idle):.200} never had a turn in random play; see whether the episodes end too early.")
    text = f"A step takes {1000 * seconds / steps:.3g} ms."
    if seconds > 0.001 * steps and seconds_blocked() - blocked_before > 0.6 * seconds:
        text += " It mostly waits, so env_threads=true would suit it, with max_policy_lag=2."
    return steps / seconds, text
