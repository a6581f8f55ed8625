"""The status, the progress line and the summary tell a slow network from slow envs."""

from collections import defaultdict

import pytest

import tfdist
from tfdist.core.chunk import Chunk, Sums
from tfdist.reporting.advice import advice
from tfdist.reporting.progress import describe
from tfdist.reporting.statistics import RunStatistics


def after_batches(*seconds):
    """Returns the statistics of a run whose workers spent these seconds on each batch, in envs and on the network."""
    statistics = RunStatistics(iter(range(0, 10**4, 10)).__next__)
    statistics.stopwatch.switch("sampling")
    for envs, network in seconds:
        statistics.count([Chunk(steps=1, sums=Sums({"seconds/envs": (envs, 0), "seconds/network": (network, 0)}))])
        statistics.stopwatch.switch("sampling")
    return statistics


@pytest.mark.parametrize(
    ("network", "ending"),
    [
        (0.1, "steps 1 | bottleneck: envs"),
        (2, "network waits 25% | bottleneck: envs"),
        (18, "75% | bottleneck: network"),
    ],
)
def test_the_progress_line_shows_the_networks_part(network, ending):
    statistics = after_batches((6, network))
    status = {"steps": 1, "tasks": [], "network_share": statistics.network_share()}
    assert describe(defaultdict(lambda: None, status, bottleneck=statistics.bottleneck(False))).endswith(ending)


def test_the_status_forgets_a_network_that_has_recovered():
    assert after_batches((1, 500), *[(1, 0)] * 30).bottleneck(False) == "envs"


@pytest.mark.parametrize(
    ("network", "lag", "expected"),
    [(4, 0, "network for 40% of their time: set max_policy_lag=2"), (4, 1, "move them nearer"), (0.1, 0, "the envs")],
)
def test_the_summary_blames_the_network_only_if_it_took_much_time(network, lag, expected):
    config = tfdist.Config(env="CartPole-v1", workers=1, max_policy_lag=lag)
    assert expected in advice(after_batches(*[(6, network)] * 5), config, cpus=8)
