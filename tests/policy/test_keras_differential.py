"""Whatever its layers and Keras's settings, a policy gives the same outputs in each place that runs it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box
from in_process import SMALL_ENGINE, Training, keras_settings
from stored_policies import write_policy

import tfdist
from tfdist.core.quiet import import_tensorflow
from tfdist.policy.engines import Runner, litert_is_installed
from tfdist.store import tracked
from tfdist.store.checkpoints import Checkpoint

tf = import_tensorflow()
import keras  # noqa: E402
from keras import layers  # noqa: E402

from tfdist.policy.network import Network  # noqa: E402
from tfdist.tools.export import export_checkpoint  # noqa: E402

pytestmark = pytest.mark.usefixtures("linear_value_model")

ROWS = 6
VECTOR, SEQUENCE, IMAGE = Box(-2, 2, (4,)), Box(-2, 2, (3, 4)), Box(0, 255, (8, 8, 3), np.uint8)
WORDS = Box(0, 4, (3,), np.int64)


class Random(gymnasium.Env):
    """Its actions are never clipped, so a greedy action is the model's output."""

    action_space = Box(-np.inf, np.inf, (2,))

    def __init__(self, space):
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action[0]), False, False, {}


@dataclass(frozen=True)
class Case:
    space: Box
    hidden: Callable[[], list] | None = None
    """The layers of a model of the user's. Without them, the default network is used with the settings `default`."""
    default: dict = field(default_factory=dict)
    precision: str = "float32"
    data_format: str = "channels_last"
    normalize: bool = False
    tolerance: float = 1e-4
    litert_refusal: str | None = None
    """What an export says, if LiteRT cannot run the model."""

    def model(self):
        if self.hidden is None:
            return {"hidden": [8], **self.default}
        return lambda: keras.Sequential(
            [keras.Input(self.space.shape), *self.hidden(), layers.Flatten(), layers.Dense(2)]
        )


def adapted():
    layer = layers.Normalization()
    layer.adapt(np.random.normal(1, 3, (20, 4)))  # it differs with the run's seed
    return layer


def quantized():
    layer = layers.Dense(4)
    layer.build((None, 4))
    layer.quantize("int8")
    return [layer]


class SelfAttention(layers.Layer):
    def build(self, shape):
        self.attention = layers.MultiHeadAttention(2, 2, dropout=0.5)
        self.attention.build(shape, shape)

    def call(self, x):
        return self.attention(x, x, use_causal_mask=True)


def shared_and_frozen():
    shared = layers.Dense(4, "tanh")
    return [keras.Sequential([shared]), layers.Dense(4, trainable=False), keras.Sequential([shared])]


def scaled(*hidden):
    return [layers.Rescaling(1 / 255), *hidden]


CASES = {
    "batch norm": Case(VECTOR, lambda: [layers.Dense(4), layers.BatchNormalization(momentum=0.5)]),
    "dropout and noise": Case(VECTOR, lambda: [layers.Dropout(0.5), layers.GaussianNoise(1.0)]),
    "adapted normalization": Case(VECTOR, lambda: [adapted()]),
    "layer and group norm": Case(VECTOR, lambda: [layers.LayerNormalization(), layers.GroupNormalization(2)]),
    "spectral norm": Case(VECTOR, lambda: [layers.SpectralNormalization(layers.Dense(4))]),
    "constraint and LoRA": Case(
        VECTOR, lambda: [layers.Dense(4, kernel_constraint="unit_norm"), layers.Dense(4, lora_rank=2)]
    ),
    "shared and frozen": Case(VECTOR, shared_and_frozen, normalize=True),
    "discretization": Case(VECTOR, lambda: [layers.Discretization([-1.0, 0.0, 1.0]), layers.Embedding(4, 2)]),
    "LSTM": Case(SEQUENCE, lambda: [layers.LSTM(3, dropout=0.3)], litert_refusal="unroll=True"),
    "masked GRU": Case(
        WORDS, lambda: [layers.Embedding(5, 2, mask_zero=True), layers.GRU(3, unroll=True)], normalize=True
    ),
    "RNN dropout": Case(
        SEQUENCE, lambda: [layers.Bidirectional(layers.SimpleRNN(2, unroll=True, dropout=0.3, recurrent_dropout=0.3))]
    ),
    "int8": Case(VECTOR, quantized, litert_refusal=r"model \('tfl.fully_connected' op"),
    "attention": Case(SEQUENCE, lambda: [SelfAttention()]),
    "causal convolution": Case(SEQUENCE, lambda: [layers.Conv1D(2, 2, padding="causal"), layers.PReLU()]),
    "augmentation": Case(
        IMAGE, lambda: scaled(layers.RandomFlip(), layers.RandomZoom(0.3), layers.SeparableConv2D(2, 3))
    ),
    "channels first": Case(
        Box(0, 255, (3, 8, 8), np.uint8),
        lambda: scaled(layers.Conv2D(2, 3), layers.MaxPooling2D()),
        data_format="channels_first",
    ),
    "default CNN, channels first": Case(
        Box(0, 255, (2, 8, 8, 3), np.uint8), data_format="channels_first", normalize=True
    ),
    "mixed_float16": Case(
        VECTOR,
        lambda: [layers.Dense(4, "gelu")],
        precision="mixed_float16",
        tolerance=1e-2,
        litert_refusal="lacks .* for float16",
    ),
    "mixed_bfloat16": Case(VECTOR, precision="mixed_bfloat16", tolerance=5e-2, litert_refusal="lacks .* for bfloat16"),
    "float64, with memory": Case(
        VECTOR, default={"memory": "lstm", "memory_size": 2}, precision="float64", litert_refusal="lacks .* for float64"
    ),
}


def outputs_of(network, observations):
    state = tf.zeros([ROWS, network.state_size]) if network.state_size else None
    return network(observations, state).parameters[0]["mean"].numpy()


def on_a_worker(program, snapshot, observations):
    runner = Runner(program, ROWS)
    runner.load(snapshot)
    state = np.zeros((ROWS, program.state_size), np.float32) if program.state_size else None
    return runner.act([observations], state, runner.noise(None, 1)[0]).env_actions[0]


def from_export(checkpoint, path, observations):
    litert, size = path.suffix == ".tflite", checkpoint.program.state_size
    export_checkpoint(checkpoint, path)
    inputs = {"observation": observations, **({"state": np.zeros((ROWS, size), np.float32)} if size else {})}
    if litert:
        from ai_edge_litert.interpreter import Interpreter

        return Interpreter(str(path)).get_signature_runner()(**inputs)["action"]
    model = tf.saved_model.load(str(path))
    return model.signatures["serving_default"](**inputs)["action"].numpy()


RARER = ("LSTM", "channels first", "augmentation", "discretization", "causal convolution", "spectral norm", "attention")
RARER += ("layer and group norm", "constraint and LoRA", "RNN dropout", "mixed_bfloat16", "dropout and noise")


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in RARER)) for name in CASES])
def test_each_place_that_runs_a_policy_gives_the_chiefs_outputs(name, tmp_path):
    case = CASES[name]
    settings = {"batch_steps": 8, "unroll_steps": 4, "learning_rate": 0.05, "normalize_observations": case.normalize}
    engine = "auto" if case.litert_refusal else SMALL_ENGINE
    case.space.seed(1)
    observations = np.stack([case.space.sample() for _ in range(ROWS)])
    with keras_settings(case.precision, case.data_format):
        run = Training(
            lambda: Random(case.space), model=case.model(), algorithm={**settings, "name": "impala"}, inference=engine
        )
        untrained = outputs_of(run.network, observations)
        expected = outputs_of(run.train(1).network, observations)
        write_policy(tmp_path / "policy.zip", run.program, run.snapshot())
        resumed = Network(replace(run.algorithm.blueprint, seed=99), value=True)
        tracked.load_weights(resumed, run.snapshot().weights)
        found = {"resumed": outputs_of(resumed, observations)}
    assert np.abs(expected - untrained).max() > 2 * case.tolerance, "stale weights would not show"

    program, snapshot = run.program, run.snapshot()
    stored = Checkpoint.read(tmp_path / "policy.zip").of_policy()
    policy = tfdist.load_policy(tmp_path / "policy.zip")
    found["load_policy"] = [policy.actor().act(observation) for observation in observations]
    found["worker"] = on_a_worker(program, snapshot, observations)
    found["TensorFlow worker"] = on_a_worker(
        replace(program, graph=replace(program.graph, litert=b"")), snapshot, observations
    )
    found["SavedModel"] = from_export(stored, tmp_path / "model", observations)
    if case.litert_refusal:
        with pytest.raises(tfdist.ConfigError, match=case.litert_refusal):
            from_export(stored, tmp_path / "model.tflite", observations)
    elif litert_is_installed():
        found["LiteRT export"] = from_export(stored, tmp_path / "model.tflite", observations)
    for place, outputs in found.items():
        np.testing.assert_allclose(outputs, expected, atol=case.tolerance, err_msg=place)
