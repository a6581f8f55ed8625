"""The values of `info_keys` travel from each step's `info` to the same step of a batch."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from in_process import QUICK, Training, pool_of, sampler_of, unroll
from pettingzoo import ParallelEnv
from pettingzoo.utils.conversions import parallel_to_aec

import tfdist
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import BadReport
from tfdist.cluster.wire.codec import decode_unrolls, encode_unrolls
from tfdist.config.unused import unused_settings
from tfdist.sampling.factory import make_random_sampler
from tfdist.sampling.sampler import SamplingOptions

KEYS = ["age", "body/place", "is_success"]


class Telling(gymnasium.Env):
    """Each episode has three steps. The env reuses the array in its `info`, and overwrites it in `reset`."""

    observation_space = Box(0, 9, (1,))
    action_space = Discrete(2)

    def __init__(self, ages=(1.0, 2.0, 3.0)):
        self.ages = ages
        self.place = np.zeros(2)

    def reset(self, *, seed=None, options=None):
        self.place[:] = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.place += [1, 10]
        age = int(self.place[0])
        info = {"age": self.ages[age - 1], "body": {"place": self.place}, "name": "text"}
        return np.float32([age]), 0.0, age == 3, False, info | ({"is_success": True} if age == 3 else {})


class Copying(Telling):
    def step(self, action):
        *results, info = super().step(action)
        return *results, info | {"body": {"place": self.place.copy()}}


def vector_of(mode=AutoresetMode.NEXT_STEP, **arguments):
    # Behind a wrapper, the vector env keeps its mode of resetting.
    make = [lambda: Copying(**arguments)]
    return lambda num_envs: gymnasium.vector.VectorWrapper(SyncVectorEnv(make * num_envs, autoreset_mode=mode))


def assert_matches_its_steps(steps):
    ages = steps.next_observations[..., 0]
    np.testing.assert_equal(steps.info["age"], ages)
    np.testing.assert_equal(steps.info["body/place"], ages[..., None] * [1, 10])
    np.testing.assert_equal(steps.info["is_success"], np.where(ages == 3, 1, np.nan))


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_each_step_holds_its_own_values(mode):
    pool = pool_of(vector_of(mode) if mode else Telling, 3, info_keys=KEYS, vector_env=bool(mode))
    sampler = sampler_of(pool)
    for envs in ([0, 1, 2], [0, 2], [0, 1, 2]):
        for chunk in sampler.sample(envs, 4, SamplingOptions()).split(1):
            assert_matches_its_steps(chunk.unrolls[0].experience(pool.spaces))


def test_the_values_cross_the_wire():
    pool = pool_of(Telling, 2, info_keys=KEYS)
    message = pb.Unrolls()
    encode_unrolls(sampler_of(pool).sample([0, 1], 4, SamplingOptions()).unrolls[0], message)
    assert_matches_its_steps(decode_unrolls(message, pool.spaces, 0, 4, [0, 1]).experience(pool.spaces))
    message.info["age"].shape.append(3)
    with pytest.raises(BadReport, match="info should be"):
        decode_unrolls(message, pool.spaces, 0, 4, [0, 1])


class TellingPair(ParallelEnv):
    possible_agents = ("left", "right")
    render_mode = None

    def __init__(self):
        self.metadata = {}
        self.envs = {agent: Copying() for agent in self.possible_agents}

    def observation_space(self, agent):
        return Telling.observation_space

    def action_space(self, agent):
        return Telling.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.by_agent(env.reset() for env in self.envs.values())

    def step(self, actions):
        results = self.by_agent(env.step(0) for env in self.envs.values())
        self.agents = [agent for agent, terminated in results[2].items() if not terminated]
        return results

    def by_agent(self, results):
        return tuple(dict(zip(self.envs, part, strict=True)) for part in zip(*results, strict=True))


@pytest.mark.parametrize("env", [TellingPair, lambda: parallel_to_aec(TellingPair())])
def test_an_agents_step_holds_the_info_that_came_with_its_next_observation(env):
    pool = pool_of(env, info_keys=KEYS)
    tracks = make_random_sampler(pool, np.random.default_rng(0)).sample([0], 12, SamplingOptions()).unrolls
    assert len(tracks) == 2
    for track in tracks:
        assert_matches_its_steps(track.experience(pool.spaces.distinct[0]))


def test_a_chief_gets_them_however_it_samples():
    import tensorflow as tf

    with tfdist.Chief(env=Telling, info_keys=KEYS, **QUICK) as chief:
        assert_matches_its_steps(next(chief.batches(batch_steps=16, unroll_steps=4)))
        assert_matches_its_steps(*chief.episodes(1))
        _, loss = chief.gradients(lambda episode: tf.reduce_sum(episode.info["body/place"]), episodes=2)
    assert loss == 66


def error_in_the_place(batch, outputs):
    import tensorflow as tf

    error = tf.reduce_max(tf.abs(batch.info["body/place"] - batch.next_observations * [1.0, 10.0]))
    return error + 0 * tf.reduce_sum(outputs.get("logits", outputs.get("q_values")))


def test_an_extra_loss_gets_them():
    algorithm = {"extra_loss": error_in_the_place, "batch_steps": 16, "unroll_steps": 4, "epochs": 1}
    run = Training(Telling, info_keys=KEYS, algorithm=algorithm)
    assert run.update(run.batch())["loss/extra"] == 0


def test_a_replay_keeps_them_through_a_resume(tmp_path):
    algorithm = {"name": "dqn", "extra_loss": error_in_the_place, "learning_starts": 8, "replay_steps": 200}
    settings = {**QUICK, "env": Telling, "info_keys": KEYS, "evaluation": False, "directory": tmp_path}
    tfdist.train(**settings, algorithm=algorithm | {"batch_steps": 16, "unroll_steps": 4}, steps=16)
    replay = Training(**settings, algorithm=algorithm, steps=32).algorithm.replay
    steps = replay.first_steps(replay.draw(np.random.default_rng(0), (1, 50), 0.0)[0])
    assert_matches_its_steps(tfdist.Experience(**steps, observations=None, actions=None, initial_state=None))


def test_a_misspelt_key_is_matched_with_the_envs():
    pool = pool_of(Telling, info_keys="agee")
    sampler_of(pool).sample([0], 2, SamplingOptions())
    assert "has not given 'agee' yet, so the batch holds NaN for it; did you mean 'age'?" in pool.warnings[0]


def test_text_is_refused():
    with pytest.raises(tfdist.EnvError, match="info_keys lists 'name', which should be a number"):
        unroll(Telling, 2, info_keys="name")


def test_a_shape_that_changes_is_refused():
    with pytest.raises(tfdist.EnvError, match=r"info\['age'\] is one number.* but has shape \(2,\)"):
        unroll(lambda: Telling([1, [1, 2], 3]), 2, info_keys="age")


@pytest.mark.parametrize(
    ("env", "is_vector", "warning"),
    [(vector_of(ages=[0, 0.5]), True, "always give a float"), (lambda: Telling([0, 2**24 + 1]), False, "rounds")],
)
def test_rounding_is_pointed_out(env, is_vector, warning):
    pool = pool_of(env, info_keys="age", vector_env=is_vector)
    sampler_of(pool).sample([0], 2, SamplingOptions())
    assert warning in pool.warnings[0]


def test_a_run_that_reads_none_says_so():
    assert "info_keys is not used" in unused_settings(tfdist.Config(env=Telling, info_keys="age"), own_loop=False)[0]


def test_a_run_with_no_env_refuses_them():
    with pytest.raises(tfdist.ConfigError, match="info_keys: only an env"):
        tfdist.Config(data="log.csv", algorithm="bc", info_keys="age")
