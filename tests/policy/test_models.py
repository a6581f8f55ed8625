"""A user's model of any kind learns, and its outputs are read as it means them."""

import numpy as np
import pytest
import toys
from gymnasium.spaces import Box, MultiDiscrete
from in_process import SMALL_ENGINE, Training
from stored_policies import steps_of

import tfdist
from tfdist.core.quiet import import_tensorflow
from tfdist.core.spaces import Spaces
from tfdist.policy.blueprint import Blueprint

tf = import_tensorflow()
import keras  # noqa: E402

from tfdist.policy.network import Network  # noqa: E402

QUICK = {"batch_steps": 64, "unroll_steps": 8, "minibatch_steps": 64, "epochs": 4, "learning_rate": 0.02, "discount": 0}
NEAR = "zeros"  # a random kernel can start further from the answer than a few updates reach


class Scale(keras.layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape=shape[1:], initializer="ones")

    def call(self, x):
        return x * self.gain


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        dense = keras.layers.Dense(8, "tanh", kernel_regularizer="l2")
        self.body = [dense, keras.layers.BatchNormalization(momentum=0.5), keras.layers.Dropout(0.1), Scale()]
        self.logits, self.value = keras.layers.Dense(2), keras.layers.Dense(1)

    def call(self, state, training=False):  # a common name for the observation
        x = state
        for layer in self.body:
            x = layer(x)
        return {"logits": self.logits(x), "value": self.value(x)}


def functional(observation_space, action_space):
    inputs = keras.Input(observation_space.shape)
    logits = keras.layers.Dense(int(action_space.n), kernel_initializer=NEAR)(inputs)
    return keras.Model(inputs, keras.layers.Softmax()(logits))


class Module(tf.Module):
    def __init__(self):
        self.kernel = tf.Variable(tf.zeros([1, 2]))

    def __call__(self, x):
        if tf.reduce_max(x) > 100:
            x = x / 100
        return x @ self.kernel


def legacy():
    import tf_keras

    return tf_keras.Sequential([tf_keras.layers.Dense(2, "softmax", kernel_initializer=NEAR, input_shape=(1,))])


@pytest.mark.parametrize("make", [Subclassed, functional, Module, legacy])
def test_each_kind_of_model_learns_a_policy_that_workers_reproduce(make):
    model = make if make is functional else make()
    run = Training(toys.Match, model=model, algorithm=QUICK, inference="auto").train(10)
    assert run.mean_return() == 5
    assert make is functional or run.network.model is model
    assert make is Module or run.program.engine == SMALL_ENGINE
    batch = run.batch()
    output = run.network.model(tf.constant(batch.observations[0]))
    probabilities = (
        output if make in (functional, legacy) else tf.nn.softmax(output["logits"] if make is Subclassed else output)
    )
    np.testing.assert_allclose(
        np.exp(batch.log_probs[0]), np.array(probabilities)[range(8), batch.actions[0]], atol=1e-4
    )


@pytest.mark.parametrize("joined", [True, False])
def test_one_softmax_for_each_choice_is_read_as_probabilities(joined):
    inputs = keras.Input((1,))
    heads = [keras.layers.Dense(n, "softmax", bias_initializer="random_normal")(inputs) for n in (3, 2)]
    model = keras.Model(inputs, keras.layers.Concatenate()(heads) if joined else heads)
    env = toys.Cued(Box(0, 9, (1,)), [[9], [9]], MultiDiscrete([3, 2]), [[0, 0]] * 2)
    batch, (chances,) = (
        steps_of(Training(env, model=model, algorithm=QUICK), env, 8),
        tf.concat(model(np.float32([[9]])), -1).numpy(),
    )
    expected = chances[batch.actions[..., 0]] * chances[3 + batch.actions[..., 1]]
    np.testing.assert_allclose(np.exp(batch.log_probs), expected, atol=1e-5)


def test_an_output_that_is_not_read_is_named_if_tfdist_adds_a_part():
    def warnings(*names):
        inputs = keras.Input((1,))
        outputs = {"logits": keras.layers.Dense(2)(inputs), **{name: keras.layers.Dense(1)(inputs) for name in names}}
        return Training(toys.Match, model=keras.Model(inputs, outputs), algorithm=QUICK).warnings

    assert "nothing reads its output 'values', and tfdist adds its own 'value'" in warnings("values")[0]
    assert warnings("value", "extra") == []


class Eager(keras.layers.Layer):
    def call(self, x):
        return tf.constant(np.tile(x.numpy(), 2))

    def compute_output_shape(self, shape):
        return (shape[0], 2)


@pytest.mark.parametrize(
    ("layers", "said"),
    [
        (lambda: [Eager()], "layer .*Eager.* cannot be traced"),
        (lambda: [keras.layers.Dense(3)], r"logits of action should have 2 numbers .* shape \(3,\)"),
        (lambda: [keras.Input((7,)), keras.layers.Dense(2)], "must fit the observation space"),
    ],
)
def test_a_model_that_cannot_be_used_gets_an_error_that_names_the_cause(layers, said):
    with pytest.raises(tfdist.ConfigError, match=said):
        Training(toys.Match, model=keras.Sequential(layers()))


@pytest.mark.parametrize("shape", [(), (3,), (2, 3)], ids=str)
def test_a_squashed_policy_gives_each_observation_its_own_log_std_for_a_box_of_any_shape(shape):
    network = Network(Blueprint(Spaces(Box(-1, 1, (1,)), Box(-1, 1, shape))), head="squashed")
    observations = np.float32([[-1], [0.5], [1]])
    log_std = network(observations).parameters[0]["log_std"]
    np.testing.assert_array_equal(log_std, network.model(observations)["log_std"])


@pytest.mark.parametrize("shape", [(), (6,), (1, 6), (2, 3)], ids=str)
def test_a_log_std_without_a_batch_axis_is_shared_by_all_observations(shape):
    class Shared(tf.Module):
        def __init__(self):
            self.log_std = tf.Variable(tf.fill(shape, -2.0))

        def __call__(self, x):
            return {"mean": tf.tile(x, [1, 6]), "log_std": self.log_std}

    network = Network(Blueprint(Spaces(Box(-1, 1, (1,)), Box(-1, 1, (2, 3))), Shared))
    np.testing.assert_array_equal(network(np.zeros((5, 1))).parameters[0]["log_std"], np.full((5, 6), -2))
