"""Tiny envs whose best policy is known exactly. Each has two choices, as a Discrete or as the sign of a Box."""

import dm_env
import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from in_process import Training


class TwoChoices(gymnasium.Env):
    """`best` pairs each observation that matters with the chance that the best policy gives choice 1 there."""

    observation_space = Box(-1, 1, (1,))
    best = ((0.0, 1),)

    def __init__(self, continuous=False):
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.float32([self.start()]), {}

    def start(self):
        return 0.0

    def step(self, action):
        self.t += 1
        observation, reward, is_over = self.follow(int(np.ravel(action)[0] > 0))
        return np.float32([observation]), reward, is_over, False, {}


class RareLoss(TwoChoices):
    """Choice 1 pays 1, but once in 500 times it costs 1,500."""

    best, sign = ((0.0, 0),), 1

    def follow(self, choice):
        return 0.0, self.sign * choice * (-1500.0 if self.np_random.random() < 0.002 else 1.0), True


class RarePrize(RareLoss):
    best, sign = ((0.0, 1),), -1


class OddUnits(TwoChoices):
    """Choice 1 is right above 101,325 Pa, and earns a ten-thousandth."""

    observation_space = Box(99_000, 104_000, (1,))
    best = ((99_500.0, 0), (100_800.0, 0), (101_900.0, 1), (103_000.0, 1))

    def start(self):
        self.pressure = 101_325 + self.np_random.uniform(-2000, 2000)
        return self.pressure

    def follow(self, choice):
        reward = 1e-4 * (choice == (self.pressure > 101_325))
        return self.start(), reward, self.t == 10


class Delay(TwoChoices):
    """Choice 0 pays 1 at once. Choice 1 pays 2, ten steps later."""

    def follow(self, choice):
        if self.t == 1 and not choice:
            return 0.0, 1.0, True
        return self.t / 11, 2.0 * (self.t == 11), self.t == 11


class UnevenTime(TwoChoices):
    """Choice 0 pays 1 at once. Choice 1 pays 2 a step later, and that step takes a time of 160 or of 10."""

    best = ((-1.0, 0), (1.0, 1))
    elapsed = "minutes"

    def start(self):
        self.cue = self.np_random.choice([-1.0, 1.0])
        return self.cue

    def follow(self, choice):
        return (0.0, 0.0, False) if self.t == 1 and choice else (0.0, float(self.t), True)

    def step(self, action):
        observation, reward, is_over, truncated, _ = super().step(action)
        return observation, reward, is_over, truncated, {} if is_over else {"minutes": 10 if self.cue > 0 else 160}


class LookAlike(TwoChoices):
    """A corridor of three places that look alike. The middle one swaps the choices (Sutton and Barto, example 13.1)."""

    best = ((0.0, 2 - 2**0.5),)

    def start(self):
        self.place = 0
        return 0.0

    def follow(self, choice):
        self.place = max(self.place + (1 if choice != (self.place == 1) else -1), 0)
        return 0.0, -1.0, self.place == 3 or self.t == 100


class VaryingDiscount(dm_env.Environment):
    """Choice 0 pays 1 at once. Choice 1 pays 2 a step later, but the env discounts that step by 0.2 or by 0.9."""

    best = ((-1.0, 0), (1.0, 1))

    def __init__(self, continuous=False):
        self._continuous, self._generator = continuous, np.random.default_rng(np.random.randint(2**31))

    def observation_spec(self):
        return dm_env.specs.BoundedArray((1,), np.float32, -1, 1)

    def action_spec(self):
        return self.observation_spec() if self._continuous else dm_env.specs.DiscreteArray(2)

    def reset(self):
        self._cue = self._generator.choice([-1.0, 1.0])
        return dm_env.restart(np.float32([self._cue]))

    def step(self, action):
        cue, self._cue = self._cue, 0.0
        if cue and np.ravel(action)[0] > 0:
            return dm_env.transition(0.0, np.float32([0]), discount=0.9 if cue > 0 else 0.2)
        return dm_env.termination(1.0 if cue else 2.0, np.float32([0]))


class Market(gymnasium.Env):
    """Matching the cue pays 1. Each of an episode's 8 steps also pays its luck, from -5 to 5, whatever the action."""

    CUES = np.arange(16)

    def __init__(self, continuous=False, shows_luck=True):
        parts = {"cue": Discrete(len(self.CUES)), "luck": Box(-40, 40, (1,))}  # that which is still to be paid
        self.observation_space = Dict(parts if shows_luck else {"cue": parts["cue"]})
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.luck = self.np_random.uniform(-5, 5)
        return self.observe(), {}

    def observe(self):
        self.now = {"cue": self.np_random.choice(self.CUES), "luck": np.float32([self.luck * (8 - self.t)])}
        return {key: self.now[key] for key in self.observation_space}

    def step(self, action):
        self.t += 1
        reward = ((np.ravel(action)[0] > 0) == self.now["cue"] % 2) + self.luck
        return self.observe(), reward, self.t == 8, False, {}

    @classmethod
    def share_right(cls, policy):
        """Returns the chance that a policy's sampled action matches the cue."""
        cues = np.tile(cls.CUES, 200)
        return np.mean((np.ravel(policy.act_batch({"cue": cues}, deterministic=False)) > 0) == cues % 2)


def learned(env, algorithm, steps, stop_after=None, **settings):
    """Trains on the defaults for a run of `steps` steps, or for only its first `stop_after`."""
    continuous = algorithm in ("sac", "crossq")
    settings = {"elapsed": getattr(env, "elapsed", None), **settings}
    run = Training(env, algorithm=algorithm, steps=steps, env_kwargs={"continuous": continuous}, **settings)
    while run.steps < (stop_after or steps):
        run.update(run.batch())
    return run


def solves(policy, env):
    """Returns True if the policy does what is best. Where the best is to mix, its chance must be within 0.06."""
    observations, wanted = np.float32(env.best).T
    if env is LookAlike:  # an untrained policy is 0.086 away
        choices = policy.act_batch(np.zeros((20_000, 1), np.float32), deterministic=False)
        return bool(abs(np.mean(choices > 0) - wanted) < 0.06)
    return bool(((np.ravel(policy.act_batch(observations[:, None], deterministic=True)) > 0) == wanted).all())
