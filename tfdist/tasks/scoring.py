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
from tfdist.envs.factories import EnvFactory
from tfdist.envs.sampler import open_pool, play_rounds, seed_globals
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
    factory = _env_of(checkpoint, env, warn)
    game = _Game(
        checkpoint.program.to_files(), checkpoint.snapshot.data, checkpoint.about, factory, deterministic, video
    )
    played: list[Episode] = []
    capped = deaths = 0
    for life in itertools.count():
        try:
            # New seeds after a crash, since the old ones may have been its cause.
            for said in errand(_play, game, episodes - len(played), [seed, life] if life else [seed]):
                played += [Episode(**episode) for episode in said["episodes"]]
                capped, deaths = capped + said["capped"], 0
        except Crashed as crash:
            if video:
                raise EnvError(f"the film is not whole, because {factory.name} {crash}") from None
            if (deaths := deaths + 1) == CRASH_LOOP:
                problem = f"{factory.name} died {deaths} times in a row, after {len(played)} whole episodes."
                raise EnvError(f"{problem} The last time, it {crash}") from None
            warn(f"the episode in hand is left out, because {factory.name} {crash}")
        if len(played) == episodes:
            break
    return {**scores(played, capped), "policy_version": checkpoint.snapshot.version}


def _play(stacks: IO[str], game: _Game, count: int, seed: list[int]) -> Iterator[dict[str, Any]]:
    program, watchdog = Program.from_files(game.program), Watchdog(game.about.get("env_timeout_seconds"), stacks)
    watchdog.pet()  # importing a simulator can hang too
    factory = game.factory.resolved()
    seed_globals(np.random.default_rng(seed))
    factory, size = (rendering(factory), 1) if game.video else (factory, min(factory.count or 1, count))
    with contextlib.closing(open_pool(factory, range(size), seed[:1] * size, watchdog)) as pool:
        if not program.spaces.can_play(pool.spaces):
            raise ConfigError(f"{factory.name} has {pool.spaces}, but the policy is for {program.spaces}; name another")
        runner = Runner(program, pool.size)
        runner.load(Snapshot.unpack(game.snapshot))
        options: Any = {"max_steps": game.about.get("max_episode_steps"), "deterministic": game.deterministic}
        with filming(pool, game.video) if game.video else contextlib.nullcontext(lambda _: None) as on_step:
            for sample in play_rounds(pool, runner, count, seed, on_step=on_step, **options):
                yield {"episodes": list(map(dataclasses.asdict, sample.episodes)), "capped": sample.capped_episodes}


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
