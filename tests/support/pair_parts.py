"""Envs and models for any of several spaces, so that each feature can be tried with each other."""

import copy

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Sequence
from pettingzoo import ParallelEnv
from pettingzoo.utils.conversions import parallel_to_aec

POINT = Box(-1, 1, (2,))
OBSERVATIONS = {
    "flat": POINT,
    "dict": Dict({"place": POINT, "day": Discrete(7)}),
    "sets": Dict({"cars": Sequence(POINT, stack=True), "days": Sequence(Discrete(7))}),
    "image": Box(0, 255, (8, 8, 1), np.uint8),
    "goal": Dict({"observation": POINT, "achieved_goal": POINT, "desired_goal": POINT}),
}
ACTIONS = {
    "choice": Discrete(3, start=1),
    "masked": Discrete(3),
    "item": Discrete(3),
    "masked_item": Discrete(3),
    "box": Box(-2, 3, (2,)),
    "nested": Dict({"pick": MultiDiscrete([2, 3]), "push": Box(-1, 1, (1,))}),
    "several": MultiDiscrete([3, 2]),
}


class Noise(gymnasium.Env):
    """Shows random observations, and raises on an action that is outside its space or masked."""

    def __init__(self, observations, actions, has_secret=False):
        self.observation_space, self.action_space = copy.deepcopy(OBSERVATIONS[observations]), ACTIONS[actions]
        self.masked = actions in ("masked", "masked_item", "several")
        self.chooses = actions.endswith("item")
        added = {"secret": Box(0, 9)} if has_secret else {}
        if self.chooses:
            added["jobs"] = Sequence(Dict({"place": Box(-1, 1, (2,)), "kind": Discrete(2)}))
        if added:
            others = self.observation_space
            self.observation_space = Dict({**(others if isinstance(others, Dict) else {"rest": others}), **added})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.age = 0
        return self.look()

    def look(self):
        self.mask = np.arange(np.sum(getattr(self.action_space, "nvec", 3))) != self.np_random.integers(3)
        observation = self.observation_space.sample()
        if self.chooses:
            self.jobs = self.np_random.integers(2, 4)
            observation["jobs"] = self.observation_space["jobs"].sample((self.jobs, None))
        return observation, {"action_mask": self.mask} if self.masked else {}

    def step(self, action):
        assert self.action_space.contains(action)
        assert not self.masked or self.mask[np.ravel(action)[0]]
        assert not self.chooses or action < self.jobs
        self.age += 1
        observation, info = self.look()
        return observation, self.np_random.random(), False, self.age == 5, {**info, "seconds": self.age / 2}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal).sum(-1)


def vector(num_envs, **spaces):
    return gymnasium.vector.SyncVectorEnv([lambda: Noise(**spaces)] * num_envs)


class Team(ParallelEnv):
    """Each agent is in a `Noise` of its own."""

    possible_agents = ("red", "blue")
    metadata, render_mode = {}, None

    def __init__(self, **spaces):
        self.envs = {agent: Noise(**spaces) for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.by_agent(env.reset(seed=seed and seed + i) for i, env in enumerate(self.envs.values()))

    def step(self, actions):
        results = self.by_agent(env.step(actions[agent]) for agent, env in self.envs.items())
        self.agents = [agent for agent, truncated in results[3].items() if not truncated]
        return results

    def by_agent(self, results):
        return tuple(dict(zip(self.envs, part, strict=True)) for part in zip(*results, strict=True))


def turns(**spaces):
    return parallel_to_aec(Team(**spaces))


def _features(observations):
    from keras import ops, tree

    flat = [
        ops.reshape(ops.cast(part, "float32"), (-1, int(np.prod(part.shape[1:]))))
        for part in tree.flatten(observations)
    ]
    return ops.tanh(ops.concatenate(flat, -1))


def _heads(action_space, layer):
    if isinstance(action_space, Dict):
        return {"logits": {"pick": layer(5)}, "mean": {"push": layer(1)}}
    if isinstance(action_space, MultiDiscrete):
        return layer(int(action_space.nvec.sum()))
    return layer(int(action_space.n) if isinstance(action_space, Discrete) else 2)


def functional(observation_space, action_space):
    import keras

    def input_for(space, name="observation"):
        if isinstance(space, Dict):
            return {
                key: input_for(part, key if name == "observation" else f"{name}_{key}") for key, part in space.items()
            }
        return keras.Input(space.shape, name=name)

    inputs = input_for(observation_space)
    hidden = keras.layers.Dense(8, "relu")(_features(inputs))
    return keras.Model(inputs, _heads(action_space, lambda size: keras.layers.Dense(size)(hidden)))


def subclassed(action_space):
    import keras

    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.hidden, self.norm = keras.layers.Dense(8), keras.layers.BatchNormalization()
            self.heads = _heads(action_space, keras.layers.Dense)

        def call(self, observations, training=False):
            hidden = self.norm(self.hidden(_features(observations)), training=training)
            return keras.tree.map_structure(lambda head: head(hidden), self.heads)

    return Subclassed()
