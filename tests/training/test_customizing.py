"""The user's optimizer, extra loss and distribution strategy."""

import json
import sys

import gymnasium
import numpy as np
import pytest
import toys
from in_process import QUICK, code_in
from processes import SUPPORT, Command, wait_until

import tfdist
from tfdist.store.checkpoints import Checkpoint, newest_first
from tfdist.store.settings import StoredSettings

MATCH = {**QUICK, "env": toys.Match, "evaluation": False}


class Metrics(tfdist.Callback):
    def __init__(self):
        self.rows = []

    def on_update(self, update):
        self.rows.append(update.metrics)


def latest(directory):
    return Checkpoint.read(newest_first(directory / "checkpoints")[0])


def test_a_bad_optimizer_or_loss_leaves_a_checkpoint_from_which_the_schedule_resumes(tf, tmp_path):
    import keras

    def train(steps, **algorithm):
        log, schedule = Metrics(), keras.optimizers.schedules.PolynomialDecay(0.04, 4, 0.0)
        own = {"optimizer": keras.optimizers.AdamW(schedule), "extra_loss": lambda _, out: tf.reduce_mean(out["value"])}
        sizes = {"name": "impala", "batch_steps": 64, "unroll_steps": 8}
        settings = {"algorithm": sizes | own | algorithm, "model": {"hidden": [4]}}
        tfdist.train(MATCH, **settings, steps=steps, directory=tmp_path, callbacks=[log])
        return [row["learning_rate"] for row in log.rows]

    assert train(128) == pytest.approx([0.04, 0.03])
    assert StoredSettings.read(tmp_path).values["algorithm"]["learning_rate"] is None
    files = {path: path.read_bytes() for path in newest_first(tmp_path / "checkpoints")}
    with pytest.raises(tfdist.ConfigError, match=r"algorithm\.optimizer .*algorithm\.extra_loss .*Pass them again"):
        tfdist.train(tmp_path, steps=256)
    for algorithm, said in [
        ({"optimizer": lambda: None}, "expected a Keras 3 optimizer"),
        ({"extra_loss": lambda _, out: out["value"]}, "loss/extra must be one number"),
        ({"extra_loss": lambda _, out: {"bad": np.nan * tf.reduce_mean(out["value"])}}, "loss/bad.* NaN"),
    ]:
        with pytest.raises(tfdist.TfdistError, match=said):
            train(256, **algorithm)
        assert {path: path.read_bytes() for path in newest_first(tmp_path / "checkpoints")} == files
    assert train(256) == pytest.approx([0.02, 0.01])


def test_a3c_workers_compute_the_extra_loss(tf, tmp_path):
    def towards_7(_, outputs):
        return {"value": 100 * tf.reduce_mean(tf.square(outputs["value"] - 7))}

    log, algorithm = Metrics(), {"name": "a3c", "optimizer": "rmsprop", "learning_rate": 0.01, "extra_loss": towards_7}
    tfdist.train(MATCH, algorithm=algorithm, steps=20_000, directory=tmp_path, callbacks=[log])
    assert log.rows[-1]["loss/value"] < log.rows[0]["loss/value"] / 5


def test_a_local_agents_trainer_gets_the_algorithms_python_objects(tf, tmp_path):
    import keras

    optimizer = keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.01, 100))
    algorithm = {"name": "impala", "batch_steps": 32, "unroll_steps": 4, "optimizer": optimizer}
    algorithm["extra_loss"] = lambda batch, _: {"reward": tf.reduce_mean(batch.rewards)}
    spaces = {"observation_space": gymnasium.spaces.Box(0, 1, (1,)), "action_space": gymnasium.spaces.Discrete(2)}
    small = {"model": {"hidden": [4]}, "xla": False, "inference": "tensorflow"}
    with tfdist.Agent.local(**spaces, **small, algorithm=algorithm, directory=tmp_path) as agent:

        def has_learned():
            decision = agent.act([0.5])
            agent.reward(decision.id, 3.0)
            return (agent.stats()["policy_version"] or 0) >= 2

        wait_until(has_learned, "the trainer to learn", 120)
    assert latest(tmp_path).state["optimizer/kind"].tobytes() == b"SGD"
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["loss/reward"] == 3


def test_the_docs_customized_algorithms_run(tf, tmp_path, monkeypatch):
    import keras

    monkeypatch.chdir(tmp_path)
    names = {"tf": tf, "keras": keras, "tfdist": tfdist, "QUICK": QUICK | {"evaluation": False}}
    exec(code_in("docs/customizing.md", "AdamW(schedule)").replace("200_000", "2048, **QUICK"), names)
    assert latest(names["result"].directory).state["optimizer/kind"].tobytes() == b"AdamW"
    exec(code_in("docs/customizing.md", "def predict_next").replace("200_000", "2048, **QUICK"), names)
    assert "loss/next" in (names["result"].directory / "metrics.jsonl").read_text()


@pytest.fixture(scope="module")
def mirrored(tmp_path_factory):
    """What a script with two logical devices has seen."""
    with Command([sys.executable, SUPPORT / "mirrored.py"], tmp_path_factory.mktemp("mirrored")) as command:
        return json.loads(command.succeeds(200).partition("SEEN")[2].splitlines()[0])


def test_a_mirrored_model_resumes_on_every_device(mirrored):
    first, second = mirrored["starts"]
    assert second["first"] == first["last"] != first["first"]
    assert (first["iterations"], second["iterations"]) == (30, 33), "the first start took 2 batches without a step"
    assert second["reward"] > first["first_reward"] + 0.5
    assert second["log_prob_gap"] < 1e-3, "the workers act with the published weights"
    assert all(second["gradients"])


def test_the_docs_mirrored_loop_runs(mirrored):
    assert mirrored["docs_iterations"] == 2


def test_a_chief_under_a_strategys_scope_is_refused(mirrored):
    assert "make and use the Chief outside it" in mirrored["in_scope"]


def test_train_refuses_what_was_made_under_a_strategy(mirrored):
    assert [said.partition(", but ppo uses no strategy")[0] for said in mirrored["refusals"]] == [
        f"{key}: it was made under the scope of a MirroredStrategy" for key in ("model", "algorithm.optimizer")
    ]
