"""Each short cut must give what the long way gives."""

import time

import numpy as np
import pytest
import toys
from alone import Alone, AlwaysFirst, pool_of
from gymnasium.spaces import Box

import tfdist
from tfdist.cluster.resources import seconds_blocked
from tfdist.envs.evaluation import join_shares, play
from tfdist.envs.unrolls import Unrolls
from tfdist.experience import Report
from tfdist.reporting.statistics import RunStatistics
from tfdist.reporting.summary import advice
from tfdist.run import tracked


class Static(toys.Steady):
    observation_space = Box(0, 255, (8, 8), np.uint8)

    def _observe(self):
        return self.np_random.integers(256, size=(8, 8), dtype=np.uint8)


def test_a_cnn_reuses_the_next_rows_value_except_where_an_episode_ends():
    run = Alone(Static, env_kwargs={"ending": "truncated"}, algorithm={"batch_steps": 20, "unroll_steps": 10})
    batch, network = run.batch(), run.network
    expected = network(batch.next_observations).value
    assert batch.truncated[:-1].any()
    np.testing.assert_allclose(run.algorithm.next_values(batch, network.unroll(batch)), expected, atol=1e-5)


def test_compiling_ahead_changes_no_weight_and_no_optimizer_state():
    run = Alone(toys.Match, xla=True, algorithm={"name": "impala", "batch_steps": 8, "unroll_steps": 4})
    weights, state = run.snapshot().sha256(), tracked.capture(run.algorithm.tracked())
    run.algorithm.warm_up(Unrolls.blank(run.pool.spaces, 0, 4, range(2), 0).experience(run.pool.spaces))
    np.testing.assert_equal(tracked.capture(run.algorithm.tracked()), state)
    assert run.snapshot().sha256() == weights != run.train(1).snapshot().sha256()


def test_an_evaluation_in_shares_plays_the_same_episodes():
    whole = play(pool_of("CartPole-v1", 3), AlwaysFirst(), 7, [5])
    shares = join_shares([play(pool_of("CartPole-v1"), AlwaysFirst(), 7, [5], share=(i, 3)) for i in range(3)])
    lengths = [episode.length for episode in whole.episodes]
    assert [episode.length for episode in shares.episodes] == lengths
    assert len(set(lengths)) > 1


def test_the_blocked_clock_runs_in_a_sleep():
    before = seconds_blocked()
    time.sleep(0.2)
    assert seconds_blocked() - before > 0.15


@pytest.mark.parametrize(
    ("waiting", "settings", "expected"),
    [
        (9, {"envs_per_worker": 8}, "90% of their time waiting, not computing: set env_threads=true"),
        (9, {"envs_per_worker": 1}, "set max_policy_lag=2"),
        (9, {"envs_per_worker": 1, "max_policy_lag": 2}, "raise workers, past the number of cores."),
        (9, {"envs_per_worker": 8, "max_policy_lag": 2, "env_threads": True}, "raise envs_per_worker, and lower"),
        (9, {"envs": 16, "max_policy_lag": 2, "env_threads": True}, "raise envs, and lower"),
        (1, {"envs_per_worker": 8}, "raise workers; there are 8 cores."),
    ],
)
def test_the_summary_names_the_setting_that_suits_the_envs(waiting, settings, expected):
    statistics = RunStatistics(iter(range(100)).__next__)
    statistics.stopwatch.switch("sampling")
    statistics.count([Report(version=0, steps=1, columns=1, env_seconds=10, waiting_seconds=waiting)])
    statistics.stopwatch.switch("saving")
    assert expected in advice(statistics, tfdist.Config(env="CartPole-v1", workers=2, **settings), cpus=8)
