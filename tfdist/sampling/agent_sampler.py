"""Collects experience in multi-agent envs. Each policy is called once a step, for all its agents in all the envs."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tfdist.core.chunk import Chunk
from tfdist.core.snapshot import Snapshot
from tfdist.envs.multiagent.pool import GamePool
from tfdist.policy.mapping import PolicyMapping
from tfdist.sampling.agent_episodes import AgentState, EpisodeTracker, Matchup, PendingStep
from tfdist.sampling.baseline import BaselineTeam
from tfdist.sampling.players import Player, Team, opponents_from_files
from tfdist.sampling.sampler import (
    EpisodeRequest,
    Meter,
    OnStep,
    SamplingOptions,
    Share,
    episode_cap,
    episodes_in_turns,
    require_finite,
)


@dataclass(eq=False)
class AgentSampler:
    """Runs policies in a group of multi-agent envs. Each env has its own random generator and level of exploration."""

    pool: GamePool
    mapping: PolicyMapping
    new_team: Callable[[bool], Team]
    """A function that builds the run's policies, with no weights loaded.

    Its argument says whether each agent keeps a fixed row of the input batch, which makes float rounding repeatable.
    """
    opponent_files: Mapping[str, bytes]
    generators: Sequence[np.random.Generator]
    ranks: Sequence[float]
    fixed_rows: bool
    on_step: OnStep

    def __post_init__(self) -> None:
        self._meter = Meter(self.pool)
        self._team = self.new_team(self.fixed_rows)
        self._version = 0
        self._past_teams: dict[str, Team] = {}
        self._next_sides = list(self.pool.env_indices)

    def load(self, snapshot: Snapshot) -> None:
        self._team.load(snapshot)
        self._version = snapshot.version

    def _team_at(self, snapshot: Snapshot, fixed_rows: bool) -> Team:
        team = self.new_team(fixed_rows)
        team.load(snapshot)
        return team

    # Training

    @cached_property
    def _trackers(self) -> list[EpisodeTracker]:
        if self.mapping.needs_state and self.mapping.env.state is not None:
            self.pool.read_states()
        return [
            EpisodeTracker(self.pool, env, self.mapping, self._team, rank, records=True)
            for env, rank in enumerate(self.ranks)
        ]

    def sample(self, envs: Sequence[int], steps: int | None, options: SamplingOptions) -> Chunk:
        """Steps each of `envs` `steps` times, and returns the transitions that are complete by then."""
        assert steps, "a Chief refuses to sample whole episodes of a game"
        self._past_teams = {
            str(past.version): self._past_teams.get(str(past.version)) or self._team_at(past, self.fixed_rows)
            for past in options.opponents
        }
        chunk = Chunk(version=self._version, steps=steps * len(envs), columns=len(envs))
        trackers = [self._trackers[env] for env in envs]
        for tracker in trackers:
            if not tracker.waiting:
                self._begin(tracker, options.past_share)
        for _ in range(steps):
            moving = trackers
            while moving := self._step(moving, steps_are_used=True):
                for tracker in moving:
                    self._begin(tracker, options.past_share)
            for tracker in trackers:
                if not tracker.waiting:
                    chunk.episodes.append(tracker.episode())
                    self.pool.reset([tracker.env], [None], [None])
                    self._begin(tracker, options.past_share)
        chunk.episodes.sort(key=lambda episode: episode.env_index)
        chunk.unrolls = [track for column, tracker in enumerate(trackers) for track in tracker.drain(column)]
        return self._meter.finish(chunk)

    def _begin(self, tracker: EpisodeTracker, past_share: float) -> None:
        generator = self.generators[tracker.env]
        matchup = None
        if self._past_teams and generator.random() < past_share:
            name = list(self._past_teams)[generator.integers(len(self._past_teams))]
            sides = self.mapping.sides
            matchup = Matchup(sides[self._next_sides[tracker.env] % len(sides)], self._past_teams[name], name)
            self._next_sides[tracker.env] += 1
        tracker.begin(matchup, generator)

    # Evaluation

    @cached_property
    def _opponents(self) -> Mapping[str, Team]:
        return opponents_from_files(self.opponent_files)

    def play(self, request: EpisodeRequest, share: Share) -> Iterator[Chunk]:
        self.load(request.snapshot)
        pool = self.pool
        rivals = {str(number): self._team_at(rival, True) for number, rival in enumerate(request.rivals)}
        sides = PolicyMapping(pool.spaces, self.mapping.policies).sides  # this env may have other agents than the run's
        matchups = [Matchup(side, team, name) for name, team in (rivals or self._opponents).items() for side in sides]
        ours = BaselineTeam(pool.rule, self.mapping, self._team) if request.is_baseline else self._team
        first = request.first_env + share.first
        max_steps = request.max_steps or episode_cap(pool, request.longest_episode)
        for turn in episodes_in_turns(request, share, pool.size):
            games = {}
            for position, seed in turn:
                tracker = EpisodeTracker(pool, (first + position) % pool.size, self.mapping, ours, 0.0, False)
                matchup = matchups[(first + position * share.stride) % len(matchups)] if matchups else None
                games[tracker] = (seed, matchup)
            yield self._play(games, max_steps, request.deterministic)

    def _play(
        self, games: Mapping[EpisodeTracker, tuple[int, Matchup | None]], max_steps: int, deterministic: bool
    ) -> Chunk:
        """Plays one evaluation episode in each of several envs. `games` gives each episode's seed and opponent."""

        def begin(tracker: EpisodeTracker) -> None:
            seed, matchup = games[tracker]
            tracker.begin(matchup, np.random.default_rng([seed, 1]), deterministic)

        chunk = Chunk(version=self._version, columns=len(games))
        for tracker, (seed, _) in games.items():
            self.pool.reset([tracker.env], [seed], [None])
            begin(tracker)
        while playing := [tracker for tracker in games if tracker.waiting and tracker.length < max_steps]:
            for tracker in self._step(playing, steps_are_used=False):
                chunk.sums.add("crashed_episodes", 1)
                begin(tracker)
        chunk.episodes = [tracker.episode() for tracker in games]
        chunk.steps = sum(episode.length for episode in chunk.episodes)
        chunk.sums.add("capped_episodes", sum(bool(tracker.waiting) for tracker in games))
        return self._meter.finish(chunk)

    # One step

    def _step(self, trackers: Sequence[EpisodeTracker], steps_are_used: bool) -> list[EpisodeTracker]:
        """Chooses actions, and steps each tracked env once. Returns the trackers whose failed envs were replaced."""
        pool = self.pool
        start = time.perf_counter()
        asked: dict[Player, list[tuple[AgentState, np.ndarray, int]]] = {}
        for tracker in trackers:
            for place, agent in enumerate(tracker.waiting, pool.env_indices[tracker.env] * len(tracker.waiting)):
                asked.setdefault(agent.player, []).append((agent, tracker.noise(agent), place))
        for player, rows in asked.items():
            _decide(player, *zip(*rows, strict=True))
        broken = []
        env_seconds = 0.0
        for tracker in trackers:
            before = time.perf_counter()
            actions = {agent.name: agent.env_action for agent in tracker.waiting}
            has_moved = pool.step(tracker.env, actions, steps_are_used)
            env_seconds += time.perf_counter() - before
            if has_moved:
                tracker.note_step()
            else:
                broken.append(tracker)
        self._meter.env_seconds += env_seconds
        self._meter.acting_seconds += time.perf_counter() - start - env_seconds
        self.on_step(len(trackers))
        return broken


def _decide(player: Player, agents: Sequence[AgentState], noise: Sequence[np.ndarray], places: Sequence[int]) -> None:
    """Chooses and stores the next action of each of `agents`, in one batched call of the policy that they share."""
    frames = [np.array(leaf) for leaf in zip(*(agent.frame for agent in agents), strict=True)]
    states = np.array([agent.state for agent in agents]) if player.state_size else None
    chosen = player.act(frames, states, np.array(noise), places)
    log_probs = chosen.log_probs.tolist()
    require_finite(log_probs, lambda row: agents[row].name)
    actions = zip(*chosen.actions, strict=True)
    env_actions = zip(*chosen.env_actions, strict=True)
    for row, (agent, action, env_action) in enumerate(zip(agents, actions, env_actions, strict=True)):
        agent.env_action = env_action
        if agent.track is not None:
            agent.pending = PendingStep(agent.recorded_frame, action, log_probs[row], player.version, agent.state)
        if chosen.state is not None:
            agent.state = chosen.state[row]
