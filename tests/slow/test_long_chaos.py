"""200 seeded faults over four kinds of run. None may hang, count a step twice, or lose over one checkpoint interval."""

import itertools
import random
import subprocess

import pandas as pd
import pytest
from chaos import BATCH, CARTPOLE, EVALUATE_EVERY, WITH_WORKERS, Cluster
from network import Network
from processes import status_of

import tfdist

pytestmark = pytest.mark.timeout(3600)
EVALUATION = {"every_steps": EVALUATE_EVERY, "episodes": 2, "max_episode_steps": 50}
WITH_EVALUATOR = {"evaluation": EVALUATION, "cluster": {**WITH_WORKERS, "evaluator": "evaluator:2222"}}
DQN = {"name": "audited:AuditedDQN", "batch_steps": BATCH, "replay_steps": 20_000, "samples_per_insert": 4}
OF_A_HOST = ["kill", "kill_at_start", "freeze", "partition"]
OF_A_SUPERVISOR = ["kill_supervisor", "freeze_supervisor"]


@pytest.fixture
def suffering(tmp_path):
    """Starts a cluster, and puts it through 50 faults: each kind that applies to it, and then more at random."""

    def start(config, seed):
        cluster, choices = Cluster(network, tmp_path, config), random.Random(seed)
        processes = [task["name"] for task in status_of(cluster.run)["tasks"] if task["job"] not in ("chief", "agent")]
        supervising = cluster.tasks.keys() - {"service"} - ({"chief"} if "evaluator" in cluster.tasks else set())
        kinds = [*itertools.product(OF_A_HOST, cluster.tasks), *itertools.product(OF_A_SUPERVISOR, sorted(supervising))]
        kinds += [*itertools.product(["crash"], processes), ("fill_disk", "chief"), ("fill_disk", "chief")]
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


def test_a_gated_trainer_promotes_and_the_record_holds_nothing_twice(suffering, tmp_path):
    spaces = {"observation_space": {"type": "Box", "low": -1, "high": 1, "shape": [4]}}
    spaces["action_space"] = {"type": "Discrete", "n": 3}
    cluster = suffering({**spaces, "algorithm": DQN, "deployment": "gated", "cluster": {"chief": "chief:2222"}}, seed=3)
    cluster.finish(4096)
    assert cluster.tasks["service"].process.poll() is None
    cluster.tasks["service"].kill()
    assert status_of(cluster.run)["promoted_version"] is not None
    assert pd.read_parquet(tmp_path / "record")["id"].is_unique
