"""Measures a stored policy's episode returns, in a child process that is replaced if the env crashes or hangs."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfdist.cluster.processes.child import SupervisorLink, stop_on_sigterm
from tfdist.cluster.processes.interrupts import Interrupts
from tfdist.cluster.processes.supervised_tasks import IsolatedCalls
from tfdist.config.loading import load_config
from tfdist.config.schema import Config
from tfdist.config.sections import USUAL_EPISODES, TimeoutSettings
from tfdist.core.chunk import Chunk
from tfdist.core.errors import ConfigError, EnvCrash, EnvError, TfdistError, Warn
from tfdist.core.events import Episode, Evaluation, Match
from tfdist.core.sets import SetRules
from tfdist.core.spaces import Spaces
from tfdist.envs.factories import EnvFactory, find_rule
from tfdist.envs.lanes import open_pool
from tfdist.envs.pool import CRASH_LOOP, Pool
from tfdist.envs.watchdog import ProcessWatchdog
from tfdist.envs.wrappers import WrapperRules
from tfdist.offline.estimate import estimate
from tfdist.policy.policy import policy_fields
from tfdist.policy.program import Programs
from tfdist.reporting.log import RunLog
from tfdist.reporting.verdict import Comparison, baseline_name
from tfdist.sampling.array_sampler import ArraySampler
from tfdist.sampling.evaluation import EvaluationProgress, Played
from tfdist.sampling.factory import make_sampler
from tfdist.sampling.sampler import EpisodeRequest, Sampler, Share, seed_globals
from tfdist.store.checkpoints import Checkpoint
from tfdist.store.finding import Choice, choose, find_policy
from tfdist.tools.video import explaining_no_picture, recording_video, rendering
from tfdist.training.other_runs import opponent_files

FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class _Task:
    """The input of the child process that plays the episodes."""

    files: Mapping[str, bytes]
    """The serialized graphs of the policies to evaluate, and the files of their opponents, by file name."""
    env_name: str
    pickled_env: bytes
    timeouts: TimeoutSettings
    episodes: int
    video: Path | None
    trace_folder: Path | None
    """The temporary folder that gets the steps of each of the policy's episodes, if they are traced."""


class _BaselineScore(NamedTuple):
    """The episodes that a baseline has played, and what a message calls that baseline."""

    name: str
    played: Played


def evaluate(
    run: str | os.PathLike[str],
    /,
    *,
    episodes: int = USUAL_EPISODES,
    seed: int = 0,
    best: bool = False,
    latest: bool = False,
    deterministic: bool | None = None,
    video: FilePath | None = None,
    trace: FilePath | None = None,
    baseline: Any = None,
    env: Any = None,
    env_kwargs: Mapping[str, Any] | None = None,
    env_wrappers: Sequence[Any] | None = None,
    opponent: str | os.PathLike[str] | None = None,
    data: Any = None,
) -> Any:
    """Plays episodes to score the policy of a run directory or checkpoint. `best` and `latest` are as in `load_policy`.

        print(tfdist.evaluate("runs/cartpole", episodes=100).mean_return)

    The default of 10 `episodes` is raised for a longer list of envs. The policy samples or acts greedily as in the
    run's own evaluations, unless `deterministic` is set.

    It plays the run's evaluation env, unless `env` names another. `env_kwargs` are merged over that env's own, and
    `env_wrappers` replace the run's. With several agents, `opponent` is "random" or a run, and the policy plays each
    side in turn. The default is the run's own evaluation opponents.

    `video` names a .mp4 or .gif to record, and `trace` a .csv, .jsonl or .parquet table with a row for each step. The
    run's baseline plays the same episodes, for `baseline_return`, unless `baseline` gives another or is False. The gain
    over the baseline is printed to standard error, with its 95% interval.

    It returns an `Evaluation`. With `data`, it plays nothing, and returns what those logged decisions say of the
    policy's mean reward: `estimate`, the 95% interval from `low` to `high`, `logged_mean`, and the `gain` over
    that. `data` is what `train` takes: a path, a pandas or Arrow table, or a mapping with `path` and `columns`.
    """
    changes = {"env": env, "env_kwargs": env_kwargs, "env_wrappers": env_wrappers, "baseline": baseline}
    given = {key: value for key, value in changes.items() if value is not None}
    if data is not None:
        if given or opponent or video or trace or (episodes, seed) != (USUAL_EPISODES, 0):
            raise ConfigError("data: nothing is played, so it goes only with `best`, `latest` and `deterministic`")
        settings = load_config(keywords={"data": data}, env_is_optional=True).data
        assert settings
        return estimate(run, settings, choose(best, latest), deterministic)
    rules = {"episodes": episodes, "deterministic": deterministic, "opponents": opponent}
    config = load_config(keywords={**given, "seed": seed, "evaluation": rules}, env_is_optional=True)
    return evaluate_with_seeds(run, config, choose(best, latest), video, trace)[0]


def evaluate_with_seeds(
    run: str | os.PathLike[str], config: Config, choice: Choice, video: FilePath | None, trace: FilePath | None
) -> tuple[Evaluation, list[int]]:
    """Plays a stored policy, and returns its scores and each episode's seed. `config` holds only the overrides."""
    with contextlib.closing(RunLog(verbose=True)) as log, contextlib.closing(Interrupts()):
        checkpoint = find_policy(run, choice, log.warning)
        if not config.opponents and (stored := checkpoint.about.get("opponents")):
            log.info(f"Playing against {', '.join(stored)}, as the run's own evaluations did.")
        if config.evaluation.deterministic is not None:
            programs = checkpoint.programs.in_mode(config.evaluation.deterministic)
            checkpoint = dataclasses.replace(checkpoint, programs=programs)
        with _tracing(trace, checkpoint.programs) as trace_folder:
            played, seeds, baseline = _play_all(checkpoint, config, video, trace_folder, log.warning)
        # An episode that takes the place of a crashed one may have another seed.
        if baseline and not (played.crashed_episodes or baseline.played.crashed_episodes):
            log.info(Comparison(played.returns, baseline.played.returns).describe(baseline.name))
    # best.zip holds the row of the evaluation that chose it.
    about = checkpoint.about
    counters = about.get("counters", {})
    evaluation = Evaluation(
        steps=counters.get("steps", about.get("steps", 0)),
        training_episodes=counters.get("episodes", about.get("training_episodes", 0)),
        policy_version=checkpoint.snapshot.version,
        **policy_fields(checkpoint.programs, checkpoint.snapshot),
        deterministic=not checkpoint.programs.samples,
        baseline_return=baseline.played.mean_return if baseline else None,
        **played.scores(),
    )
    return evaluation, seeds


@contextlib.contextmanager
def _tracing(trace: FilePath | None, programs: Programs) -> Iterator[Path | None]:
    """Yields a folder for the steps of each episode, and afterwards joins them into the table `trace`, if given."""
    if trace is None:
        yield None
        return
    from tfdist.tools.trace import refuse_unknown_format, write_trace

    path = Path(trace).expanduser()
    refuse_unknown_format(path)
    if programs.mapping.env.is_game:
        raise ConfigError("--trace: a table holds the steps of one agent, but this run has several; use --video")
    with tempfile.TemporaryDirectory(prefix="tfdist-") as folder:
        yield Path(folder)
        write_trace(Path(folder), path)


def _play_all(
    checkpoint: Checkpoint, config: Config, video: FilePath | None, trace_folder: Path | None, warn: Warn
) -> tuple[Played, list[int], _BaselineScore | None]:
    """Returns the policy's episodes, their seeds, and the baseline's score on the same seeds if it has one."""
    about = checkpoint.about
    rules = WrapperRules(
        true_scores=True,
        keeps_listed_wrappers=_has_wrappers_for_scoring(checkpoint, config),
        normalize_observation=about.get("normalize_observation", "keep"),
    )
    baseline = _baseline_of(checkpoint, config, warn)
    rule = None if baseline in ("random", False) else baseline
    factory = dataclasses.replace(_env_of(checkpoint, config), rules=rules, baseline=rule)
    listed = factory.count or 1
    episodes = config.evaluation.episodes
    if episodes == USUAL_EPISODES:
        episodes = max(episodes, listed)
    elif listed > episodes:
        warn(f"{episodes} episodes play only the first {episodes} of the {listed} envs; ask for more episodes.")
    timeouts = TimeoutSettings.model_validate({key: about.get(f"{key}_timeout_seconds") for key in ("env", "close")})
    task = _Task(
        files={**checkpoint.programs.to_files(), **_opponents(checkpoint, config, warn)},
        env_name=factory.name,
        pickled_env=factory.pickled(),
        timeouts=timeouts,
        episodes=episodes,
        video=None if video is None else Path(video).expanduser().absolute(),  # the env may change directory
        trace_folder=trace_folder,
    )
    request = EpisodeRequest(
        snapshot=checkpoint.snapshot,
        deterministic=not checkpoint.programs.samples,
        episodes=episodes,
        seed=(config.seed,),
        max_steps=about.get("max_episode_steps"),
        longest_episode=about.get("longest_episode", 0),
    )
    policy = EvaluationProgress(request)
    compared = [EvaluationProgress(dataclasses.replace(request, is_baseline=True))] if baseline else []
    seeds: list[int] = []
    try:
        _play_in_children(task, [policy, *compared], seeds, warn)
    except TfdistError as error:
        if not policy.is_done or config.rule:
            raise
        warn(f"the baseline has no score, because {error}")
    name = baseline_name(has_rule=rule is not None)
    score = next((_BaselineScore(name, one.played) for one in compared if one.is_done), None)
    return policy.played, seeds[:episodes], score


def _play_in_children(task: _Task, players: Sequence[EvaluationProgress], seeds: list[int], warn: Warn) -> None:
    """Has the episodes of each of `players` played in turn, and adds their seeds to `seeds`."""
    while not players[-1].is_done:
        calls = IsolatedCalls({"evaluator": partial(_play, task, players)}, "exec", task.timeouts, warn)
        with contextlib.closing(calls):
            for _, message in calls:
                progress = next((one for one in players if not one.is_done), players[-1])
                if isinstance(message, EnvCrash):
                    progress.note_crash()
                    _after_crash(task, message, progress, warn)
                elif isinstance(message, TfdistError):
                    raise message
                else:
                    progress.add(Played(list(map(_read_episode, message["episodes"])), *message["not_whole"]))
                    seeds += message["seeds"]


def _baseline_of(checkpoint: Checkpoint, config: Config, warn: Warn) -> Any:
    """Returns the baseline that this call gives, or else the run's: a function, "random", or False for none."""
    if "baseline" in config.model_fields_set:
        return config.baseline
    stored = checkpoint.about.get("baseline", EnvFactory("").to_text())
    if stored is None:
        warn("the run's baseline was a Python object, so it is not stored. For its score, give it again as `baseline`.")
    if not stored:
        return False
    name = EnvFactory.from_text(stored).baseline
    try:
        return find_rule(name) if name else "random"
    except ConfigError as error:
        warn(f"{error}. So it has no score.")
        return False


def _has_wrappers_for_scoring(checkpoint: Checkpoint, config: Config) -> bool:
    """Checks whether the user listed env wrappers for evaluation itself, in this call or in the run's settings."""
    evaluation = (checkpoint.about.get("settings") or {}).get("evaluation") or {}
    return "env_wrappers" in config.model_fields_set or bool(evaluation.get("env_wrappers"))


def _read_episode(fields: Mapping[str, Any]) -> Episode:
    return Episode(**{**fields, "match": fields["match"] and Match(*fields["match"])})


def _opponents(checkpoint: Checkpoint, config: Config, warn: Warn) -> Mapping[str, bytes]:
    names = config.opponents or tuple(checkpoint.about.get("opponents", ()))
    if names:
        checkpoint.programs.mapping.require_sides("opponent", 1)
    return opponent_files(names, checkpoint.programs.mapping.env, "opponent", warn)


def _after_crash(task: _Task, crash: EnvCrash, progress: EvaluationProgress, warn: Warn) -> None:
    name = task.env_name
    played = len(progress.played.episodes)
    if task.video and not progress.next_request().is_baseline:
        raise EnvError(f"the video is not whole, because {name} {crash}")
    if progress.crashes_in_a_row == CRASH_LOOP:
        raise EnvError(
            f"{name} died {CRASH_LOOP} times in a row, after {played} whole episodes. The last time, it {crash}"
        )
    warn(f"after {played} of {task.episodes} episodes, {name} {crash}")


def _play(
    task: _Task, players: Sequence[EvaluationProgress], process: SupervisorLink, cleanup: contextlib.ExitStack
) -> Iterator[Any]:
    """Plays the remaining evaluation episodes in a child process, and yields their results as they end."""
    watchdog = ProcessWatchdog(process, task.timeouts.env, task.timeouts.close)
    watchdog.arm()  # importing a simulator can hang too
    programs = Programs.from_files(task.files)
    players = [progress for progress in players if not progress.is_done]
    pools = _open_envs(task, programs, players[0].next_request(), watchdog, cleanup)
    stop_on_sigterm()
    for progress in players:
        is_policy = not progress.next_request().is_baseline
        video = task.video if is_policy else None
        with recording_video(pools, video) if video else contextlib.nullcontext(lambda *_: None) as add_frame:
            samplers = [
                make_sampler(pool, programs, partial(add_frame, pool), opponent_files=task.files) for pool in pools
            ]
            while not progress.is_done:
                request = progress.next_request()
                if len(pools) > 1:
                    request = dataclasses.replace(request, episodes=1)
                env = request.first_env % len(pools)
                seeds = iter(request.episode_seeds)
                if task.trace_folder and is_policy:
                    number = len(progress.played.episodes)
                    chunks = _traced(samplers[env], request, pools[env], task.trace_folder, number)
                else:
                    chunks = samplers[env].play(request, Share())
                for chunk in chunks:
                    for cause in chunk.env_restarts:
                        process.warn(f"{cause}, so it was replaced (restart_on).")
                    progress.add(played := Played.of(chunk))
                    message = {
                        "episodes": [{**vars(one), "match": one.match and list(one.match)} for one in played.episodes],
                        "seeds": [next(seeds) for _ in played.episodes],
                        "not_whole": [played.capped_episodes, played.crashed_episodes],
                    }
                    if not progress.is_done:
                        yield message
        yield message  # the last one waits until the video is whole, so that an error in writing it counts


def _open_envs(
    task: _Task, programs: Programs, first: EpisodeRequest, watchdog: ProcessWatchdog, cleanup: contextlib.ExitStack
) -> list[Pool]:
    """Makes each env that will play, in a pool of its own. `first` is the request that will be played first.

    The envs play one at a time, so a video can follow them, and none disturbs another's draws from a global generator.
    """
    sets = SetRules.behind(spaces.observation.space for spaces in programs.mapping.env.distinct)
    factory = dataclasses.replace(EnvFactory.from_pickle(task.pickled_env), **vars(sets))
    generator = np.random.default_rng([*first.seed, first.skipped])
    seed_globals(generator)
    seeds = generator.integers(2**31, size=min(factory.count or 1, task.episodes)).tolist()
    warn = cache(watchdog.process.warn)  # so that each warning is given once
    pools = []
    for env, seed in enumerate(seeds):
        name = factory.name_at(env)
        with explaining_no_picture(name) if task.video else contextlib.nullcontext():
            pool = open_pool(rendering(factory, env) if task.video else factory, [env], [seed], watchdog, warn)
        cleanup.callback(pool.close)
        programs.mapping.require_fit(pool.env_spaces, name, trains=False, fits=Spaces.can_play)
        pools.append(pool)
    return pools


def _traced(sampler: Sampler, request: EpisodeRequest, pool: Pool, folder: Path, first: int) -> Iterator[Chunk]:
    """Plays a request's episodes, and stores their steps in `folder`, with episodes numbered from `first`."""
    from tfdist.tools.trace import keep_episode

    assert isinstance(sampler, ArraySampler)
    (spaces,) = pool.env_spaces.distinct
    numbers = itertools.count(first)
    for chunk in sampler.play(request, Share(), records_steps=True):
        for episode in chunk.unrolls:
            keep_episode(folder, next(numbers), episode, spaces, not request.deterministic)
        yield chunk


def _env_of(checkpoint: Checkpoint, config: Config) -> EnvFactory:
    about = checkpoint.about
    given = EnvFactory.for_training(config)
    stored = EnvFactory.from_text(about["env"]) if about.get("env") else None
    if stored and given.source in (None, stored.source):
        factory = stored.with_kwargs(given.kwargs)
    elif given.source is None:
        raise ConfigError(
            "this run had no env that can be made by name; name one with --env, or in Python env=... "
            "To score it on logged decisions, use --data."
        )
    elif stored:  # its wrappers made the spaces that the policy knows
        factory = dataclasses.replace(stored, source=given.source, kwargs=given.kwargs, vector=False)
    else:
        wrappers = EnvFactory.from_text(about["env_wrappers"]).wrappers if about.get("env_wrappers") else ()
        factory = dataclasses.replace(given, wrappers=wrappers)
    if "env_wrappers" in config.model_fields_set:
        if factory.vector and given.wrappers:
            raise ConfigError("env_wrappers wrap single envs, but this run's env is a vector env; leave them out")
        return dataclasses.replace(factory, wrappers=given.wrappers)
    if not stored and about.get("env_wrappers", "") is None:
        raise ConfigError(
            "the run's wrappers were Python objects, so they are not stored. Give them again as env_wrappers, or give "
            "env_wrappers=[] if the env applies them itself."
        )
    return factory
