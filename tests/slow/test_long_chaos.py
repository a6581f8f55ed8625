"""300 seeded faults over six kinds of run. None may hang, count a step twice, or lose over one checkpoint interval."""

import random
import subprocess

import pandas as pd
import pytest
from chaos import CARTPOLE, DQN, EVALUATE_EVERY, LIVE, WITH_LEARNERS, WITH_WORKERS, Cluster
from network import Network
from processes import status_of

import tfdist

pytestmark = pytest.mark.timeout(3600)
EVALUATION = {"every_steps": EVALUATE_EVERY, "episodes": 2, "max_episode_steps": 50}
WITH_EVALUATOR = {"evaluation": EVALUATION, "cluster": {**WITH_WORKERS, "evaluator": "evaluator:2222"}}


@pytest.fixture
def suffering(tmp_path):
    """Starts a cluster, and puts it through 50 faults: each kind that applies to it, and then more at random."""

    def start(config, seed, over_http=False):
        cluster, choices = Cluster(network, tmp_path, config, over_http), random.Random(seed)
        kinds = cluster.possible_faults()
        faults = kinds + choices.choices(kinds, k=50 - len(kinds))
        choices.shuffle(faults)
        cluster.suffer(faults)
        return cluster

    with Network(tmp_path) as network:
        (tmp_path / "disk").mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "none", tmp_path / "disk"], check=True)
        network.callback(subprocess.run, ["umount", "--lazy", tmp_path / "disk"], check=True)
        yield start


def test_ppo_solves_cartpole(suffering):
    cluster = suffering(CARTPOLE | WITH_EVALUATOR, seed=0)
    cluster.finish(50_000)
    assert status_of(cluster.run)["mean_return"] >= 475


def test_dqn_keeps_its_replay_and_the_chief_its_own_evaluator(suffering):
    cluster = suffering(CARTPOLE | {"algorithm": DQN, "evaluation": EVALUATION, "xla": False}, seed=1)
    cluster.finish(4096)


def test_self_play_learns_to_win(suffering):
    cluster = suffering(
        CARTPOLE | WITH_EVALUATOR | {"env": "stamped:StampedNim", "env_wrappers": [], "self_play": True, "xla": False},
        seed=2,
    )
    cluster.finish(20_000)
    assert tfdist.evaluate(cluster.run, episodes=400, opponent="random", deterministic=True).win_rate > 0.75, (
        "a perfect player wins 85%"
    )


def test_learner_tasks_go_on_learning(suffering):
    cluster = suffering(WITH_LEARNERS, seed=4)
    cluster.finish(4096)
    assert status_of(cluster.run)["mean_return"] >= 100, "a random policy gets 22"


@pytest.mark.parametrize("over_http", [False, True], ids=["an agent", "tfdist serve"])
def test_a_gated_trainer_promotes_and_the_record_holds_nothing_twice(suffering, tmp_path, over_http):
    cluster = suffering(LIVE, seed=3, over_http=over_http)
    cluster.finish(4096)
    assert cluster.tasks["service"].process.poll() is None
    cluster.tasks["service"].kill()
    assert status_of(cluster.run)["promoted_version"] is not None
    assert pd.read_parquet(tmp_path / "record")["id"].is_unique
