"""Policies with disturbed weights and a used normaliser, for tests of what can be done with a checkpoint."""

import functools

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from in_process import Training, pool_of

from tfdist.core.spaces import Layout
from tfdist.policy.engines import Runner
from tfdist.policy.program import Programs
from tfdist.sampling.array_sampler import ArraySampler
from tfdist.sampling.sampler import SamplingOptions
from tfdist.store.checkpoints import Checkpoint

FEATURES = Box(0, 100, (3,))
TORQUES = Box(np.float32([-2, 1]), np.float32([2, 4]))
IMAGES = Box(0, 255, (2, 10, 12), np.uint8)
NESTED_OBSERVATIONS = Dict(
    price=Box(0, 100, (2, 2)),
    day=Discrete(7, start=1),
    pair=Tuple((MultiDiscrete([3, 4]), MultiBinary(2))),
    user=Discrete(2000),
)
NESTED_ACTIONS = Dict(
    item=Discrete(4, start=10), amount=Box(2, 2.5, (1,), np.float64), flags=MultiBinary(2), dials=MultiDiscrete([2, 3])
)


class RandomEnv(gymnasium.Env):
    def __init__(self, observation_space, action_space, masked):
        self.observation_space, self.action_space = observation_space, action_space
        choices = sum(sum(leaf.choices) for leaf in Layout(action_space, "action").leaves)
        self._info = {"action_mask": np.ones(choices)} if masked else {}

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), self._info

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, self._info


def write_policy(path, program, snapshot, **about):
    Checkpoint(Programs.of_one(program), snapshot, about).write(path)


def steps_of(run, env, steps, envs=8):
    """Samples with a `Training`'s network as it is now. Unlike `batch`, it traces no update, and gives a2c's steps."""
    pool = pool_of(env, envs)
    runner = Runner(run.program, envs)
    runner.load(run.snapshot())
    sampler = ArraySampler(pool, runner, np.random.default_rng(0).spawn(envs), lambda steps: None)
    return sampler.sample(range(envs), steps, SamplingOptions()).unrolls[0].experience(pool.spaces)


def store(path, observation_space, action_space, algorithm="ppo", masked=False, **settings):
    """Writes a checkpoint to `path`, and returns the `Training` that it came from."""
    small = {"name": algorithm, "batch_steps": 32, "unroll_steps": 16, "normalize_observations": True}
    if algorithm in ("dqn", "sac", "crossq"):
        small["replay_steps"] = 1000
    env = functools.partial(RandomEnv, observation_space, action_space, masked)
    run = Training(env, algorithm=small, **settings)
    generator = np.random.default_rng(0)
    run.network.normalizer.update(steps_of(run, env, 16, envs=2).observations)
    for variable in run.network.trainable_variables:  # so that the actions vary
        spread = np.prod(variable.shape[:-1]) ** -0.5 if len(variable.shape) > 1 else 0.05
        variable.assign(variable + generator.normal(0, spread, variable.shape).astype(np.float32))
    if algorithm == "dqn":
        run.network.epsilon.assign(0.3)
    write_policy(path, run.program, run.snapshot())
    return run


def sample(space, count):
    """A list of members of the space, and the same as one nest of arrays."""
    space.seed(0)
    members, layout = [space.sample() for _ in range(count)], Layout(space, "member")
    return members, layout.nest([np.stack([leaf.pick(member) for member in members]) for leaf in layout.leaves])


def random_masks(count, *choices):
    """Flat masks that allow at least one of each group of choices."""
    generator = np.random.default_rng(0)
    groups = [
        (generator.random((count, n)) < 0.4) | np.eye(n, dtype=bool)[generator.integers(n, size=count)] for n in choices
    ]
    return np.concatenate(groups, 1)


def assert_same_actions(space, batch, singles):
    """`batch` is a nest of arrays, and `singles` a list of actions, which must not all be the same."""
    for leaf in Layout(space, "action").leaves:
        expected = np.stack([leaf.pick(action) for action in singles])
        assert len(np.unique(expected, axis=0)) > 1, f"{leaf.name} never varies, so a mistake would not show"
        np.testing.assert_allclose(leaf.pick(batch), expected, atol=1e-4, err_msg=leaf.name)
