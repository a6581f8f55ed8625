"""A Keras model behaves as it does under `fit`."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import toys
from in_process import Training, keras_settings
from stored_policies import steps_of

import tfdist
from tfdist.core.experience import flatten
from tfdist.core.quiet import import_tensorflow
from tfdist.policy.comparing import run_graph
from tfdist.policy.engines import TensorFlowEngine
from tfdist.store import tracked

tf = import_tensorflow()
import keras  # noqa: E402
from keras import layers  # noqa: E402

from tfdist.algorithms.compiled import Compiled  # noqa: E402
from tfdist.policy.tracing import trace_function, trace_loss  # noqa: E402

pytestmark = pytest.mark.usefixtures("linear_value_model")

SIZES = {"batch_steps": 64, "unroll_steps": 8, "discount": 0, "learning_rate": 0.02}
REPLAY = {**SIZES, "learning_starts": 64, "minibatch_steps": 32, "samples_per_insert": 8, "replay_steps": 500}
ALGORITHMS = {
    "ppo": (toys.Push, {**SIZES, "epochs": 4}),
    "impala": (toys.Match, SIZES),
    "a2c": (toys.Match, SIZES),
    "dqn": (toys.Match, REPLAY),
    "sac": (toys.Push, {**REPLAY, "learning_rate": 0.01, "initial_temperature": 0.05}),
}
FAST = {("mixed_float16", "a2c"), ("mixed_float16", "sac"), ("mixed_bfloat16", "dqn"), ("float64", "ppo")}
PAIRS = [
    pytest.param(precision, name, marks=() if (precision, name) in FAST else pytest.mark.slow)
    for precision in ("mixed_float16", "mixed_bfloat16", "float64")
    for name in ALGORITHMS
]


@pytest.mark.parametrize(("precision", "name"), PAIRS)
def test_each_algorithm_learns_under_a_global_precision_policy(precision, name):
    env, settings = ALGORITHMS[name]
    memory = "gru" if name == "impala" else None
    with keras_settings(precision):
        run = Training(env, algorithm={**settings, "name": name}, model={"hidden": [16], "memory": memory}).train(40)
    assert run.network.model.action_tower[0].dtype_policy.name == precision
    assert run.mean_return() > 4
    assert all(np.isfinite(array).all() for array in tracked.capture(run.algorithm.tracked()).values())


class Faint(layers.Layer):
    """Gives the layer before it gradients of about 1e-9, which are 0 in float16 unless the loss is scaled."""

    def call(self, x):
        return x * 1e-7


@pytest.mark.parametrize("name", ["impala", "a2c"])
def test_gradients_too_small_for_float16_still_move_the_weights(name):
    first = layers.Dense(2, kernel_initializer="zeros", dtype="mixed_float16")
    model = keras.Sequential([keras.Input((1,)), first, Faint(dtype="float32")])
    Training(toys.Match, model=model, algorithm={**SIZES, "name": name}).train(2)
    assert np.abs(first.kernel.numpy()).min() > 0


def test_a_workers_float16_overflow_only_skips_the_step():
    model = keras.Sequential([keras.Input((1,)), layers.Dense(2, dtype="mixed_float16"), layers.Rescaling(1.0)])
    run = Training(lambda: toys.Steady(), model=model, algorithm={**SIZES, "name": "a2c"})
    algorithm, before = run.algorithm, run.snapshot()
    trained = [variable.numpy() for variable in run.network.trainable_variables]
    algorithm.optimizer.loss_scale.value.assign(2.0**24)
    arguments = np.float32(algorithm.arguments(0))
    worker = TensorFlowEngine(trace_function(algorithm.on_workers, run.network, 8, len(arguments)).graph)
    worker.load(before.weights)
    report = worker.run([*flatten(steps_of(run, toys.Steady, 8)), arguments])
    assert all(np.isfinite(output).all() for output in report)
    for _ in range(3):  # as from three workers that had the same scale
        algorithm.apply(report, 64, 0)
    np.testing.assert_equal([variable.numpy() for variable in run.network.trainable_variables], trained)
    assert algorithm.arguments(0)[-1] == 2.0**23


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_variables_in_half_precision_are_refused_with_the_policy_to_use(precision):
    with keras_settings(precision), pytest.raises(tfdist.ConfigError, match=f"Use the mixed_{precision} policy"):
        Training(toys.Match)
    with pytest.raises(tfdist.ConfigError, match=f"kernel is {precision}.*Use the mixed_{precision} policy"):
        Training(toys.Match, model=keras.Sequential([layers.Dense(2, dtype=precision)]))


def recurrent_with_penalties(library):
    class Penalized(library.Model):
        state_size = 2

        def __init__(self):
            super().__init__()
            self.head = library.layers.Dense(2)
            self.unused = [
                library.layers.Dense(1, use_bias=False, kernel_initializer="ones", **options)
                for options in ({"kernel_regularizer": "l2"}, {"activity_regularizer": "l2"}, {})
            ]

        def call(self, observations, state):
            *_, last = (layer(observations) for layer in self.unused)
            self.add_loss(tf.reduce_mean(last**2))
            return {"logits": self.head(observations), "state": state + 1}

    return Penalized()


@pytest.mark.parametrize(
    ("library", "name"),
    [("keras", "ppo"), ("keras", "a2c"), pytest.param("tf_keras", "impala", marks=pytest.mark.slow)],
)
def test_each_kind_of_penalty_takes_effect_in_a_recurrent_model(library, name):
    model = recurrent_with_penalties(__import__(library))
    Training(toys.Steady, model=model, algorithm={**SIZES, "name": name}).train(2)
    assert max(layer.kernel.numpy().item() for layer in model.unused) < 0.99


@pytest.mark.parametrize("library", ["keras", pytest.param("tf_keras", marks=pytest.mark.slow)])
def test_a_users_loss_reads_the_mean_penalty_of_a_recurrent_models_steps(library):
    model = recurrent_with_penalties(__import__(library))
    run = Training(toys.Steady, model=model, algorithm=SIZES)
    kernels = [0.5, 0.7, 0.9]
    for layer, kernel in zip(model.unused, kernels, strict=True):
        layer.kernel.assign([[kernel]])

    def own_loss(batch):
        run.network.unroll(batch)
        return tf.add_n(model.losses)

    batch = steps_of(run, toys.Steady, 8)
    worker = TensorFlowEngine(trace_loss(own_loss, run.network, 8).graph)
    worker.load(run.snapshot().weights)
    square = np.mean(batch.observations**2)
    probe = __import__(library).layers.Dense(1, use_bias=False, kernel_initializer="ones", activity_regularizer="l2")
    probe(tf.ones((batch.rewards.shape[1], 1)))  # some versions of Keras sum this over the rows, and some take the mean
    expected = np.dot(np.square(kernels), [0.01, float(probe.losses[0]) * square, square])
    assert worker.run([*flatten(batch), np.float32([])])[0] == pytest.approx(expected, rel=1e-4)


def test_an_rnns_dropout_is_on_in_training_only():
    model = keras.Sequential([layers.RepeatVector(2), layers.GRU(16, dropout=0.5, unroll=True), layers.Dense(2)])
    network, ones = Training(toys.Match, model=model, algorithm=SIZES).network, np.ones((64, 1), np.float32)
    acting, learning = (np.ptp(network(ones, training=mode).parameters[0]["logits"][:, 0]) for mode in (False, True))
    assert acting < 1e-6 < learning


def warnings_of(*hidden, compiled=False, **settings):
    model = keras.Sequential([keras.Input((1,)), *hidden, layers.Dense(2)])
    if compiled:
        model.compile(keras.optimizers.SGD(0.5))
    return Training(toys.Match, model=model, algorithm={**SIZES, **settings}).warnings


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_a_compiled_optimizer_gets_one_warning_that_names_the_setting(name):
    (warning,) = warnings_of(compiled=True, name=name)
    assert "SGD" in warning
    assert "algorithm.optimizer" in warning


def test_the_owner_of_an_instance_is_told_once_that_the_normaliser_is_outside_it():
    (warning,) = warnings_of(normalize_observations=True)
    assert all(way in warning for way in ("normalize_observations", "tfdist.load_model", "result.policy", "export"))


def test_a_gpu_does_not_change_the_graphs_for_workers(monkeypatch):
    rnn = sys.modules["keras.src.backend.tensorflow.rnn"]
    nn = sys.modules.get("keras.src.backend.tensorflow.ops.nn") or sys.modules["keras.src.backend.tensorflow.nn"]

    def trace_graphs():
        x = keras.Input((1,))
        window = layers.RepeatVector(3)(x)
        first = {"data_format": "channels_first"}
        image = layers.DepthwiseConv2D(1, **first)(layers.Conv2D(2, 1, **first)(layers.Reshape((3, 1, 1))(window)))
        joined = layers.Concatenate()([layers.LSTM(2)(window), layers.GRU(2)(window), layers.Flatten()(image)])
        run = Training(toys.Match, model=keras.Model(x, layers.Dense(2)(joined)), algorithm={**SIZES, "name": "a2c"})
        graphs = [run.program.graph, trace_function(run.algorithm.on_workers, run.network, 8, 4).graph]
        parsed = [tf.compat.v1.GraphDef.FromString(graph.graph_def) for graph in graphs]
        return [[node.op for node in graph.node] for graph in parsed], run, graphs[1]

    plain, _, _ = trace_graphs()
    # Keras asks these two which ops to trace, so this gives the graph of a machine with a GPU.
    monkeypatch.setattr(rnn, "_is_gpu_available", lambda: True)
    monkeypatch.setattr(nn, "_cpu_only", lambda: False, raising=False)  # Keras 3.12 asks only the first
    ops, run, gradient_graph = trace_graphs()
    assert ops == plain
    gradient = run_graph(
        gradient_graph, run.snapshot(), [*flatten(steps_of(run, toys.Match, 8)), np.float32([0, 1, 8, 1])]
    )[1]
    assert np.abs(gradient).max() > 0
    assert rnn._is_gpu_available(), "the user's own code keeps the GPU's ops"


def test_a_learner_with_a_gpu_keeps_a_masked_lstm_off_cudnn(monkeypatch):
    x = keras.Input((3, 1))
    model = keras.Model(x, layers.LSTM(2)(layers.Masking()(x)))
    monkeypatch.setattr(sys.modules["keras.src.backend.tensorflow.rnn"], "_is_gpu_available", lambda: True)
    padded_on_the_left = np.float32([[[0], [1], [2]]])
    found = Compiled(model, xla=False)(padded_on_the_left)
    monkeypatch.undo()
    np.testing.assert_allclose(found, model(padded_on_the_left), atol=1e-6)


def test_an_update_runs_without_xla_if_cuda_lacks_libdevice(monkeypatch):
    def fail(*_, **__):
        raise tf.errors.InternalError(None, None, "libdevice not found at ./libdevice.10.bc")

    function = tf.function
    broken = SimpleNamespace(get_concrete_function=lambda *_: fail)
    monkeypatch.setattr(
        tf, "function", lambda call, jit_compile=False, **more: broken if jit_compile else function(call, **more)
    )
    assert Compiled(lambda x: 2 * x, xla=None)(1.5) == 3


def test_another_keras_backend_is_named():
    code = "import in_process, toys; in_process.Training(toys.Match)"
    variables = {**os.environ, "KERAS_BACKEND": "jax", "PYTHONPATH": os.pathsep.join(sys.path)}
    said = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True).stderr
    assert "ConfigError: Keras's backend is jax" in said
    assert "KERAS_BACKEND=tensorflow" in said
