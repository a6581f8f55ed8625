import tracemalloc

import numpy as np
import pytest
import toys
from chunks import PLAIN, play, whole_episodes
from gymnasium.spaces import Box, Dict, Discrete
from in_process import pool_of, sampler_of, unroll

import tfdist

LINE = Box(-np.inf, np.inf, (2,))
GOOD = (np.zeros(2, np.float32), 0.0, False, False, {})


@pytest.mark.parametrize(
    ("bad", "field"),
    [
        ((np.float32([0, np.nan]), 0.0, False, False, {}), "observation"),
        ((np.float32([np.inf, 0]), 0.0, True, False, {}), "observation"),
        ((np.float64([1e300, 0]), 0.0, False, False, {}), "observation"),
        ((np.zeros(2), float("nan"), False, False, {}), "reward"),
        ((np.zeros(2), np.float32("-inf"), False, False, {}), "reward"),
        ((np.zeros(2), None, False, False, {}), "reward"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_value_that_is_not_finite_is_located_in_the_error(bad, field):
    envs = [toys.Scripted(LINE, GOOD[0], [GOOD] * 3), toys.Scripted(LINE, GOOD[0], [GOOD, GOOD, bad])]
    with pytest.raises(tfdist.EnvError, match=f"env 1 .* at step 3 .*: {field} is not finite"):
        unroll(envs, 3, count=2)


def test_values_of_other_types_are_cast():
    space = Dict(a=Box(-9, 9, (2,), np.float64), b=Box(-9, 9, (1,)), c=Discrete(3))
    steps = [
        ({"a": [1, 2], "b": 3.0, "c": 2}, np.array([4.0]), np.False_, 0, {}),
        ({"a": np.ones(2), "b": [5], "c": np.int8(1)}, 6, 1, False, None),
    ]
    batch = unroll(toys.Scripted(space, {"a": (0, 0), "b": 0, "c": 0}, steps), 2)
    assert batch.next_observations["a"].dtype == np.float32
    assert {key: value.ravel().tolist() for key, value in batch.next_observations.items()} == {
        "a": [1, 2, 1, 1],
        "b": [3, 5],
        "c": [2, 1],
    }
    assert (batch.rewards.ravel().tolist(), batch.terminated.ravel().tolist()) == ([4, 6], [False, True])


@pytest.mark.parametrize(
    ("observation", "said"),
    [
        ({"a": np.zeros(3), "c": 0}, r"observation\['a'\] should have shape \(2,\), but has shape \(3,\)"),
        ({"c": 0}, r"observation\['a'\] is missing"),
        ({"a": np.zeros(2), "c": 3}, r"observation\['c'\] holds 3, which is outside Discrete\(3\)"),
    ],
)
def test_an_observation_that_does_not_fit_is_refused_by_its_key(observation, said):
    env = toys.Scripted(Dict(a=LINE, c=Discrete(3)), {"a": [0, 0], "c": 0}, [(observation, 0, False, False, {})])
    with pytest.raises(tfdist.EnvError, match=said):
        unroll(env, 1)


def test_an_array_that_the_env_changes_in_place_is_recorded_as_it_was():
    class InPlace(toys.Steady):
        buffer = np.zeros(1, np.float32)

        def _observe(self):
            self.buffer[:] = super()._observe()
            return self.buffer

    batch = unroll(InPlace, 5)
    assert batch.observations.ravel().tolist() == [0, 0.25, 0.5, 0.75, 0]
    assert batch.next_observations.ravel().tolist() == [0.25, 0.5, 0.75, 1, 0.25]


def test_episodes_are_counted_whole_across_unrolls():
    pool = pool_of([toys.Steady(5), toys.Steady(3)], 2)
    sampler = sampler_of(pool)
    ended = [episode for envs in ([0, 1], [0], [1], [0, 1]) for episode in sampler.sample(envs, 4, PLAIN).episodes]
    assert sorted((e.env_index, e.total_reward, e.length) for e in ended) == [(0, 5, 5)] * 2 + [(1, 3, 3)] * 4


@pytest.mark.parametrize("envs", [1, 3, 10])
def test_ten_evaluation_episodes_are_the_same_ten_whatever_the_number_of_envs(envs):
    def returns(count):
        return [e.total_reward for e in play(pool_of(toys.Match, count), 10, seed=7).episodes]

    assert len(returns(envs)) == 10
    assert returns(envs) == returns(4)


def test_an_endless_episode_counts_as_capped():
    sample = play(pool_of([toys.Steady(ending=None), toys.Steady(3)], 2), 2, max_steps=20)
    assert ([episode.length for episode in sample.episodes], sample.sums.total("capped_episodes")) == ([20, 3], 1)


@pytest.mark.parametrize(
    ("env", "said"),
    [("cartpole-v1", "Did you mean CartPole-v1"), ("no_such_module:Env", "no_such_module"), ("toys:Stedy", "Steady")],
)
def test_an_unknown_env_is_refused_with_the_nearest_name(env, said):
    with pytest.raises(tfdist.ConfigError, match=said):
        pool_of(env)


def test_one_episode_from_a_large_pool_keeps_only_its_own_frames():
    class Camera(toys.Steady):
        observation_space = Box(0, 255, (100, 100), np.uint8)

        def _observe(self):
            return np.full((100, 100), self.age, np.uint8)

    sampler = sampler_of(pool_of(Camera, 50, env_kwargs={"length": 100}))
    tracemalloc.start()
    (episode,) = whole_episodes(sampler, [7])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert episode.frames[0][:, 0, 0, 0].tolist() == list(range(101))
    assert peak < 5 * episode.frames[0].nbytes
