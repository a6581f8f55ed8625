"""Experience in which no two steps look alike."""

import time

import gymnasium
import numpy as np
from games import Nim
from gymnasium.spaces import Box, Dict, Discrete

import tfdist

STEP_SECONDS = 0.0003  # so that a core is left for the tasks that start again


class Unhurried(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(STEP_SECONDS)
        return super().step(action)


class StampedNim(Nim):
    SPACE = Dict({**Nim.SPACE, "stamp": Box(0, 0.01, (3,))})

    def observe(self, agent):
        time.sleep(STEP_SECONDS)
        return {**super().observe(agent), "stamp": np.random.default_rng().random(3, np.float32) / 100}


LIVE_SPACES = {"observation_space": Box(-1, 1, (4,)), "action_space": Discrete(3)}


def serve(address):
    """The fallback's action earns 0.5, and the one that the first feature's sign names earns 1."""
    generator = np.random.default_rng()
    with tfdist.Agent(address, **LIVE_SPACES, fallback=lambda _: 0, record="record", reward_timeout=2) as agent:
        while True:
            features = generator.uniform(-1, 1, 4)
            decision = agent.act(features)
            agent.reward(decision.id, decision.action == 1 + (features[0] > 0) if decision.action else 0.5)
            time.sleep(STEP_SECONDS)
