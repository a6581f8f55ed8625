"""A feature whose changes float32 would lose is refused, since no policy could see them."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from in_process import Training

from tfdist import ConfigError


class Clock(gymnasium.Env):
    action_space = Discrete(2)

    def __init__(self, offset, spread, dtype="float64"):
        self.observation_space = Box(-1e12, 1e12, (1,), dtype)
        self.offset = offset
        self.spread = spread

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        value = self.offset + self.spread * self.np_random.random()
        return np.array([value], self.observation_space.dtype), 0.0, True, False, {}


def first_batch(**kwargs):
    return Training(Clock, env_kwargs=kwargs, model={"hidden": [4]}, algorithm={"batch_steps": 128}).batch()


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_a_minute_of_unix_time_is_refused(dtype):
    with pytest.raises(ConfigError, match=r"feature 0 of observation is near 1\.7e\+09 .* Subtract the offset"):
        first_batch(offset=1.7e9, spread=60, dtype=dtype)


@pytest.mark.parametrize(("offset", "spread"), [(1.7e9, 0), (1.7e9, 1e6), (101_325, 100)])
def test_a_large_feature_that_loses_nothing_is_taken(offset, spread):
    assert np.ptp(first_batch(offset=offset, spread=spread).observations) == pytest.approx(spread, rel=0.2)
