"""Tries a config's envs, model and algorithm without a cluster, and gathers all that is wrong with them."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tfdist.cluster.processes.interrupts import Interrupts
from tfdist.cluster.processes.isolated import IsolatedCalls, Work
from tfdist.cluster.spec import Placement, place, spare_workers
from tfdist.cluster.task_start import PackedEnv
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.credentials import Credentials
from tfdist.config.loading import Source
from tfdist.config.policies import ONLY_POLICY
from tfdist.config.schema import Config
from tfdist.core.errors import ConfigError, EnvCrash, TfdistError
from tfdist.core.formats import NETWORK_REVISION
from tfdist.core.quiet import import_tensorflow
from tfdist.core.snapshot import Snapshot
from tfdist.core.spaces import Spaces
from tfdist.envs.factories import EnvFactory
from tfdist.envs.multiagent.cast import Cast
from tfdist.envs.multiagent.roster import AnySpaces, Roster, read_spaces
from tfdist.envs.pool import refuse_unlike
from tfdist.envs.wrappers import WrapperRules
from tfdist.offline.source import data_spaces, stored_pieces
from tfdist.policy.engines import Runner
from tfdist.policy.network_set import trace
from tfdist.policy.policy_set import PolicySet, split
from tfdist.policy.program import Program
from tfdist.reporting.advice import SLOW_STEP_SECONDS, fewer_steps, long_first_wait
from tfdist.reporting.log import printable
from tfdist.store.settings import load_run_config
from tfdist.store.tracked import capture
from tfdist.tools.env_trial import try_as_worker
from tfdist.training.casting import opponents_files, refuse_unsuited_settings
from tfdist.training.learners import build_learner
from tfdist.training.setup import check_program, pack_envs, source_class, with_training_defaults
from tfdist.training.sizes import refuse_oversized_training

_TRIED_WORKERS = 2  # enough to find what two processes cannot share, such as a port
_ENV_OF = {"worker": "Env", "evaluator": "Evaluation env"}


@dataclass
class _Findings:
    problems: list[str] = field(default_factory=list)
    spaces: dict[str, AnySpaces] = field(default_factory=dict)
    """By job."""
    first_frames: Mapping[str, list[Any]] = field(default_factory=dict)
    steps_per_second: float | None = None
    """An estimate for all the workers."""

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except TfdistError as error:
            self.problems.append(str(error))


def check(config: Source = None, /, **settings: Any) -> None:
    """Tries the envs, the model and the algorithm of a config, with no cluster. It takes what `train` takes.

        tfdist.check(env=make_env, model=model)

    It prints what it finds, and raises one `ConfigError` that lists the problems.
    """
    check_config(load_run_config(config, keywords=settings))


def _say(text: str) -> None:
    print(printable(text), flush=True)


def check_config(config: Config) -> None:
    config, found = with_training_defaults(config), _Findings()
    placement = place(config)
    if spare := spare_workers(config, len(placement.tasks("worker"))):
        _say(f"Warning: {spare}")
    with found.noting():
        pack_envs(config, placement)
    with found.noting():
        Credentials.of(config.security, chief=True)
    has_envs = source_class(config).has_envs
    if config.source == "agents":
        found.spaces["worker"] = Spaces.live(config)
    with found.noting(), contextlib.closing(Interrupts()) as interrupts:
        _try_envs(config, placement, found, interrupts)
    with found.noting():
        _try_data(config, found)
    training, evaluation = found.spaces.get("worker"), found.spaces.get("evaluator")
    if isinstance(training, Roster) and evaluation:
        with found.noting():
            Cast.of(config, training).refuse_unfit(evaluation, for_training=False)
    elif (
        isinstance(training, Spaces)
        and evaluation
        and not (training.fits if has_envs else training.can_play)(evaluation)
    ):
        found.problems.append("evaluation: its env's spaces differ from those of training; make them equal")
    if training:
        with found.noting():
            refuse_oversized_training(config, placement, training)
            _try_model(config, training, found.first_frames)
    if training and found.steps_per_second and 1 / found.steps_per_second > SLOW_STEP_SECONDS:
        if warning := long_first_wait(config, found.steps_per_second):
            _say(f"Warning: {warning}")
        if advice := fewer_steps(config, training):
            _say(f"The envs will be the bottleneck. {advice}")
    if problems := list(dict.fromkeys(found.problems)):
        raise ConfigError(f"found {len(problems)} problem{'s' * (len(problems) > 1)}:\n- " + "\n- ".join(problems))
    _say("No problems found.")


def _try_data(config: Config, found: _Findings) -> None:
    if config.source == "data":
        found.spaces["worker"] = data_spaces(config, found.spaces.get("evaluator"))
    if config.data and (spaces := found.spaces.get("worker")):
        count = sum(
            piece.rewards.size for piece in stored_pieces(config, spaces, lambda text: _say(f"Warning: {text}"))
        )
        _say(f"Data: {count:,} decisions, with {spaces}.")


def _try_envs(config: Config, placement: Placement, found: _Findings, interrupts: Interrupts) -> None:
    """Runs some of the workers and the evaluator side by side, each in the kind of process that a run gives it."""
    factories, works, jobs = EnvFactory.by_job(config), {}, {}
    for job, factory in factories.items():
        with found.noting():
            for name, work in _works(config, placement, job, factory).items():
                works[name], jobs[name] = work, job
    if not works:
        return
    said: set[str] = set()

    def say_once(text: str) -> None:
        if text not in said:
            said.add(text)
            _say(text)

    calls = IsolatedCalls(works, config.start_method, config.timeouts, lambda text: say_once(f"Warning: {text}"))
    with contextlib.closing(calls):
        with interrupts.deferred():  # an import may swallow the exception that a signal raises
            import_tensorflow()  # while the supervisor does the same
        results = dict(calls)
        failed_jobs: set[str] = set()
        for name, job in jobs.items():
            result, title = results[name], f"{_ENV_OF[job]} {factories[job].name}"
            if isinstance(result, TfdistError):
                if job not in failed_jobs and not (failed_jobs and _same_env(factories)):
                    found.problems.append(f"{title} {result}" if isinstance(result, EnvCrash) else str(result))
                failed_jobs.add(job)
                continue
            spaces = read_spaces(result["spaces"])
            if job not in found.spaces:
                found.spaces[job] = spaces
                if job == "worker":
                    found.first_frames = result["frames"]
                    found.steps_per_second = result["steps_per_second"] * placement.planned_workers
                if job == "worker" or not _same_env(factories):
                    _say(f"{title}: {spaces}.\n  {result['speed']}")
            with found.noting():
                refuse_unlike(found.spaces[job], spaces)
            for warning in result["warnings"]:
                say_once(f"  Warning: {warning}")


def _same_env(factories: dict[str, EnvFactory]) -> bool:
    return len(factories) == 2 and len({factory.to_text() for factory in factories.values()}) == 1


def _works(config: Config, placement: Placement, job: str, factory: EnvFactory) -> dict[str, Work]:
    ranges = {task.name: envs for task, envs in placement.env_ranges().items() if task.job == job and envs}
    if job == "worker":  # with dynamic workers the cluster lists none
        ranges = ranges or {"worker-0": range(factory.count or placement.envs_per_worker)}
    tried = list(ranges.items())[: None if factory.count else _TRIED_WORKERS]
    packed, works = PackedEnv.of(factory), {}
    needs_goals = job == "worker" and getattr(config.algorithm, "hindsight", False)
    for name, envs in tried:
        welcome = pb.Welcome(
            env=packed.text,
            env_indices=envs,
            env_generations=[0] * len(envs),
            run_seed=[config.seed, 0],
            seed=[config.seed, envs.start],
            env_timeout_seconds=config.timeouts.env,
            close_timeout_seconds=config.timeouts.close,
            env_threads=config.env_threads,
            wrapper_rules=json.dumps(vars(WrapperRules.of(config, job))),
        )
        works[name] = partial(try_as_worker, job, packed, welcome.SerializeToString(), needs_goals)
    return dict(works)


def _try_model(config: Config, spaces: AnySpaces, frames: Mapping[str, list[Any]]) -> None:
    refuse_unsuited_settings(config, spaces)
    import_tensorflow()
    learner = build_learner(config, spaces, NETWORK_REVISION, None, _say)
    capture(learner.tracked())  # as a checkpoint does, which builds the optimizers
    snapshot = learner.network.snapshot("", 0)
    program = trace(learner.network, snapshot, config.inference, _say)
    check_program(config, program)
    policies, by_policy = split(program, snapshot), {ONLY_POLICY: frames.get("")}
    if isinstance(program, PolicySet):
        cast, roster = program.cast, program.spaces
        _say(f"Policies: {cast}.")
        opponents_files(config.opponents, roster, "evaluation.opponents", _say)
        by_policy = {cast.policy_of(a, roster.spaces_of(a)): frame for a, frame in frames.items() if a in roster.agents}
    for name, algorithm in learner.algorithms.items():
        (own, weights), whose = policies[name], f" ({name})" * (len(policies) > 1)
        for warning in algorithm.network.warnings:
            _say(f"Warning{whose}: {warning}")
        count = sum(array.size for array in weights.weights)
        _say(f"Model for {algorithm.settings.name}{whose}: {count:,} weights; workers act through {own.engine}.")
        if frame := by_policy.get(name):
            _try_acting(own, weights, frame)


def _try_acting(program: Program, snapshot: Snapshot, frame: list[Any]) -> None:
    runner, state = Runner(program, 1), np.zeros((1, program.state_size), np.float32)
    runner.load(snapshot)
    arrays = [np.array(values, spec.dtype) for values, spec in zip(frame, program.spaces.frame_specs, strict=True)]
    noise = runner.noise(np.random.default_rng(0), 1)[0]
    if not np.isfinite(runner.act(arrays, state if state.size else None, noise).log_probs).all():
        raise ConfigError(
            "model: its output for the env's first observation is NaN or infinite. Scale the observations down, "
            "or check it for a division or logarithm."
        )
