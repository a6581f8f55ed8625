"""An agent that was made before a fork."""

import sys
from types import SimpleNamespace

import pandas as pd
import pytest
from gymnasium.spaces import Box, Discrete
from in_process import SMALL_ENGINE
from processes import Command, free_address

import tfdist

SPACES = {"observation_space": Box(0, 1, (1,)), "action_space": Discrete(2)}
FORKING = """
import os, sys, time, warnings, tfdist
from gymnasium.spaces import Box, Discrete

warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # of any fork, from Python 3.12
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


@pytest.fixture(scope="module")
def forked(tmp_path_factory):
    """The folder and the output of that program, and the batch that its trainer has got."""
    folder = tmp_path_factory.mktemp("forked")
    with (
        tfdist.Chief(**SPACES, inference=SMALL_ENGINE) as chief,
        Command([sys.executable, "-c", FORKING, chief.address, "wait"], folder) as forking,
    ):
        output = forking.succeeds()
        batch = next(iter(chief.batches(batch_steps=6, unroll_steps=6)))
    return SimpleNamespace(folder=folder, output=output, batch=batch)


needs_litert = pytest.mark.skipif(SMALL_ENGINE != "litert", reason="needs ai-edge-litert")


@needs_litert
def test_children_decide_by_the_parents_policy_and_reward_its_decisions(forked):
    batch = forked.batch
    expected = [(0, -3), (0, -2), (0, -1), (0.25, 1), (0.5, 2), (0.75, 3)]
    assert sorted(zip(batch.observations.ravel().tolist(), batch.rewards.ravel().tolist(), strict=True)) == expected
    assert sorted(pd.read_parquet(forked.folder / "record")["reward"]) == [-3, -2, -1, 1, 2, 3]


@needs_litert
def test_loading_a_policy_prints_nothing_in_the_service(forked):
    assert forked.output == ""


FORKING_WITH_TENSORFLOW = """
import os, sys, tfdist
from gymnasium.spaces import Box, Discrete
from processes import wait_until

spaces = {"observation_space": Box(0, 1, (1,)), "action_space": Discrete(2)}
agent = tfdist.Agent(sys.argv[1], **spaces, fallback=lambda _: 1)
wait_until(lambda: agent.stats()["connected"], agent.stats)
assert agent.stats()["candidate_version"] == 0
if not (pid := os.fork()):
    wait_until(lambda: agent.stats()["connected"], agent.stats, 20)
    for decision in [agent.act([0]) for _ in range(40)]:
        assert decision.policy_version is None and agent.reward(decision.id, 1)
    wait_until(lambda: agent.stats()["sent"] == 40, agent.stats, 20)
    sys.exit()
assert os.waitpid(pid, 0)[1] == 0
"""


def test_a_child_leaves_to_its_fallback_a_policy_that_needs_the_parents_tensorflow(tmp_path, tf):
    model = tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.Dense(2)])  # so it is a candidate at once
    with (
        tfdist.Chief(**SPACES, model=model, inference="tensorflow") as chief,
        Command([sys.executable, "-c", FORKING_WITH_TENSORFLOW, chief.address], tmp_path) as forking,
    ):
        assert forking.succeeds(60).count("does not survive a fork") == 1


WATCHING_FORKS = """
import contextlib, os, sys
from pathlib import Path

def grpc_threads():
    names = []
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            names.append((thread / "comm").read_text().strip())
    return [name for name in names if name.startswith(("grpc", "event_engine", "lifeguard"))]

at_forks = []
os.register_at_fork(before=lambda: at_forks.extend(grpc_threads()))  # it runs after those that are registered later

import tfdist
from gymnasium.spaces import Box, Discrete
from processes import wait_until

agents = [tfdist.Agent(sys.argv[1], observation_space=Box(0, 1, (1,)), action_space=Discrete(2)) for _ in range(2)]
for closing in [[]] * 5 + [agents]:
    wait_until(grpc_threads, "a channel")
    for agent in closing:
        agent.close()
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)
assert not at_forks, at_forks
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_thread_of_grpc_is_left_at_a_fork(tmp_path):
    with Command([sys.executable, "-c", WATCHING_FORKS, free_address()], tmp_path) as forking:
        forking.succeeds()


def test_a_child_is_refused_by_name_if_grpc_was_told_not_to_fork(tmp_path):
    words = [sys.executable, "-c", FORKING, free_address()]
    with Command(words, tmp_path, {"GRPC_ENABLE_FORK_SUPPORT": "0"}) as forking:
        assert forking.wait() == 1
        assert "GRPC_ENABLE_FORK_SUPPORT is off" in forking.output
