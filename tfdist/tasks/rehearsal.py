"""Tries a config's envs, model and algorithm in this process, and gathers all that is wrong with them."""

from __future__ import annotations

import contextlib
import faulthandler
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tfdist.cluster.resources import seconds_blocked
from tfdist.cluster.spec import place
from tfdist.config.schema import Config
from tfdist.envs.factories import EnvFactory
from tfdist.envs.pool import EnvPool, Row
from tfdist.envs.sampler import Sampler, open_pool
from tfdist.envs.spaces import Spaces
from tfdist.envs.watchdog import Watchdog
from tfdist.errors import ConfigError, TfdistError
from tfdist.policy.engines import Runner
from tfdist.quiet import import_tensorflow
from tfdist.tasks.fleet import pack_envs
from tfdist.tasks.training import build_algorithm, with_training_defaults
from tfdist.wire.credentials import Credentials

_MOST_STEPS, _MOST_SECONDS = 300, 3.0


def rehearse(config: Config, say: Callable[[str], None]) -> None:
    """Raises one `ConfigError` that lists every problem."""
    config, problems = with_training_defaults(config), []

    @contextlib.contextmanager
    def noting() -> Iterator[None]:
        try:
            yield
        except TfdistError as error:
            problems.append(str(error))

    with noting():
        pack_envs(config, place(config))
    with noting():
        Credentials.of(config.security, chief=True)
    factories, pools = EnvFactory.by_job(config), {}
    if not config.evaluation or (config.evaluation.env is None and not config.evaluation.env_kwargs):
        factories.pop("evaluator", None)
    if not faulthandler.is_enabled():
        faulthandler.enable(2)  # so that a simulator that crashes says where
    with contextlib.ExitStack() as stack:
        for index, (job, factory) in enumerate(factories.items()):
            with noting():
                say(f"Making {factory.name} in this process.")
                pool = open_pool(factory.resolved(), [index], [config.seed % 2**31], Watchdog(config.timeouts.env))
                pools[job] = stack.enter_context(contextlib.closing(pool))
                say(f"{'Env' if job == 'worker' else 'Evaluation env'} {factory.name}: {pool.spaces}.")
                for warning in pool.warnings:
                    say(f"  Warning: {warning}")
                say(f"  {_step_at_random(pool)}")
        if len(pools) == 2 and not pools["worker"].spaces.fits(pools["evaluator"].spaces):
            problems.append("evaluation: its env's spaces differ from the training env's; make them equal")
        if "worker" in pools:
            with noting():
                _try_model(config, pools["worker"].spaces, say, None if problems else pools["worker"])
        elif config.env is None:
            with noting():
                _try_model(config, Spaces.live(config), say, None)
    if problems := list(dict.fromkeys(problems)):
        raise ConfigError(f"found {len(problems)} problem{'s' * (len(problems) > 1)}:\n- " + "\n- ".join(problems))


def _step_at_random(pool: EnvPool) -> str:
    generator, started, steps, ends = np.random.default_rng(0), time.perf_counter(), 0, 0
    stepping, blocked = 0.0, seconds_blocked()
    pool.spaces.action.space.seed(0)
    try:
        while steps < _MOST_STEPS and time.perf_counter() - started < _MOST_SECONDS:
            row = Row(np.zeros(1, np.float32), np.zeros(1, bool), np.zeros(1, bool))
            mask = pool.frame[-1][0] if pool.spaces.masked else None
            actions = [action[None] for action in pool.spaces.random_action(mask, generator)]
            before = time.perf_counter()
            pool.step([0], actions, row)
            stepping += time.perf_counter() - before
            steps, ends = steps + 1, ends + len(row.finals)
    finally:
        pool.watchdog.rest()
    waits = stepping > 0.001 * steps and seconds_blocked() - blocked > 0.6 * stepping
    advice = " It mostly waits, so env_threads=true would suit it." * waits
    return f"{steps} random steps took {1000 * stepping / steps:.3g} ms each, and ended {ends} episodes.{advice}"


def _try_model(config: Config, spaces: Spaces, say: Callable[[str], None], pool: EnvPool | None) -> None:
    import_tensorflow()
    from tfdist.policy.network import Blueprint
    from tfdist.policy.tracing import trace_policy

    algorithm: Any = build_algorithm(config, Blueprint.of(config, spaces))
    snapshot = algorithm.network.snapshot("", 0)
    program = trace_policy(algorithm.network, snapshot.weights, config.inference, say)
    weights = sum(array.size for array in snapshot.weights)
    say(f"Model for {config.algorithm.name}: {weights:,} weights; workers act through {program.engine}.")
    if pool:
        runner = Runner(program, 1)
        runner.load(snapshot)
        Sampler(pool, runner, np.random.default_rng(0)).unrolls([0], 2)
