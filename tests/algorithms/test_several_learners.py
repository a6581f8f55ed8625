"""Several devices of the chief share an update, and agree with one learner."""

import numpy as np
import pytest
from in_process import Training

import tfdist

ON_POLICY = {"batch_steps": 48, "unroll_steps": 8}
REPLAY = {"batch_steps": 32, "unroll_steps": 8, "learning_starts": 0, "minibatch_steps": 22, "samples_per_insert": 3}
SGD = {"optimizer": "SGD", "learning_rate": 0.05}  # Adam would hide a gradient of the wrong size
PPO = {**ON_POLICY, **SGD, "name": "ppo", "minibatch_steps": 24, "epochs": 2, "max_gradient_norm": 0}
SMALL = {"hidden": [8]}
LINEAR = {"hidden": []}
MEMORY = {**LINEAR, "memory": "gru", "memory_size": 8}


def with_batch_normalization():
    import keras

    dense = keras.layers.Dense(8, kernel_regularizer="l2")
    return keras.Sequential([keras.Input((4,)), dense, keras.layers.BatchNormalization(), keras.layers.Dense(2)])


CASES = {
    "ppo": ("CartPole-v1", PPO, SMALL),
    "ppo with target_kl": ("CartPole-v1", {**PPO, "epochs": 20, "learning_rate": 0.5, "target_kl": 0.002}, SMALL),
    "ppo with memory": ("CartPole-v1", {**PPO, "batch_steps": 80, "minibatch_steps": 40}, MEMORY),
    "impala": ("Pendulum-v1", {**ON_POLICY, **SGD, "name": "impala", "max_gradient_norm": 0}, SMALL),
    "dqn with batch normalisation": ("CartPole-v1", {**REPLAY, **SGD, "name": "dqn"}, with_batch_normalization),
    "sac": ("Pendulum-v1", {**REPLAY, **SGD, "name": "sac"}, SMALL),
    "crossq": ("Pendulum-v1", {**REPLAY, **SGD, "name": "crossq"}, SMALL),
}


def after_one_update(env, algorithm, model, learners):
    run = Training(env, algorithm=algorithm, model=model, learners=learners, xla=False)
    before = run.snapshot().weights
    metrics = run.update(run.batch())
    return [new - old for new, old in zip(run.snapshot().weights, before, strict=True)], metrics


def assert_alike(ours, theirs):
    assert max(np.abs(change).max() for change in theirs[0]) > 1e-3
    for one, other in zip(ours[0], theirs[0], strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-3, atol=3e-6)
    assert ours[1] == pytest.approx(theirs[1], rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("counts", [[4], pytest.param([2, 3], marks=pytest.mark.slow)], ids=["4", "2 and 3"])
@pytest.mark.parametrize("case", [pytest.param(case, marks=[pytest.mark.slow] * (case == "ppo")) for case in CASES])
def test_the_learners_agree_with_one(case, counts, tf):
    alone = after_one_update(*CASES[case], 1)
    if "target_kl" in case:
        assert 1 < alone[1]["gradient_steps"] < 40
    for count in counts:
        assert_alike(after_one_update(*CASES[case], count), alone)


def test_several_policies_resume_on_another_number_of_learners(tmp_path, capsys, tf):
    settings = {"env": "mpe2.simple_speaker_listener_v4:parallel_env", "algorithm": PPO, "model": LINEAR, "envs": 2}
    settings |= {"workers": 0, "evaluation": False, "xla": False, "inference": "tensorflow"}

    def weights(name, first, then):
        tfdist.train(settings, steps=48, learners=first, directory=tmp_path / name)
        result = tfdist.train(settings, steps=144, learners=then, directory=tmp_path / name)
        assert len(result.policies) == 2
        return np.concatenate(
            [array.ravel() for policy in result.policies.values() for array in policy._snapshot.weights]
        )

    np.testing.assert_allclose(weights("several", 4, 2), weights("one", 1, 1), rtol=1e-3, atol=1e-5)


def test_a_small_network_is_told_that_one_learner_is_quicker(tf):
    run = Training("CartPole-v1", algorithm={**PPO, "epochs": 50}, model=SMALL, learners=4, xla=None).train(2)
    assert "that the chief alone takes in" in "".join(run.warnings)


def test_the_chief_of_several_learners_heeds_xla_false(tf):
    run = Training("CartPole-v1", algorithm=PPO, model=SMALL, learners=2, xla=False).train(2)
    graphs = run.algorithm._learn_compiled._alone._concrete.values()
    assert ["_XlaMustCompile" in graph.function_def.attr for graph in graphs] == [False]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"learners": 2, "algorithm": "a2c"}, "learners: a2c learns on one device"),
        ({"learners": 2, "xla": True}, "unset xla"),
        ({"cluster": {"learner": ["a:1", "b:1"]}}, "cluster.learner: .* security.open"),
        ({"cluster": {"learner": ["a:1", "b:1"]}, "learners": 3, "security": {"open": True}}, "lists 2"),
        ({"device": "gpu", "workers": 0}, "device=gpu, but TensorFlow finds none"),
    ],
)
def test_what_cannot_work_is_refused_by_name(settings, said, tmp_path):
    with pytest.raises(tfdist.ConfigError, match=said):
        tfdist.train(env="CartPole-v1", **settings, directory=tmp_path)
