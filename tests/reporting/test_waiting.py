"""The time that envs spend waiting is measured, and leads to the right advice."""

import time

import pytest

import tfdist
from tfdist.cluster.processes.resources import seconds_blocked
from tfdist.cluster.worker.worker import _IdleMeter
from tfdist.core.chunk import Chunk, Sums
from tfdist.reporting.advice import advice
from tfdist.reporting.statistics import RunStatistics


def test_the_share_of_waiting_that_was_measured_stands_for_the_next_assignments():
    waiting = _IdleMeter()
    waiting.start()
    time.sleep(0.2)
    assert waiting.share_of(0.4) == pytest.approx(0.2, abs=0.1)
    waiting.start()
    assert waiting.share_of(4) == pytest.approx(2, abs=1)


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
    sums = Sums({"seconds/envs": (10, 0), "seconds/envs_waiting": (waiting, 0)})
    statistics.count([Chunk(steps=1, columns=1, sums=sums)])
    statistics.stopwatch.switch("saving")
    assert expected in advice(statistics, tfdist.Config(env="CartPole-v1", workers=2, **settings), cpus=8)
