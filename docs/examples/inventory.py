"""Dict observations, MultiDiscrete actions and a custom layer. It runs as a notebook cell too.

Interrupt it, and run it again: it resumes. Then `tfdist export runs/inventory inventory_model`.
"""

import gymnasium
import keras
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import tfdist


class Inventory(gymnasium.Env):
    """A week of ordering two products. More of them sell at the weekend, and what is left over costs money."""

    observation_space = Dict(stock=Box(0, 50, (2,)), day=Discrete(7))
    action_space = MultiDiscrete([8, 8])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock, self.day = np.zeros(2), 0
        return {"stock": self.stock, "day": self.day}, {}

    def step(self, orders):
        demand = self.np_random.poisson([6, 4] if self.day >= 5 else [2, 1])
        sold = np.minimum(self.stock + orders, demand)
        self.stock, self.day = self.stock + orders - sold, (self.day + 1) % 7
        profit = 4 * sold.sum() - orders.sum() - 0.5 * self.stock.sum()
        return {"stock": self.stock, "day": self.day}, profit, self.day == 0, False, {"sold": sold.sum()}


class Features(keras.layers.Layer):
    def call(self, observations):
        return keras.ops.concatenate([observations["stock"] / 10, keras.ops.one_hot(observations["day"], 7)], -1)


keras.utils.set_random_seed(0)
inputs = {"stock": keras.Input((2,), name="stock"), "day": keras.Input((), dtype="int64", name="day")}
hidden = keras.layers.Dense(32, "tanh")(Features()(inputs))
model = keras.Model(inputs, keras.layers.Dense(8 + 8)(hidden))  # the logits of each choice, one after another

result = tfdist.train(
    env=Inventory,
    model=model,
    algorithm={"learning_rate": 0.005},
    steps=40_000,
    evaluation={"episodes": 100},
    directory="runs/inventory",
)
print(f"Profit: {result.evaluation.mean_return:.1f} a week")
print("On an empty Saturday, order", result.policy.act({"stock": [0, 0], "day": 5}))
