"""An export acts in its run's mode, and gives the chance of each choice."""

from importlib import import_module

import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Discrete
from scipy import stats
from stored_policies import FEATURES, NESTED_ACTIONS, random_masks, sample, store

import tfdist
from tfdist.cli import main
from tfdist.policy.engines import litert_is_installed
from tfdist.store.checkpoints import Checkpoint

ROWS = 4000
OBSERVATIONS = sample(FEATURES, ROWS)[1]


def exported(tf, path, format, samples):
    """Returns the policy in the checkpoint at `path`, in that mode, and a function that runs its export."""
    stored = Checkpoint.read(path)
    Checkpoint(stored.programs.in_mode(not samples), stored.snapshot, {}).write(
        moded := path.with_name(f"{samples}.zip")
    )
    out = str(tfdist.export(moded, path.with_name(f"{format}-{samples}"), format=format))

    def run(**inputs):
        if format == "onnx":
            session = onnxruntime.InferenceSession(out)
            return dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True))
        if format == "litert":
            Interpreter = (
                import_module("ai_edge_litert.interpreter").Interpreter
                if litert_is_installed()
                else tf.lite.Interpreter
            )
            return Interpreter(out).get_signature_runner()(**inputs)
        model = tf.saved_model.load(out)
        return {name: tensor.numpy() for name, tensor in model.signatures["serving_default"](**inputs).items()}

    return tfdist.load_policy(moded), run


def uniform(columns):
    return np.random.default_rng(0).random((ROWS, columns), np.float32)


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    store(path := tmp_path_factory.mktemp("nested") / "stored.zip", FEATURES, NESTED_ACTIONS, masked=True)
    return path


@pytest.fixture(scope="module", params=["savedmodel", "litert", "onnx"])
def sampled(request, nested, tf):
    policy, run = exported(tf, nested, request.param, samples=True)
    masks = random_masks(ROWS, 4, 2, 3)
    return policy, masks, run(observation=OBSERVATIONS, action_mask=masks, noise=uniform(12))


def test_an_export_gives_the_policys_probabilities(sampled):
    policy, masks, found = sampled
    expected = policy.probabilities(OBSERVATIONS, masks=masks)
    assert "probabilities_amount" not in found
    for key in ("item", "flags", "dials"):
        np.testing.assert_allclose(found[f"probabilities_{key}"], expected[key], atol=1e-4)


def test_an_export_draws_its_choices_by_those_probabilities(sampled):
    _, _, found = sampled
    chosen = found["action_item"][:, None] - 10 == np.arange(4)
    assert found["probabilities_item"][chosen].min() > 0
    assert found["probabilities_item"][chosen].mean() == pytest.approx(
        np.square(found["probabilities_item"]).sum(1).mean(), abs=0.015
    )
    np.testing.assert_allclose(found["action_flags"].mean(0), found["probabilities_flags"].mean(0), atol=0.03)


def test_an_export_draws_continuous_actions_as_the_policy_does(sampled):
    policy, masks, found = sampled
    expected = policy.act_batch(OBSERVATIONS, masks=masks)["amount"]
    assert (
        stats.ks_2samp(*(np.round(amounts[:, 0], 4) for amounts in (found["action_amount"], expected))).statistic < 0.06
    )


def test_a_greedy_export_takes_no_noise(nested, tf):
    policy, run = exported(tf, nested, "savedmodel", samples=False)
    masks = np.ones((ROWS, 9), bool)
    found = run(observation=OBSERVATIONS, action_mask=masks)
    assert (found["action_item"] == 10 + found["probabilities_item"].argmax(1)).all()
    assert (found["action_item"] == policy.act_batch(OBSERVATIONS, masks=masks)["item"]).all()


def test_dqns_probabilities_are_epsilon_greedy(tmp_path, tf):
    store(tmp_path / "dqn.zip", FEATURES, Discrete(3), "dqn", masked=True, model={"hidden": [8]})
    policy, run = exported(tf, tmp_path / "dqn.zip", "litert", samples=True)
    masks = random_masks(ROWS, 3)
    found = run(observation=OBSERVATIONS, action_mask=masks, noise=uniform(5))
    np.testing.assert_allclose(found["probabilities"], policy.probabilities(OBSERVATIONS, masks=masks), atol=1e-5)
    np.testing.assert_allclose(np.eye(3)[found["action"]].mean(0), found["probabilities"].mean(0), atol=0.03)


def test_a_recurrent_policys_probabilities_follow_its_state(tmp_path, tf):
    store(tmp_path / "gru.zip", FEATURES, Discrete(3), model={"memory": "gru", "memory_size": 4, "hidden": [8]})
    _, run = exported(tf, tmp_path / "gru.zip", "savedmodel", samples=False)
    found = run(observation=np.tile(OBSERVATIONS[0], (ROWS, 1)), state=4 * uniform(4) - 2)
    assert (found["action"] == found["probabilities"].argmax(1)).all()
    assert found["probabilities"].std(0).min() > 0.01


@pytest.mark.parametrize("samples", [True, False])
def test_the_command_explains_noise_if_the_export_takes_it(nested, tmp_path, capsys, samples):
    stored = Checkpoint.read(nested)
    Checkpoint(stored.programs.in_mode(not samples), stored.snapshot, {}).write(tmp_path / "policy.zip")
    assert main(["export", str(tmp_path / "policy.zip"), str(tmp_path / "out")]) == 0
    assert ("give `noise` new uniform numbers" in capsys.readouterr().out) == samples
