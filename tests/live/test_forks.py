"""An agent that was made before a fork."""

import sys

import pandas as pd
from gymnasium.spaces import Box, Discrete
from in_process import SMALL_ENGINE
from processes import Command, free_address

import tfdist

FORKING = """
import os, sys, time, tfdist
from gymnasium.spaces import Box, Discrete

agent = tfdist.Agent(sys.argv[1], observation_space=Box(0, 1, (1,)), action_space=Discrete(2), record="record")
while sys.argv[2:] and not agent.stats()["connected"]:
    time.sleep(0.01)
ids = [agent.act([0]).id for _ in range(3)]
children = []
for number, parents in enumerate(ids, 1):
    if not (pid := os.fork()):
        decision = agent.act([number / 4])
        assert decision.policy_version == 0
        assert agent.reward(decision.id, number) and agent.reward(parents, -number)
        sys.exit()
    children.append(pid)
assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0, 0]
"""


def test_children_decide_by_the_parents_policy_and_reward_its_decisions(tmp_path):
    spaces = {"observation_space": Box(0, 1, (1,)), "action_space": Discrete(2)}
    with (
        tfdist.Chief(**spaces, inference=SMALL_ENGINE) as chief,
        Command([sys.executable, "-c", FORKING, chief.address, "wait"], tmp_path) as forking,
    ):
        forking.succeeds()
        batch = next(iter(chief.batches(batch_steps=6, unroll_steps=6)))
    expected = [(0, -3), (0, -2), (0, -1), (0.25, 1), (0.5, 2), (0.75, 3)]
    assert sorted(zip(batch.observations.ravel().tolist(), batch.rewards.ravel().tolist(), strict=True)) == expected
    assert sorted(pd.read_parquet(tmp_path / "record")["reward"]) == [-3, -2, -1, 1, 2, 3]


def test_a_child_is_refused_by_name_if_grpc_was_told_not_to_fork(tmp_path):
    words = [sys.executable, "-c", FORKING, free_address()]
    with Command(words, tmp_path, {"GRPC_ENABLE_FORK_SUPPORT": "0"}) as forking:
        assert forking.wait() == 1
        assert "GRPC_ENABLE_FORK_SUPPORT is off" in forking.output
