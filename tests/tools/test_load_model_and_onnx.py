"""`load_model` and ONNX exports must give the actions of `load_policy`, also in a process without tfdist."""

import json
import sys

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple
from processes import ROOT, Command
from stored_policies import (
    FEATURES,
    IMAGES,
    NESTED_ACTIONS,
    NESTED_OBSERVATIONS,
    TORQUES,
    assert_same_actions,
    random_masks,
    sample,
    store,
    write_policy,
)

import tfdist
from tfdist.core.experience import map_nested
from tfdist.core.spaces import Layout, tensor_names

SMALL = {"hidden": [16]}
CASES = {
    "masked": (FEATURES, Discrete(4), {"model": {**SMALL, "activation": "gelu"}, "masked": True}),
    "nested": (NESTED_OBSERVATIONS, NESTED_ACTIONS, {"model": SMALL}),
    "tuples": (Tuple((Discrete(9), FEATURES)), Tuple((Discrete(3), TORQUES)), {"model": SMALL}),
    "gru": (FEATURES, Discrete(3), {"model": {**SMALL, "memory": "gru", "memory_size": 8}}),
    "lstm": (FEATURES, TORQUES, {"model": {**SMALL, "memory": "lstm", "memory_size": 8}}),
    "cnn": (IMAGES, Discrete(3), {}),
    "dqn": (FEATURES, Discrete(4), {"model": SMALL, "algorithm": "dqn", "masked": True}),
    "sac": (FEATURES, TORQUES, {"model": SMALL, "algorithm": "sac"}),
    "crossq": (NESTED_OBSERVATIONS, TORQUES, {"model": SMALL, "algorithm": "crossq"}),
}


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=[pytest.mark.slow] * (name == "sac")) for name in CASES]
)
def case(request, tmp_path_factory):
    """A checkpoint, 1,000 observations as 4 steps of 250 episodes, their masks, and `load_policy`'s actions."""
    observation_space, action_space, settings = CASES[request.param]
    path = tmp_path_factory.mktemp(request.param) / "policy.zip"
    run = store(path, observation_space, action_space, **settings)
    singles, batch = sample(observation_space, 1000)
    masks = random_masks(1000, 4) if settings.get("masked") else None
    actor, expected = tfdist.load_policy(path).actor(), [None] * 1000
    for episode in range(250):
        actor.reset()
        for row in range(episode, 1000, 250):
            expected[row] = actor.act(singles[row], mask=None if masks is None else masks[row])
    return path, run, batch, masks, expected


def play(step, batch, masks, state_size):
    """`step` maps observations, masks and state to a list of actions and the next state."""
    state, steps = np.zeros((250, state_size), np.float32), []
    for start in range(0, 1000, 250):
        actions, state = step(*map_nested(lambda x, at=start: x[at : at + 250], (batch, masks)), state)
        state = np.asarray(state)
        steps.append(actions)
    return [np.concatenate(parts) for parts in zip(*steps, strict=True)]


def greedy(outputs, space, masks=None, squashed=False):
    """The recipe of the docs."""
    actions = []
    for leaf in Layout(space, "action").leaves:
        found = outputs["mean" if isinstance(leaf.space, Box) else "q_values" if "q_values" in outputs else "logits"]
        for key in leaf.path:
            found = found[str(key) if isinstance(found, dict) else key]
        found = np.asarray(found)
        if isinstance(leaf.space, Box):
            low, high = leaf.space.low, leaf.space.high
            actions.append(low + (high - low) * (np.tanh(found) + 1) / 2 if squashed else np.clip(found, low, high))
        elif leaf.choices:
            groups = np.split(found if masks is None else np.where(masks, found, -np.inf), np.cumsum(leaf.choices), 1)
            chosen = np.stack([group.argmax(1) for group in groups[:-1]], 1)
            actions.append(chosen.reshape(-1, *leaf.shape) + leaf.space.start)
        else:
            actions.append(found > 0)
    return actions


def test_a_saved_copy_of_the_loaded_model_gives_the_policys_actions(case, tmp_path, tf):
    import keras

    path, run, batch, masks, expected = case
    tfdist.load_model(path).save(tmp_path / "model.keras")
    model, size, layout = (
        keras.models.load_model(tmp_path / "model.keras"),
        run.network.state_size,
        run.program.spaces.action,
    )
    assert "tfdist" not in model.to_json()

    def step(observations, masks, state):
        outputs, learner = (
            model([observations, state] if size else observations),
            run.network(observations, state if size else None),
        )
        if learner.value is not None:
            np.testing.assert_allclose(outputs["value"], learner.value, atol=1e-4)
        if "log_std" in learner.parameters[0] and len(layout.leaves) == 1:
            np.testing.assert_allclose(outputs["log_std"], learner.parameters[0]["log_std"], atol=1e-4)
        return greedy(outputs, layout.space, masks, run.network.head == "squashed"), outputs.get("state")

    assert_same_actions(layout.space, layout.nest(play(step, batch, masks, size)), expected)


def test_onnx_runtime_gives_the_policys_actions(case, tmp_path):
    import onnxruntime

    path, run, batch, masks, expected = case
    session, spaces = onnxruntime.InferenceSession(tfdist.export(path, tmp_path / "policy.onnx")), run.program.spaces
    size, names = run.network.state_size, tensor_names("action", spaces.action.leaves)

    def step(observations, masks, state):
        observed = tensor_names("observation", spaces.observation.leaves)
        inputs = dict(zip(observed, spaces.observation.flatten(observations), strict=True))
        inputs |= ({} if masks is None else {"action_mask": masks}) | ({"state": state} if size else {})
        return session.run(names, inputs), session.run(["next_state"], inputs)[0] if size else None

    assert_same_actions(spaces.action.space, spaces.action.nest(play(step, batch, masks, size)), expected)


def test_an_onnx_export_replaces_only_an_earlier_one(tmp_path):
    run, out = ROOT / "tests/released/format-1/dqn", tmp_path / "policy.bin"
    assert tfdist.export(run, out, format="onnx") == tfdist.export(run, out, format="onnx", best=True) == out
    out.write_text("my notes")
    with pytest.raises(tfdist.ConfigError, match="not an earlier export"):
        tfdist.export(run, out, format="onnx")


def test_an_unknown_format_is_refused_with_the_known_ones(tmp_path):
    with pytest.raises(tfdist.ConfigError, match="savedmodel, litert, onnx"):
        tfdist.export(ROOT / "tests/released/format-1/dqn", tmp_path / "policy.bin", format="torch")


def test_an_onnx_export_names_the_extra_that_it_needs(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    with pytest.raises(tfdist.ConfigError, match=r"tfdist\[onnx\]"):
        tfdist.export(ROOT / "tests/released/format-1/dqn", tmp_path / "policy.onnx")


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac", "own", "live"])
def test_a_run_of_the_first_release_loads_as_a_model(name):
    folder = ROOT / "tests/released/format-1"
    model, policy = tfdist.load_model(folder / name), tfdist.load_policy(folder / name)
    state, actions = np.zeros((1, 4), np.float32), []
    for step in range(20):
        observations = np.float32([np.sin(np.arange(1, policy.observation_space.shape[0] + 1) * step)])
        outputs = model([observations, state] if name == "ppo" else observations)
        state = np.asarray(outputs.get("state"))
        actions.append(greedy(outputs, policy.action_space, squashed=name == "sac")[0][0])
    np.testing.assert_allclose(actions, json.loads((folder / "expected.json").read_text())[name]["actions"], atol=1e-4)


def own_model(activation="tanh", units=8):
    import keras

    observations = keras.Input((3,))
    hidden = keras.layers.Dense(units, activation)(observations)
    heads = [keras.layers.Dense(count, "softmax")(hidden) for count in (2, 3)]
    return keras.Model(observations, {"logits": heads, "predicted_reward": keras.layers.Dense(1)(hidden)})


@pytest.fixture(scope="module")
def run_of_own_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("own") / "policy.zip"
    store(path, FEATURES, MultiDiscrete([2, 3]), model=own_model)
    return path


def test_a_users_model_that_is_passed_again_gets_the_stored_weights(run_of_own_model):
    batch = sample(FEATURES, 100)[1]
    outputs = tfdist.load_model(run_of_own_model, model=own_model())(batch)
    policy = tfdist.load_policy(run_of_own_model)
    np.testing.assert_allclose(np.exp(outputs["logits"]), policy.probabilities(batch), atol=1e-5)
    np.testing.assert_allclose(outputs["value"], policy.values(batch), atol=1e-5)
    assert outputs["predicted_reward"].shape == (100, 1)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (None, "Pass a fresh one"),
        (7, "give a model, a factory"),
        (lambda: own_model(units=9), "variables of shapes"),
        (lambda: own_model("relu"), "acts differently"),
        (lambda: own_model("softsign"), "acts differently"),
    ],
)
def test_another_model_than_the_trained_one_is_refused(run_of_own_model, model, message):
    with pytest.raises(tfdist.ConfigError, match=message):
        tfdist.load_model(run_of_own_model, model=model)


def test_a_wide_model_that_trained_in_mixed_precision_loads_in_float32(tmp_path, tf):
    import keras

    def wide(dtype):
        return keras.Sequential([keras.layers.Dense(64, "tanh", dtype=dtype), keras.layers.Dense(300, dtype=dtype)])

    store(tmp_path / "policy.zip", FEATURES, Discrete(300), model=wide("mixed_bfloat16"))
    batch = sample(FEATURES, 100)[1]
    logits = tfdist.load_model(tmp_path / "policy.zip", model=wide("float32"))(batch)["logits"]
    expected = tfdist.load_policy(tmp_path / "policy.zip").probabilities(batch)
    np.testing.assert_allclose(tf.nn.softmax(logits), expected, rtol=0.1)


def test_a_tf_module_loads_as_a_model_that_cannot_be_saved(tmp_path, tf):
    class Linear(tf.Module):
        def __init__(self):
            self.kernel = tf.Variable(tf.zeros([3, 2]))

        def __call__(self, observations):
            return observations @ self.kernel

    path, (singles, batch) = tmp_path / "policy.zip", sample(FEATURES, 50)
    store(path, FEATURES, TORQUES, model=Linear)
    model, policy = tfdist.load_model(path, model=Linear), tfdist.load_policy(path)
    assert_same_actions(TORQUES, greedy(model(batch), TORQUES)[0], [policy.act(single) for single in singles])
    with pytest.raises(tfdist.ConfigError, match=r"use tfdist\.export"):
        model.save(tmp_path / "model.keras")


RUN_WITHOUT_TFDIST = """
import sys
sys.modules["tfdist"] = sys.modules["gymnasium"] = None
import keras, numpy as np
for name in ("loaded", "default"):
    np.save(name, keras.models.load_model(f"{name}.keras").predict(np.load("observations.npy"), verbose=0)["logits"])
"""


def test_a_run_becomes_a_keras_file_that_needs_neither_its_env_nor_tfdist(tmp_path):
    run, (singles, batch) = store(tmp_path / "policy.zip", FEATURES, Discrete(3)), sample(FEATURES, 1000)
    run.network.model.save(tmp_path / "default.keras")
    np.save(tmp_path / "observations.npy", batch)
    tfdist.load_model(tmp_path / "policy.zip").save(tmp_path / "loaded.keras")
    with Command([sys.executable, "-c", RUN_WITHOUT_TFDIST], tmp_path) as command:
        command.succeeds()
    policy = tfdist.load_policy(tmp_path / "policy.zip")
    assert_same_actions(Discrete(3), np.load(tmp_path / "loaded.npy").argmax(1), [policy.act(one) for one in singles])
    np.testing.assert_allclose(np.load(tmp_path / "default.npy"), run.network.model(batch)["logits"], atol=1e-4)


@pytest.mark.parametrize("source", ["own_models_file:own_model", "own.keras"])
def test_a_model_that_the_settings_name_is_not_passed_again(source, tmp_path, monkeypatch):
    from tfdist.config.writing import plain

    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "own_models_file", sys.modules[__name__])
    own_model().save("own.keras")
    run, (_, batch) = store(tmp_path / "policy.zip", FEATURES, MultiDiscrete([2, 3]), model=source), sample(FEATURES, 9)
    write_policy(tmp_path / "policy.zip", run.program, run.snapshot(), settings=plain(run.config))
    import keras

    tfdist.load_model("policy.zip").save("loaded.keras")
    logits = keras.models.load_model("loaded.keras")(batch)["logits"]
    np.testing.assert_allclose(np.exp(logits), run.policy().probabilities(batch), atol=1e-5)
