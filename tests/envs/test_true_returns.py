"""The returns and rates that are reported are the true ones, whatever wraps the env."""

import contextlib
import dataclasses
from functools import partial

import gymnasium
import numpy as np
import pytest
import toys
from chunks import PLAIN, play
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import vector
from in_process import pool_of, sampler_of

import tfdist
from tfdist.cluster.spec import evaluation_envs
from tfdist.envs.factories import EnvFactory
from tfdist.envs.lanes import open_pool
from tfdist.envs.watchdog import Watchdog
from tfdist.envs.wrappers import WrapperRules
from tfdist.reporting.statistics import RunStatistics
from tfdist.sampling.evaluation import Played

HALVED = {"name": "ClipReward", "kwargs": {"max_reward": 0.5}}


def score_of(pool, episodes=1, **options):
    return Played.of(play(pool, episodes, **options)).scores()


def pool_for(job, env, keeps_normalizers=False, **settings):
    """Opens one env as a run's worker or evaluator would."""
    config = tfdist.Config(**{"env": env, "evaluation": True, **settings})
    rules = WrapperRules.of(config, job, keeps_normalizers=keeps_normalizers)
    factory = dataclasses.replace(EnvFactory.by_job(config)[job].resolved(), rules=rules)
    warnings = []
    pool = open_pool(factory, [0], [0], Watchdog(), warnings.append)
    pool.warnings = warnings
    return pool


class Succeeds(toys.Steady):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"is_success": np.array(result[2]), "age": self.age}


def test_an_env_that_always_succeeds_has_a_success_rate_of_1():
    pool, statistics = pool_of(Succeeds, env_kwargs={"length": 20}), RunStatistics()
    sample = sampler_of(pool).sample([0], 40, PLAIN)
    statistics.count([sample])
    row = statistics.row(now_or_never=True)
    assert [row[key] for key in ("success_rate", "final/is_success", "final/age", "info/is_success")] == [
        1,
        1,
        20,
        0.05,
    ]
    scored = score_of(pool, 3)
    assert (scored["success_rate"], scored["info"]) == (1, {"age": 20, "is_success": 1})


def test_an_episode_that_is_cut_off_has_not_succeeded():
    assert score_of(pool_of(Succeeds), max_steps=2)["success_rate"] == 0


def test_an_env_without_the_key_has_no_success_rate():
    assert score_of(pool_of(toys.Steady))["success_rate"] is None


def test_a_scored_return_is_not_rounded_to_float32():
    wrapper = {"name": "TransformReward", "kwargs": {"func": lambda reward: 1e9 + 1}}
    assert play(pool_of(toys.Steady, env_wrappers=wrapper), 1).episodes[0].total_reward == 4e9 + 4


class Shop(gymnasium.Env):
    """It shows 20 degrees. It pays 1 on each of three days, and then sends a bill of 50."""

    observation_space = gymnasium.spaces.Box(15, 25, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.day = 0
        return np.float32([20]), {}

    def step(self, action):
        self.day += 1
        return np.float32([20]), -50.0 if self.day == 4 else 1.0, self.day == 4, False, {}


class EpisodicLifeEnv(gymnasium.Wrapper):
    """It is named as Stable-Baselines3's is."""

    def step(self, action):
        observation, reward, _, truncated, info = self.env.step(action)
        return observation, reward, True, truncated, info


class AtariPreprocessing(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.terminal_on_life_loss = True

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated or self.terminal_on_life_loss, truncated, info


def clipped(env):
    return wrappers.ClipReward(env, -1, 1)


def normalized_as_cleanrl_does(env):
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda reward: np.clip(reward, -10, 10))


def placed(place, wrapper):
    """Returns the settings for a `Shop` that has `wrapper` in that place."""
    if place == "listed":
        return {"env": Shop, "env_wrappers": [wrapper]}
    if place == "factory":
        return {"env": lambda: wrappers.TimeLimit(wrapper(Shop()), 9)}
    if place == "instance":
        return {"env": wrapper(Shop())}
    kind = SyncVectorEnv if place == "sync" else partial(AsyncVectorEnv, context="fork")
    return {"env": lambda num_envs: kind([lambda: wrapper(Shop())] * num_envs), "vector_env": True}


def in_a_vector(wrapper):
    return {"env": lambda num_envs: wrapper(SyncVectorEnv([Shop] * num_envs)), "vector_env": True}


PLACES = ["listed", "factory", "instance", "sync", "async"]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("wrapper", [clipped, normalized_as_cleanrl_does, EpisodicLifeEnv, AtariPreprocessing])
def test_the_score_is_taken_beneath_a_wrapper_that_is_only_for_training(wrapper, place):
    with contextlib.closing(pool_for("evaluator", **placed(place, wrapper))) as pool:
        assert (score_of(pool)["mean_return"], pool.warnings) == (-47, [])


@pytest.mark.parametrize("wrapper", [partial(vector.ClipReward, min_reward=-1), vector.NormalizeReward])
def test_the_score_is_taken_beneath_a_vector_wrapper(wrapper):
    assert score_of(pool_for("evaluator", **in_a_vector(wrapper)))["mean_return"] == -47


def test_a_users_own_transform_of_the_rewards_is_scored():
    doubled = partial(wrappers.TransformReward, func=lambda reward: 2 * reward)
    assert score_of(pool_for("evaluator", Shop, env_wrappers=[clipped, doubled]))["mean_return"] == -94


def test_a_clip_that_is_listed_for_evaluation_is_scored():
    assert score_of(pool_for("evaluator", Shop, evaluation={"env_wrappers": [clipped]}))["mean_return"] == 2


def test_training_keeps_its_clip():
    assert score_of(pool_for("worker", Shop, env_wrappers=[clipped]))["mean_return"] == 2


def test_a_run_with_no_evaluation_is_told_that_its_returns_are_clipped():
    (warning,) = pool_for("worker", Shop, env_wrappers=[clipped], evaluation=False).warnings
    assert warning.startswith("the wrapper ClipReward changes the returns")


class AtariVectorEnv(SyncVectorEnv):
    """It has the options of ALE's, with their defaults."""

    def __init__(self, num_envs, reward_clipping=True, episodic_life=False, life_loss_info=False, **options):
        super().__init__([Shop] * num_envs)
        self.given = (reward_clipping, episodic_life, life_loss_info)


def test_ales_options_are_off_in_evaluation():
    rules = WrapperRules(true_scores=True)
    factory = EnvFactory(AtariVectorEnv, {"episodic_life": True}, vector=True, rules=rules)
    assert factory.make_vector(0, 1, 0).given == (False, False, False)


def test_a_factory_that_hides_ales_options_is_refused():
    with pytest.raises(tfdist.ConfigError, match="may leave reward_clipping on"):
        pool_for("evaluator", lambda num_envs: AtariVectorEnv(num_envs), vector_env=True)


class Pooled(SyncVectorEnv):
    """Like EnvPool, it takes its seed when it is made, and draws on from that at each reset."""

    __module__ = "envpool.python"

    def __init__(self, num_envs, seed=42):
        generator = np.random.default_rng(seed)
        super().__init__([lambda: wrappers.TransformReward(Shop(), lambda _: generator.random())] * num_envs)
        self.config = {"seed": seed}


def test_envpool_plays_the_same_scenarios_again():
    factory = EnvFactory(Pooled, {"seed": 1}, vector=True, rules=WrapperRules(true_scores=True))
    pool = open_pool(factory, [0], [0], Watchdog(), print)
    first, other, again = (play(pool, 2, seed=seed).episodes for seed in (0, 1, 0))
    assert first == again != other


NORMALIZES = {"algorithm": {"normalize_observations": True}}


@pytest.mark.parametrize("job", ["worker", "evaluator"])
@pytest.mark.parametrize("place", [*PLACES, "vector"])
def test_tfdists_normaliser_takes_the_place_of_normalize_observation(place, job):
    settings = in_a_vector(vector.NormalizeObservation)
    if place != "vector":
        settings = placed(place, wrappers.NormalizeObservation)
    with contextlib.closing(pool_for(job, **settings, **NORMALIZES)) as pool:
        assert (pool.frame[0].item(), pool.warnings) == (20, [])


@pytest.mark.parametrize("place", ["listed", "factory", "sync"])
def test_normalize_observation_is_refused_if_nothing_can_take_its_place(place):
    settings = placed(place, wrappers.NormalizeObservation)
    with pytest.raises(tfdist.ConfigError, match=r"Set algorithm\.normalize_observations=true"):
        pool_for("worker", **settings, algorithm={"normalize_observations": False})


def test_a_clip_that_expects_normalised_observations_is_refused():
    clip = partial(wrappers.TransformObservation, func=lambda seen: np.clip(seen, -10, 10), observation_space=None)
    with pytest.raises(tfdist.ConfigError, match="cannot stand in beneath TransformObservation"):
        pool_for("worker", Shop, env_wrappers=["NormalizeObservation", clip], **NORMALIZES)


def test_tfdists_scale_takes_the_place_of_normalize_reward():
    assert score_of(pool_for("worker", Shop, env_wrappers=[normalized_as_cleanrl_does]))["mean_return"] == -47


def test_a_run_of_an_earlier_release_keeps_its_normalising_wrapper():
    pool = pool_for("worker", Shop, keeps_normalizers=True, env_wrappers=["NormalizeObservation"])
    assert pool.frame[0].item() < 1


class DiesOnce(Succeeds):
    deaths = 0

    def step(self, action):
        if not DiesOnce.deaths:
            DiesOnce.deaths += 1
            raise ConnectionError
        return super().step(action)


def test_an_episode_whose_simulator_is_replaced_is_no_success(monkeypatch):
    monkeypatch.setattr(DiesOnce, "deaths", 0)
    found = score_of(pool_for("evaluator", DiesOnce, restart_on=["ConnectionError"]), 3)
    assert (found["episodes"], found["crashed_episodes"], found["success_rate"]) == (3, 1, 0.75)


def test_wrappers_for_the_evaluation_of_a_vector_env_are_refused():
    with pytest.raises(tfdist.ConfigError, match="cannot go with vector_env"):
        tfdist.Config(env="CartPole-v1", vector_env=True, evaluation={"env_wrappers": HALVED})


def test_listed_envs_take_turns():
    envs = [toys.Steady(length) for length in range(1, 6)]
    pool = pool_of(envs, evaluation_envs(tfdist.Config(env=envs, evaluation=True), 1))
    assert [episode.length for episode in play(pool, 7).episodes] == [1, 2, 3, 4, 5, 1, 2]
