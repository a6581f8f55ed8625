"""Plays a stored policy for its returns, in a process that is replaced if the simulator crashes or hangs."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from tfdist.cluster.errand import Crashed, errand
from tfdist.config.schema import TimeoutSettings
from tfdist.envs.factories import EnvFactory
from tfdist.envs.sampler import Sampler, open_pool, seed_globals
from tfdist.envs.watchdog import Watchdog
from tfdist.errors import ConfigError, EnvError
from tfdist.experience import Episode
from tfdist.policy.engines import Runner
from tfdist.policy.program import Program
from tfdist.policy.snapshot import Snapshot
from tfdist.run.checkpoints import Checkpoint
from tfdist.run.events import scores
from tfdist.run.video import filming, rendering
from tfdist.tasks.membership import CRASH_LOOP


@dataclass(frozen=True)
class _Game:
    program: dict[str, bytes]
    snapshot: bytes
    about: dict[str, Any]
    factory: EnvFactory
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
    factory, policy = _env_of(checkpoint, env, warn), (checkpoint.program.to_files(), checkpoint.snapshot.data)
    game = _Game(*policy, checkpoint.about, factory, episodes, seed, deterministic, video)
    played: list[Episode] = []
    capped, deaths, is_filmed = 0, 0, not video
    for life in itertools.count():
        try:
            for said in errand(_play, game, life, len(played)):
                played += [Episode(**episode) for episode in said.get("episodes", ())]
                capped, deaths, is_filmed = capped + said.get("capped", 0), 0, is_filmed or "over" in said
        except Crashed as crash:
            if not is_filmed:
                raise EnvError(f"the film is not whole, because {factory.name} {crash}") from None
            if (deaths := deaths + 1) == CRASH_LOOP:
                problem = f"{factory.name} died {deaths} times in a row, after {len(played)} whole episodes."
                raise EnvError(f"{problem} The last time, it {crash}") from None
            warn(f"after {len(played)} of {episodes} episodes, {factory.name} {crash}")
        if len(played) == episodes:
            break
    return {**scores(played, capped), "policy_version": checkpoint.snapshot.version}


def _play(stacks: IO[str], game: _Game, life: int, done: int) -> Iterator[dict[str, Any]]:
    """After a crash it takes new seeds, since the old may have been the cause, and risks one episode at a time."""
    watchdog = Watchdog(game.about.get("env_timeout_seconds", TimeoutSettings().env), stacks)
    watchdog.pet()  # importing a simulator can hang too
    program, factory = Program.from_files(game.program), game.factory.resolved()
    generator = np.random.default_rng([game.seed, life] if life else game.seed)
    seeds = generator.integers(2**31, size=game.episodes).tolist()
    acting, others = generator.spawn(2)
    seed_globals(others)
    factory, size = (rendering(factory), 1) if game.video else (factory, min(factory.count or 1, game.episodes))
    with contextlib.closing(open_pool(factory, range(size), seeds[:size], watchdog)) as pool:
        if not program.spaces.can_play(pool.spaces):
            raise ConfigError(f"{factory.name} has {pool.spaces}, but the policy is for {program.spaces}; name another")
        runner = Runner(program, size)
        runner.load(Snapshot.unpack(game.snapshot))
        rules: Any = {"max_steps": game.about.get("max_episode_steps"), "deterministic": game.deterministic}
        with filming(pool, game.video) if game.video else contextlib.nullcontext(lambda _: None) as on_step:
            for sample in Sampler(pool, runner, acting, on_step).rounds(seeds, done, 1 if life else size, **rules):
                yield {"episodes": list(map(dataclasses.asdict, sample.episodes)), "capped": sample.capped_episodes}
        yield {"over": True}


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
