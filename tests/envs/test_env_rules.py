"""A run learns from what the env really does: its copies, goals, later lives, masks and seeds."""

import subprocess
import sys
import threading
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from chunks import PLAIN
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from gymnasium.utils import EzPickle
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import TransformObservation, TransformReward
from in_process import pool_of, sampler_of
from toys import Match

import tfdist
from tfdist.envs.factories import EnvFactory
from tfdist.sampling.sampler import SamplingOptions


def made(env, **settings):
    factory = EnvFactory.for_training(tfdist.Config(env=env, **settings))
    return EnvFactory.from_pickle(factory.pickled()).make(0, 0)


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """A folder of modules, which are forgotten afterwards."""
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


def test_a_worker_imports_the_module_that_was_named(modules):
    (modules / "vendor.py").write_text("licence = None\ndef make():\n    print(licence)\n")
    (modules / "shim.py").write_text("import vendor\nfrom vendor import make\nvendor.licence = 'granted'\n")
    script = "import sys; from tfdist.envs import pickling; pickling.loads(sys.stdin.buffer.read()).source()"
    worker = subprocess.run(
        [sys.executable, "-c", script], input=EnvFactory("shim:make").pickled(), cwd=modules, capture_output=True
    )
    assert worker.stdout == b"granted\n"


def test_an_id_that_a_module_registers_with_old_gym_is_found(modules):
    (modules / "gym.py").write_text(
        "registry = {}\nspec = registry.__getitem__\ndef make(id, **kwargs):\n    return registry[id](**kwargs)\n"
    )
    (modules / "old_envs.py").write_text("import gym, toys\ngym.registry['Old-v0'] = toys.Match\n")
    assert made("old_envs:Old-v0", env_kwargs={"length": 3}).length == 3
    with pytest.raises(tfdist.ConfigError, match="Importing old_envs does not register it"):
        made("old_envs:Other-v0")


class Toll(Match, EzPickle):
    def __init__(self, has_engine=False):
        EzPickle.__init__(self, has_engine)
        Match.__init__(self)
        self.fee = 1.0
        self.engine = threading.Lock() if has_engine else None


def test_a_copy_of_an_ezpickle_env_keeps_later_changes():
    env = Toll()
    env.fee = 3.0
    assert made(gymnasium.wrappers.TimeLimit(env, 5)).unwrapped.fee == 3.0


def test_a_changed_env_that_only_its_constructor_can_copy_is_refused():
    env = Toll(has_engine=True)
    env.reset(seed=0)
    assert made(env).fee == 1.0
    env.fee = 3.0
    with pytest.raises(tfdist.ConfigError, match=r"Toll\.fee cannot be copied .* Pass a factory"):
        made(env)


class Line(gymnasium.Env):
    """Pays 1 within 0.15 of its goal. Each step moves 0.1 to the right."""

    observation_space = Dict(achieved_goal=Box(0, 100, (1,)), desired_goal=Box(0, 100, (1,)))
    action_space = Discrete(1)

    def __init__(self, goal=50.0, ends_at_goal=True):
        self.goal, self.ends_at_goal = np.float32([goal]), ends_at_goal

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return {"achieved_goal": np.float32([0]), "desired_goal": self.goal}, {}

    def step(self, action):
        self.age += 1
        position = np.float32([self.age / 10])
        reward = self.compute_reward(position, self.goal, {})
        observation = {"achieved_goal": position, "desired_goal": self.goal}
        return observation, reward, bool(reward) and self.ends_at_goal, self.age == 10, {}

    def compute_reward(self, achieved, desired, info):
        return float(abs(achieved - desired).sum() < 0.15)


def relabelled(env):
    pool = pool_of(env)
    _, copies = sampler_of(pool).sample([0], 30, SamplingOptions(hindsight_steps=4)).unrolls
    return copies.experience(pool.spaces)


def with_goals(change):
    return TransformObservation(Line(), lambda seen: {key: change(goal) for key, goal in seen.items()}, None)


def test_hindsight_refuses_a_wrapper_that_rescales_goals():
    with pytest.raises(tfdist.ConfigError, match="a wrapper changes the goals"):
        relabelled(lambda: with_goals(lambda goal: 2 * goal))


def test_hindsight_takes_a_wrapper_that_only_shifts_goals():
    np.testing.assert_array_equal(
        relabelled(lambda: with_goals(lambda goal: goal + 1)).rewards, relabelled(Line).rewards
    )


def test_relabelled_rewards_pass_through_reward_wrappers():
    assert set(relabelled(lambda: TransformReward(Line(), lambda reward: 5 * reward)).rewards.flat) == {0, 5}


@pytest.mark.parametrize(("goal", "ends_at_goal"), [(50, True), (0.7, True), (0.7, False)])
def test_a_relabelled_goal_ends_the_episode_if_a_real_one_does(goal, ends_at_goal):
    copies = relabelled(lambda: Line(goal, ends_at_goal))
    assert copies.rewards.any()
    np.testing.assert_array_equal(copies.terminated, (copies.rewards == 1) & ends_at_goal)


class Arcade(gymnasium.Env):
    """Loses one of its three lives at each step, and says so as `AtariPreprocessing` does."""

    observation_space, action_space = Discrete(4), Discrete(1)

    def __init__(self):
        self.terminal_on_life_loss = True
        self.ale = SimpleNamespace(game_over=lambda: self.lives == 0)

    def reset(self, *, seed=None, options=None):
        self.lives = 3
        return self.lives, {}

    def step(self, action):
        self.lives -= 1
        return self.lives, 0.0, True, False, {}


def test_the_lives_after_the_first_are_played():
    pool = pool_of(Arcade)
    steps = sampler_of(pool).sample([0], 5, PLAIN).unrolls[0].experience(pool.spaces)
    assert steps.observations[:, 0].tolist() == [3, 2, 1, 3, 2]


@pytest.mark.parametrize("option", ["episodic_life", "life_loss_info"])
def test_ales_vector_env_is_asked_to_play_on_after_a_lost_life(option):
    def AtariVectorEnv(num_envs, **options):
        return options

    options = EnvFactory(AtariVectorEnv, {option: True}, vector=True).make_vector(0, 1, 0)
    assert options == {"episodic_life": False, "life_loss_info": True, "autoreset_mode": "SameStep"}


@pytest.mark.parametrize("space", [Box(0, 1, (2,)), MultiBinary(2)])
def test_a_mask_that_cannot_be_obeyed_is_refused(space):
    class Masked(Match):
        action_space = space

        def action_masks(self):
            return [True, False]

    with pytest.raises(tfdist.ConfigError, match="only Discrete and MultiDiscrete can be masked"):
        pool_of(Masked)


class Pooled(SyncVectorEnv):
    """Takes its seed when it is made, as EnvPool does."""

    __module__ = "envpool.python"

    def __init__(self, num_envs, seed=42):
        super().__init__([Match] * num_envs)
        self.config = {"seed": seed}


def test_a_factorys_envpool_gets_each_workers_own_seed():
    factory = EnvFactory(lambda num_envs, **options: Pooled(num_envs, **options), vector=True)
    assert [factory.make_vector(index, 1, seed).config["seed"] for index, seed in ((0, 10), (1, 20))] == [5, 10]


def test_a_factorys_envpool_that_cannot_be_seeded_is_refused():
    with pytest.raises(tfdist.ConfigError, match="leaves EnvPool with its default seed"):
        EnvFactory(lambda num_envs: Pooled(num_envs), vector=True).make_vector(0, 1, 10)
