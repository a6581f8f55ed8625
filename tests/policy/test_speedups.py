"""Each short cut must give what the long way gives."""

import gc
import time

import gymnasium
import numpy as np
import pytest
import toys
from alone import SMALL_ENGINE, Alone, AlwaysFirst, pool_of
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import tfdist
from tfdist.cluster.processes.resources import seconds_blocked
from tfdist.cluster.worker.waiting import WaitingShare
from tfdist.core.experience import Report
from tfdist.core.quiet import _without_garbage_collection
from tfdist.core.spaces import all_finite
from tfdist.policy import engines
from tfdist.reporting.statistics import RunStatistics
from tfdist.reporting.summary import advice
from tfdist.sampling.evaluation import join_shares, play
from tfdist.sampling.sampler import Sampler
from tfdist.sampling.unrolls import Unrolls
from tfdist.store import tracked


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


@pytest.mark.parametrize(
    ("steps", "xla", "expected"), [(64, None, False), (64, True, True), (65, None, True), (10**6, False, False)]
)
def test_a_run_of_a_few_updates_does_not_wait_for_xla(steps, xla, expected, tf):
    run = Alone(toys.Match, steps=steps, xla=xla, algorithm={"batch_steps": 8, "unroll_steps": 4})
    compiled = run.algorithm.compile(lambda x: x + 1)
    assert compiled(1.0) == 2
    assert ("_XlaMustCompile" in next(iter(compiled._concrete.values())).function_def.attr) == expected


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("engine", sorted({SMALL_ENGINE, "tensorflow"}))
def test_the_policy_runs_only_for_the_envs_that_move_and_gives_them_the_same_actions(engine, fixed, monkeypatch):
    run, rows = Alone("Pendulum-v1", inference=engine), []
    kind = engines.LiteRTEngine if engine == "litert" else engines.TensorFlowEngine
    real_run = kind.run
    monkeypatch.setattr(kind, "run", lambda self, inputs: rows.append(len(inputs[0])) or real_run(self, inputs))

    def actions(*turns):
        runner = engines.Runner(run.program, 40, fixed_rows=range(40) if fixed else ())
        runner.load(run.snapshot())
        sampler = Sampler(pool_of("Pendulum-v1", 40), runner, [np.random.default_rng(env) for env in range(40)])
        rows.clear()
        return np.concatenate([sampler.unrolls(envs, 3).unrolls[0].actions[0] for envs in turns], 1)

    together, in_turns = actions(range(40)), actions(range(2), range(2, 10), range(10, 40))
    assert sum(rows) == 3 * (8 + 8 + 32 if fixed else 40)
    np.testing.assert_allclose(in_turns, together, atol=0 if fixed else 1e-5, rtol=0)


class FromFive(toys.Match):
    """It refuses the zeros that the policy gives for envs that it skips."""

    action_space = Discrete(2, start=5)

    def reset(self, *, seed=None, options=None):
        self.left = 1 + (seed or 0) % 3
        return super().reset(seed=seed)

    def step(self, action):
        assert action in self.action_space
        self.left -= 1
        return self.observation_space.sample(), 0.0, not self.left, False, {}


def test_a_vector_env_gets_real_actions_for_the_envs_whose_episodes_have_ended():
    run = Alone(FromFive)
    pool = pool_of(lambda num_envs: gymnasium.vector.SyncVectorEnv([FromFive] * num_envs), 3, vector_env=True)
    runner = engines.Runner(run.program, 3)
    runner.load(run.snapshot())
    assert sorted(episode.length for episode in play(pool, runner, 3, [0]).episodes) == [1, 2, 3]


@given(arrays(st.sampled_from([np.float16, np.float32, np.float64]), st.sampled_from([(), (0,), (2, 3), (10_001,)])))
@pytest.mark.filterwarnings("error")
def test_the_quick_check_for_finite_numbers_agrees_with_numpy_even_where_squares_overflow(array):
    assert all_finite(array) == np.isfinite(array).all()


@pytest.mark.parametrize("enabled", [True, False])
def test_an_import_leaves_the_garbage_collector_as_it_was(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        with _without_garbage_collection():
            assert not gc.isenabled()
        assert (gc.isenabled(), gc.get_freeze_count()) == (enabled, 0)
    finally:
        gc.enable()


def test_the_share_of_waiting_that_was_measured_stands_for_the_next_assignments():
    waiting = WaitingShare()
    waiting.start()
    time.sleep(0.2)
    assert waiting.of(0.4) == pytest.approx(0.2, abs=0.1)
    waiting.start()
    assert waiting.of(4) == pytest.approx(2, abs=1)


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
