"""One env's agents as they play: whose turn it is, and which decision each reward belongs to."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from gymnasium.spaces import flatdim, flatten

from tfdist.core.errors import ConfigError
from tfdist.core.experience import Episode, Match
from tfdist.envs.info import first_few
from tfdist.envs.multiagent.cast import Cast
from tfdist.envs.multiagent.pool import Farewell, Frame, GamePool, Moment
from tfdist.envs.multiagent.teams import Player, Seating, Team
from tfdist.envs.multiagent.tracks import Decision, Track, TrackWriter

_NOISE_ROWS = 64  # drawn at a time


@dataclass(slots=True, eq=False)
class Agent:
    name: str
    policy: str
    player: Player
    is_ours: bool
    memory: np.ndarray | None
    track: TrackWriter | None
    """None if nothing is learned from it."""
    frame: Frame
    recorded_frame: Frame
    """With the state, for a central critic."""
    decision: Decision | None = None
    """The last one, until its transition is whole."""
    reward: float = 0.0
    """Since that decision."""
    env_action: Sequence[np.ndarray] = ()


class Table:
    """A transition is whole when its agent next has to decide, or leaves. It gets every reward up to then."""

    def __init__(self, pool: GamePool, env: int, cast: Cast, team: Team, rank: float, records: bool) -> None:
        self.env, self._pool, self._cast, self._team, self._rank = env, pool, cast, team, rank
        self._records, self._needs_state = records, records and cast.needs_state
        self._tracks: dict[str, list[TrackWriter]] = {name: [] for name in cast.learners}
        self._broken_tracks: list[TrackWriter] = []
        self._generator: np.random.Generator | None = None
        self._noise: dict[Hashable, list[np.ndarray]] = {}
        self._agents: dict[str, Agent] = {}  # those that are in the game
        self.waiting: list[Agent] = []
        self.length = 0

    def begin(self, seating: Seating | None, generator: np.random.Generator, greedy: bool = False) -> None:
        """Call it when the env has been reset. An opponent is never `greedy`, or all its games might be the same."""
        if generator is not self._generator:
            self._generator, self._noise = generator, {}
        if self._agents:  # the env broke down
            self._broken_tracks += [track for tracks in self._tracks.values() for track in tracks]
            self._tracks = {name: [] for name in self._tracks}
        self._seating, self._greedy, self._agents, self.length = seating, greedy, {}, 0
        self._returns: dict[str, float] = {}
        self._policies: dict[str, str] = {}  # of each agent that has had a turn
        self._final_infos: list[dict[str, float]] = []
        self._state = _GlobalState(self._cast) if self._needs_state else None
        self._take(self._pool.moments[self.env])

    def noise(self, agent: Agent) -> np.ndarray:
        player, is_greedy = agent.player, self._greedy and agent.is_ours
        key = (player.noise_kind, is_greedy)
        if not (rows := self._noise.get(key)):
            rows = self._noise[key] = list(
                player.noise(None if is_greedy else self._generator, _NOISE_ROWS, self._rank)
            )
        return rows.pop()

    def note_step(self) -> None:
        self.length += 1
        self._take(self._pool.moments[self.env])

    def _take(self, moment: Moment) -> None:
        agents, returns = self._agents, self._returns
        for name, reward in moment.rewards:
            returns[name] = returns.get(name, 0.0) + reward
            if name in agents:
                agents[name].reward += reward
            elif reward and self._records and self._policies.get(name) in self._tracks and name not in moment.waiting:
                raise ConfigError(
                    f"{name} got a reward of {reward:g} after the step in which it finished, so nothing could be "
                    "learned from that reward. Keep the agent in the game until its last reward, or pay it in its "
                    "last step."
                )
        if self._state:
            self._state.update(moment)
        for name, farewell in moment.gone.items():
            self._final_infos.append(farewell.info)
            if name in agents:
                self._leave(agents.pop(name), farewell)
        self.waiting = []
        for name, frame in moment.waiting.items():
            agent = agents.get(name) or self._join(name, frame)
            self._show(agent, frame)
            self.waiting.append(agent)
        while agents and not self.waiting:  # they have vanished without a last turn
            self._leave(agents.popitem()[1], Farewell(None, True, {}))

    def _join(self, name: str, frame: Frame) -> Agent:
        spaces, seating = self._pool.spaces_of(self.env, name), self._seating
        policy = self._policies[name] = self._cast.policy_of(name, spaces)
        is_ours = seating is None or self._cast.side_of(name, policy) == seating.side
        player = (seating.opponent if seating and not is_ours else self._team).player_of(name, spaces)
        memory = np.zeros(player.state_size, np.float32) if player.state_size else None
        track = self._free_track(policy) if is_ours and self._records and policy in self._tracks else None
        self._agents[name] = Agent(name, policy, player, is_ours, memory, track, frame, frame)
        return self._agents[name]

    def _free_track(self, policy: str) -> TrackWriter:
        tracks = self._tracks[policy]
        track = next((track for track in tracks if track.is_free), None)
        if track is None:
            tracks.append(track := TrackWriter(policy, len(tracks)))
        track.is_free = False
        return track

    def _show(self, agent: Agent, frame: Frame, terminated: bool = False, truncated: bool = False) -> None:
        agent.frame = agent.recorded_frame = frame
        if agent.track is not None:
            if self._state and (role := self._cast.roles[agent.policy]).sees_state:
                leaves = len(role.spaces.observation.leaves)
                agent.recorded_frame = [*frame[:leaves], self._state.now, *frame[leaves:]]
            if agent.decision:
                agent.track.add(agent.decision, agent.reward, agent.recorded_frame, terminated, truncated)
        agent.decision, agent.reward = None, 0.0

    def _leave(self, agent: Agent, farewell: Farewell) -> None:
        self._show(agent, farewell.frame or agent.frame, farewell.terminated, not farewell.terminated)
        if agent.track is not None:
            agent.track.is_free = True

    def drain(self, column: int) -> list[Track]:
        tracks = [*self._broken_tracks, *(track for own in self._tracks.values() for track in own)]
        self._broken_tracks, spaces, index = [], self._cast.recorded_spaces, self._pool.env_indices[self.env]
        return [track.drain(spaces[track.policy], column, index) for track in tracks if len(track)]

    def episode(self) -> Episode:
        """Call it when the episode is over, or is cut off."""
        cast, roster, seating = self._cast, self._pool.spaces, self._seating
        policies = dict(self._policies)
        for name in self._returns.keys() - policies.keys():  # it has won or lost without a turn
            if name in roster.agents:
                policies[name] = cast.policy_of(name, roster.spaces_of(name))
        ours = [name for name in policies if not seating or cast.side_of(name, policies[name]) == seating.side]
        learning = [self._returns.get(name, 0.0) for name in ours if cast.roles[policies[name]].learns]
        total, match = fmean(learning) if learning else 0.0, None
        if seating:
            sides = self._means(list(policies), lambda name: cast.side_of(name, policies[name]))
            best_other = max((mean for side, mean in sides.items() if side != seating.side), default=0.0)
            match = Match(seating.side, seating.opponent_name, (total > best_other) - (total < best_other))
        keys = sorted({key for info in self._final_infos for key in info})
        info = first_few({key: fmean(info[key] for info in self._final_infos if key in info) for key in keys})
        returns = self._means(ours, policies.__getitem__)
        return Episode(total, self.length, self._pool.env_indices[self.env], info, returns, match)

    def _means(self, names: Sequence[str], group_of: Callable[[str], str]) -> dict[str, float]:
        groups: dict[str, list[float]] = {}
        for name in names:
            groups.setdefault(group_of(name), []).append(self._returns.get(name, 0.0))
        return {group: fmean(returns) for group, returns in groups.items()}


class _GlobalState:
    """What a central critic sees in one episode."""

    def __init__(self, cast: Cast) -> None:
        self._roster, self._places, size = cast.roster, dict[str, slice](), 0
        self.now = np.zeros(cast.state_space.shape, cast.state_space.dtype)
        for name in self._roster.agents if self._roster.state is None else ():
            self._places[name] = slice(size, size := size + flatdim(self._roster.spaces_of(name).observation.space))

    def update(self, moment: Moment) -> None:
        if not self._places:
            self.now = self.now if moment.state is None else moment.state
            return
        self.now = self.now.copy()
        for name, farewell in moment.gone.items():
            # The others play on without it. But a time limit ends nothing, so the last value needs what it saw.
            self._write(name, None if farewell.terminated else farewell.frame)
        for name, frame in moment.waiting.items():
            self._write(name, frame)

    def _write(self, name: str, frame: Frame | None) -> None:
        layout = self._roster.spaces_of(name).observation
        self.now[self._places[name]] = np.asarray(flatten(layout.space, layout.nest(frame))) if frame else 0
