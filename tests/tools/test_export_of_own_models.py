"""Keras's recurrent layers export to ONNX, and any folder can hold an export."""

import numpy as np
import pytest
from gymnasium.spaces import Box
from processes import ROOT
from stored_policies import sample, store

import tfdist
from tfdist.core.quiet import import_tensorflow

tf = import_tensorflow()
import keras  # noqa: E402
from keras import layers  # noqa: E402

WINDOW, WORDS = Box(-2, 2, (3, 4)), Box(0, 4, (3,), np.int64)
RECURRENT = {
    "LSTM and GRU": (WINDOW, lambda: [layers.LSTM(3, return_sequences=True), layers.GRU(3)]),
    "GELU inside the loop": (WINDOW, lambda: [layers.SimpleRNN(3, activation="gelu")]),
    "bidirectional": (WINDOW, lambda: [layers.Bidirectional(layers.LSTM(3, dropout=0.2))]),
    "masked": (WORDS, lambda: [layers.Embedding(5, 2, mask_zero=True), layers.GRU(3)]),
    "cell": (WINDOW, lambda: [layers.RNN([layers.GRUCell(3), layers.LSTMCell(2)])]),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "LSTM and GRU" else pytest.mark.slow) for name in RECURRENT]
)
def test_a_recurrent_layer_exports_to_onnx(name, tmp_path):
    import onnxruntime

    space, hidden = RECURRENT[name]
    model = keras.Sequential([keras.Input(space.shape), *hidden(), layers.Dense(2)])
    run = store(tmp_path / "policy.zip", space, Box(-np.inf, np.inf, (2,)), model=model)
    session = onnxruntime.InferenceSession(tfdist.export(tmp_path / "policy.zip", tmp_path / "policy.onnx"))
    for rows in (1, 7):
        observations = sample(space, rows)[1]
        (actions,) = session.run(["action"], {"observation": observations})
        np.testing.assert_allclose(actions, run.policy().act_batch(observations), atol=1e-4)


def test_a_folder_whose_name_is_a_pattern_holds_a_litert_export(tmp_path):
    run, folder = ROOT / "tests/released/format-1/dqn", tmp_path / "out [1] *?"
    policy = tfdist.load_policy(run)
    observations = sample(policy.observation_space, 5)[1]
    interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter
    act = interpreter(str(tfdist.export(run, folder / "policy.tflite"))).get_signature_runner()
    np.testing.assert_array_equal(act(observation=observations)["action"], policy.act_batch(observations))
    assert [path.name for path in folder.iterdir()] == ["policy.tflite"]


def test_a_folder_whose_name_is_a_pattern_holds_a_saved_model(tmp_path):
    run = ROOT / "tests/released/format-1/dqn"
    policy = tfdist.load_policy(run)
    observations = sample(policy.observation_space, 5)[1]
    moved = tfdist.export(run, tmp_path / "out [1]" / "policy").rename(tmp_path / "policy")  # TensorFlow's loader globs
    act = tf.saved_model.load(str(moved)).signatures["serving_default"]
    np.testing.assert_array_equal(act(observation=observations)["action"], policy.act_batch(observations))
