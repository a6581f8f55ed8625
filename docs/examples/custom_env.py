"""Train on an env of your own. It needs no registration, and the script needs no `__main__` guard."""

import gymnasium
import numpy as np

import tfdist


class Thermostat(gymnasium.Env):
    """Keep a draughty room at 20 degrees."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gymnasium.spaces.Box(0, 5, (1,))  # kilowatts

    def __init__(self, outside):
        self.outside = outside

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.degrees = self.np_random.uniform(14, 26)
        return [self.degrees], {}

    def step(self, action):
        self.degrees += action[0] - 0.15 * (self.degrees - self.outside)
        return [self.degrees], -abs(self.degrees - 20), False, False, {"kilowatts": action[0]}


result = tfdist.train(
    env=lambda: Thermostat(outside=5),
    env_wrappers=[{"name": "TimeLimit", "kwargs": {"max_episode_steps": 30}}],
    algorithm={"discount": 0.8},
    steps=20_000,
)
cold, warm = (result.policy.act([degrees])[0] for degrees in (17, 23))
print(f"At 17 degrees it heats with {cold:.1f} kW, and at 23 with {warm:.1f} kW.")
