"""Tries a config's envs, model and algorithm without a cluster, and gathers all that is wrong with them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from tfdist.cluster.errand import Crashed, errand
from tfdist.cluster.resources import seconds_blocked
from tfdist.cluster.spec import place, spare_workers
from tfdist.config.schema import Config
from tfdist.envs.factories import EnvFactory
from tfdist.envs.pool import EnvPool, Row
from tfdist.envs.sampler import open_pool
from tfdist.envs.spaces import Spaces
from tfdist.envs.watchdog import Watchdog
from tfdist.errors import ConfigError, TfdistError
from tfdist.policy.engines import Runner
from tfdist.quiet import import_tensorflow
from tfdist.run.interrupts import Interrupts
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

    placement = place(config)
    if spare := spare_workers(config, len(placement.tasks("worker"))):
        say(f"Warning: {spare}")
    with noting():
        pack_envs(config, placement)
    with noting():
        Credentials.of(config.security, chief=True)
    factories, spaces = EnvFactory.by_job(config), {} if config.env is not None else {"worker": Spaces.live(config)}
    if not config.evaluation or (config.evaluation.env is None and not config.evaluation.env_kwargs):
        factories.pop("evaluator", None)
    frames = {}
    for index, (job, factory) in enumerate(factories.items()):
        with noting(), contextlib.closing(Interrupts()):
            name = f"{'Env' if job == 'worker' else 'Evaluation env'} {factory.name}"
            try:
                for said in errand(_try_env, factory.pickled(), index, config.seed % 2**31, config.timeouts.env):
                    if isinstance(said, dict):
                        spaces[job], frames[job] = Spaces.from_json(said["spaces"]), said["frame"]
                    say(f"  {said}" if isinstance(said, str) else f"{name}: {spaces[job]}.")
            except Crashed as crash:
                problems.append(f"{name} {crash}")
    if len(spaces) == 2 and not (Spaces.can_play if config.env is None else Spaces.fits)(*spaces.values()):
        problems.append("evaluation: its env's spaces differ from those of training; make them equal")
    if "worker" in spaces:
        with noting():
            _try_model(config, spaces["worker"], frames.get("worker"), say)
    if problems := list(dict.fromkeys(problems)):
        raise ConfigError(f"found {len(problems)} problem{'s' * (len(problems) > 1)}:\n- " + "\n- ".join(problems))


def _try_env(stacks: IO[str], pickled: bytes, index: int, seed: int, seconds: float) -> Iterator[Any]:
    """Yields its spaces with its first frame, and then lines of text."""
    watchdog = Watchdog(seconds, stacks)
    watchdog.pet()
    with contextlib.closing(open_pool(EnvFactory.from_pickle(pickled), [index], [seed], watchdog)) as pool:
        yield {"spaces": pool.spaces.to_json(), "frame": [array.tolist() for array in pool.frame]}
        yield from (f"Warning: {warning}" for warning in pool.warnings)
        yield _step_at_random(pool)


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


def _try_model(config: Config, spaces: Spaces, frame: Any, say: Callable[[str], None]) -> None:
    import_tensorflow()
    from tfdist.policy.network import Blueprint
    from tfdist.policy.tracing import trace_policy

    algorithm: Any = build_algorithm(config, Blueprint.of(config, spaces))
    for warning in algorithm.network.warnings:
        say(f"Warning: {warning}")
    snapshot = algorithm.network.snapshot("", 0)
    program = trace_policy(algorithm.network, snapshot.weights, config.inference, say)
    weights = sum(array.size for array in snapshot.weights)
    say(f"Model for {config.algorithm.name}: {weights:,} weights; workers act through {program.engine}.")
    if frame:
        runner, state = Runner(program, 1), np.zeros((1, program.state_size), np.float32)
        runner.load(snapshot)
        arrays = [np.array(values, spec.dtype) for values, spec in zip(frame, spaces.frame_specs, strict=True)]
        noise = runner.noise(np.random.default_rng(0), 1)[0]
        if not np.isfinite(runner.act(arrays, state if state.size else None, noise).log_probs).all():
            raise ConfigError(
                "model: its output for the env's first observation is NaN or infinite. Scale the observations down, "
                "or check it for a division or logarithm."
            )
