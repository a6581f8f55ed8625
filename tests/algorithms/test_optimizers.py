"""`algorithm.optimizer` and `algorithm.target_kl`."""

import cloudpickle
import numpy as np
import pytest
import toys
from in_process import Training, keras_settings
from stored_policies import steps_of
from updates import copy_state, learn

import tfdist
from tfdist.config.loading import load_config
from tfdist.config.writing import plain
from tfdist.store.settings import StoredSettings, load_run_config

SIZES = {"batch_steps": 32, "unroll_steps": 8, "discount": 0.5, "normalize_observations": False}
REPLAY = {**SIZES, "learning_starts": 0, "minibatch_steps": 16, "samples_per_insert": 1, "replay_steps": 500}
ALGORITHMS = {"ppo": {**SIZES, "epochs": 2}, "impala": SIZES, "a2c": SIZES, "dqn": REPLAY, "sac": REPLAY}
COSINE = {"name": "CosineDecay", "kwargs": {"initial_learning_rate": 0.05, "decay_steps": 8}}


@pytest.fixture
def keras(tf):
    import keras

    return keras


def start(name, xla=False, hidden=(), **settings):
    hidden = [4] if name == "sac" else hidden  # with no layers, its critics would get the wide default ones
    env = toys.Match if name == "dqn" else toys.Push
    return Training(env, algorithm={"name": name, **ALGORITHMS[name], **settings}, model={"hidden": hidden}, xla=xla)


def cosine(keras):
    return keras.optimizers.schedules.CosineDecay(**COSINE["kwargs"])


@pytest.mark.parametrize(
    ("kind", "kwargs", "xla"),
    [
        ("SGD", {"momentum": 0.9}, False),
        pytest.param("RMSprop", {}, False, marks=pytest.mark.slow),
        ("AdamW", {"weight_decay": 0.3}, True),
    ],
)
def test_each_update_equals_the_step_of_that_keras_optimizer_taken_by_hand(tf, keras, kind, kwargs, xla):
    ours, by_hand = (getattr(keras.optimizers, kind)(cosine(keras), **kwargs) for _ in range(2))
    unscaled = dict.fromkeys(("normalize_rewards", "normalize_advantages"), False)
    run = start("ppo", xla, hidden=[4], optimizer=ours, epochs=1, max_gradient_norm=0, **unscaled)
    network = run.network
    copies = [tf.Variable(variable.numpy()) for variable in network.trainable_variables]
    for update in range(3):
        batch = run.batch()
        values, next_values = (network(x).value for x in (batch.observations, batch.next_observations))
        ends = {"terminated": batch.terminated, "truncated": batch.truncated}
        advantages = tfdist.returns.gae(batch.rewards, values, next_values, discount=0.5, **ends)
        with tf.GradientTape() as tape:
            now = {"clip": 0.2, "entropy_weight": 0.0}
            loss, _ = run.algorithm.loss(batch, values, values + advantages, advantages, now)
        by_hand.apply(tape.gradient(loss, network.trainable_variables), copies)
        rate = run.update(batch)["learning_rate"]
        assert rate == pytest.approx(0.025 * (1 + np.cos(np.pi * update / 8)))
        for variable, copy in zip(network.trainable_variables, copies, strict=True):
            np.testing.assert_allclose(variable.numpy(), copy.numpy(), atol=2e-5)
    assert int(ours.iterations) == 3


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("ppo", "sgd"),
        pytest.param("impala", "rmsprop", marks=pytest.mark.slow),
        ("a2c", "adamw"),
        pytest.param("dqn", "lion", marks=pytest.mark.slow),
        ("sac", "adamw"),
    ],
)
def test_the_update_after_a_restore_equals_the_update_without_one(name, kind):
    kwargs = {"learning_rate": COSINE} | ({"momentum": 0.9} if kind == "sgd" else {})
    run, other = (start(name, optimizer={"name": kind, "kwargs": kwargs}) for _ in range(2))
    copy_state(run.train(2), other)
    batch = run.batch() or steps_of(run, toys.Push, 8, envs=4)
    before = run.snapshot().sha256()
    metrics = learn(run, batch, run.steps)
    assert learn(other, batch, run.steps) == metrics
    assert 0 < metrics["learning_rate"] < 0.045
    assert other.snapshot().sha256() == run.snapshot().sha256() != before
    assert not other.warnings


def test_a_name_follows_the_algorithms_learning_rate(keras):
    named = start("impala", optimizer="SGD", learning_rate=0.25)
    made = start("impala", optimizer=lambda: keras.optimizers.SGD(0.25))
    batch = named.batch()
    assert learn(named, batch) == learn(made, batch)
    assert named.snapshot().sha256() == made.snapshot().sha256()


def test_a_resume_takes_a_new_learning_rate(keras):
    run = start("impala", optimizer=keras.optimizers.SGD(0.5, momentum=0.9)).train(1)
    slower = start("impala", optimizer=keras.optimizers.SGD(0.125, momentum=0.9))
    copy_state(run, slower)
    assert (slower.algorithm.optimizer.learning_rate({}), slower.algorithm.optimizer.steps) == (0.125, 1)


def test_a_resume_warns_of_another_kind_of_optimizer(keras):
    run = start("impala", optimizer=keras.optimizers.SGD(0.5, momentum=0.9)).train(1)
    other = start("impala", optimizer="adagrad")  # its variables have the same shapes
    copy_state(run, other)
    assert "state of SGD, so Adagrad starts afresh" in other.warnings[0]
    assert other.algorithm.optimizer.steps == 0


def test_after_a_warm_start_a_users_optimizer_trains_only_sacs_critics(keras):
    optimizer = keras.optimizers.AdamW(cosine(keras), weight_decay=0.5)
    run = start("sac", optimizer=optimizer)
    run.algorithm.warm_start({})
    policy, critic = run.snapshot().weights, run.algorithm.critics[0].get_weights()
    run.train(1)
    for old, new in zip(policy, run.snapshot().weights, strict=True):
        np.testing.assert_allclose(new, old, atol=1e-6)
    assert np.abs(critic[0] - run.algorithm.critics[0].get_weights()[0]).max() > 0.01
    assert int(optimizer.iterations) == 2


def test_a_step_that_overflows_under_mixed_float16_is_not_counted():
    with keras_settings("mixed_float16"):
        import keras

        run = start("dqn", xla=True, hidden=[4], optimizer=keras.optimizers.RMSprop(cosine(keras)))
        run.algorithm.optimizer.loss_scale.value.assign(2.0**24)
        before = run.snapshot().weights[0]
        counts = [run.update(run.batch())["gradient_steps"] for _ in range(8)]
    assert (counts[0], counts[-1]) == (0, 2)
    assert np.abs(run.snapshot().weights[0] - before).max() > 0.01


def test_the_tighter_of_two_clips_applies_with_a_warning(keras):
    for max_norm, own, warnings in ((0.01, 0.1, 1), (0.1, 0.01, 1), (0, 0.01, 0)):
        run = start("impala", optimizer=keras.optimizers.SGD(1.0, global_clipnorm=own), max_gradient_norm=max_norm)
        before = run.snapshot().weights
        steps = [np.ravel(new - old) for old, new in zip(before, run.train(1).snapshot().weights, strict=True)]
        assert np.linalg.norm(np.concatenate(steps)) == pytest.approx(0.01, rel=1e-3)
        assert sum("clipped twice" in warning for warning in run.warnings) == warnings


@pytest.mark.parametrize("amsgrad", [False, True])
def test_adam_with_rescaled_moments_steps_as_if_its_earlier_gradients_had_been_scaled(amsgrad, tf, keras):
    from tfdist.algorithms.optimizer import Optimizer

    def last_step(earlier_factor, moment_factor):
        weights = keras.Variable(np.zeros(5, np.float32))
        optimizer = Optimizer(keras.optimizers.Adam(0.1, epsilon=1e-12, amsgrad=amsgrad), [weights], 0, print)
        *earlier, last = tf.constant(np.random.default_rng(0).normal(size=(6, 5)), tf.float32)
        for gradient in earlier:
            optimizer.apply([earlier_factor * gradient], None)
        optimizer.rescale_moments(moment_factor)
        before = weights.numpy()
        optimizer.apply([last], None)
        return weights.numpy() - before

    np.testing.assert_allclose(last_step(50, 1 / 50), last_step(1, 1), atol=1e-5)


def test_a_bad_optimizer_is_refused_with_its_cause(keras):
    class Branching(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.1 if step < 5 else 0.01

    optimizers = keras.optimizers
    for optimizer, said in [
        ("adamww", "did you mean 'adamw'"),
        (3, "expected a name such as adamw"),
        ({"name": "sgd", "momentum": 0.9}, "put momentum under kwargs"),
        ({"name": "sgd", "kwargs": {"momentom": 0.9}}, "cannot make sgd.*momentom"),
        ({"name": "sgd", "kwargs": {"learning_rate": {"start": 1, "end": 0}}}, "a Keras schedule such as"),
        ({"name": "sgd", "kwargs": {"learning_rate": {"name": "cosine_decai"}}}, "did you mean 'cosinedecay'"),
        ("no_such_module:make", "cannot make no_such_module:make"),
        (lambda: "adam", "expected a Keras 3 optimizer"),
        (cosine(keras), "this is a schedule"),
        (optimizers.LossScaleOptimizer(optimizers.SGD()), "inner_optimizer"),
        (optimizers.SGD(use_ema=True), "ema_overwrite_frequency"),
        (optimizers.SGD(Branching()), "SGD cannot take a step"),
    ]:
        with pytest.raises(tfdist.ConfigError, match=f"algorithm.optimizer: .*{said}"):
            start("impala", optimizer=optimizer).train(1)


def test_an_optimizer_with_its_own_rate_refuses_a_second(keras):
    for optimizer in (keras.optimizers.SGD(), lambda: None, {"name": "sgd", "kwargs": {"learning_rate": 1}}, "my:make"):
        config = tfdist.Config(env="CartPole-v1", algorithm={"optimizer": optimizer})
        assert plain(load_config(config, ["algorithm.epochs=2"]))["algorithm"]["learning_rate"] is None
        with pytest.raises(tfdist.ConfigError, match="keeps its own learning rate"):
            load_config(config, ["algorithm.learning_rate=0.1"])


def test_an_override_adds_kwargs_to_a_name():
    config = load_config({"env": "x", "algorithm": {"optimizer": "sgd"}}, ["algorithm.optimizer.kwargs.momentum=0.9"])
    assert plain(config)["algorithm"]["optimizer"] == {"name": "sgd", "kwargs": {"momentum": 0.9}}


def test_a_pickled_config_keeps_a_customised_optimizer(keras):
    class Halving(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.5 ** keras.ops.cast(step + 1, "float32")

    optimizer = keras.optimizers.SGD(Halving(), weight_decay=1.0)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    config = tfdist.Config(env="CartPole-v1", algorithm={"optimizer": optimizer})
    copy = cloudpickle.loads(cloudpickle.dumps(config)).algorithm.optimizer
    variables = [keras.Variable(1.0, name=name) for name in ("kernel", "bias")]
    copy.apply([keras.ops.zeros(())] * 2, variables)
    assert [float(variable.numpy()) for variable in variables] == [0.5, 1.0]
    assert config.algorithm.optimizer is optimizer


def stored(directory, **algorithm):
    StoredSettings.of(tfdist.Config(env="CartPole-v1", algorithm=algorithm), []).write(directory)
    (directory / "run.json").write_text("{}")
    return directory


def test_a_resume_names_each_object_that_must_be_passed_again(keras, tmp_path):
    objects = {"optimizer": keras.optimizers.SGD(), "extra_loss": lambda batch, outputs: 0.0}
    run = stored(tmp_path, **objects)
    with pytest.raises(tfdist.ConfigError, match=r"algorithm.optimizer \(.*SGD\), algorithm.extra_loss") as error:
        load_run_config(run)
    assert "algorithm={'optimizer': ..., 'extra_loss': ...}" in str(error.value)
    assert load_run_config(run, keywords={"algorithm": objects}).algorithm.optimizer is objects["optimizer"]


def test_on_a_resume_a_new_optimizer_replaces_the_stored_one(keras, tmp_path):
    run = stored(tmp_path, optimizer={"name": "sgd", "kwargs": {"momentum": 0.9}}, learning_rate=0.5)

    def resumed(*words, **algorithm):
        settings = plain(load_run_config(run, words, {"algorithm": algorithm}))["algorithm"]
        return settings["optimizer"], settings["learning_rate"]

    assert resumed("algorithm.optimizer.name=adam") == ({"name": "adam", "kwargs": {}}, 0.5)
    assert resumed("algorithm.optimizer.kwargs.nesterov=true")[0]["kwargs"] == {"momentum": 0.9, "nesterov": True}
    assert resumed(optimizer=keras.optimizers.Adam())[1] is None


def test_target_kl_stops_an_update_before_the_first_step_that_is_over_the_limit():
    settings = {"optimizer": "sgd", "learning_rate": 0.05, "hidden": [4]}
    stopped = start("ppo", xla=True, epochs=50, target_kl=0.002, **settings)
    batch = stopped.batch()
    taken = int(learn(stopped, batch)["gradient_steps"])
    assert 2 < taken < 50

    def kl_after(epochs):
        run = start("ppo", epochs=epochs, **settings)
        assert learn(run, batch)["gradient_steps"] == epochs
        log_ratios = run.network.distribution(run.network.unroll(batch)).log_prob(batch.actions) - batch.log_probs
        return np.mean(np.expm1(log_ratios) - log_ratios), run.snapshot().weights

    (before, _), (after, weights) = kl_after(taken - 1), kl_after(taken)
    assert before <= 0.003 < after
    for found, expected in zip(stopped.snapshot().weights, weights, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    assert learn(stopped, batch)["gradient_steps"] == 1, "a stale batch still gets one step"
