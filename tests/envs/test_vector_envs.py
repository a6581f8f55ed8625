"""A vector env gives the same transitions, masks and metrics as single envs, however it resets."""

import gymnasium
import numpy as np
import pytest
from chunks import PLAIN, blank_programs, mapping_of, play, through_report
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from hypothesis import given
from hypothesis import strategies as st
from in_process import AlwaysFirst, pool_of, sampler_of, unroll

import tfdist
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import BadReport
from tfdist.core.experience import take_columns
from tfdist.policy.engines import Decisions


class Counter(gymnasium.Env):
    """Shows how many steps it has ever taken. Its episodes have the given lengths, in turn."""

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Dict(a=Discrete(2), b=Discrete(3))

    def __init__(self, lengths):
        self.lengths, self.steps, self.episodes = lengths, 0, 0

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return np.float32([-self.steps]), {"speed": 100.0, "action_mask": self.mask()}

    def step(self, action):
        self.steps, self.age = self.steps + 1, self.age + 1
        over = self.age == self.lengths[self.episodes % len(self.lengths)]
        info = {"speed": 2.0, "scan": np.zeros(5), "legal": np.True_, "action_mask": self.mask()}
        if over:
            self.episodes += 1
            info |= {"is_success": self.age > 1, "episode": {"cost": {"fuel": float(self.age)}}}
        return np.float32([self.steps]), 10.0 * over + 1, over and self.age > 2, over and self.age <= 2, info

    def mask(self):
        return {"a": np.int8([1, self.steps % 2]), "b": np.int8([1, 0, self.age % 2])}


class Remembering(AlwaysFirst):
    """Its state is the number of steps since the episode began."""

    state_size = 1

    def act(self, frame, state, noise):
        zeros = np.zeros(len(state), np.int32)
        return Decisions([zeros] * 2, [zeros] * 2, state[:, 0].copy(), state + 1)


def vector_of(lengths, mode, kind=SyncVectorEnv, wrapped=True):
    """A wrapper hides what kind of vector it is, so it resets as `mode` says."""

    def make(num_envs):
        env = kind([lambda own=own: Counter(own) for own in lengths], autoreset_mode=mode)
        return VectorWrapper(env) if wrapped else env

    return make


def histories(env, count, steps, rounds, asked=None, **settings):
    """For each env, all its transitions and its episodes."""
    pool, behaviour = pool_of(env, count, **settings), Remembering()
    sampler, seen, episodes = sampler_of(pool, behaviour), {}, {}
    samples = []
    for behaviour.version in range(rounds):
        samples.append(sampler.sample(asked or range(count), steps, PLAIN))
        batch = samples[-1].unrolls[0].experience(pool.spaces)
        assert batch.rewards.shape == (steps, len(asked or range(count)))
        assert batch.initial_state[:, 0].tolist() == batch.log_probs[0].tolist()
        for column, index in enumerate(batch.env_indices):
            one = take_columns(batch, column)
            fields = (one.observations, one.next_observations, one.rewards, one.terminated, one.truncated)
            fields += (one.action_masks, one.next_action_masks, one.log_probs)
            seen.setdefault(index, []).extend(zip(*(field.tolist() for field in fields), strict=True))
        for episode in samples[-1].episodes:
            episodes.setdefault(episode.env_index, []).append(episode)
    pool.close()
    return seen, episodes, samples


def assert_same_as_single_envs(vector, lengths, steps, asked=None):
    seen, episodes, samples = histories(vector, len(lengths), steps, 6, asked, vector_env=True)
    expected, their_episodes, _ = histories([Counter(own) for own in lengths], len(lengths), steps, 12)
    for index, transitions in seen.items():
        assert transitions == expected[index][: len(transitions)]
        ended = sum(terminated or truncated for _, _, _, terminated, truncated, *_ in transitions)
        assert episodes.get(index, []) == their_episodes.get(index, [])[:ended]
    means = {key: total / count for sample in samples for key, (total, count) in sample.sums.items() if count}
    assert (means["info/speed"], means["info/legal"]) == (2, 1)
    return samples


episode_lengths = st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=3), min_size=1, max_size=4)


@pytest.mark.parametrize("mode", AutoresetMode)
@given(episode_lengths, st.integers(1, 5), st.booleans())
def test_exactly_the_real_steps_are_kept(mode, lengths, steps, all_envs):
    assert_same_as_single_envs(vector_of(lengths, mode), lengths, steps, None if all_envs else [0])


def test_an_env_that_is_always_ahead_sends_more_unrolls_so_its_steps_do_not_grow_old():
    seen, _, samples = histories(vector_of([[1], [99]], "NextStep"), 2, 4, 30, vector_env=True)
    assert len(seen[1]) == pytest.approx(2 * len(seen[0]), abs=8)
    assert max(version - sample.unrolls[0].policy_versions.min() for version, sample in enumerate(samples)) == 1


@pytest.mark.parametrize(
    ("kind", "mode"), [(SyncVectorEnv, "NextStep"), (SyncVectorEnv, "SameStep"), (AsyncVectorEnv, "NextStep")]
)
def test_gymnasiums_own_vectors_stay_in_step(kind, mode):
    lengths = [[1], [3, 2], [99]]
    samples = assert_same_as_single_envs(vector_of(lengths, mode, kind, wrapped=False), lengths, 4)
    for version, sample in enumerate(samples):
        assert (sample.unrolls[0].policy_versions == version).all()


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_an_episode_holds_the_numbers_of_its_last_info(mode):
    env = vector_of([[3], [1]], mode) if mode else [Counter([3]), Counter([1])]
    sample = play(pool_of(env, 2, vector_env=bool(mode)), 2, policy=Remembering())
    assert [episode.info for episode in sample.episodes] == [
        {"speed": 2, "legal": 1, "is_success": success, "episode/cost/fuel": fuel} for success, fuel in ((1, 3), (0, 1))
    ]


def read_with_waiting_steps(lane_envs):
    """Returns a chunk that holds steps of an earlier version, and the same chunk as the chief reads it."""
    sent = histories(vector_of([[1], [99]], "NextStep"), 2, 4, 2, vector_env=True)[2][1]
    programs = blank_programs(mapping_of(pool_of(Counter([1])).spaces), state_size=1)
    return sent, through_report(sent, pb.Assignment(policy_version=1, unroll_steps=4, envs=[0, 1]), programs, lane_envs)


def test_the_chief_counts_the_lag_of_steps_that_have_waited():
    sent, read = read_with_waiting_steps(range(2))
    assert read.unrolls[0].env_indices.tolist() == sent.unrolls[0].env_indices.tolist()
    assert read.sums.total("backlog_lag") == (read.unrolls[0].policy_versions == 0).sum() > 0


def test_the_chief_refuses_the_steps_of_another_lanes_envs():
    with pytest.raises(BadReport, match="not its own"):
        read_with_waiting_steps(range(2, 4))


def test_a_mask_that_allows_nothing_is_refused_in_a_vector_too():
    class Stuck(Counter):
        action_space = Discrete(2)

        def mask(self):
            return np.int8([self.age == 0, 0])

    with pytest.raises(tfdist.EnvError, match="allows no action"):
        unroll(lambda num_envs: SyncVectorEnv([lambda: Stuck([9])]), 2, vector_env=True)


def test_cartpoles_native_vector_env_loses_no_step_between_unrolls():
    pool = pool_of("CartPole-v1", 4, vector_env=True)
    sampler, last = sampler_of(pool), {}
    for _ in range(20):
        batch = sampler.sample(range(4), 16, PLAIN).unrolls[0].experience(pool.spaces)
        assert (batch.rewards == 1).all()
        for column, index in enumerate(batch.env_indices):
            if last.get(index) is not None:
                assert batch.observations[0, column].tolist() == last[index]
            last[index] = None if batch.terminated[-1, column] else batch.next_observations[-1, column].tolist()
