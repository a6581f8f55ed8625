"""Each Keras habit has its effect in a sequential, functional or subclassed model, with or without state."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pytest
import toys
from in_process import Training
from stored_policies import steps_of, write_policy

import tfdist
from tfdist.core.experience import flatten
from tfdist.core.quiet import import_tensorflow
from tfdist.policy.engines import TensorFlowEngine

tf = import_tensorflow()
import keras  # noqa: E402
from keras import layers  # noqa: E402

from tfdist.policy.tracing import trace_function  # noqa: E402

pytestmark = pytest.mark.usefixtures("linear_value_model")

SIZES = {"batch_steps": 32, "unroll_steps": 4, "learning_rate": 0.01}
ALGORITHMS = {"ppo": {**SIZES, "epochs": 1}, "impala": SIZES, "a2c": SIZES}
STATE = 2


class Aside(layers.Layer):
    """Passes its input on. Its kernel is trained only by the penalty that it was given."""

    def __init__(self, adds_loss=None, **options):
        super().__init__()
        self.adds_loss = adds_loss
        self.dense = layers.Dense(1, use_bias=False, kernel_initializer="ones", **options)

    def build(self, shape):
        self.dense.build(shape)

    def call(self, x, training=False):
        unused = self.dense(keras.ops.ones_like(x))
        if self.adds_loss == "always" or (self.adds_loss == "in training" and training):
            self.add_loss(keras.ops.mean(unused**2))
        return x


@dataclass(frozen=True)
class Habit:
    layer: Callable[[], layers.Layer]
    took_effect: Callable[[layers.Layer], bool] = lambda layer: True


def shrank(layer):
    return layer.dense.kernel.numpy().max() < 0.999


def adapted():
    layer = layers.Normalization()
    layer.adapt(np.random.normal(1, 3, (20, 4)))
    return layer


HABITS = {
    "kernel regulariser": Habit(lambda: Aside(kernel_regularizer="l2"), shrank),
    "activity regulariser": Habit(lambda: Aside(activity_regularizer="l2"), shrank),
    "add_loss": Habit(lambda: Aside("always"), shrank),
    "add_loss in training": Habit(lambda: Aside("in training"), shrank),
    "constraint": Habit(
        lambda: layers.Dense(4, kernel_constraint="non_neg"), lambda layer: layer.kernel.numpy().min() >= 0
    ),
    "frozen": Habit(
        lambda: layers.Dense(4, bias_initializer="ones", trainable=False), lambda layer: (layer.bias.numpy() == 1).all()
    ),
    "batch normalisation": Habit(layers.BatchNormalization, lambda layer: (layer.moving_variance.numpy() != 1).all()),
    "spectral normalisation": Habit(
        lambda: layers.SpectralNormalization(layers.Dense(4, kernel_initializer="ones")),
        lambda layer: np.linalg.norm(layer.kernel.numpy(), 2) < 1.5,
    ),
    "dropout": Habit(lambda: layers.Dropout(0.5)),
    "noise": Habit(lambda: layers.GaussianNoise(1.0)),
    "adapted normalisation": Habit(adapted),
    "lambda": Habit(lambda: layers.Lambda(lambda x: 2 * x)),
    "softmax": Habit(layers.Softmax),
    "recurrent layer": Habit(
        lambda: keras.Sequential([layers.RepeatVector(2), layers.GRU(4, dropout=0.3, kernel_regularizer="l2")])
    ),
}


def through(hidden, x):
    for layer in hidden:
        x = layer(x)
    return x


def sequential(hidden):
    return keras.Sequential([layers.Dense(4), *hidden, layers.Dense(2)])


def functional(hidden):
    observation = keras.Input((1,))
    return keras.Model(observation, layers.Dense(2)(through([layers.Dense(4), *hidden], observation)))


def functional_with_state(hidden):
    observation, state = keras.Input((1,)), keras.Input((STATE,), name="state")
    memory, (next_state,) = layers.GRUCell(STATE)(through([layers.Dense(4), *hidden], observation), [state])
    return keras.Model([observation, state], {"logits": layers.Dense(2)(memory), "state": next_state})


class Subclassed(keras.Model):
    def __init__(self, hidden):
        super().__init__()
        self.stack = [layers.Dense(4), *hidden, layers.Dense(2)]

    def call(self, observations):
        return through(self.stack, observations)


class SubclassedWithState(keras.Model):
    state_size = STATE

    def __init__(self, hidden):
        super().__init__()
        self.stack = [layers.Dense(4), *hidden]
        self.cell = layers.GRUCell(STATE)
        self.head = layers.Dense(2)

    def call(self, observations, state):
        memory, (state,) = self.cell(through(self.stack, observations), [state])
        return {"logits": self.head(memory), "state": state}


KINDS = {
    "sequential": sequential,
    "functional": functional,
    "subclassed": Subclassed,
    "functional with state": functional_with_state,
    "subclassed with state": SubclassedWithState,
}
TOGETHER = [habit for habit in HABITS if habit != "recurrent layer"]
QUICK = {"sequential-a2c-all", "subclassed-impala-all", "functional with state-ppo-kernel regulariser"}


def cases():
    """Yields each kind of model with all the habits under each algorithm, and with each habit alone under PPO."""
    mixes = [(name, "all", TOGETHER) for name in ALGORITHMS] + [("ppo", habit, [habit]) for habit in HABITS]
    for kind in KINDS:
        for name, label, habits in mixes:
            case = f"{kind}-{name}-{label}"
            yield pytest.param(kind, name, habits, id=case, marks=() if case in QUICK else pytest.mark.slow)


def update(run):
    """Makes one update. A worker computes the gradients of a2c, from a graph that must leave its weights alone."""
    if run.algorithm.settings.name == "a2c":
        arguments = np.float32(run.algorithm.arguments(0))
        worker = TensorFlowEngine(trace_function(run.algorithm.on_workers, run.network, 4, len(arguments)).graph)
        worker.load(run.snapshot().weights)
        inputs = [*flatten(steps_of(run, toys.Match, 4)), arguments]
        np.testing.assert_equal(worker.run(inputs), worker.run(inputs), "a call changed the worker's weights")
    return run.update(run.batch())


@pytest.mark.parametrize(("kind", "name", "habits"), list(cases()))
def test_each_habit_takes_effect(kind, name, habits, tmp_path):
    hidden = {habit: HABITS[habit].layer() for habit in habits}
    model = KINDS[kind](hidden.values())
    run = Training(toys.Match, model=model, algorithm={"name": name, **ALGORITHMS[name]})
    metrics = update(run)
    assert [habit for habit, layer in hidden.items() if not HABITS[habit].took_effect(layer)] == []
    assert float(metrics.get("approx_kl", 0)) < 1e-9, "the learner's policy is not the one that acted"
    assert run.warnings == []

    batch = steps_of(run, toys.Match, 4)
    log_probs = run.network.distribution(run.network.unroll(batch)).log_prob(batch.actions)
    np.testing.assert_allclose(log_probs, batch.log_probs, atol=1e-5)

    path = tmp_path / "policy.zip"
    write_policy(path, run.program, run.snapshot())
    loaded = tfdist.load_model(path, model=KINDS[kind]([HABITS[habit].layer() for habit in habits]))
    inputs = [batch.observations[0], batch.initial_state] if run.network.state_size else batch.observations[0]
    expected = run.network.unroll(batch).parameters[0]["logits"][0]
    np.testing.assert_allclose(loaded(inputs)["logits"], expected, atol=1e-5)


@pytest.mark.parametrize("name", ["ppo", pytest.param("impala", marks=pytest.mark.slow)])
def test_the_first_minibatchs_ratio_is_1_in_each_update(name):
    model = sequential([layers.BatchNormalization(momentum=0.5), layers.Dropout(0.5)])
    run = Training(toys.Match, model=model, algorithm={"name": name, **ALGORITHMS[name]})
    assert max(run.update(run.batch())["approx_kl"] for _ in range(3)) < 1e-9


def test_batch_normalisation_follows_the_observations_at_the_pace_of_the_gradient_steps():
    norm = layers.BatchNormalization(momentum=0.9)
    run = Training(
        toys.Match, model=keras.Sequential([norm, layers.Dense(2)]), algorithm={**SIZES, "epochs": 7, "target_kl": 1e9}
    )
    batch = run.batch()
    run.update(replace(batch, observations=np.full_like(batch.observations, 5)))
    assert norm.moving_mean.numpy() == pytest.approx(5 * (1 - 0.9**7))


@pytest.mark.parametrize("name", ["a2c", pytest.param("ppo", marks=pytest.mark.slow)])
def test_a_functional_tf_keras_model_with_state_takes_an_activity_regulariser(name):
    import tf_keras

    observation, state = tf_keras.Input((1,)), tf_keras.Input((STATE,), name="state")
    aside = tf_keras.layers.Dense(1, kernel_initializer="ones", activity_regularizer="l2")
    outputs = {"logits": tf_keras.layers.Dense(2)(observation), "value": 0 * aside(observation), "state": state + 1}
    run = Training(toys.Match, model=tf_keras.Model([observation, state], outputs), algorithm={"name": name, **SIZES})
    update(run)
    assert aside.kernel.numpy().item() < 0.999


@pytest.mark.parametrize("order", ["first", "in a dict"])
def test_a_functional_models_state_may_be_any_of_its_inputs(order):
    observation, state = keras.Input((1,), name="observation"), keras.Input((STATE,), name="state")
    memory, (next_state,) = layers.GRUCell(STATE)(observation, [state])
    inputs = [state, observation] if order == "first" else {"observation": observation, "state": state}
    model = keras.Model(inputs, {"logits": layers.Dense(2)(memory), "state": next_state})
    cues, states = tf.constant([[1.0], [-1.0]]), tf.constant([[0.1, 0.2], [0.3, 0.4]])
    expected = model([states, cues] if order == "first" else {"observation": cues, "state": states})["state"]
    np.testing.assert_allclose(Training(toys.Match, model=model, algorithm=SIZES).network(cues, states).state, expected)
