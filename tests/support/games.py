"""Small PettingZoo envs."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from pettingzoo import AECEnv, ParallelEnv

SEEN = Box(-1e6, 1e6, (3,))
CHOICES = Discrete(2)


class _Scripted:
    """Follows a script, whatever the actions. An observation is the episode, the agent's number and the clock.

    Each step of the script is (agents that come, {place among the agents: whether it terminates}, rewards by place).
    After the last, all that are left are truncated.
    """

    def __init__(self, script, listed):
        self.script, self.episode, self.metadata = script, -1, {}
        if listed:
            self.possible_agents = [f"a{i}" for i in range(2 + sum(step[0] for step in script))]

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return CHOICES

    def observe(self, agent):
        return np.array([self.episode, int(agent[1:]), self.clock], np.float32)

    def start(self):
        self.episode, self.clock, self.born, self.agents = self.episode + 1, 0, 2, ["a0", "a1"]

    def advance(self, alive):
        """Returns the newcomers, and the rewards, terminations and truncations of all."""
        (count, leaving, rewards), self.clock = self.script[self.clock], self.clock + 1
        newcomers, self.born = [f"a{self.born + i}" for i in range(count)], self.born + count
        everyone, ends = alive + newcomers, {alive[place % len(alive)]: how for place, how in leaving.items()}
        if self.clock == len(self.script):
            ends = dict.fromkeys(everyone, False) | ends
        return (
            newcomers,
            {agent: rewards[place % len(rewards)] for place, agent in enumerate(everyone)},
            {agent: ends.get(agent) is True for agent in everyone},
            {agent: ends.get(agent) is False for agent in everyone},
        )


class ScriptedParallel(_Scripted, ParallelEnv):
    def reset(self, seed=None, options=None):
        self.start()
        return {agent: self.observe(agent) for agent in self.agents}, {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        _, rewards, terminations, truncations = self.advance(self.agents)
        self.agents = [agent for agent in rewards if not (terminations[agent] or truncations[agent])]
        return {agent: self.observe(agent) for agent in rewards}, rewards, terminations, truncations, {}


class ScriptedTurns(_Scripted, AECEnv):
    def reset(self, seed=None, options=None):
        self.start()
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos, self.agent_selection = {agent: {} for agent in self.agents}, "a0"

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
            return
        assert action is not None
        newcomers, self.rewards, self.terminations, self.truncations = self.advance(list(self.agents))
        self.agents += newcomers
        self._cumulative_rewards |= dict.fromkeys([agent, *newcomers], 0)
        self.infos |= {newcomer: {} for newcomer in newcomers}
        self._accumulate_rewards()
        alive = [other for other in self.agents if not (self.terminations[other] or self.truncations[other])]
        self.agent_selection = alive[self.clock % len(alive)] if alive else agent
        self._deads_step_first()


class Nim(AECEnv):
    """Take one or two from a heap; whoever takes the last wins. Leaving a multiple of three wins for certain."""

    possible_agents = ("first", "second")
    metadata = {"render_fps": 4}  # noqa: RUF012
    SPACE = Dict({"observation": Discrete(12), "action_mask": MultiBinary(2)})

    def __init__(self, render_mode=None):
        self.largest = 11

    def observation_space(self, agent):
        return self.SPACE

    def action_space(self, agent):
        return CHOICES

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.generator = np.random.default_rng(seed)
        self.heap, self.agents = int(self.generator.integers(1, self.largest + 1)), list(self.possible_agents)
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos, self.agent_selection = {agent: {} for agent in self.agents}, "first"

    def observe(self, agent):
        return {"observation": self.heap, "action_mask": np.array([self.heap > 0, self.heap > 1], np.int8)}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            self._was_dead_step(action)
            return
        self.heap -= int(action) + 1
        assert self.heap >= 0
        if not self.heap:
            self.rewards = {other: 1 if other == agent else -1 for other in self.agents}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()
        self.agent_selection = "second" if agent == "first" else "first"

    def render(self):
        return np.full((16, 16, 3), 20 * self.heap, np.uint8)


class Guessing(ParallelEnv):
    """Each agent earns 1 a step for naming the sign that it sees. The cats see more numbers than the dog."""

    possible_agents = ("cat_0", "cat_1", "dog_0")
    metadata = {}  # noqa: RUF012
    LENGTH = 8

    def __init__(self, continuous=False, has_state=False, only_at_first=False, breaks_every=0):
        self.continuous, self.has_state, self.only_at_first = continuous, has_state, only_at_first
        self.breaks_every, self.calls, self.prize = breaks_every, 0, 1.0

    def observation_space(self, agent):
        return Box(-1, 1, (2 if agent.startswith("cat") else 1,))

    def action_space(self, agent):
        return Box(-1, 1, (1,)) if self.continuous else CHOICES

    def state(self):
        return np.array([self.clock, *self.signs.values()], np.float32) if self.has_state else super().state()

    def seen(self):
        if not (self.only_at_first and self.clock):
            self.signs = {agent: self.generator.choice([-1, 1]) for agent in self.possible_agents}
        shown = not (self.only_at_first and self.clock)
        return {a: np.full(1 + a.startswith("cat"), sign * shown, np.float32) for a, sign in self.signs.items()}

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.generator = np.random.default_rng(seed)
        self.clock, self.agents = 0, list(self.possible_agents)
        return self.seen(), {}

    def step(self, actions):
        self.clock, self.calls = self.clock + 1, self.calls + 1
        if self.calls == self.breaks_every:
            raise ConnectionError("the simulator has gone")
        rewards = {a: self.prize * ((np.ravel(x)[0] > 0) == (self.signs[a] > 0)) for a, x in actions.items()}
        over = dict.fromkeys(self.agents, self.clock == self.LENGTH)
        self.agents = [] if self.clock == self.LENGTH else self.agents
        return self.seen(), rewards, over, dict.fromkeys(over, False), {agent: {"clock": self.clock} for agent in over}
