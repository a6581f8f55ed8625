"""Any Keras optimizer starts from the weights that a run has loaded, and `MultiOptimizer` works as the others do."""

import cloudpickle
import numpy as np
import pytest
import toys
from in_process import QUICK, Training
from updates import copy_state, learn

import tfdist
from tfdist.core.quiet import import_tensorflow

tf = import_tensorflow()
import keras  # noqa: E402
from keras import optimizers  # noqa: E402

pytestmark = pytest.mark.skipif(not hasattr(optimizers, "MultiOptimizer"), reason="this Keras is too old")

SIZES = {"batch_steps": 32, "unroll_steps": 8, "discount": 0.5}
REPLAY = {**SIZES, "learning_starts": 0, "minibatch_steps": 16, "samples_per_insert": 1, "replay_steps": 500}
RATE = 1e-3


def start(name, optimizer, seed=0, model=None, **more):
    settings = {"name": name, **(REPLAY if name == "sac" else SIZES), "optimizer": optimizer}
    return Training(toys.Push, algorithm=settings, model=model or {"hidden": [4]}, seed=seed, **more)


def trained_variables(run):
    critics = run.algorithm.tracked().get("critics")
    return [*run.network.trainable_variables, *(critics.variables if critics else [])]


def values(run):
    return [np.array(variable.numpy()) for variable in trained_variables(run)]


def moves(run, updates=1):
    """The largest change in each variable."""
    before = values(run)
    run.train(updates)
    return np.array([np.abs(new - old).max() for old, new in zip(before, values(run), strict=True)])


def two_rates(fast="action"):
    return optimizers.MultiOptimizer(
        optimizers.OptimizerMap(optimizers.SGD(0.0), {f".*{fast}.*": optimizers.Adam(0.01)})
    )


def make(kind):
    if kind == "EMA":
        return optimizers.SGD(RATE, use_ema=True, ema_overwrite_frequency=1)
    if kind == "MultiOptimizer":
        return optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.ScheduleFreeAdamW(RATE)))
    return getattr(optimizers, kind)(RATE)


RARER = ("Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Lamb", "Lion", "Muon", "Nadam", "RMSprop")
KINDS = ["ScheduleFreeAdamW", "Ftrl", "MultiOptimizer", *(pytest.param(k, marks=pytest.mark.slow) for k in RARER)]


@pytest.fixture(scope="module")
def earlier_run(tmp_path_factory):
    settings = {"algorithm": {"name": "impala", **SIZES}, "model": {"hidden": [4]}, "evaluation": False, **QUICK}
    return tfdist.train(env=toys.Push, steps=32, seed=1, directory=tmp_path_factory.mktemp("earlier"), **settings)


@pytest.mark.parametrize("kind", [*KINDS, pytest.param("EMA", marks=pytest.mark.slow)])
def test_the_first_step_after_a_warm_start_stays_near_the_loaded_weights(kind, earlier_run):
    run = start("impala", make(kind), warm_start=earlier_run.directory)
    assert 0 < moves(run).max() < 10 * RATE


def test_ftrl_at_a_constant_rate_steps_as_it_does_in_keras_from_zero_weights():
    from tfdist.algorithms.optimizer import Optimizer

    options = {"l1_regularization_strength": 0.3, "l2_regularization_strength": 0.2, "beta": 0.5}
    ours, theirs = (keras.Variable(np.zeros(20, np.float32)) for _ in range(2))
    wrapped, plain = Optimizer(optimizers.Ftrl(0.1, **options), [ours], 0, print), optimizers.Ftrl(0.1, **options)
    for gradient in tf.constant(np.random.default_rng(0).normal(size=(9, 20)), tf.float32):
        wrapped.apply([gradient], None)
        plain.apply([gradient], [theirs])
    np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-6)


@pytest.mark.slow
def test_a_resume_with_another_optimizer_stays_near_the_stored_weights(tmp_path):
    averaging = optimizers.ScheduleFreeAdamW(RATE, use_ema=True, ema_overwrite_frequency=9)
    with start("sac", averaging, directory=tmp_path).train(2).run as earlier:
        earlier.finish()
    run = start("sac", optimizers.ScheduleFreeAdamW(RATE), seed=1, directory=tmp_path)
    assert run.steps == earlier.steps > 0
    assert 0 < moves(run).max() < 10 * RATE


def test_sac_holds_a_warm_started_policy_still_whatever_state_its_optimizer_keeps():
    run = start("sac", optimizers.ScheduleFreeAdamW(0.1))
    run.algorithm.warm_start({})
    run.train(3)
    run.algorithm.tracked()["warm_up"].left = 0
    run.algorithm.optimizer._optimizer.learning_rate = 1e-6
    assert moves(run)[: len(run.network.trainable_variables)].max() < 1e-4


def test_a_multi_optimizer_gives_each_variable_to_its_own_optimizer():
    run = start("impala", two_rates())
    paths = [getattr(variable, "path", variable.name) for variable in run.network.trainable_variables]
    assert any(path.startswith("log_std") for path in paths), "that one is no Keras variable"
    np.testing.assert_allclose(moves(run), [0.01 * ("action" in path) for path in paths], atol=1e-3)
    assert run.update(run.batch())["learning_rate"] == pytest.approx(0.01)


def test_sac_resumes_exactly_with_a_multi_optimizer_that_has_a_selector():
    def by_selector():
        kernels, others = optimizers.Adam(0.01), optimizers.SGD(0.01, momentum=0.9)
        return optimizers.MultiOptimizer(lambda variable: kernels if "kernel" in variable.path else others)

    run, other = start("sac", by_selector()), start("sac", by_selector())
    assert moves(run).all()
    copy_state(run, other)
    batch = run.batch()
    assert learn(other, batch, run.steps) == learn(run, batch, run.steps)
    np.testing.assert_equal(values(other), values(run))
    assert not other.warnings


def test_a_resume_takes_a_multi_optimizers_new_learning_rates():
    run = start("impala", optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.SGD(0.25))))
    copy_state(start("impala", optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.SGD(0.5)))), run)
    assert run.algorithm.optimizer.learning_rate({}) == 0.25


def test_a_pickled_multi_optimizer_keeps_its_parts_exclusions_from_weight_decay():
    decaying = optimizers.SGD(0.5, weight_decay=1.0)
    decaying.exclude_from_weight_decay(var_names=["bias"])
    optimizer = optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.SGD(), {"kernel|bias": decaying}))
    config = tfdist.Config(env="CartPole-v1", algorithm={"optimizer": optimizer})
    variables = [keras.Variable(1.0, name=name) for name in ("kernel", "bias", "other")]
    cloudpickle.loads(cloudpickle.dumps(config)).algorithm.optimizer.apply([tf.zeros(())] * 3, variables)
    assert [float(variable.numpy()) for variable in variables] == [0.5, 1.0, 1.0]


def test_an_average_that_would_never_reach_the_policy_is_refused_inside_a_multi_optimizer():
    optimizer = optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.SGD(use_ema=True)))
    with pytest.raises(tfdist.ConfigError, match="ema_overwrite_frequency"):
        start("impala", optimizer).train(1)


def test_an_optimizer_that_reads_paths_trains_a_tf_module():
    class Linear(tf.Module):
        def __init__(self):
            self.kernel = tf.Variable([[0.1, 0.2]], name="kernel")

        def __call__(self, observations):
            return observations @ self.kernel

    assert moves(start("impala", optimizers.Muon(0.01), model=Linear()))[0] > 0
