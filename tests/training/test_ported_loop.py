"""A loop that was written without tfdist keeps its habits under a `Chief`."""

import numpy as np
import pytest
import toys
from in_process import QUICK
from processes import rows

import tfdist

SIZES = {"batch_steps": 8, "unroll_steps": 8}
SETTINGS = {**QUICK, "xla": None}


def linear(outputs):
    import keras

    return keras.Sequential([keras.Input((1,)), keras.layers.Dense(outputs, kernel_initializer="zeros")])


def log_of(directory):
    return (directory / "logs/chief.log").read_text()


@pytest.fixture(scope="module")
def chief(tf):
    with tfdist.Chief(env=toys.Match, model=linear(2), **SETTINGS) as chief:
        yield chief


@pytest.mark.parametrize("steps_left", [0, -5])
def test_a_loop_with_no_steps_left_gets_no_batch(chief, steps_left):
    assert list(chief.batches(steps=steps_left)) == []


def test_a_count_may_be_a_tensor_or_a_variable(chief, tf):
    assert len(list(chief.batches(steps=20 - tf.Variable(4, dtype=tf.int64), **SIZES))) == 2
    assert len(chief.episodes(tf.Variable(3))) == 3


@pytest.mark.parametrize("steps", [True, 1.5, "8", [8], [[1], [2, 3]], float("nan"), float("-inf")])
def test_steps_that_are_no_whole_number_are_refused(chief, steps):
    with pytest.raises(tfdist.ConfigError, match="steps: expected a whole number"):
        chief.batches(steps=steps)


def test_the_metric_that_is_no_number_is_named(chief, tf):
    with pytest.raises(tfdist.ConfigError, match="but 'errors' is"):
        chief.publish({"loss": tf.ones([]), "errors": tf.ones([3])})


def test_a_metric_may_have_axes_of_length_one(tmp_path, tf):
    with tfdist.Chief(env=toys.Match, model=linear(2), directory=tmp_path, **SETTINGS) as chief:
        chief.episodes(1)
        chief.publish({"loss": tf.fill([1, 1], 3.0)})
    assert rows(tmp_path / "metrics.jsonl")[0]["loss"] == 3


def test_weights_that_are_loaded_before_the_first_batch_play_it(tmp_path, tf):
    trained, model = linear(2), linear(2)
    trained.layers[0].bias.assign([0, 50])
    path = tf.train.Checkpoint(model=trained).save(tmp_path / "mine")
    with tfdist.Chief(env=toys.Match, model=model, **SETTINGS) as chief:
        tf.train.Checkpoint(model=model).restore(path)
        np.testing.assert_allclose(next(chief.batches(**SIZES)).log_probs, 0, atol=1e-6)


def test_a_checkpoint_that_was_restored_into_an_unbuilt_model_arrives_whole(tmp_path, tf):
    import keras

    class Torso(keras.Layer):
        def __init__(self):
            super().__init__()
            self.hidden = keras.layers.Dense(3)

        def call(self, observations):
            return self.hidden(observations)

    class Actor(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.torso = Torso()
            self.head = keras.layers.Dense(2)

        def call(self, observations):
            return self.head(self.torso(observations))

    observations = np.float32([[1], [5]])
    trained, model = Actor(), Actor()
    expected = trained(observations)
    tf.train.Checkpoint(model=model).restore(tf.train.Checkpoint(model=trained).save(tmp_path / "mine"))
    tfdist.Chief(env=toys.Match, model=model, **SETTINGS).close()
    np.testing.assert_equal(model.get_weights(), trained.get_weights())
    model.save(tmp_path / "mine.keras")
    for one in (model, keras.saving.load_model(tmp_path / "mine.keras", {"Actor": Actor})):
        np.testing.assert_allclose(one(observations), expected, atol=1e-6)


@pytest.mark.parametrize("publishes", [False, True])
def test_a_loop_that_never_publishes_is_told_once(tmp_path, tf, publishes):
    model = linear(2)
    with tfdist.Chief(env=toys.Match, model=model, directory=tmp_path, **SETTINGS) as chief:
        for number, _ in enumerate(chief.batches(steps=200, **SIZES)):
            model.layers[0].bias.assign_add([0, 0.1])
            if publishes and number % 4 == 3:
                chief.publish()
    assert log_of(tmp_path).count("Call chief.publish()") == (0 if publishes else 1)


@pytest.mark.parametrize("trains_all", [False, True])
def test_a_loop_that_leaves_out_the_added_spread_is_told_once(tmp_path, tf, trains_all):
    with tfdist.Chief(env=toys.Push, model=linear(2), directory=tmp_path, **SETTINGS) as chief:
        for _ in chief.batches(steps=200, **SIZES):
            for variable in (chief if trains_all else chief.model).trainable_variables:
                variable.assign(variable - 0.01)
            chief.publish()
    assert log_of(tmp_path).count("not in the model's") == (0 if trains_all else 1)


@pytest.mark.parametrize("in_a_checkpoint", [False, True])
def test_each_optimizer_resumes_for_the_variables_that_it_trained(tmp_path, tf, in_a_checkpoint):
    import keras

    def update_once(directory):
        actor, critic, scale = linear(2), linear(2), keras.Variable(1.0)
        trained = {
            "of_actor": actor.trainable_variables,
            "of_critic": critic.trainable_variables,
            "of_both": [scale, *critic.trainable_variables, *actor.trainable_variables],
        }
        optimizers = {name: keras.optimizers.SGD(1.0, momentum=0.5) for name in trained}
        parts = {**optimizers, "critic": critic, "scale": scale}
        track = tf.train.Checkpoint(**parts) if in_a_checkpoint else parts
        with tfdist.Chief(env=toys.Push, model=actor, track=track, directory=directory, **SETTINGS) as chief:
            for size, (name, variables) in enumerate(trained.items(), 1):
                optimizers[name].apply([tf.fill(variable.shape, float(size)) for variable in variables], variables)
            chief.publish()
        return [model.layers[0].bias.numpy()[0] for model in (actor, critic)]

    assert update_once(tmp_path) == [-4, -5]
    assert update_once(tmp_path) == [-4 * 2.5, -5 * 2.5]


@pytest.mark.parametrize("activation", [None, "softmax"])
def test_a_model_may_return_its_actor_and_its_critic_as_a_pair(tf, activation):
    import keras

    observation = keras.Input((1,))
    actor = keras.layers.Dense(2, activation, bias_initializer=keras.initializers.Constant([0, 2]))
    model = keras.Model(observation, [actor(observation), keras.layers.Dense(1)(observation)])
    with tfdist.Chief(env=toys.Match, model=model, **SETTINGS) as chief:
        batch = next(chief.batches(**SIZES))
        first, values = model(batch.observations[:, 0])
        np.testing.assert_allclose(chief.values(batch), values, atol=1e-6)
        chances = tf.gather(first if activation else tf.nn.softmax(first), batch.actions[:, 0], batch_dims=1)
        np.testing.assert_allclose(np.exp(batch.log_probs[:, 0]), chances, atol=1e-5)


def test_a_pair_is_refused_for_box_actions_since_its_second_may_be_a_spread(tf):
    import keras

    observation = keras.Input((1,))
    model = keras.Model(observation, [keras.layers.Dense(width)(observation) for width in (2, 1)])
    with pytest.raises(tfdist.ConfigError, match="or a dict such as"):
        tfdist.Chief(env=toys.Push, model=model, **SETTINGS)
