"""The returns and rates that are reported are the true ones, or a warning says why they are not."""

import gymnasium
import numpy as np
import pytest
import toys
from alone import AlwaysFirst, pool_of

import tfdist
from tfdist.cluster.spec import evaluation_envs
from tfdist.envs.evaluation import play
from tfdist.envs.factories import EnvFactory
from tfdist.envs.lanes import open_pool
from tfdist.envs.sampler import Sampler
from tfdist.envs.watchdog import Watchdog
from tfdist.events import scores
from tfdist.experience import Report
from tfdist.reporting.statistics import RunStatistics

HALVED = {"name": "ClipReward", "kwargs": {"max_reward": 0.5}}


class Succeeds(toys.Steady):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"is_success": np.array(result[2]), "age": self.age}


def test_an_env_that_always_succeeds_has_a_success_rate_of_1_in_training_and_in_evaluation():
    pool, statistics = pool_of(Succeeds, env_kwargs={"length": 20}), RunStatistics()
    sample = Sampler(pool, AlwaysFirst(), [np.random.default_rng(0)]).unrolls([0], 40)
    statistics.count([Report(version=0, steps=40, columns=1, episodes=sample.episodes, info=sample.info)])
    row = statistics.row(now_or_never=True)
    assert [row[key] for key in ("success_rate", "final/is_success", "final/age", "info/is_success")] == [
        1,
        1,
        20,
        0.05,
    ]
    scored = scores(play(pool, AlwaysFirst(), 3, [0]).episodes, 0)
    assert (scored["success_rate"], scored["info"]) == (1, {"age": 20, "is_success": 1})


def test_an_episode_that_is_cut_off_has_not_succeeded_and_an_env_without_the_key_has_no_rate():
    assert scores(play(pool_of(Succeeds), AlwaysFirst(), 1, [0], max_steps=2).episodes, 1)["success_rate"] == 0
    assert scores(play(pool_of(toys.Steady), AlwaysFirst(), 1, [0]).episodes, 0)["success_rate"] is None


def test_a_scored_return_is_not_rounded_to_float32():
    wrapper = {"name": "TransformReward", "kwargs": {"func": lambda reward: 1e9 + 1}}
    assert play(pool_of(toys.Steady, env_wrappers=wrapper), AlwaysFirst(), 1, [0]).episodes[0].total_reward == 4e9 + 4


@pytest.mark.parametrize(("evaluation", "total", "warnings"), [({}, 2, 1), ({"env_wrappers": []}, 4, 0)])
def test_evaluation_can_have_its_own_wrappers_and_one_that_changes_rewards_is_named(evaluation, total, warnings):
    config = tfdist.Config(env="toys:Steady", env_wrappers=HALVED, evaluation=evaluation)
    pool = open_pool(EnvFactory.from_text(EnvFactory.for_evaluation(config).to_text()).resolved(), [0], [0], Watchdog())
    assert play(pool, AlwaysFirst(), 1, [0]).episodes[0].total_reward == total
    assert ["ClipReward" in text and "evaluation.env_wrappers" in text for text in pool.return_warnings] == [
        True
    ] * warnings


def test_other_libraries_wrappers_and_those_of_a_vector_env_are_known_too():
    lives = type("EpisodicLifeEnv", (gymnasium.Wrapper,), {})
    assert "at each lost life" in pool_of(toys.Steady, env_wrappers=[lives]).return_warnings[0]

    def clipped(num_envs):
        return gymnasium.wrappers.vector.ClipReward(gymnasium.make_vec("CartPole-v1", num_envs), 0, 1)

    assert "ClipReward changes the rewards" in pool_of(clipped, vector_env=True).return_warnings[0]


def test_wrappers_for_the_evaluation_of_a_vector_env_are_refused():
    with pytest.raises(tfdist.ConfigError, match="cannot go with vector_env"):
        tfdist.Config(env="CartPole-v1", vector_env=True, evaluation={"env_wrappers": HALVED})


def test_listed_envs_take_turns_when_an_evaluation_has_fewer_episodes():
    envs = [toys.Steady(length) for length in range(1, 6)]
    pool = pool_of(envs, evaluation_envs(tfdist.Config(env=envs, evaluation={"episodes": 2}), 1))
    played = [play(pool, AlwaysFirst(), 2, [0], first_env=2 * number).episodes for number in range(3)]
    assert [[episode.length for episode in episodes] for episodes in played] == [[1, 2], [3, 4], [5, 1]]
