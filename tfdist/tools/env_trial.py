"""Steps a worker's envs at random, for `check`. It runs in a process like the worker's."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from tfdist.cluster.processes.child import Supervised
from tfdist.cluster.processes.resources import seconds_blocked
from tfdist.cluster.task_start import PackedEnv
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.worker.envs import WorkerEnvs, env_generators
from tfdist.envs.multiagent.pool import GamePool
from tfdist.envs.pool import EnvPool, Pool, Row
from tfdist.sampling.hindsight import require_goals

_MOST_STEPS, _MOST_SECONDS = 300, 3.0
_EPISODES_TO_JUDGE = 20


def try_as_worker(
    job: str, packed: PackedEnv, welcome: bytes, needs_goals: bool, process: Supervised, cleanup: contextlib.ExitStack
) -> Iterator[Any]:
    envs = cleanup.enter_context(contextlib.closing(WorkerEnvs(process, job, packed)))
    message = pb.Welcome.FromString(welcome)
    lanes, pools = envs.open(message, env_generators(message))
    frames = _first_frames(pools[0])
    if needs_goals:
        lanes.run([partial(_score_a_goal, pool) for pool in pools])
    speeds = lanes.run([partial(_step_at_random, pool) for pool in pools])
    warnings = [warning for pool in pools for warning in pool.warnings]
    yield {
        "spaces": pools[0].spaces.to_json(),
        "frames": frames,
        "warnings": warnings,
        "speed": speeds[0][1],
        "steps_per_second": sum(rate for rate, _ in speeds),
    }


def _first_frames(pool: Pool) -> dict[str, list[Any]]:
    """Each as a batch of one, by the agent's name. That of an env with one agent is empty."""
    if isinstance(pool, GamePool):
        return {agent: [array[None].tolist() for array in frame] for agent, frame in pool.moments[0].waiting.items()}
    assert isinstance(pool, EnvPool)
    return {"": [array[:1].tolist() for array in pool.frame]}


def _score_a_goal(pool: Pool) -> None:
    if not isinstance(pool, EnvPool):  # the settings are refused later
        return
    require_goals(pool.spaces)
    functions, generator = pool.goal_functions(0), np.random.default_rng(0)
    actions = pool.spaces.random_action(pool.frame[-1][0] if pool.spaces.masked else None, generator)
    pool.step([0], [action[None] for action in actions], Row.blank(pool.size))
    goal = pool.spaces.split([array[0] for array in pool.frame])[0]["achieved_goal"]
    for function in filter(None, functions):
        function(goal, goal, pool.step_info(0))


def _step_at_random(pool: Pool) -> tuple[float, str]:
    """Returns the steps a second, and a sentence about them."""
    generator, started, steps, ends = np.random.default_rng(0), time.perf_counter(), 0, 0
    stepping, blocked = 0.0, seconds_blocked()
    moved: set[str] = set()
    prepare: Callable[..., Callable[[], int]] = partial(_game_step, moved) if isinstance(pool, GamePool) else _env_step
    for spaces in getattr(pool.spaces, "kinds", [pool.spaces]):
        spaces.action.space.seed(0)
    try:
        while steps < _MOST_STEPS * pool.size and time.perf_counter() - started < _MOST_SECONDS:
            step = prepare(pool, generator)
            before = time.perf_counter()
            steps, ends = steps + pool.size, ends + step()
            stepping += time.perf_counter() - before
    finally:
        pool.watchdog.disarm()
    idle = sorted(pool.spaces.agents.keys() - moved) if isinstance(pool, GamePool) and pool.spaces.is_whole else []
    if idle and ends >= _EPISODES_TO_JUDGE:
        pool.warn(f"{', '.join(idle):.200} never had a turn in random play; see whether the episodes end too early.")
    waits = stepping > 0.001 * steps and seconds_blocked() - blocked > 0.6 * stepping
    advice = " It mostly waits, so env_threads=true would suit it, with max_policy_lag=2." * waits
    each = f" Each env took only {steps // pool.size} of them." if pool.size > 1 and not ends else ""
    said = f"{steps} random steps took {1000 * stepping / steps:.3g} ms each, and ended {ends} episodes.{each}{advice}"
    return steps / stepping, said


def _env_step(pool: EnvPool, generator: np.random.Generator) -> Callable[[], int]:
    """Chooses actions, and returns the call that takes them and counts the episodes that end."""
    row, masks = Row.blank(pool.size), pool.frame[-1] if pool.spaces.masked else [None] * pool.size
    chosen = [pool.spaces.random_action(mask, generator) for mask in masks]
    actions = [np.array(leaf) for leaf in zip(*chosen, strict=True)]

    def step() -> int:
        pool.step(range(pool.size), actions, row)
        return len(row.endings)

    return step


def _game_step(moved: set[str], pool: GamePool, generator: np.random.Generator) -> Callable[[], int]:
    chosen: list[dict[str, list[np.ndarray]]] = [{} for _ in pool.moments]
    for env, moment in enumerate(pool.moments):
        moved.update(moment.waiting)
        for agent, frame in moment.waiting.items():
            spaces = pool.spaces_of(env, agent)
            chosen[env][agent] = [array[()] for array in spaces.random_action(spaces.split(frame)[1], generator)]

    def step() -> int:
        ended = [env for env, actions in enumerate(chosen) if pool.step(env, actions) and not pool.moments[env].waiting]
        pool.reset(ended, [None] * len(ended), [None] * len(ended))
        return len(ended)

    return step
