"""`wait=True`, for a simulator that is quicker than its trainer."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from gymnasium.spaces import Box, Discrete
from processes import free_address, wait_until

import tfdist

SPACES = {"observation_space": Box(0, 1, (1,)), "action_space": Discrete(2)}


def test_a_slow_trainer_gets_every_decision_soon_after_it_is_made():
    address = free_address()

    def simulate():
        with tfdist.Agent(address, **SPACES, wait=True) as agent:
            for _ in range(2048):
                agent.reward(agent.act([0]).id, 1)
        return agent.stats()

    with ThreadPoolExecutor(1) as thread:
        simulated = thread.submit(simulate)
        with tfdist.Chief(**SPACES, inference="tensorflow", cluster={"chief": address}) as chief:
            lags = []
            for version, batch in enumerate(chief.batches(steps=2048, batch_steps=128, unroll_steps=128)):
                lags.append(version - batch.policy_versions.min())
                time.sleep(0.1)
                chief.publish()
            stats = simulated.result()
    assert {"sent": 2048, "dropped": 0, "dropped_by_trainer": 0, "fallback_decisions": 0}.items() <= stats.items()
    assert max(lags) <= 6


@pytest.fixture(scope="module")
def chief():
    with tfdist.Chief(**SPACES, inference="tensorflow") as chief:
        yield chief


def test_the_trainer_takes_all_again_once_no_agent_waits(chief):
    with tfdist.Agent(chief.address, **SPACES, wait=True) as agent:
        agent.reward(agent.act([0]).id, 1)
        agent.wait = False
        for _ in range(10):
            for _ in range(100):
                agent.reward(agent.act([0]).id, 1)
            wait_until(lambda: not agent.stats()["backlog"], "the trainer to take them")
        next(iter(chief.batches(batch_steps=1000, unroll_steps=1000)))


def test_the_wait_for_a_trainer_that_never_comes_ends(monkeypatch):
    monkeypatch.setattr("tfdist.live.agent.agent._LONGEST_WAIT_SECONDS", 0.2)
    monkeypatch.setattr("tfdist.live.agent.exchange._CONNECT_SECONDS", 0)
    with tfdist.Agent(free_address(), **SPACES, wait=True) as agent:
        with pytest.raises(tfdist.ClusterError, match=r"has taken no decision for 0\.2 s"):
            agent.act([0])
        agent.wait = False
        assert agent.act([0]).policy_version is None


def test_an_agent_that_is_refused_does_not_wait_on(chief):
    with (
        tfdist.Agent(chief.address, **SPACES | {"action_space": Discrete(3)}, wait=True) as agent,
        pytest.raises(tfdist.ClusterError, match=r"Discrete\(3\)"),
    ):
        agent.act([0])
