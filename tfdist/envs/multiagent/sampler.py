"""The acting loop for games. Each policy acts once a step, for all of its agents in all the envs."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfdist.core.errors import TfdistError
from tfdist.envs.multiagent.cast import Cast
from tfdist.envs.multiagent.pool import GamePool
from tfdist.envs.multiagent.table import Agent, Table
from tfdist.envs.multiagent.teams import Player, Seating, Team
from tfdist.envs.multiagent.tracks import Decision
from tfdist.sampling.sampler import Sample, episode_cap, seed_globals


class PastOpponents(NamedTuple):
    """For self-play."""

    teams: Mapping[str, Team]
    share: float
    """Of the episodes."""


class GameSampler:
    """Samples for training."""

    def __init__(
        self,
        pool: GamePool,
        cast: Cast,
        team: Team,
        generators: Sequence[np.random.Generator],
        ranks: Sequence[float],
        on_step: Callable[[int], None] = lambda steps: None,
    ) -> None:
        """There is a generator and a rank for each env, so what an env does depends on no other."""
        self._pool, self._cast, self._generators, self._on_step = pool, cast, generators, on_step
        self._tables = [Table(pool, env, cast, team, rank, records=True) for env, rank in enumerate(ranks)]
        self._next_sides = list(pool.env_indices)
        if cast.needs_state and cast.roster.state is not None:
            pool.read_states()

    def unrolls(self, envs: Sequence[int], steps: int, past: PastOpponents | None = None) -> Sample:
        """Steps each of `envs` so many times, and returns the transitions that are whole by then."""
        sample, tables = Sample(), [self._tables[env] for env in envs]
        for table in tables:
            if not table.waiting:
                self._begin(table, past)
        for _ in range(steps):
            moving = tables
            while moving := _move(self._pool, moving, sample, self._on_step, steps_are_used=True):
                for table in moving:
                    self._begin(table, past)
            for table in tables:
                if not table.waiting:
                    sample.episodes.append(table.episode())
                    self._pool.reset([table.env], [None], [None])
                    self._begin(table, past)
        sample.episodes.sort(key=lambda episode: episode.env_index)
        sample.tracks = [track for column, table in enumerate(tables) for track in table.drain(column)]
        return sample.finished(self._pool)

    def _begin(self, table: Table, past: PastOpponents | None) -> None:
        generator, seating = self._generators[table.env], None
        if past and past.teams and generator.random() < past.share:
            name, sides = list(past.teams)[generator.integers(len(past.teams))], self._cast.sides
            seating = Seating(sides[self._next_sides[table.env] % len(sides)], past.teams[name], name)
            self._next_sides[table.env] += 1
        table.begin(seating, generator)


class GameEvaluator:
    """Plays whole episodes for their returns."""

    def __init__(
        self,
        pool: GamePool,
        cast: Cast,
        team: Team,
        opponents: Mapping[str, Team],
        on_step: Callable[[int], None] = lambda steps: None,
    ) -> None:
        self._pool, self._on_step = pool, on_step
        self._tables = [Table(pool, env, cast, team, 0.0, records=False) for env in range(pool.size)]
        sides = Cast(pool.spaces, cast.roles).sides  # this env may have other agents than the run's
        self._seatings = [Seating(side, opponent, name) for name, opponent in opponents.items() for side in sides]

    def rounds(
        self, seeds: Sequence[int], first: int = 0, stride: int = 1, *, max_steps: int | None, deterministic: bool
    ) -> Iterator[Sample]:
        """Plays an episode for each seed. They are numbered from `first` by `stride`, and that picks their seats."""
        size = self._pool.size
        for start in range(0, len(seeds), size):
            turns = range(start, min(start + size, len(seeds)))
            games = {self._tables[(first + turn) % size]: (seeds[turn], first + turn * stride) for turn in turns}
            seed_globals(np.random.default_rng([seeds[start], 2]))
            yield self._play(games, max_steps or episode_cap(self._pool), deterministic)

    def _play(self, games: Mapping[Table, tuple[int, int]], max_steps: int, deterministic: bool) -> Sample:
        """`games` holds the seed and the number of each."""

        def begin(table: Table) -> None:
            seed, number = games[table]
            seating = self._seatings[number % len(self._seatings)] if self._seatings else None
            table.begin(seating, np.random.default_rng([seed, 1]), deterministic)

        sample = Sample()
        for table, (seed, _) in games.items():
            self._pool.reset([table.env], [seed], [None])
            begin(table)
        while playing := [table for table in games if table.waiting and table.length < max_steps]:
            for table in _move(self._pool, playing, sample, self._on_step, steps_are_used=False):
                sample.crashed_episodes += 1
                begin(table)
        sample.episodes = [table.episode() for table in games]
        sample.capped_episodes = sum(bool(table.waiting) for table in games)
        return sample.finished(self._pool)


def _move(
    pool: GamePool, tables: Sequence[Table], sample: Sample, on_step: Callable[[int], None], steps_are_used: bool
) -> list[Table]:
    """One step of each. Returns those whose envs broke down instead, and have been replaced."""
    start, broken, in_envs = time.perf_counter(), [], 0.0
    asked: dict[Player, list[tuple[Agent, np.ndarray, int]]] = {}
    for table in tables:
        for place, agent in enumerate(table.waiting, pool.env_indices[table.env] * len(table.waiting)):
            asked.setdefault(agent.player, []).append((agent, table.noise(agent), place))
    for player, rows in asked.items():
        _decide(player, *zip(*rows, strict=True))
    for table in tables:
        before = time.perf_counter()
        has_moved = pool.step(table.env, {agent.name: agent.env_action for agent in table.waiting}, steps_are_used)
        in_envs += time.perf_counter() - before
        if has_moved:
            table.note_step()
        else:
            broken.append(table)
    sample.env_seconds += in_envs
    sample.acting_seconds += time.perf_counter() - start - in_envs
    on_step(len(tables))
    return broken


def _decide(player: Player, agents: Sequence[Agent], noise: Sequence[np.ndarray], places: Sequence[int]) -> None:
    frames = [np.array(leaf) for leaf in zip(*(agent.frame for agent in agents), strict=True)]
    memory = np.array([agent.memory for agent in agents]) if player.state_size else None
    chosen = player.act(frames, memory, np.array(noise), places)
    log_probs = chosen.log_probs.tolist()
    if not math.isfinite(sum(log_probs)):
        raise TfdistError(
            f"the policy's output for {agents[int(np.argmin(np.isfinite(log_probs)))].name} is NaN or infinite, though "
            "its observation and weights are not. Scale the observations down, or check the model for a division or "
            "logarithm."
        )
    for row, agent in enumerate(agents):
        agent.env_action = [leaf[row] for leaf in chosen.env_actions]
        if agent.track is not None:
            action = [leaf[row] for leaf in chosen.actions]
            agent.decision = Decision(agent.recorded_frame, action, log_probs[row], player.version, agent.memory)
        if chosen.state is not None:
            agent.memory = chosen.state[row]
