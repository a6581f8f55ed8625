"""CartPole and Pendulum, with each feature and the reward in other units."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.wrappers import TransformObservation, TransformReward

_FACTORS = np.array([1000, 0.001, 30, 0.05])
_OFFSETS = np.array([5000, 0.02, -100, 3])


def make(name, reward_factor):
    env = gymnasium.make(name)
    (size,) = env.observation_space.shape
    space = Box(-np.inf, np.inf, (size,))
    env = TransformObservation(env, lambda x: np.float32(x * _FACTORS[:size] + _OFFSETS[:size]), space)
    return TransformReward(env, lambda reward: reward * reward_factor)
