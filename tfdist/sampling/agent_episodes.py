"""Follows the agents of one multi-agent env: whose turn it is, and which action each reward belongs to."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import flatdim, flatten

from tfdist.core.chunk import Track, Unrolls
from tfdist.core.errors import ConfigError
from tfdist.core.events import Episode, Match
from tfdist.core.spaces import Spaces
from tfdist.envs.info import InfoReader, InfoValues, first_few, means_by_key
from tfdist.envs.multiagent.pool import FinalStep, Frame, GamePool, GameStep
from tfdist.policy.mapping import PolicyMapping
from tfdist.sampling.players import Player, RandomPlayer, Team

_NOISE_ROWS = 64  # drawn at a time


class Matchup(NamedTuple):
    """Says who plays whom in one episode: the learner plays the agent named `side`, and `opponent` all the others."""

    side: str
    opponent: Team
    opponent_name: str


class PendingStep(NamedTuple):
    """An agent's latest decision, whose reward and next observation are not known yet."""

    frame: Frame
    action: Sequence[np.ndarray]
    log_prob: float
    version: int
    state: np.ndarray | None


class TrackWriter:
    """Collects one sequence of training steps: an agent's, followed by those of agents that start after it ends."""

    def __init__(self, policy: str, number: int) -> None:
        self.policy = policy
        self.infos: list[InfoValues] = []
        """For each collected step, the env's `info` values that the `info_keys` setting names, if it is set."""
        self.is_free = True
        self._number = number
        self._sent_steps = 0
        self._rows: list[tuple[PendingStep, float, float, bool, bool]] = []
        self._finals: list[Frame] = []
        self._last_frame: Frame = []

    def __len__(self) -> int:
        return len(self._rows)

    def add(
        self, step: PendingStep, reward: float, elapsed: float, next_frame: Frame, terminated: bool, truncated: bool
    ) -> None:
        self._rows.append((step, reward, elapsed, terminated, truncated))
        self._last_frame = next_frame
        if terminated or truncated:
            self._finals.append(next_frame)

    def drain(self, spaces: Spaces, column: int, env_index: int, reader: InfoReader | None) -> Unrolls:
        """Removes the agent steps that have been collected, and returns them as one sequence of `[T, 1]` arrays."""
        steps, rewards, elapsed, terminated, truncated = zip(*self._rows, strict=True)
        frames, actions, log_probs, versions, states = zip(*steps, strict=True)
        finals = [np.array(leaf) for leaf in zip(*self._finals, strict=True)]
        track = Track(self._number, self._sent_steps, None if states[0] is None else np.array(states))
        self._sent_steps += len(rewards)
        info = reader.stack(self.infos, (len(rewards), 1), self.policy) if reader else {}
        self.infos = []
        self._rows = []
        self._finals = []
        return Unrolls(
            frames=[_as_column(leaf) for leaf in zip(*frames, self._last_frame, strict=True)],
            finals=finals or [spec.zeros(0) for spec in spaces.frame_specs],
            actions=[_as_column(leaf) for leaf in zip(*actions, strict=True)],
            rewards=_as_column(rewards, np.float32),
            terminated=_as_column(terminated, bool),
            truncated=_as_column(truncated, bool),
            log_probs=_as_column(log_probs, np.float32),
            policy_versions=_as_column(versions, np.int64),
            discounts=np.ones((len(rewards), 1), np.float32),
            elapsed=_as_column(elapsed, np.float32),
            initial_state=None,
            env_indices=np.array([env_index], np.int64),
            info=info,
            policy=self.policy,
            kind="track",
            first_column=column,
            track=track,
        )


def _as_column(rows: tuple[object, ...], dtype: type | None = None) -> np.ndarray:
    return np.array(rows, dtype)[:, None]


@dataclass(slots=True, eq=False)
class AgentState:
    """The sampler's record of one agent that is taking part in a multi-agent episode."""

    name: str
    policy: str
    player: Player
    is_ours: bool
    """True if the run's current policies play this agent, and False if an opponent does."""
    state: np.ndarray | None
    """The hidden state of the agent's recurrent policy, or None if the policy is not recurrent."""
    track: TrackWriter | None
    """The writer of the agent's steps, or None if nothing is learned from them."""
    frame: Frame
    recorded_frame: Frame
    """The agent's observation as it is recorded for training. For a central critic, it includes the global state."""
    pending: PendingStep | None = None
    reward: float = 0.0
    """The sum of the agent's rewards since its latest decision."""
    elapsed: float = 1.0
    """The time between the agent's latest decision and its next one, once the env has reported it."""
    info: InfoValues | None = None
    """The env's `info` values for the agent's newest observation that the `info_keys` setting names, if it is set."""
    env_action: Sequence[np.ndarray] = ()


@dataclass(eq=False)
class EpisodeTracker:
    """Turns the steps of one multi-agent env into each agent's transitions, and into the episode's returns.

    A transition is complete when its agent next has to decide, or leaves. It gets every reward up to then.
    """

    pool: GamePool
    env: int
    mapping: PolicyMapping
    team: Team
    rank: float
    records: bool

    def __post_init__(self) -> None:
        self.waiting: list[AgentState] = []
        """The agents that must act now. With none, the episode is over."""
        self.length = 0
        self._tracks: dict[str, list[TrackWriter]] = {name: [] for name in self.mapping.learners}
        self._broken_tracks: list[TrackWriter] = []
        self._generator: np.random.Generator | None = None
        self._noise: dict[Hashable, list[np.ndarray]] = {}
        self._agents: dict[str, AgentState] = {}  # the agents that are still in the game

    def begin(self, matchup: Matchup | None, generator: np.random.Generator, greedy: bool = False) -> None:
        """Starts tracking an episode in an env that has just been reset.

        `matchup` says which agents an opponent plays, if any. `generator` gives the random numbers for sampling
        actions. With `greedy`, the run's own policies take their best actions, but opponents still sample.
        """
        if generator is not self._generator:
            self._generator = generator
            self._noise = {}
        if self._agents:  # the env broke down
            self._broken_tracks += [track for tracks in self._tracks.values() for track in tracks]
            self._tracks = {name: [] for name in self._tracks}
        self.length = 0
        self._matchup = matchup
        self._greedy = greedy
        self._agents = {}
        self._returns: dict[str, float] = {}
        self._policies: dict[str, str] = {}  # the policy of each agent that has had a turn
        self._final_infos: list[dict[str, float]] = []
        self._state = _GlobalState(self.mapping) if self.records and self.mapping.needs_state else None
        self._take(self.pool.latest_steps[self.env])

    def noise(self, agent: AgentState) -> np.ndarray:
        """Returns the random numbers with which the agent's policy samples its next action."""
        is_greedy = self._greedy and agent.is_ours and not isinstance(agent.player, RandomPlayer)
        key = (agent.player.noise_kind, is_greedy)
        if not (rows := self._noise.get(key)):
            generator = None if is_greedy else self._generator
            rows = self._noise[key] = list(agent.player.noise(generator, _NOISE_ROWS, self.rank))
        return rows.pop()

    def note_step(self) -> None:
        self.length += 1
        self._take(self.pool.latest_steps[self.env])

    def _take(self, step: GameStep) -> None:
        agents = self._agents
        for name, reward in step.rewards:
            self._returns[name] = self._returns.get(name, 0.0) + reward
            if name in agents:
                agents[name].reward += reward
            elif reward and self.records and self._policies.get(name) in self._tracks and name not in step.waiting:
                raise ConfigError(
                    f"{name} got a reward of {reward:g} after the step in which it finished, so nothing could be "
                    "learned from that reward. Keep the agent in the game until its last reward, or pay it in its "
                    "last step."
                )
        if step.elapsed:
            for name, elapsed in step.elapsed.items():
                agents[name].elapsed = elapsed
        if step.infos is not None:
            for name, agent in agents.items():
                agent.info = step.infos.get(name, {})
        if self._state:
            self._state.update(step)
        for name, final in step.gone.items():
            self._final_infos.append(final.info)
            if name in agents:
                self._leave(agents.pop(name), final)
        self.waiting = []
        for name, frame in step.waiting.items():
            agent = agents.get(name) or self._join(name, frame)
            self._observe(agent, frame)
            self.waiting.append(agent)
        while agents and not self.waiting:  # these agents have vanished without a last turn
            self._leave(agents.popitem()[1], FinalStep(None, True, {}))

    def _join(self, name: str, frame: Frame) -> AgentState:
        spaces = self.pool.spaces_of(self.env, name)
        matchup = self._matchup
        policy = self._policies[name] = self.mapping.policy_of(name, spaces)
        is_ours = matchup is None or self.mapping.side_of(name, policy) == matchup.side
        player = (matchup.opponent if matchup and not is_ours else self.team).player_of(name, spaces)
        state = np.zeros(player.state_size, np.float32) if player.state_size else None
        track = self._free_track(policy) if is_ours and self.records and policy in self._tracks else None
        self._agents[name] = AgentState(name, policy, player, is_ours, state, track, frame, frame)
        return self._agents[name]

    def _free_track(self, policy: str) -> TrackWriter:
        tracks = self._tracks[policy]
        track = next((track for track in tracks if track.is_free), None)
        if track is None:
            tracks.append(track := TrackWriter(policy, len(tracks)))
        track.is_free = False
        return track

    def _observe(self, agent: AgentState, frame: Frame, terminated: bool = False, truncated: bool = False) -> None:
        """Stores an agent's new observation, and records the transition from its previous action, now complete."""
        agent.frame = agent.recorded_frame = frame
        if agent.track is not None:
            if self._state and (policy := self.mapping.policies[agent.policy]).sees_state:
                leaves = len(policy.spaces.observation.leaves)
                agent.recorded_frame = [*frame[:leaves], self._state.now, *frame[leaves:]]
            if agent.pending:
                agent.track.add(agent.pending, agent.reward, agent.elapsed, agent.recorded_frame, terminated, truncated)
                if agent.info is not None:
                    agent.track.infos.append(agent.info)
        agent.pending = None
        agent.reward = 0.0

    def _leave(self, agent: AgentState, final: FinalStep) -> None:
        self._observe(agent, final.frame or agent.frame, final.terminated, not final.terminated)
        if agent.track is not None:
            agent.track.is_free = True

    def drain(self, column: int) -> list[Unrolls]:
        """Removes and returns all agents' complete transitions.

        `column` is this env's position among the sampled envs.
        """
        tracks = [*self._broken_tracks, *(track for own in self._tracks.values() for track in own)]
        self._broken_tracks = []
        spaces = self.mapping.recorded_spaces
        env_index = self.pool.env_indices[self.env]
        reader = self.pool.info_reader
        return [track.drain(spaces[track.policy], column, env_index, reader) for track in tracks if len(track)]

    def episode(self) -> Episode:
        """Returns the summary of the episode that has ended or is being cut off: its returns, length and who won."""
        mapping = self.mapping
        matchup = self._matchup
        env = self.pool.spaces
        policies = dict(self._policies)
        for name in self._returns.keys() - policies.keys():  # an agent may win or lose without a turn
            if name in env.agents:
                policies[name] = mapping.policy_of(name, env.spaces_of(name))
        ours = [name for name in policies if not matchup or mapping.side_of(name, policies[name]) == matchup.side]
        learning = [self._returns.get(name, 0.0) for name in ours if mapping.policies[policies[name]].learns]
        total = fmean(learning) if learning else 0.0
        match = None
        if matchup:
            sides = self._mean_returns(list(policies), lambda name: mapping.side_of(name, policies[name]))
            best_other = max((mean for side, mean in sides.items() if side != matchup.side), default=0.0)
            match = Match(matchup.side, matchup.opponent_name, (total > best_other) - (total < best_other))
        info = first_few(means_by_key(self._final_infos))
        returns = dict(sorted(self._mean_returns(ours, policies.__getitem__).items()))
        return Episode(total, self.length, self.pool.env_indices[self.env], info, returns, match)

    def _mean_returns(self, names: Sequence[str], group_of: Callable[[str], str]) -> dict[str, float]:
        groups: dict[str, list[float]] = {}
        for name in names:
            groups.setdefault(group_of(name), []).append(self._returns.get(name, 0.0))
        return {group: fmean(returns) for group, returns in groups.items()}


class _GlobalState:
    """Holds the input of a central critic during one episode: the env's `state()`, or all agents' observations."""

    def __init__(self, mapping: PolicyMapping) -> None:
        self.now = np.zeros(mapping.state_space.shape, mapping.state_space.dtype)
        self._env = mapping.env
        self._places: dict[str, slice] = {}
        size = 0
        for name in self._env.agents if self._env.state is None else ():
            self._places[name] = slice(size, size := size + flatdim(self._env.spaces_of(name).observation.space))

    def update(self, step: GameStep) -> None:
        if not self._places:
            self.now = self.now if step.state is None else step.state
            return
        self.now = self.now.copy()
        for name, final in step.gone.items():
            # The others play on without this agent. But a time limit ends nothing, so the last value needs what it saw.
            self._write(name, None if final.terminated else final.frame)
        for name, frame in step.waiting.items():
            self._write(name, frame)

    def _write(self, name: str, frame: Frame | None) -> None:
        layout = self._env.spaces_of(name).observation
        self.now[self._places[name]] = np.asarray(flatten(layout.space, layout.nest(frame))) if frame else 0
