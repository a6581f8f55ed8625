"""Plays a stored policy for its returns, in a process that is replaced if the simulator crashes or hangs."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tfdist.cluster.child import Supervised, stop_on_sigterm
from tfdist.cluster.isolated import IsolatedCalls
from tfdist.config.sections import TimeoutSettings
from tfdist.envs.evaluation import EvaluationProgress, episode_seeds
from tfdist.envs.factories import EnvFactory
from tfdist.envs.lanes import open_pool
from tfdist.envs.pool import CRASH_LOOP
from tfdist.envs.sampler import Sampler, seed_globals
from tfdist.envs.watchdog import ProcessWatchdog
from tfdist.errors import ConfigError, EnvCrash, EnvError, TfdistError
from tfdist.events import scores
from tfdist.experience import Episode
from tfdist.policy.engines import Runner
from tfdist.policy.program import Program
from tfdist.policy.snapshot import Snapshot
from tfdist.run.checkpoints import Checkpoint
from tfdist.tools.video import recording_video, rendering


@dataclass(frozen=True)
class _Task:
    program: dict[str, bytes]
    snapshot: bytes
    factory: EnvFactory
    timeouts: TimeoutSettings
    max_steps: int | None
    episodes: int
    seed: int
    deterministic: bool
    video: Path | None


def evaluate(
    checkpoint: Checkpoint,
    warn: Callable[[str], None],
    *,
    episodes: int,
    seed: int,
    env: str | None,
    deterministic: bool,
    video: Path | None,
) -> dict[str, Any]:
    factory, about = _env_of(checkpoint, env, warn), checkpoint.about
    if (factory.count or 0) > episodes:
        warn(f"{episodes} episodes play only the first {episodes} of the {factory.count} envs; raise --episodes.")
    timeouts = TimeoutSettings.model_validate({key: about.get(f"{key}_timeout_seconds") for key in ("env", "close")})
    policy = (checkpoint.program.to_files(), checkpoint.snapshot.data)
    video = video and video.absolute()  # the env may change the working directory
    task = _Task(*policy, factory, timeouts, about.get("max_episode_steps"), episodes, seed, deterministic, video)
    progress, seeds = EvaluationProgress(episodes, [seed]), []
    while not progress.is_done:
        calls = IsolatedCalls({"evaluator": partial(_play, task, progress)}, "exec", timeouts, warn)
        with contextlib.closing(calls):
            for _, message in calls:
                if isinstance(message, EnvCrash):
                    progress.note_crash()
                    _after_crash(task, message, progress, warn)
                elif isinstance(message, TfdistError):
                    raise message
                else:
                    progress.add([Episode(**episode) for episode in message["episodes"]], message["capped"])
                    seeds += message["seeds"]
    found = scores(progress.episodes, progress.capped_episodes)
    return {**found, "seeds": seeds, "policy_version": checkpoint.snapshot.version}


def _after_crash(task: _Task, crash: EnvCrash, progress: EvaluationProgress, warn: Callable[[str], None]) -> None:
    name, played = task.factory.name, len(progress.episodes)
    if task.video:
        raise EnvError(f"the video is not whole, because {name} {crash}")
    if progress.crashes_in_a_row == CRASH_LOOP:
        raise EnvError(
            f"{name} died {CRASH_LOOP} times in a row, after {played} whole episodes. The last time, it {crash}"
        )
    warn(f"after {played} of {task.episodes} episodes, {name} {crash}")


def _play(
    task: _Task, progress: EvaluationProgress, process: Supervised, cleanup: contextlib.ExitStack
) -> Iterator[Any]:
    """Plays the rest of the episodes, and yields them as they end. It has a copy of `progress`."""
    watchdog = ProcessWatchdog(process, task.timeouts.env, task.timeouts.close)
    watchdog.arm()  # importing a simulator can hang too
    program, factory = Program.from_files(task.program), task.factory.resolved()
    first_seed = progress.next_part().seed
    acting, others = np.random.default_rng(first_seed).spawn(2)
    seed_globals(others)
    factory, size = (rendering(factory), 1) if task.video else (factory, min(factory.count or 1, task.episodes))
    pool = open_pool(factory, range(size), episode_seeds(first_seed, size), watchdog)
    cleanup.callback(pool.close)
    stop_on_sigterm()
    if not program.spaces.can_play(pool.spaces):
        raise ConfigError(f"{factory.name} has {pool.spaces}, but the policy is for {program.spaces}; name another")
    runner = Runner(program, size)
    runner.load(Snapshot.unpack(task.snapshot))
    with recording_video(pool, task.video) if task.video else contextlib.nullcontext(lambda _: None) as on_step:
        sampler = Sampler(pool, runner, [acting], on_step)
        while not progress.is_done:
            part = progress.next_part()
            seeds = episode_seeds(part.seed, part.episodes)
            for sample in sampler.rounds(
                seeds, part.first_env, max_steps=task.max_steps, deterministic=task.deterministic
            ):
                for cause in sample.env_restarts:
                    process.warn(f"{cause}, so it was replaced (restart_on).")
                progress.add(sample.episodes, sample.capped_episodes)
                used, seeds = seeds[: len(sample.episodes)], seeds[len(sample.episodes) :]
                yield {"episodes": list(map(vars, sample.episodes)), "seeds": used, "capped": sample.capped_episodes}
    pool.warn_about_returns()
    for warning in pool.warnings:
        process.warn(warning)


def _env_of(checkpoint: Checkpoint, name: str | None, warn: Callable[[str], None]) -> EnvFactory:
    stored = checkpoint.about.get("env") and EnvFactory.from_text(checkpoint.about["env"])
    if name and stored:  # the wrappers made the spaces that the policy knows
        return stored if name == stored.source else dataclasses.replace(stored, source=name, kwargs={}, vector=False)
    if not (name or stored):
        raise ConfigError("this run had no env that can be made by name; name one with --env module:callable")
    if not stored and checkpoint.about.get("env_wrappers", "") is None:
        warn("the run's wrappers were Python objects, so --env must apply them itself.")
    wrapped = checkpoint.about.get("env_wrappers")
    return stored or EnvFactory(name, wrappers=EnvFactory.from_text(wrapped).wrappers if wrapped else ())
