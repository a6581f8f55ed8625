"""Tries a config's envs, model and algorithm without a cluster, and gathers all that is wrong with them."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tfdist.cluster.processes.interrupts import Interrupts
from tfdist.cluster.processes.supervised_tasks import IsolatedCalls
from tfdist.cluster.sizes import refuse_oversized_training
from tfdist.cluster.spec import Placement, Slot, place, spare_workers
from tfdist.cluster.task_start import PackedEnv, WorkerSetup
from tfdist.cluster.wire.credentials import Credentials
from tfdist.config.loading import Source
from tfdist.config.schema import Config
from tfdist.core.critic_only import frame_positions
from tfdist.core.env_spaces import EnvSpaces
from tfdist.core.errors import ConfigError, EnvCrash, TfdistError
from tfdist.core.formats import NETWORK_REVISION
from tfdist.core.quiet import import_tensorflow
from tfdist.core.snapshot import Snapshot
from tfdist.envs.factories import EnvFactory, find_rule
from tfdist.envs.pool import refuse_unlike
from tfdist.envs.wrappers import WrapperRules
from tfdist.offline.source import stored_pieces
from tfdist.policy.engines import Runner
from tfdist.policy.mapping import PolicyMapping, require_evaluation_fit
from tfdist.policy.program import Program
from tfdist.reporting.advice import SLOW_STEP_SECONDS, fewer_steps, long_first_wait
from tfdist.reporting.log import printable
from tfdist.sampling.baseline import RulePlayer
from tfdist.sampling.hindsight import piece_steps
from tfdist.sampling.sampler import SamplingOptions
from tfdist.store.settings import load_run_config
from tfdist.tools.env_trial import try_as_worker, try_in_process
from tfdist.training.devices import choose_device
from tfdist.training.imitation import refuse_memory
from tfdist.training.learner import AlgorithmLearner
from tfdist.training.other_runs import frozen_policies, opponent_files
from tfdist.training.setup import SOURCES, check_programs, pack_envs, with_training_defaults

_TRIED_WORKERS = 2  # enough to find what two processes cannot share, such as a port
_ENV_OF = {"worker": "Env", "evaluator": "Evaluation env"}


@dataclass
class _Findings:
    problems: list[str] = field(default_factory=list)
    notes: int = 0
    """The number of things that were pointed out in the envs' behaviour, which may or may not be mistakes."""
    spaces: dict[str, EnvSpaces] = field(default_factory=dict)
    """The observation and action spaces of each env that could be created, by job: "worker" or "evaluator"."""
    first_frames: Mapping[str, list[Any]] = field(default_factory=dict)
    steps_per_second: float | None = None
    """The estimated number of env steps that all the workers together take in a second."""

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except TfdistError as error:
            self.problems.append(str(error))


def check(config: Source = None, /, **settings: Any) -> None:
    """Tries the envs, the model and the algorithm of a config, with no cluster. Its arguments are those of `train`.

        tfdist.check(env=make_env, model=model)

    It prints what random actions show of the env, with notes on what may keep a policy from learning. It raises one
    `ConfigError` that lists every problem that would stop a run, if it finds any.
    """
    check_config(load_run_config(config, keywords=settings))


def _say(text: str) -> None:
    print(printable(text), flush=True)


class _PrintedLog(logging.Logger):
    """A logger that prints each message to standard output, as a part of the check's findings."""

    def isEnabledFor(self, level: int) -> bool:
        return level >= logging.INFO

    def handle(self, record: logging.LogRecord) -> None:
        _say(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def check_config(config: Config) -> None:
    config = with_training_defaults(config)
    placement = place(config)
    found = _Findings()
    log = _PrintedLog("tfdist")
    if spare := spare_workers(config, len(placement.tasks("worker"))):
        log.warning(spare)
    with found.noting():
        pack_envs(config, placement)
    with found.noting():
        Credentials.of(config.security, chief=True)
    with found.noting(), contextlib.closing(Interrupts()) as interrupts:
        _try_envs(config, placement, found, interrupts)
    with found.noting(), contextlib.suppress(_NoEnv):
        mapping = _find_policies(config, found, log)
        with found.noting():
            log.info(choose_device(config))
        with found.noting():
            _try_evaluation_and_data(config, mapping, found.spaces.get("evaluator"), log)
        with found.noting():
            _try_rule(config, mapping, found.first_frames)
        with found.noting():
            refuse_oversized_training(config, placement, mapping)
            _try_model(config, mapping, found.first_frames, log)
        if found.steps_per_second and 1 / found.steps_per_second > SLOW_STEP_SECONDS:
            if warning := long_first_wait(config, found.steps_per_second):
                log.warning(warning)
            if advice := fewer_steps(config, mapping.env):
                log.info(f"The envs will be the bottleneck. {advice}")
    if problems := list(dict.fromkeys(found.problems)):
        raise ConfigError(f"found {len(problems)} problem{'s' * (len(problems) > 1)}:\n- " + "\n- ".join(problems))
    notes = "the note above describes" if found.notes == 1 else f"the {found.notes} notes above describe"
    _say("No problems found." + f" Check that {notes} what you intend." * bool(found.notes))


class _NoEnv(Exception):
    """Raised to skip the checks that need an env's spaces, when the failure to create that env is already noted."""


def _find_policies(config: Config, found: _Findings, log: logging.Logger) -> PolicyMapping:
    """Returns the policies that the run would have, with the spaces from its env, its data or its settings."""

    def env_spaces() -> EnvSpaces:
        if spaces := found.spaces.get(config.source.job or "evaluator"):
            return spaces
        raise _NoEnv

    source = SOURCES[config.source](config.model_copy(update={"directory": None}), log)
    with contextlib.closing(source):
        return PolicyMapping.of(config, source.spaces(env_spaces, None, lambda: None))


def _try_evaluation_and_data(
    config: Config, mapping: PolicyMapping, evaluation: EnvSpaces | None, log: logging.Logger
) -> None:
    if config.data and not config.algorithm.is_offline:
        (spaces,) = mapping.env.distinct
        for _ in stored_pieces(config, spaces, log):  # reading checks each row
            pass
    opponent_files(config.opponents, mapping.env, "evaluation.opponents", log.warning)
    if evaluation:
        require_evaluation_fit(config, mapping, evaluation, "evaluation: its env")


def _try_envs(config: Config, placement: Placement, found: _Findings, interrupts: Interrupts) -> None:
    """Tries the envs of a few workers and the evaluator, says what they showed, and notes their spaces and errors."""
    factories = EnvFactory.by_job(config)
    has_one_env = len(factories) == 2 and not _has_own_evaluation_env(config)
    works = {}
    jobs = {}
    for job, factory in factories.items():
        with found.noting():
            is_shown = job == "worker" or not has_one_env
            for name, work in _works(config, placement, job, factory, is_shown).items():
                works[name] = work
                jobs[name] = job
    say_once = functools.cache(_say)
    if placement.is_in_process or not works:
        results = {name: _result_or_error(work) for name, work in works.items()}
    else:
        calls = IsolatedCalls(works, config.start_method, config.timeouts, lambda text: say_once(f"Warning: {text}"))
        with contextlib.closing(calls):
            with interrupts.deferred():  # an import may swallow the exception that a signal raises
                import_tensorflow()  # while the supervisor does the same
            results = dict(_showing_warnings(calls))
    failed_jobs: set[str] = set()
    for name, job in jobs.items():
        result = results[name]
        title = f"{_ENV_OF[job]} {factories[job].name}"
        if isinstance(result, TfdistError):
            if job not in failed_jobs and not (failed_jobs and has_one_env):
                found.problems.append(f"{title} {result}" if isinstance(result, EnvCrash) else str(result))
            failed_jobs.add(job)
            continue
        spaces = EnvSpaces.from_json(result["spaces"])
        if job not in found.spaces:
            found.spaces[job] = spaces
            if job == "worker":
                found.first_frames = result["frames"]
                found.steps_per_second = result["steps_per_second"] * placement.planned_workers
            if job == "worker" or not has_one_env:
                notes = [f"Note: {note}" for note in result["notes"]]
                _say("\n  ".join([f"{title}: {spaces}.", result["speed"], *result["seen"], *notes]))
                found.notes += len(notes)
        with found.noting():
            refuse_unlike(found.spaces[job], spaces)
        for warning in result["warnings"]:
            say_once(f"  Warning: {warning}")


def _showing_warnings(calls: IsolatedCalls) -> Iterator[tuple[str, Any]]:
    """Yields each task's name and result, and prints each distinct Python warning that the tasks send."""
    show_once = functools.cache(sys.stderr.write)
    for name, sent in calls:
        if isinstance(sent, str):
            show_once(sent)
        else:
            yield name, sent


def _result_or_error(work: Callable[..., Any]) -> Any:
    try:
        return work()
    except TfdistError as error:
        return error


def _has_own_evaluation_env(config: Config) -> bool:
    own = config.evaluation
    return bool(own and (own.env is not None or own.env_kwargs or own.env_wrappers is not None))


def _works(
    config: Config, placement: Placement, job: str, factory: EnvFactory, is_shown: bool
) -> dict[str, Callable[..., Any]]:
    """Returns a function for each of a job's first tasks, which tries that task's envs.

    With `is_shown`, the first function also describes how its env behaves.
    """
    ranges = {task.name: envs for task, envs in placement.env_ranges().items() if task.job == job and envs}
    if job == "worker":  # with dynamic workers the cluster lists none
        ranges = ranges or {"worker-0": range(factory.count or placement.envs_per_worker)}
    tried = list(ranges.items())[: None if factory.count else _TRIED_WORKERS]
    packed = PackedEnv(b"", "") if placement.is_in_process else PackedEnv.of(factory)
    try_envs = partial(try_in_process, factory) if placement.is_in_process else partial(try_as_worker, packed)
    needs_goals = job == "worker" and getattr(config.algorithm, "hindsight", False)
    options = SamplingOptions(hindsight_steps=piece_steps(1) if needs_goals else 0)
    works: dict[str, Callable[..., Any]] = {}
    for name, envs in tried:
        setup = WorkerSetup(
            trains=job == "worker",
            session="",
            env=packed.text,
            slots=[Slot(index) for index in envs],
            run_seed=(config.seed, 0),
            global_seed=(config.seed, envs.start),
            wrapper_rules=WrapperRules.of(config, job),
            env_threads=config.env_threads,
            env_timeout_seconds=config.timeouts.env,
            close_timeout_seconds=config.timeouts.close,
        )
        works[name] = partial(try_envs, setup, options, is_shown and not works)
    return works


def _try_rule(config: Config, mapping: PolicyMapping, frames: Mapping[str, list[Any]]) -> None:
    """Calls the user's `baseline` on the first observation of each agent that learns."""
    for agent, frame in frames.items() if config.rule else ():
        spaces = mapping.env.spaces_of(agent) if agent in mapping.env.agents else None
        if spaces and mapping.policies[mapping.policy_of(agent, spaces)].learns:
            arrays = [np.array(values, spec.dtype) for values, spec in zip(frame, spaces.frame_specs, strict=True)]
            RulePlayer(find_rule(config.rule), spaces).act(arrays)


def _try_model(config: Config, mapping: PolicyMapping, frames: Mapping[str, list[Any]], log: logging.Logger) -> None:
    import_tensorflow()
    frozen = frozen_policies(config, mapping, None, log.warning)
    learner = AlgorithmLearner(config, mapping, frozen, NETWORK_REVISION, log.warning)
    if config.imitates_baseline:
        refuse_memory(learner)
    learner.state()  # as a checkpoint does, which builds the optimizers
    snapshot = learner.first_version("", 0)
    programs = learner.trace(config.inference, log.info)
    check_programs(config, programs)
    for line in mapping.describe():
        log.info(line)
    env = mapping.env
    by_policy = {mapping.policy_of(a, env.spaces_of(a)): frame for a, frame in frames.items() if a in env.agents}
    for name, algorithm in learner.algorithms.items():
        program, weights = programs.one(name, snapshot)
        whose = f" ({name})" * (len(mapping.policies) > 1)
        count = sum(array.size for array in weights.weights)
        engine = f"; workers act through {program.engine}" if config.source.has_envs else ""
        log.info(f"Model for {algorithm.settings.name}{whose}: {count:,} weights{engine}.")
        if frame := by_policy.get(name):
            _try_acting(program, weights, frame)


def _try_acting(program: Program, snapshot: Snapshot, frame: list[Any]) -> None:
    runner = Runner(program, 1)
    state = np.zeros((1, program.state_size), np.float32)
    runner.load(snapshot)
    frame = [frame[position] for position in frame_positions(program.spaces, program.full_spaces or program.spaces)]
    arrays = [np.array(values, spec.dtype) for values, spec in zip(frame, program.spaces.frame_specs, strict=True)]
    noise = runner.noise(np.random.default_rng(0), 1)[0]
    if not np.isfinite(runner.act(arrays, state if state.size else None, noise).log_probs).all():
        raise ConfigError(
            "model: its output for the env's first observation is NaN or infinite. Scale the observations down, "
            "or check it for a division or logarithm."
        )
