"""The time that a step took travels from an env's `info`, or from a table, to the same step of a batch."""

import datetime
import itertools
import logging

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from in_process import pool_of, sampler_of, unroll
from pettingzoo import ParallelEnv
from pettingzoo.utils.conversions import parallel_to_aec

import tfdist
from tfdist.core.errors import EnvError
from tfdist.core.spaces import Spaces
from tfdist.envs.factories import EnvFactory
from tfdist.offline.source import stored_pieces
from tfdist.sampling.factory import make_random_sampler
from tfdist.sampling.sampler import SamplingOptions

SEEN = Box(0, 9, (1,))
CHOICES = Discrete(2)
TIMES = (0.0, 2.5, 7.0)


class Timed(gymnasium.Env):
    """Each episode has one step for each of `times`, and is then truncated."""

    observation_space = SEEN
    action_space = CHOICES

    def __init__(self, times=TIMES, terminates=False):
        self.times = times
        self.terminates = terminates

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        time = self.times[self.age]
        self.age += 1
        is_over = self.age == len(self.times)
        info = {} if time is None else {"dt": time, "clock": {"dt": time}}
        return np.float32([self.age]), 0.0, is_over and self.terminates, is_over and not self.terminates, info


def vector_of(mode=AutoresetMode.NEXT_STEP, **arguments):
    def vector(num_envs):
        # Behind a wrapper, the vector env keeps its mode of resetting.
        inner = SyncVectorEnv([lambda: Timed(**arguments)] * num_envs, autoreset_mode=mode)
        return gymnasium.vector.VectorWrapper(inner)

    return vector


@pytest.mark.parametrize("key", ["dt", "clock/dt"])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_each_step_holds_its_own_time(mode, key):
    batch = unroll(vector_of(mode) if mode else Timed, 6, 2, elapsed=key, vector_env=bool(mode))
    assert batch.elapsed.T.tolist() == [[*TIMES, *TIMES]] * 2


def test_a_whole_episode_holds_its_times():
    pool = pool_of(Timed, elapsed="dt")
    (episode,) = sampler_of(pool).sample([0], None, SamplingOptions(reset_options=[None])).unrolls
    assert episode.elapsed[:, 0].tolist() == [*TIMES]


def test_each_step_takes_a_time_of_one_unless_elapsed_is_set():
    assert (unroll(Timed, 3).elapsed == 1).all()


@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize("time", [None, -0.5, np.nan, np.inf, 1e39, "soon", datetime.timedelta(1), [1, 2]])
def test_a_value_that_is_no_time_is_refused(time, is_vector):
    env = vector_of(times=[1.0, time]) if is_vector else lambda: Timed([1.0, time])
    with pytest.raises(EnvError, match=r"env 0 .*elapsed=dt"):
        unroll(env, 2, elapsed="dt", vector_env=is_vector)


def test_a_misspelt_key_is_matched_with_the_envs():
    with pytest.raises(EnvError, match="info has no 'dtt'; did you mean 'dt'"):
        unroll(Timed, 1, elapsed="dtt")


@pytest.mark.parametrize("is_vector", [False, True])
def test_a_step_that_terminates_needs_no_time(is_vector):
    arguments = {"times": [3.0, None], "terminates": True}
    env = vector_of(**arguments) if is_vector else lambda: Timed(**arguments)
    assert unroll(env, 3, elapsed="dt", vector_env=is_vector).elapsed[::2, 0].tolist() == [3, 3]


def test_times_that_a_vector_env_would_round_down_are_refused():
    with pytest.raises(EnvError, match="always give a float"):
        unroll(vector_of(times=[0, 2.5]), 2, 2, elapsed="dt", vector_env=True)


def test_an_evaluation_env_needs_no_times():
    assert EnvFactory.for_evaluation(tfdist.Config(env=Timed, elapsed="dt")).elapsed is None


def test_live_agents_refuse_it():
    with pytest.raises(tfdist.ConfigError, match="elapsed: live agents"):
        tfdist.Config(observation_space=SEEN, action_space=CHOICES, elapsed="dt")


class TimedPair(ParallelEnv):
    """The steps of `slow` take ten times as long as those of `quick`."""

    possible_agents = ("quick", "slow")
    render_mode = None

    def __init__(self, times=TIMES):
        self.metadata = {}
        self.envs = {"quick": Timed(times), "slow": Timed([10 * time for time in TIMES])}

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return CHOICES

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.by_agent(env.reset() for env in self.envs.values())

    def step(self, actions):
        results = self.by_agent(env.step(0) for env in self.envs.values())
        self.agents = [agent for agent, truncated in results[3].items() if not truncated]
        return results

    def by_agent(self, results):
        return tuple(dict(zip(self.envs, part, strict=True)) for part in zip(*results, strict=True))


def tracks_of(env, steps):
    sampler = make_random_sampler(pool_of(env, elapsed="dt"), np.random.default_rng(0))
    return sampler.sample([0], steps, SamplingOptions()).unrolls


@pytest.mark.parametrize(("env", "steps"), [(TimedPair, 6), (lambda: parallel_to_aec(TimedPair()), 12)])
def test_each_agents_decision_holds_the_time_until_its_next(env, steps):
    assert [track.elapsed[:, 0].tolist() for track in tracks_of(env, steps)] == [[0, 2.5, 7] * 2, [0, 25, 70] * 2]


def test_an_agent_with_no_time_is_named():
    with pytest.raises(EnvError, match="for quick, elapsed=dt, but info has no 'dt'"):
        tracks_of(lambda: TimedPair([1.0, None, 1.0]), 3)


def read_table(folder, times, elapsed="Wait time"):
    rows = (f"{i},0,1,{i == len(times) - 1},{time}" for i, time in enumerate(times))
    (folder / "log.csv").write_text("\n".join(itertools.chain(["observation,action,reward,done,Wait time"], rows)))
    config = tfdist.Config(data=folder / "log.csv", algorithm="iql", elapsed=elapsed)
    (piece,) = stored_pieces(config, Spaces(SEEN, CHOICES), logging.getLogger("test"))
    return piece


def test_a_table_gives_its_times_in_a_column(tmp_path):
    assert read_table(tmp_path, [*TIMES, ""]).elapsed[:3, 0].tolist() == [*TIMES]


@pytest.mark.parametrize("time", ["", -1, "inf"])
def test_a_cell_that_is_no_time_is_named(tmp_path, time):
    with pytest.raises(tfdist.ConfigError, match=r"wait_time.*expected a"):
        read_table(tmp_path, [1, time, 1])


def test_a_table_without_the_column_is_refused(tmp_path):
    with pytest.raises(tfdist.ConfigError, match=r"elapsed: .* has no wait_tim; did you mean"):
        read_table(tmp_path, TIMES, "wait_tim")
