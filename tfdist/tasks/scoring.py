"""Plays a stored policy for its returns, in a process that is replaced if the simulator crashes or hangs."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tfdist.cluster.child import Supervised, stop_on_sigterm
from tfdist.cluster.errand import Errands
from tfdist.config.schema import TimeoutSettings
from tfdist.envs.factories import EnvFactory
from tfdist.envs.lanes import open_pool
from tfdist.envs.pool import CRASH_LOOP
from tfdist.envs.sampler import Sampler, seed_globals
from tfdist.envs.watchdog import ProcessWatchdog
from tfdist.errors import ConfigError, EnvCrash, EnvError, TfdistError
from tfdist.experience import Episode
from tfdist.policy.engines import Runner
from tfdist.policy.program import Program
from tfdist.policy.snapshot import Snapshot
from tfdist.run.checkpoints import Checkpoint
from tfdist.run.events import scores
from tfdist.run.video import filming, rendering


@dataclass(frozen=True)
class _Game:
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
    film = video and video.absolute()  # the env may change the working directory
    game = _Game(*policy, factory, timeouts, about.get("max_episode_steps"), episodes, seed, deterministic, film)
    played: list[Episode] = []
    seeds: list[int] = []
    capped = deaths = 0
    for life in itertools.count():
        with contextlib.closing(
            Errands({"evaluator": partial(_play, game, life, len(played))}, "exec", timeouts, warn)
        ) as errands:
            for _, said in errands:
                if isinstance(said, EnvCrash):
                    deaths += 1
                    _after_crash(game, said, deaths, len(played), warn)
                elif isinstance(said, TfdistError):
                    raise said
                else:
                    played += [Episode(**episode) for episode in said["episodes"]]
                    seeds, capped, deaths = seeds + said["seeds"], capped + said["capped"], 0
        if len(played) == episodes:
            break
    return {**scores(played, capped), "seeds": seeds, "policy_version": checkpoint.snapshot.version}


def _after_crash(game: _Game, crash: EnvCrash, deaths: int, played: int, warn: Callable[[str], None]) -> None:
    name = game.factory.name
    if game.video:
        raise EnvError(f"the film is not whole, because {name} {crash}")
    if deaths == CRASH_LOOP:
        raise EnvError(f"{name} died {deaths} times in a row, after {played} whole episodes. The last time, it {crash}")
    warn(f"after {played} of {game.episodes} episodes, {name} {crash}")


def _play(game: _Game, life: int, done: int, process: Supervised, cleanup: contextlib.ExitStack) -> Iterator[Any]:
    """After a crash it takes new seeds, since the old may have been the cause, and risks one episode at a time."""
    watchdog = ProcessWatchdog(process, game.timeouts.env, game.timeouts.close)
    watchdog.pet()  # importing a simulator can hang too
    program, factory = Program.from_files(game.program), game.factory.resolved()
    generator = np.random.default_rng([game.seed, life] if life else game.seed)
    seeds = generator.integers(2**31, size=game.episodes).tolist()
    acting, others = generator.spawn(2)
    seed_globals(others)
    factory, size = (rendering(factory), 1) if game.video else (factory, min(factory.count or 1, game.episodes))
    pool = cleanup.enter_context(contextlib.closing(open_pool(factory, range(size), seeds[:size], watchdog)))
    stop_on_sigterm()
    if not program.spaces.can_play(pool.spaces):
        raise ConfigError(f"{factory.name} has {pool.spaces}, but the policy is for {program.spaces}; name another")
    runner = Runner(program, size)
    runner.load(Snapshot.unpack(game.snapshot))
    rules: Any = {"max_steps": game.max_steps, "deterministic": game.deterministic}
    with filming(pool, game.video) if game.video else contextlib.nullcontext(lambda _: None) as on_step:
        for sample in Sampler(pool, runner, acting, on_step).rounds(seeds[done:], done, 1 if life else size, **rules):
            for cause in sample.env_restarts:
                process.warn(f"{cause}, so it was replaced (restart_on).")
            used, done = seeds[done : done + len(sample.episodes)], done + len(sample.episodes)
            yield {"episodes": list(map(vars, sample.episodes)), "seeds": used, "capped": sample.capped_episodes}
    for warning in (*pool.warnings, *pool.return_warnings):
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
