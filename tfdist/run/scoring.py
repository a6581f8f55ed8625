"""Plays a stored policy in this process."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

import numpy as np

from tfdist.envs.factories import EnvFactory
from tfdist.envs.sampler import open_pool, play, seed_globals
from tfdist.envs.watchdog import Watchdog
from tfdist.errors import ConfigError
from tfdist.experience import Episode
from tfdist.policy.engines import Runner
from tfdist.run.checkpoints import Checkpoint, find_policy
from tfdist.run.console import printable
from tfdist.run.video import filming, rendering


def scores(episodes: Sequence[Episode], capped: int) -> dict[str, Any]:
    returns = tuple(episode.total_reward for episode in episodes)
    return {
        "episodes": len(returns),
        "mean_return": fmean(returns),
        "std_return": pstdev(returns),
        "mean_length": fmean(episode.length for episode in episodes),
        "capped_episodes": capped,
        "returns": returns,
    }


def evaluate(
    run: str, *, episodes: int, seed: int, env: str | None, best: bool, deterministic: bool, video: Path | None
) -> dict[str, Any]:
    checkpoint = find_policy(run, best, lambda text: print(f"Warning: {printable(text)}", file=sys.stderr))
    about, factory = checkpoint.about, _env_of(checkpoint, env).resolved()
    seed_globals(np.random.default_rng(seed))
    factory, indices = (rendering(factory), range(1)) if video else (factory, range(min(factory.count or 1, episodes)))
    pool = open_pool(factory, indices, [seed] * len(indices), Watchdog(about.get("env_timeout_seconds")))
    with contextlib.closing(pool):
        if not checkpoint.program.spaces.can_play(pool.spaces):
            raise ConfigError(
                f"{factory.name} has {pool.spaces}, but the policy is for {checkpoint.program.spaces}; name another env"
            )
        runner = Runner(checkpoint.program, pool.size)
        runner.load(checkpoint.snapshot)
        options: Any = {"max_steps": about.get("max_episode_steps"), "deterministic": deterministic}
        with filming(pool, video) if video else contextlib.nullcontext(lambda _: None) as on_step:
            sample = play(pool, runner, episodes, [seed], on_step=on_step, **options)
    return {**scores(sample.episodes, sample.capped_episodes), "policy_version": checkpoint.snapshot.version}


def _env_of(checkpoint: Checkpoint, name: str | None) -> EnvFactory:
    stored = checkpoint.about.get("env") and EnvFactory.from_text(checkpoint.about["env"])
    if name and stored:  # the wrappers made the spaces that the policy knows
        return stored if name == stored.source else dataclasses.replace(stored, source=name, kwargs={}, vector=False)
    if not (name or stored):
        raise ConfigError("this run had no env that can be made by name; name one with --env module:callable")
    if not stored and checkpoint.about.get("env_wrappers", "") is None:
        print("Warning: the run's wrappers were Python objects, so --env must apply them itself.", file=sys.stderr)
    wrapped = checkpoint.about.get("env_wrappers")
    return stored or EnvFactory(name, wrappers=EnvFactory.from_text(wrapped).wrappers if wrapped else ())
