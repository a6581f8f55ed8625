"""A `Chief` inside a program that uses `tf.function`, `tf.data`, `tf.train.Checkpoint` and `tf.summary`."""

import copy
import dataclasses
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
import toys
from in_process import QUICK, code_in
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tfdist
from tfdist.core.experience import as_dict
from tfdist.store import tracked

SIZES = {"batch_steps": 12, "unroll_steps": 4}


@pytest.fixture(scope="module")
def chief():
    with tfdist.Chief(env=toys.Push, model={"hidden": [4], "memory": "gru", "memory_size": 5}, **QUICK) as chief:
        yield chief


@pytest.fixture(scope="module")
def batch(chief):
    next(chief.batches(**SIZES))  # so that the next one starts with a state that is not zero
    return next(chief.batches(**SIZES))


def test_a_function_of_a_batch_is_traced_once(chief, tf):
    step = tf.function(lambda batch: chief.distribution(batch).log_prob(batch.actions), autograph=False)
    for batch in chief.batches(steps=36, **SIZES):
        np.testing.assert_allclose(step(batch), batch.log_probs, atol=1e-4)
    assert step.experimental_get_tracing_count() == 1


def test_a_function_takes_a_whole_episode(chief, tf):
    (episode,) = chief.episodes(1)
    step = tf.function(lambda steps: chief.distribution(steps).log_prob(steps.actions), autograph=False)
    np.testing.assert_allclose(step(episode), episode.log_probs, atol=1e-4)


def test_each_array_in_the_nest_starts_with_the_same_axes(batch, tf):
    assert {leaf.shape[:2] for leaf in tf.nest.flatten(batch)} == {(4, 3)}


def test_a_batch_comes_back_whole_from_any_structure(batch, tf):
    signature = [tf.nest.map_structure(tf.type_spec_from_value, batch)]
    copies = [
        tf.nest.map_structure(tf.constant, batch),
        tf.function(dataclasses.replace, input_signature=signature, autograph=False)(batch),
        tf.data.Dataset.from_tensors(batch).get_single_element(),
        tf.data.Dataset.from_tensor_slices(batch).batch(4).get_single_element(),
        pickle.loads(pickle.dumps(copy.deepcopy(tf.nest.map_structure(np.array, batch)))),
    ]
    for one in copies:
        np.testing.assert_equal(
            tf.nest.map_structure(np.array, as_dict(one)), tf.nest.map_structure(np.array, as_dict(batch))
        )


def test_columns_keep_their_own_first_state(batch, tf):
    part = tf.nest.map_structure(lambda array: array[:, 1:], batch)
    np.testing.assert_equal([part.initial_state, part.env_indices], [batch.initial_state[1:], batch.env_indices[1:]])


def test_single_steps_keep_their_envs(batch, tf):
    steps = tf.data.Dataset.from_tensor_slices(batch).unbatch().batch(12).get_single_element()
    again = tf.nest.map_structure(np.array, dataclasses.replace(steps))
    assert again.env_indices.tolist() == batch.env_indices.tolist() * 4


def test_a_dataset_can_take_the_batches_in_its_own_thread(chief, batch, tf):
    specs = tf.nest.map_structure(tf.type_spec_from_value, batch)
    before = chief.steps
    for _ in tf.data.Dataset.from_generator(lambda: chief.batches(steps=120, **SIZES), output_signature=specs).prefetch(
        2
    ):
        chief.publish()
    assert chief.steps == before + 120


def test_the_number_of_fields_cannot_pass_for_the_number_of_steps(batch):
    with pytest.raises(TypeError, match=r"rewards\.size"):
        len(batch)


def test_autograph_converts_none_of_tfdists_code(chief, batch, tf, monkeypatch):
    from tensorflow.python.autograph.impl import api

    converted = []
    convert = api._convert_actual
    monkeypatch.setattr(api, "_convert_actual", lambda code, context: converted.append(code) or convert(code, context))

    def step(batch):
        ends = {"terminated": batch.terminated, "truncated": batch.truncated, "discount": 0.9}
        values = chief.values(batch)
        distribution = chief.distribution(batch)
        chief.variables_of(*chief.policies)
        chief.model(batch.observations[0], state=batch.initial_state)
        tfdist.returns.discounted(batch.rewards, **ends)
        tfdist.returns.gae(batch.rewards, values, values, **ends)
        tfdist.returns.vtrace(batch.rewards, values, values, distribution.log_prob(batch.actions), **ends)
        return distribution.entropy()

    tf.function(step).get_concrete_function(batch)
    assert [code.__name__ for code in converted] == ["step"]


@pytest.mark.parametrize("method", ["publish", "batches", "log", "set_env"])
def test_a_call_that_a_graph_would_not_repeat_is_refused(chief, tf, method):
    with pytest.raises(tfdist.ConfigError, match=f"chief.{method} is Python"):
        tf.function(getattr(chief, method), autograph=False)()


def run_the_docs_loop(steps):
    code = code_in("docs/tensorflow.md", "CheckpointManager(").replace("200_000", str(steps))
    code = code.replace("workers=4", "workers=0, inference='tensorflow'").replace("4096", "256")
    Path(f"loop_{steps}.py").write_text(code)  # AutoGraph reads the source from a file
    return runpy.run_path(f"loop_{steps}.py")


@pytest.fixture(scope="module")
def starts(tmp_path_factory, tf):
    """The docs' loop has trained, and has then been started again for one batch."""
    folder = tmp_path_factory.mktemp("own_checkpoints")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        first = run_the_docs_loop(768)
        first["policy"] = first["chief"].policy
        return folder, first, run_the_docs_loop(1024)


def test_the_docs_loop_is_traced_once(starts):
    assert starts[1]["train_step"].experimental_get_tracing_count() == 1


def test_after_a_restart_the_workers_act_as_before(starts):
    _, first, second = starts
    batch = second["batch"]
    rows = (array.reshape(256, -1) for array in (batch.observations, batch.actions))
    np.testing.assert_allclose(first["policy"].log_prob(*rows), batch.log_probs.ravel(), atol=1e-4)


def test_after_a_restart_the_optimizer_goes_on(starts):
    assert int(starts[2]["optimizer"].iterations) == int(starts[1]["optimizer"].iterations) * 4 // 3


def test_the_users_summaries_are_written(starts):
    assert len(EventAccumulator(str(starts[0] / "logs"), {"tensors": 0}).Reload().Tensors("loss")) == 8


def test_the_module_holds_each_variable_that_workers_get(starts):
    chief = starts[1]["chief"]
    np.testing.assert_equal([v.numpy() for v in chief.module.variables], list(chief.policy._snapshot.weights))
    assert list(map(id, chief.module.trainable_variables)) == list(map(id, chief.trainable_variables))


def users_checkpoint(tf):
    import keras

    holder = tf.Module()
    holder.critic = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    return tf.train.Checkpoint(
        optimizer=keras.optimizers.Adam(),
        holder=holder,
        counts={"a/b.c": tf.Variable(0)},
        noise=tf.random.Generator.from_seed(1),
        rows=iter(tf.data.Dataset.range(9)),
    )


def draw(checkpoint):
    parts = [*checkpoint.optimizer.variables, *checkpoint.holder.critic.weights, checkpoint.counts["a/b.c"]]
    return [part.numpy() for part in (*parts, checkpoint.noise.normal([]), next(checkpoint.rows))]


def test_a_tracked_checkpoint_is_restored_whole(tmp_path, tf):
    settings = {"env": toys.Match, "model": {"hidden": []}, "directory": tmp_path, **QUICK}
    first = users_checkpoint(tf)
    with tfdist.Chief(track=first, **settings) as chief:
        first.policy = chief.module
        first.optimizer.apply([tf.ones(v.shape) for v in chief.trainable_variables], chief.trainable_variables)
        first.counts["a/b.c"].assign(7)
        draw(first)
        chief.publish()
    second = users_checkpoint(tf)
    with tfdist.Chief(track=second, **settings):
        np.testing.assert_equal(draw(second), draw(first))


def test_a_tracked_module_keeps_its_keras_layers(tf):
    first, second = (users_checkpoint(tf).holder for _ in range(2))
    tracked.restore({"module": second}, tracked.capture({"module": first}), [])
    np.testing.assert_equal(second.critic.get_weights(), first.critic.get_weights())


def test_a_stored_part_that_is_missing_is_named(tf):
    state = tracked.capture({"mine": tf.train.Checkpoint(step=tf.Variable(1))})
    with pytest.raises(tfdist.ConfigError, match="holds step, but this one does not"):
        tracked.restore({"mine": tf.train.Checkpoint()}, state, [])
