"""Exports are run in one process that can import neither tfdist nor the model's classes."""

import sys

import gymnasium
import numpy as np
import pytest
import toys
from gymnasium.spaces import Box, Dict, Discrete
from in_process import SMALL_ENGINE, Training
from processes import ROOT, Command

import tfdist
from tfdist.cli import main
from tfdist.envs.factories import EnvFactory
from tfdist.store.checkpoints import Checkpoint

RUN_EXPORTS = """
import sys
sys.modules["tfdist"] = sys.modules["keras"] = sys.modules["toys"] = None
import numpy as np, tensorflow as tf
try:
    from ai_edge_litert.interpreter import Interpreter
except ImportError:
    Interpreter = tf.lite.Interpreter

for name in ("mixed", "recurrent"):
    given = dict(np.load(f"{name}-in.npz"))
    model = tf.saved_model.load(name)
    runners = {
        "savedmodel": lambda **inputs: model.signatures["serving_default"](**inputs),
        "litert": Interpreter(f"{name}.tflite").get_signature_runner(),
    }
    for kind, run in runners.items():
        if name == "mixed":
            found = run(**given)
        else:
            state, actions = np.zeros((len(given["observation"][0]), 16), np.float32), []
            for observation, mask in zip(given["observation"], given["action_mask"]):
                output = run(observation=observation, action_mask=mask, state=state)
                state = np.array(output["state"])
                actions.append(np.array(output["action"]))
            found = {"action": np.array(actions)}
        np.savez(f"{name}-{kind}.npz", **found)
"""
SEEN = Dict(price=Box(0, 100, (2,)), day=Discrete(7, start=1))
DONE = Dict(item=Discrete(4, start=10), amount=Box(2, 2.5, (1,), np.float64))


class Shop(gymnasium.Env):
    observation_space, action_space = SEEN, DONE

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {"action_mask": np.ones(4)}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {"action_mask": np.ones(4)}


def stored(run, path, **about):
    generator = np.random.default_rng(0)
    run.network.normalizer.update(run.batch().observations)
    for variable in run.network.trainable_variables:  # so that the actions vary
        variable.assign(variable + generator.normal(0, 0.2, variable.shape).astype(np.float32))
    Checkpoint(run.run.programs, run.snapshot(), about).write(path)
    return path


@pytest.fixture(scope="module")
def exported(tmp_path_factory, tf):
    import keras

    class Secret(keras.Model):
        def build(self, shapes):
            self.dense = keras.layers.Dense(5)

        def call(self, seen):
            x = self.dense(tf.sin(tf.concat([seen["price"], tf.cast(seen["day"], tf.float32)[:, None]], -1)))
            return {"item": x[:, :4], "amount": 2.25 + x[:, 4:]}

    folder, generator = tmp_path_factory.mktemp("exports"), np.random.default_rng(0)
    small = {"batch_steps": 32, "unroll_steps": 16, "normalize_observations": True}
    runs = {
        "mixed": Training(Shop, model=Secret(), algorithm=small),
        "recurrent": Training(
            toys.Recall, model={"memory": "lstm", "memory_size": 8}, algorithm=small, inference=SMALL_ENGINE
        ),
    }
    for name, run in runs.items():
        path = str(stored(run, folder / f"{name}.zip"))
        assert main(["export", path, str(folder / name)]) == 0
        assert main(["export", path, str(folder / f"{name}.tflite"), "--format", "litert"]) == 0
    masks = (generator.random((1000, 4)) < 0.4) | np.eye(4, dtype=bool)[generator.integers(4, size=1000)]
    prices, days = generator.uniform(0, 100, (1000, 2)).astype(np.float32), generator.integers(1, 8, 1000)
    np.savez(folder / "mixed-in.npz", observation_price=prices, observation_day=days, action_mask=masks)
    sequences = generator.uniform(-1, 1, (10, 100, 2)).astype(np.float32)
    np.savez(folder / "recurrent-in.npz", observation=sequences, action_mask=np.tile([True, False, True], (10, 100, 1)))
    with Command([sys.executable, "-c", RUN_EXPORTS], folder) as command:
        command.succeeds()
    return folder


@pytest.mark.parametrize("kind", ["savedmodel", "litert"])
def test_an_export_gives_load_policys_actions_on_1000_observations(exported, kind):
    given, found = dict(np.load(exported / "mixed-in.npz")), np.load(exported / f"mixed-{kind}.npz")
    policy = tfdist.load_policy(exported / "mixed.zip")
    triples = zip(given["observation_price"], given["observation_day"], given["action_mask"], strict=True)
    expected = [policy.act({"price": price, "day": day}, mask=mask) for price, day, mask in triples]
    items, amounts = found["action_item"], found["action_amount"]
    assert items.tolist() == [action["item"] for action in expected]
    np.testing.assert_allclose(amounts, [action["amount"] for action in expected], atol=1e-5)
    assert given["action_mask"][range(1000), items - 10].all()
    assert (set(items), amounts.min(), amounts.max(), amounts.dtype) == ({10, 11, 12, 13}, 2, 2.5, np.float64)


@pytest.mark.parametrize("kind", ["savedmodel", "litert"])
def test_an_export_of_a_recurrent_policy_carries_its_state(exported, kind):
    sequences = np.load(exported / "recurrent-in.npz")["observation"]
    actor, expected = tfdist.load_policy(exported / "recurrent.zip").actor(), []
    for column in range(100):
        actor.reset()
        expected.append([actor.act(observation, mask=[1, 0, 1]) for observation in sequences[:, column]])
    found = np.load(exported / f"recurrent-{kind}.npz")["action"]
    assert (found.T.tolist(), set(found.flat)) == (expected, {0, 2})


def test_an_export_overwrites_nothing_but_an_earlier_export(exported, capsys):
    assert main(["export", str(exported / "mixed.zip"), str(exported)]) == 2
    assert main(["export", str(exported / "mixed.zip"), str(exported / "mixed.zip"), "--format=litert"]) == 2
    assert capsys.readouterr().err.count("is not an earlier export") == 2


@pytest.mark.parametrize("out", ["served/9", "served"])
def test_a_version_that_tf_serving_has_is_not_replaced(exported, tmp_path, out):
    for version in ("9", "10"):
        (tmp_path / "served" / version).mkdir(parents=True)
        (tmp_path / "served" / version / "saved_model.pb").write_text("as it was")
    with pytest.raises(tfdist.ConfigError, match=r"TF Serving never loads .* Export to \S+served/11,"):
        tfdist.export(exported / "mixed.zip", tmp_path / out)
    assert (tmp_path / "served/9/saved_model.pb").read_text() == "as it was"


@pytest.mark.slow
def test_evaluate_films_each_step(tmp_path, capsys):
    import json

    import imageio.v2 as imageio

    about = {"env": EnvFactory("CartPole-v1").to_text(), "env_timeout_seconds": 300, "max_episode_steps": 6}
    path = stored(Training("CartPole-v1", algorithm={"batch_steps": 1, "unroll_steps": 1}), tmp_path / "p.zip", **about)
    assert main(["evaluate", str(path), "--episodes", "2", "--video", str(tmp_path / "film.mp4"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["capped_episodes"] == 2
    assert [frame.shape for frame in imageio.get_reader(tmp_path / "film.mp4")] == [(400, 600, 3)] * 12


def test_a_config_is_not_mistaken_for_a_damaged_checkpoint():
    with pytest.raises(tfdist.ConfigError, match="is a config, not a run"):
        tfdist.load_policy(ROOT / "configs/cartpole.yaml")


def test_a_keras_file_is_not_mistaken_for_a_run(tmp_path):
    run, file = ROOT / "tests/released/format-1/sac", tmp_path / "policy.keras"
    with pytest.raises(tfdist.ConfigError, match=r"load_model\(run\).save"):
        tfdist.export(run, file)
    file.touch()
    with pytest.raises(tfdist.ConfigError, match="is a Keras model, not a run"):
        tfdist.load_policy(file)
    with pytest.raises(tfdist.ConfigError, match=r"such as result\.directory"):
        tfdist.evaluate(tfdist.load_policy(run))
