import itertools
import threading

import dm_env
import gymnasium
import numpy as np
import pytest
import toys
from chunks import PLAIN, play, whole_episodes
from dm_env import specs
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from in_process import pool_of, sampler_of, unroll

import tfdist
from tfdist.envs.adapters import adapt


@pytest.mark.parametrize("env", [toys.Steady(), [toys.Steady()] * 3, toys.Steady, "toys:Steady"])
def test_each_env_is_an_independent_copy(env):
    assert unroll(env, 2, count=3).next_observations[..., 0].tolist() == [[0.25] * 3, [0.5] * 3]


def test_an_instance_that_cannot_be_copied_is_refused_with_the_attribute_at_fault():
    env = toys.Steady()
    env.guard = threading.Lock()
    with pytest.raises(tfdist.ConfigError, match=r"Steady\.guard cannot be copied.*env=lambda: Steady\(\.\.\.\)"):
        pool_of(gymnasium.wrappers.TimeLimit(env, 5))


def test_an_id_that_the_script_registered_may_be_written_with_its_module():
    assert pool_of("__main__:CartPole-v1").frame[0].shape == (1, 4)


@pytest.mark.parametrize("name", ["CartPole", "gymnasium:CartPole", gymnasium.spec("CartPole-v1")])
def test_whatever_gymnasium_make_takes_will_do(name):
    assert pool_of(name, env_kwargs={"disable_env_checker": False}).time_limit == 500


def test_wrappers_come_from_the_config():
    wrappers = ["RecordEpisodeStatistics", {"name": "FrameStackObservation", "kwargs": {"stack_size": 3}}]
    assert pool_of("CartPole-v1", env_wrappers=wrappers).frame[0].shape == (1, 3, 4)


def test_several_agents_without_pettingzoos_interface_are_refused_by_name():
    with pytest.raises(tfdist.ConfigError, match="Team has several agents, but not PettingZoo"):
        pool_of(type("Team", (toys.Steady,), {"possible_agents": ["a", "b"]}))


class OldGym:
    observation_space, action_space = Box(0, 9, (1,)), Discrete(2)
    episodes = 0

    def reset(self):
        self.episodes += 1
        return np.zeros(1)

    def step(self, action):
        return np.ones(1), 1.0, True, {"TimeLimit.truncated": self.episodes == 1}


class DeepMind(dm_env.Environment):
    episodes = 0

    def observation_spec(self):
        return specs.Array((1,), np.float64)

    def action_spec(self):
        return specs.DiscreteArray(2)

    def reset(self):
        self.episodes += 1
        return dm_env.restart(np.zeros(1))

    def step(self, action):
        self.action_spec().validate(action)
        return (dm_env.truncation if self.episodes == 1 else dm_env.termination)(1.0, np.ones(1))


class RoundAGymEnv(DeepMind):
    """As TF-Agents' wrappers do, it passes on what it does not know."""

    def __getattr__(self, name):
        return getattr(OldGym, name)


class Discounting(DeepMind):
    def __init__(self, discounts=(0.5, 0.0, 1.0)):
        super().__init__()
        self.discounts = itertools.cycle(discounts)

    def step(self, action):
        return dm_env.transition(1.0, np.ones(1), discount=next(self.discounts))


def test_a_discount_in_mid_episode_is_in_the_experience():
    assert unroll(Discounting, 4).discounts[:, 0].tolist() == [0.5, 0, 1, 0.5]


def test_a_whole_episode_holds_its_discounts():
    pool = pool_of(lambda: gymnasium.wrappers.TimeLimit(adapt(Discounting()), 3))
    (episode,) = whole_episodes(sampler_of(pool), [0])
    assert episode.discounts[:, 0].tolist() == [0.5, 0, 1]


def test_a_vector_env_gives_its_discounts():
    def vector(num_envs):
        return gymnasium.vector.SyncVectorEnv([lambda: adapt(Discounting())] * num_envs)

    assert unroll(vector, 3, 2, vector_env=True).discounts.T.tolist() == [[0.5, 0, 1]] * 2


@pytest.mark.parametrize("discount", [1.5, -0.1, np.nan])
def test_a_discount_that_is_no_fraction_is_refused(discount):
    with pytest.raises(tfdist.EnvError, match="the discount should be from 0 to 1"):
        unroll(Discounting, 1, env_kwargs={"discounts": [discount]})


@pytest.mark.parametrize("env", [OldGym, DeepMind, RoundAGymEnv])
def test_other_kinds_of_env_are_adapted_with_truncation_kept_apart(env):
    batch = unroll(env, 2)
    assert (batch.truncated.ravel().tolist(), batch.terminated.ravel().tolist()) == ([True, False], [False, True])
    assert (batch.observations.ravel().tolist(), batch.next_observations.ravel().tolist()) == ([0, 0], [1, 1])


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_env_gives_what_single_envs_do_in_each_mode_of_resetting(mode):
    singles = [toys.Steady(1), toys.Steady(3, "truncated"), toys.Steady(50)]

    def vector(num_envs):
        return SyncVectorEnv([lambda env=env: env for env in singles[:num_envs]], autoreset_mode=mode)

    found, expected = unroll(vector, 7, 3, vector_env=True), unroll(singles, 7, 3)
    for field in ("observations", "next_observations", "rewards", "terminated", "truncated"):
        np.testing.assert_array_equal(getattr(found, field), getattr(expected, field), err_msg=field)
    pool = pool_of(vector, 3, vector_env=True)
    sampler = sampler_of(pool)
    ended = {
        (e.env_index, e.length, e.total_reward) for _ in range(3) for e in sampler.sample(range(3), 4, PLAIN).episodes
    }
    assert ended == {(0, 1, 1), (1, 3, 3)}
    whole = whole_episodes(sampler, [0, 1])
    assert [one.experience(pool.spaces).next_observations[-1].item() for one in whole] == [1, 1]


def test_cartpoles_native_vector_env_yields_no_filler_steps():
    batch = unroll("CartPole-v1", 40, 4, vector_env=True)
    assert batch.terminated.sum() >= 8
    assert (batch.rewards == 1).all()
    assert (np.abs(batch.observations[1:][batch.terminated[:-1]]) <= 0.05).all()
    assert len(play(pool_of("CartPole-v1", 4, vector_env=True), 10).episodes) == 10


class Alternating(toys.Steady):
    @property
    def action_masks(self):
        return [self.age % 2 == 0, True]


@pytest.mark.parametrize("vector", [False, True])
def test_a_mask_that_is_a_property_is_read_at_each_step(vector):
    env = (lambda num_envs: SyncVectorEnv([Alternating] * num_envs)) if vector else Alternating
    assert unroll(env, 3, vector_env=vector).action_masks[:, 0, 0].tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("step", "said"),
    [
        ((np.zeros(2, np.uint8), 0, False, False, {"action_mask": [1, 0]}), "reset gave none"),
        (([0.9, 0], 0, False, False, {}), "whole numbers that fit uint8"),
        (([300, 0], 0, False, False, {}), "whole numbers that fit uint8"),
    ],
)
def test_what_would_silently_be_lost_is_refused(step, said):
    with pytest.raises(tfdist.EnvError, match=said):
        unroll(toys.Scripted(Box(0, 255, (2,), np.uint8), [0, 255], [step]), 1)


def test_each_env_of_a_list_keeps_its_own_time_limit_even_past_the_cap():
    envs = [gymnasium.wrappers.TimeLimit(toys.Steady(ending=None), limit) for limit in (5, 10_003)]
    sample = play(pool_of(envs, 2), 2)
    assert ([episode.length for episode in sample.episodes], sample.sums.total("capped_episodes")) == ([5, 10_003], 0)


def test_a_mistyped_argument_of_an_env_gets_the_nearest_one():
    with pytest.raises(tfdist.ConfigError, match="takes no 'is_slipery'; did you mean 'is_slippery'"):
        pool_of("FrozenLake-v1", env_kwargs={"is_slipery": False, "max_episode_steps": 5})


def test_a_scripts_global_lock_is_a_new_one_in_the_worker(monkeypatch):
    lock = threading.Lock()
    monkeypatch.setattr("__main__.LOCK", lock, raising=False)
    with lock:
        assert pool_of(lambda: lock.acquire(blocking=False) and toys.Steady()).size == 1


def test_a_scripts_global_that_cannot_be_sent_is_named(monkeypatch):
    numbers = (number for number in range(3))
    monkeypatch.setattr("__main__.NUMBERS", numbers, raising=False)
    with pytest.raises(tfdist.ConfigError, match="the script's global NUMBERS"):
        pool_of(lambda: numbers and toys.Steady())
