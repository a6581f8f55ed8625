"""Envs whose observations hold a Gymnasium `Sequence`, and rules to compare a policy with."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Sequence


class Backends(gymnasium.Env):
    """A load balancer. Each episode has new backends of uneven speed, and a request costs the time until it is done."""

    def __init__(self, fewest=3, most=6, room=20, requests=100):
        backend = Dict(connections=Box(0, np.inf, ()), speed=Box(0.5, 3, ()))
        self.observation_space = Dict(backends=Sequence(backend, stack=True))
        self.action_space = Discrete(room)
        self.counts = (fewest, most + 1)
        self.requests = requests

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.speeds = self.np_random.uniform(0.5, 3, self.np_random.integers(*self.counts))
        self.ends = [[] for _ in self.speeds]
        self.now = 0.0
        self.age = 0
        return self.look(), {}

    def look(self):
        self.ends = [[end for end in ends if end > self.now] for ends in self.ends]
        return {"backends": {"connections": np.float32(list(map(len, self.ends))), "speed": self.speeds}}

    def step(self, action):
        ends = self.ends[action]
        ends.append(max(ends, default=self.now) + self.np_random.exponential() / self.speeds[action])
        latency = ends[-1] - self.now
        self.now += self.np_random.exponential() / (0.7 * self.speeds.sum())
        self.age += 1
        return self.look(), -latency, False, self.age == self.requests, {}


def least_connections(observation):
    return observation["backends"]["connections"].argmin()


def returns_of(decide, env, seeds):
    """Returns the total reward of one episode for each seed."""
    totals = np.zeros(len(seeds))
    for episode, seed in enumerate(seeds):
        observation, _ = env.reset(seed=seed)
        is_over = False
        while not is_over:
            observation, reward, terminated, truncated, _ = env.step(decide(observation))
            totals[episode] += reward
            is_over = terminated or truncated
    return totals


class Offers(gymnasium.Env):
    """A bandit. The best offer is the largest of the wanted kind, and the sizes are in awkward units."""

    def __init__(self, fewest=2, most=4, room=8, masked=False):
        offer = Dict(kind=Discrete(2, start=1), size=Box(0, np.inf, ()))
        self.observation_space = Dict(offers=Sequence(offer), wanted=Discrete(2, start=1))
        self.action_space = Discrete(room)
        self.counts = (fewest, most + 1)
        self.masked = masked

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        random = self.np_random
        count = random.integers(*self.counts)
        offers = [{"kind": int(random.integers(1, 3)), "size": 5000 + 1000 * random.random()} for _ in range(count)]
        self.observation = {"offers": offers, "wanted": int(random.integers(1, 3))}
        self.legal = np.arange(count) != random.integers(count) if self.masked else np.ones(count, bool)
        return self.observation, {"action_mask": self.legal} if self.masked else {}

    def step(self, action):
        assert self.legal[action]
        return {**self.observation, "offers": []}, worth_of_offers(self.observation)[action], True, False, {}


def worth_of_offers(observation):
    return [offer["size"] / 1000 - 5 + (offer["kind"] == observation["wanted"]) for offer in observation["offers"]]


def regret_on_offers(policy, **env_kwargs):
    """Returns how much less than the best offer a policy's choice is worth, on average. Random play loses over 0.5."""
    env = Offers(**env_kwargs)
    observations = [env.reset(seed=seed)[0] for seed in range(200)]
    actions = policy.act_batch(observations, deterministic=True)
    worths = map(worth_of_offers, observations)
    return np.mean([max(worth) - worth[action] for worth, action in zip(worths, actions, strict=True)])
