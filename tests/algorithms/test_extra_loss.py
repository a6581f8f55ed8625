"""`algorithm.extra_loss`."""

import numpy as np
import pytest
import toys
from gymnasium.spaces import Box, Dict, Discrete
from in_process import Training
from stored_policies import steps_of
from updates import copy_state, learn

import tfdist
from tfdist.core.experience import flatten
from tfdist.policy.engines import TensorFlowEngine

SIZES = {"batch_steps": 32, "unroll_steps": 8, "discount": 0.5, "learning_rate": 0.05}
REPLAY = {**SIZES, "learning_starts": 0, "minibatch_steps": 16, "samples_per_insert": 4, "replay_steps": 500}
ALGORITHMS = {"ppo": {**SIZES, "minibatch_steps": 16}, "impala": SIZES, "a2c": SIZES, "dqn": REPLAY, "sac": REPLAY}


def model_with_a_head(main, width, inputs=1, recurrent=False):
    """Nothing but an extra loss can train `guess`."""
    import keras

    observation, state = keras.Input((inputs,)), keras.Input((3,), name="state")
    outputs = {main: keras.layers.Dense(width)(observation), "guess": keras.layers.Dense(1, name="head")(observation)}
    if not recurrent:
        return keras.Model(observation, outputs)
    outputs["state"] = keras.layers.Dense(3, "tanh")(keras.layers.Concatenate()([observation, state]))
    return keras.Model([observation, state], outputs)


def start(name, extra_loss, env=toys.Match, **settings):
    settings.setdefault("model", {"hidden": []})
    return Training(env, algorithm={"name": name, **ALGORITHMS[name], "extra_loss": extra_loss}, **settings)


@pytest.mark.parametrize(
    ("name", "recurrent"),
    [
        *((name, name == "ppo") for name in ALGORITHMS),
        pytest.param("ppo", False, marks=pytest.mark.slow),
        pytest.param("a2c", True, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_an_extra_loss_trains_an_extra_head(tf, name, recurrent):
    def extra_loss(batch, outputs):
        leading = batch.rewards.shape
        assert leading.rank == 2
        assert all(leading.is_compatible_with(output.shape[:2]) for output in tf.nest.flatten(outputs))
        assert ("value" in outputs, "state" in outputs) == (name not in ("dqn", "sac"), recurrent)
        return {"guess": tf.reduce_mean(tf.square(outputs["guess"] - (2 * batch.observations - 1)))}

    model = model_with_a_head({"dqn": "q_values", "sac": "mean"}.get(name, "logits"), 2, recurrent=recurrent)
    run = start(name, extra_loss, toys.Push if name == "sac" else toys.Match, model=model, xla=name == "dqn")
    assert not run.warnings
    losses = [run.update(run.batch())["loss/guess"] for _ in range(100 if name in ("impala", "a2c") else 20)]
    assert losses[-1] < 0.01 < losses[0]
    np.testing.assert_allclose([weight.item() for weight in model.get_layer("head").get_weights()], [2, -1], atol=0.1)


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_each_row_of_the_minibatch_is_a_step_that_was_sampled_with_the_envs_own_reward(tf, name):
    seen = []

    def rows(arrays):
        *steps, env_indices = arrays
        steps.append(np.broadcast_to(env_indices, steps[0].shape[:2]))
        return set(map(tuple, np.hstack([np.reshape(a, (steps[-1].size, -1)).astype(float) for a in steps])))

    def extra_loss(batch, outputs):
        assert [key for key, value in vars(batch).items() if value is None and "state" not in key] == []
        tf.numpy_function(lambda *arrays: seen.extend(rows(arrays)), flatten(batch), [])
        return 0.0

    run = start(name, extra_loss, toys.Recall)
    batch = run.batch()
    batch.policy_versions[:] = np.arange(8)[:, None]
    batch.truncated[2, 0] = True
    assert run.update(batch)["loss/extra"] == 0
    assert len(set(seen)) > 24
    assert set(seen) <= rows(flatten(batch))
    assert "loss/extra does not depend on the model" in run.warnings[0]


def test_the_parameters_of_a_nested_action_are_nested_alike(tf):
    shapes = {}

    def extra_loss(batch, outputs):
        shapes.update(tf.nest.map_structure(lambda output: output.shape[2:].as_list(), outputs))
        return tf.reduce_mean(outputs["value"])

    actions = Dict(gear=Discrete(3), push=Box(-1, 1, (2,)))
    env = toys.Cued(Box(-1, 1, (1,)), [[0], [1]], actions, [{"gear": 0, "push": np.zeros(2, np.float32)}] * 2)
    start("impala", extra_loss, env)
    assert shapes == {"logits": {"gear": [3]}, "mean": {"push": [2]}, "log_std": {"push": [2]}, "value": []}


def test_a_replay_that_was_saved_without_an_extra_loss_resumes_with_one(tf):
    run = start("dqn", None).train(1)
    other = start("dqn", lambda batch, _: tf.reduce_min(batch.policy_versions))
    copy_state(run, other)
    assert learn(other, run.batch(), run.steps)["loss/extra"] == -1


def test_a_bad_loss_is_refused_before_any_training(tf):
    outside = tf.Variable(1.0, name="outside")
    for name, extra_loss, said in [
        ("ppo", lambda _, outputs: {"v": outputs["value"]}, r"loss/v must be one number, but has shape \(1, 16\)"),
        ("dqn", lambda *_: None, "must return a number or a dict of numbers, but loss/extra is None"),
        ("impala", lambda _, outputs: outputs["guess"], r"(?s:.*)'logits': '\(8, 4, 2\)'(?s:.*)KeyError"),
        ("impala", lambda batch: 0.0, r"It takes \(batch, outputs\)"),
        ("impala", "toys:nothing", "cannot import toys:nothing"),
        ("impala", "mse", "expected module:callable"),
        ("a2c", lambda *_: outside * 1, "uses outside.*a2c computes the loss on workers"),
        ("a2c", lambda *_: tf.numpy_function(lambda: np.float32(0), [], tf.float32), "calls back into Python, but a2c"),
    ]:
        with pytest.raises(tfdist.ConfigError, match=f"algorithm.extra_loss: .*{said}"):
            start(name, extra_loss)


def test_a_trainable_variable_outside_the_model_is_refused(tf):
    outside = tf.Variable(1.0, name="outside")
    with pytest.raises(tfdist.ConfigError, match="neither trained nor saved: outside"):
        start("impala", lambda _, outputs: outside * tf.reduce_mean(outputs["value"]))


@pytest.mark.parametrize("frozen", [False, True], ids=["stop_gradient", "trainable=False"])
def test_a_fixed_second_model_may_be_used(tf, frozen):
    teacher = model_with_a_head("logits", 2)
    teacher.trainable = not frozen

    def imitate(batch, outputs):
        wanted = teacher(tf.reshape(batch.observations, [-1, 1]))["logits"]
        wanted = wanted if frozen else tf.stop_gradient(wanted)
        return tf.reduce_mean(tf.square(tf.reshape(outputs["logits"], [-1, 2]) - wanted))

    run = start("impala", imitate)
    assert run.update(run.batch())["loss/extra"] > 0
    assert not run.warnings


@pytest.mark.parametrize("name", ["ppo", "impala", "dqn"])
def test_a_term_that_is_nan_is_named_even_if_its_gradient_is_finite(name):
    with pytest.raises(tfdist.TfdistError, match="extra_loss: loss/bad is NaN"):
        start(name, lambda *_: {"good": 1.0, "bad": np.nan}).train(1)


def test_the_chief_names_a_nan_term_from_a_workers_finite_report(tf):
    from tfdist.policy.tracing import trace_function

    run = start("a2c", lambda _, outputs: {"good": 1.0, "bad": tf.sqrt(-1 - tf.reduce_mean(outputs["value"] ** 2))})
    worker = TensorFlowEngine(trace_function(run.algorithm.on_workers, run.network, 8, 4).graph)
    worker.load(run.snapshot().weights)
    report = worker.run([*flatten(steps_of(run, toys.Match, 8, envs=4)), np.float32([0, 1, 8, 1])])
    assert all(np.isfinite(array).all() for array in report)
    with pytest.raises(tfdist.TfdistError, match="extra_loss: loss/bad is NaN"):
        run.algorithm.apply(report, 32, 0)
