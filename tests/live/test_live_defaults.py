"""A live service whose owner has set nothing is never made worse, and loses nothing."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from processes import free_address, status_of, tfdist_command, wait_until
from slow_link import slow_link
from traffic import handed_over, replayed

import tfdist
from tfdist.store.checkpoints import read_latest

SPACES = {
    "observation_space": {"type": "Box", "low": 0, "high": 1, "shape": [1]},
    "action_space": {"type": "Discrete", "n": 2},
}
SMALL = {"model": {"hidden": [4]}, "xla": False, "inference": "tensorflow", "progress": False}


def test_a_fallback_is_gated_by_a_trainer_with_no_settings(tmp_path):
    address = free_address()
    with tfdist.Agent(address, **SPACES, fallback=lambda _: 1) as agent:
        for _ in range(256):
            agent.reward(agent.act([0]).id, 1)
        result = tfdist.train(**SPACES, **SMALL, cluster={"chief": address}, steps=256, directory=tmp_path)
        assert agent.stats()["deployment"] == "gated"
        assert {agent.act([0]).policy_version for _ in range(100)} == {None}
    assert (json.loads((tmp_path / "run.json").read_text())["algorithm"], result.episodes) == ("dqn", 256)
    with pytest.raises(tfdist.ConfigError, match="serves its agents' fallback"):
        result.policy.act([0])


def test_a_half_full_buffer_makes_the_trainer_save(tmp_path):
    def saves():
        return {path.stat().st_mtime_ns for path in tmp_path.glob("checkpoints/step-*.zip")}

    def decide(count):
        for _ in range(count):
            agent.reward(agent.act([0]).id, 1)

    def serve():
        wait_until(lambda: agent.stats()["connected"] and status_of(tmp_path)["state"] == "running", "the trainer")
        earlier = saves()
        try:
            decide(60)
            wait_until(lambda: saves() - earlier, "a save", 20)
        finally:
            decide(4)

    address = free_address()
    settings = {**SPACES, **SMALL, "algorithm": {"name": "dqn", "batch_steps": 64, "unroll_steps": 16}}
    with tfdist.Agent(address, **SPACES, buffer_size=100) as agent, ThreadPoolExecutor(1) as thread:
        served = thread.submit(serve)
        tfdist.train(settings, cluster={"chief": address}, steps=64, directory=tmp_path)
        served.result()


@pytest.fixture(scope="class")
def chief():
    """A trainer that never updates. Its PPO gets the learner's share of the traffic from the start."""
    with tfdist.Chief(**SPACES, **SMALL | {"xla": None}) as chief:
        yield chief


def fallback_decisions_of_100(agent):
    return [agent.act([0]).policy_version for _ in range(100)].count(None)


class TestAnIdleTrainer:
    def test_an_agent_with_no_fallback_is_served_directly_beside_one_that_is_gated(self, chief):
        with (
            tfdist.Agent(chief.address, **SPACES, fallback=lambda _: 1) as gated,
            tfdist.Agent(chief.address, **SPACES) as direct,
        ):
            wait_until(lambda: gated.stats()["connected"] and direct.stats()["connected"], "the trainer")
            assert [fallback_decisions_of_100(one) for one in (gated, direct)] == [95, 0]

    def test_a_policy_on_trial_whose_rewards_hang_loses_its_traffic(self, chief, caplog):
        with tfdist.Agent(chief.address, **SPACES, fallback=lambda _: 1, reward_timeout=0.5) as agent:
            wait_until(lambda: agent.stats()["connected"], "the trainer")
            for decision in [agent.act([0]) for _ in range(200)]:
                if decision.policy_version is None:
                    agent.reward(decision.id, 1)
            wait_until(lambda: "the trial of the newest policy is paused" in caplog.text, "the pause", 4)
            assert fallback_decisions_of_100(agent) == 100


@pytest.mark.parametrize(
    ("seconds", "bytes_per_second", "hidden"),
    [(2, 500_000, 700), pytest.param(30, 125_000, 1300, marks=pytest.mark.slow)],
)
def test_a_policy_that_takes_longer_than_a_call_may_still_arrives(seconds, bytes_per_second, hidden, monkeypatch):
    monkeypatch.setattr("tfdist.live.agent.exchange._CALL_SECONDS", seconds)
    monkeypatch.setattr("tfdist.cluster.wire.transfer._QUICK_SECONDS", seconds / 30)
    spaces = {"observation_space": Box(0, 1, (700,)), "action_space": Discrete(2)}
    with (
        tfdist.Chief(**spaces, model={"hidden": [hidden]}, inference="tensorflow") as chief,
        slow_link(chief.address, bytes_per_second) as address,
        tfdist.Agent(address, **spaces) as agent,
    ):
        began = time.monotonic()
        wait_until(lambda: agent.stats()["policy_version"] == 0, agent.stats, 10 * seconds + 20)
        assert time.monotonic() - began > seconds


@pytest.mark.parametrize(
    ("algorithm", "kills"),
    [("dqn", 1), *(pytest.param(*case, marks=pytest.mark.slow) for case in [("ppo", 1), ("dqn", 10), ("ppo", 10)])],
)
def test_each_sent_decision_outlasts_kills_of_the_trainer(algorithm, kills, tmp_path):
    address, run, moments = free_address(), tmp_path / "run", random.Random(kills)
    learning = {"name": algorithm, "batch_steps": 64, "unroll_steps": 16, "minibatch_steps": 64}
    config = {**SPACES, **SMALL, "algorithm": learning, "deployment": "direct", "cluster": {"chief": address}}
    (tmp_path / "live.json").write_text(json.dumps(config | {"checkpoints": {"every_steps": 448}, "directory": "run"}))
    decided = []

    def decide(count):
        for _ in range(count):
            decided.append(np.float32(len(decided) / 2**16))
            agent.reward(agent.act([decided[-1]], stream=moments.choice([None, "a", "b"])).id, 1)
            time.sleep(0.001)

    with tfdist.Agent(address, **SPACES) as agent:
        for start in range(kills + 1):
            with tfdist_command("train", "live.json", folder=tmp_path) as trainer:
                trainer.until(lambda: agent.stats()["connected"], "it started")
                decide(moments.randrange(100, 900))
                trainer.until(lambda: agent.stats()["backlog"] < 100, "it took the backlog")
                decide(moments.randrange(200))
                if start == kills:
                    trainer.until(
                        lambda: status_of(run).get("sampled_steps", 64) < 64 < status_of(run)["steps"], "rest"
                    )
                    agent.close()  # which has the trainer save what it holds, so this last kill loses nothing either
                trainer.process.kill()
                trainer.leaves_nothing()
            wait_until(lambda: not agent.stats()["connected"], "its absence")
            decide(50 * (start < kills))
    assert (agent.stats()["sent"], agent.stats()["dropped"]) == (len(decided), 0)
    about, state = (latest := read_latest(run / "checkpoints", pytest.fail)).about, latest.state
    counters, waiting = about["counters"], sum(rows for _, rows in about["inbox"]["pieces"]) + len(handed_over(state))
    dropped = counters["dropped_steps"] + about["inbox"]["dropped"]
    print(f"{len(decided)} sent: {counters['steps']} learned from, {waiting} waiting, {dropped} dropped")
    assert counters["steps"] + waiting + dropped == len(decided)
    assert agent.stats()["dropped_by_trainer"] == dropped
    if algorithm == "dqn":
        assert sorted(replayed(run)) == decided


def test_an_agent_whose_dict_keys_are_in_another_order_works_with_its_trainer():
    features = [("load", Box(0, 1, (1,))), ("delay", Box(0, 1, (1,)))]
    choices = [("zone", Discrete(3)), ("backend", Discrete(3))]
    observation, mask = {"load": [0.25], "delay": [0.75]}, {"zone": [0, 0, 1], "backend": [0, 1, 0]}
    settings = {**SMALL, "xla": None, "observation_space": Dict(features), "action_space": Dict(choices)}
    with (
        tfdist.Chief(**settings) as chief,
        tfdist.Agent(chief.address, observation_space=Dict(features[::-1]), action_space=Dict(choices[::-1])) as agent,
    ):
        wait_until(lambda: agent.stats()["policy_version"] == 0, agent.stats, 30)
        for _ in range(4):
            agent.reward((decision := agent.act(observation, mask=mask)).id, 1)
        batch = next(iter(chief.batches(batch_steps=4, unroll_steps=4)))
    assert decision.action == {"zone": 2, "backend": 1}
    assert {key: value.flat[0] for key, value in batch.observations.items()} == {"load": 0.25, "delay": 0.75}
    assert {key: value.flat[0] for key, value in batch.actions.items()} == decision.action


def transitions_of(chief, count):
    batch = next(iter(chief.batches(batch_steps=count, unroll_steps=count)))
    fields = (batch.observations, batch.rewards, batch.next_observations, batch.terminated)
    return sorted(zip(*(array.ravel().tolist() for array in fields), strict=True))


class TestSeveralAgents:
    def connected(self, chief, **options):
        agent = tfdist.Agent(chief.address, **SPACES, **options)
        wait_until(lambda: agent.stats()["policy_version"] == 0 and agent.stats()["connected"], agent.stats, 30)
        return agent

    def test_an_episode_goes_on_across_a_restart_with_no_record(self, chief):
        with self.connected(chief) as old:
            first, second = old.act([0.25], stream="s"), old.act([0.5], stream="s")
            old.reward(second.id, 2)
        assert (old.stats()["sent"], old.stats()["dropped"]) == (2, 0)
        with self.connected(chief) as new:
            assert new.reward(first.id, 1)
            new.reward(new.act([0.75], stream="s").id, 3)
            new.end_episode("s")
            assert transitions_of(chief, 3) == [(0.25, 1, 0.5, False), (0.5, 2, 0.75, False), (0.75, 3, 0.75, True)]

    def test_a_record_gets_the_parts_of_a_decision_that_reached_another_agent(self, chief, tmp_path):
        with self.connected(chief, record=tmp_path) as one, self.connected(chief) as other:
            wait_until(lambda: one._decisions.is_shared, "the first to hear of the second")
            ids = [agent.act([n / 4], stream="t").id for n, agent in enumerate((one, other, one))]
            other.end_episode("t", [1], truncated=True)
            for reward, (agent, number) in enumerate(zip((other, one, other), ids, strict=True)):
                assert agent.reward(int(float(number)), reward)
        expected = [(0, 0, 0.25, False), (0.25, 1, 0.5, False), (0.5, 2, 1, False)]
        assert transitions_of(chief, 3) == expected
        rows = pd.read_parquet(tmp_path).sort_values("reward").itertuples()
        assert [(row.observation[0], row.reward, row.next_observation[0], row.terminated) for row in rows] == expected[
            ::2
        ]
