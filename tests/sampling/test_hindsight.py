"""Relabelled steps, held to what the env itself would have said had their goal been its own."""

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from in_process import Training, pool_of
from toys import BitFlip, Match

import tfdist
from tfdist.core.experience import take_columns
from tfdist.policy.engines import Decisions
from tfdist.sampling.array_sampler import ArraySampler
from tfdist.sampling.hindsight import GOALS_PER_STEP
from tfdist.sampling.sampler import SamplingOptions

BITS = 6
DQN = {"name": "dqn", "n_steps": 1, "discount": 0.9, "learning_rate": 0.003, "learning_starts": 200}


class AtRandom:
    version = state_size = 0

    def noise(self, generator, steps, envs=slice(2)):
        return generator.random((steps, 2))

    def focus(self, envs):
        pass

    def act(self, frame, state, noise):
        actions = np.int32(noise * BITS)
        return Decisions([actions], [actions], np.zeros(2, np.float32), None)


class UsesInfo(BitFlip):
    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved, desired, info) * (1 + info["flipped"])


def steps_of(column):
    """`(state, action, next state, goal, reward, terminated, ended)` for each row of one column."""
    now, then = column.observations, column.next_observations
    np.testing.assert_array_equal(now["desired_goal"], then["desired_goal"])
    arrays = (now["achieved_goal"], column.actions, then["achieved_goal"], now["desired_goal"], column.rewards)
    return list(
        zip(*(a.tolist() for a in (*arrays, column.terminated, column.terminated | column.truncated)), strict=True)
    )


@given(st.integers(1, 15), st.integers(1, 7), st.integers(0, 1000))
def test_each_step_is_copied_as_the_env_would_have_played_it_for_a_later_goal(unroll_steps, piece, seed):
    pool = pool_of(UsesInfo, 2, env_kwargs={"bits": BITS, "toll": 0.25})
    sampler, real, copies = ArraySampler(pool, AtRandom(), [np.random.default_rng(seed)], lambda steps: None), [], []
    for _ in range(30 // unroll_steps):
        sample = sampler.sample([0, 1], unroll_steps, SamplingOptions(hindsight_steps=piece))
        real += steps_of(take_columns(sample.unrolls[0].experience(pool.spaces), 1))
        for unrolls in sample.unrolls[1:]:
            if unrolls.first_column == 1:
                copies += steps_of(take_columns(unrolls.experience(pool.spaces), 0))
    ends = [row + 1 for row, step in enumerate(real) if step[-1]]
    assert len(copies) == GOALS_PER_STEP * ends[-1]
    oracle, remaining = UsesInfo(BITS, 0.25), iter(copies)
    for episode in (real[start:stop] for start, stop in zip([0, *ends], ends, strict=False)):
        for row, step in list(enumerate(episode)) * GOALS_PER_STEP:
            state, action, after, goal, reward, terminated, ended = next(remaining)
            assert (state, action, after) == step[:3]
            assert goal in [later[2] for later in episode[row - row % piece :]]
            oracle.age, oracle.state, oracle.goal = 0, np.array(state), np.array(goal)
            assert (reward, terminated) == oracle.step(action)[1:3]
            assert ended == (terminated or row % piece == piece - 1 or row == len(episode) - 1)


@pytest.fixture(scope="module")
def replay():
    algorithm = {**DQN, "n_steps": 3, "hindsight": True, "batch_steps": 16}
    return Training(BitFlip, env_kwargs={"bits": 20}, envs=1, algorithm=algorithm).train(3).algorithm.replay


def test_an_n_step_return_never_spans_two_goals(replay):
    drawn = replay.transitions(replay.draw(np.random.default_rng(0), (1, 4000), 0)[0], 3, 0.9)
    np.testing.assert_array_equal(drawn["observations"]["desired_goal"], drawn["next_observations"]["desired_goal"])
    assert set(np.round(drawn["discounts"].astype(float), 3).flat) == {0, 0.9, 0.81, 0.729}


def test_the_envs_own_episode_stays_whole_among_its_copies(replay):
    following = replay.state()["following"]
    at, length = 0, 0
    while (at := following[at]) >= 0:
        length += 1
    assert length == 20


@pytest.mark.parametrize("hindsight", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_bit_flipping_is_solved_only_with_hindsight(hindsight):
    settings = {**DQN, "hindsight": hindsight, "samples_per_insert": 24, "replay_steps": 200_000}
    run = Training(
        BitFlip, env_kwargs={"bits": 12}, algorithm=settings, model={"hidden": [128]}, steps=12_000, xla=True
    )
    score = run.train(48).mean_return(50)
    assert score > -7 if hindsight else score < -11  # at best it is -5, and at worst -12


def test_a_reward_that_takes_only_batches_is_named_before_the_first_episode_has_ended():
    class Batched(gymnasium.Wrapper):
        def compute_reward(self, achieved, desired, info):
            return -np.abs(achieved - desired).sum(axis=1)

    run = Training(lambda: Batched(BitFlip(40)), algorithm={**DQN, "hindsight": True})
    with pytest.raises(tfdist.EnvError, match="compute_reward, which is given one step and not a batch"):
        run.batch()


class Mute(BitFlip):
    compute_reward = None


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"env": Match}, "needs Dict observations with achieved_goal"),
        ({"env": Mute}, "has no compute_reward"),
        ({"env": BitFlip, "vector_env": True}, "cannot go with vector_env"),
        ({"env": BitFlip, "algorithm": {"hindsight": True}}, "ppo cannot use it, but these can: dqn, sac, crossq"),
    ],
)
def test_what_cannot_be_relabelled_is_refused_by_name(settings, said):
    with pytest.raises(tfdist.ConfigError, match=said):
        Training(**{"algorithm": {**DQN, "hindsight": True}, **settings}).batch()
