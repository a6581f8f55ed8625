"""The time that envs spend waiting is measured, and leads to the right advice."""

import time

import pytest

import tfdist
from tfdist.cluster.processes.resources import seconds_blocked
from tfdist.cluster.worker.worker import _IdleMeter
from tfdist.reporting.advice import advice
from tfdist.reporting.statistics import RunStatistics
from tfdist.training.setup import with_training_defaults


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


def advice_for(settings, cpus, chief, **workers):
    """Returns the advice for a run whose chief and whose workers spent these seconds."""
    statistics = RunStatistics(lambda: 0.0)
    statistics.stopwatch.totals |= chief
    statistics.worker_seconds |= workers
    return advice(statistics, with_training_defaults(tfdist.Config(env="CartPole-v1", **settings)), cpus)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"workers": 2, "envs_per_worker": 8}, "98% of their time waiting, not computing: set env_threads=true"),
        ({"workers": 2}, "set workers=16,"),
        ({"cluster": {"worker": ["a:1", "b:1", "c:1"]}, "envs": 16}, "set worker_processes=6,"),
        ({"workers": 16}, "set envs=64,"),
        ({"workers": 64, "envs": 64}, "set envs=256,"),
        ({"workers": 2, "env_threads": True}, "set envs=64,"),
        ({"workers": 16, "algorithm": {"batch_steps": 2048}}, "set envs=64 algorithm.batch_steps=8192,"),
    ],
)
def test_the_summary_names_the_setting_that_suits_envs_which_wait(settings, expected):
    assert expected in advice_for(settings, 8, {"sampling": 10}, envs=100, envs_waiting=98)


def test_envs_that_wait_unevenly_on_busy_cores_are_advised_a_lag():
    assert "set max_policy_lag=2" in advice_for({"workers": 16}, 2, {"sampling": 10}, envs=80, envs_waiting=70)


@pytest.mark.parametrize("waiting", [300, 560])
def test_envs_that_wait_on_a_loaded_machine_are_not_taken_for_envs_that_compute(waiting):
    """The rest of the envs' 600 seconds is more than 2 cores could compute, so it went on queueing for a core."""
    said = advice_for({"workers": 64, "envs": 64}, 2, {"sampling": 10}, envs=600, envs_waiting=waiting)
    assert "of their time waiting, not computing" in said
    assert "add cores" not in said


@pytest.mark.parametrize(
    ("settings", "cpus", "expected"),
    [
        ({"workers": 2}, 2, "add cores or machines."),
        ({"workers": 2}, 8, "there are 8 cores, so set workers=8."),
        ({"workers": 16}, 16, "add machines, and raise envs to match."),
        ({"workers": 16}, 64, "only 16 of the 64 cores stepped them, so set envs=64."),
        ({"workers": 32, "envs": 64}, 32, "add machines."),
        (
            {"cluster": {"worker": ["a:1"]}, "worker_processes": 40},
            2,
            "16 of the 40 workers stepped them, so set envs=40.",
        ),
    ],
)
def test_the_summary_names_the_setting_that_suits_envs_which_compute(settings, cpus, expected):
    assert advice_for(settings, cpus, {"sampling": 10}, envs=300).endswith(expected)


@pytest.mark.parametrize("cause", ["sampling", "learning", "evaluation"])
@pytest.mark.parametrize("waiting", [0, 9])
def test_no_advice_is_given_for_a_small_part_of_the_time(cause, waiting):
    chief = {"starting": 40, "sampling": 0.1, cause: 5}
    assert advice_for({"workers": 2}, 2, chief, envs=10, envs_waiting=waiting) == ""


def test_more_workers_are_not_advised_for_envs_that_take_little_of_the_sampling():
    assert advice_for({"workers": 8}, 64, {"sampling": 10}, envs=4) == ""
