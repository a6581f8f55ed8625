"""A user's model may scale its own inputs. The critics that tfdist adds to it must not depend on their units either."""

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import TransformObservation
from in_process import QUICK, Training

import tfdist

OBSERVATIONS = np.float32(np.random.default_rng(0).normal(5000, 5, (8, 4)))
REPLAY = {"learning_starts": 0, "minibatch_steps": 16, "samples_per_insert": 1}


def in_units(name, scale, offset):
    """Returns the settings for an env whose features are changed, and for a model that changes them back."""

    def env():
        plain = gymnasium.make(name)
        space = gymnasium.spaces.Box(-np.inf, np.inf, plain.observation_space.shape)
        return TransformObservation(plain, lambda features: np.float32(features * scale + offset), space)

    def model():
        import keras

        outputs = 2 if name == "CartPole-v1" else 1
        return keras.Sequential([keras.layers.Rescaling(1 / scale, -offset / scale), keras.layers.Dense(outputs)])

    return {"env": env, "model": model}


@pytest.mark.parametrize("algorithm", ["ppo", "a2c"])
def test_the_added_value_network_sees_standard_features(algorithm):
    settings = {"name": algorithm, "batch_steps": 64, "unroll_steps": 16}
    run = Training(**in_units("CartPole-v1", 100, 5000), algorithm=settings).train(1)
    values = run.network(OBSERVATIONS).value.numpy()
    assert values.std() > 0.1, "on raw features, tanh units saturate, and give every observation one value"


def test_sacs_critics_do_not_depend_on_the_units():
    algorithm = {"name": "sac", "batch_steps": 64, "unroll_steps": 16, **REPLAY}
    runs = [Training(**in_units("Pendulum-v1", *units), algorithm=algorithm) for units in [(1, 0), (100, 5000)]]
    plain, odd = (run.update(run.batch())["critic_loss"] for run in runs)
    assert odd == pytest.approx(plain, rel=0.01)


def test_a_loaded_model_gives_the_values_that_were_learned(tmp_path):
    settings = in_units("CartPole-v1", 100, 5000)
    algorithm = {"batch_steps": 64, "unroll_steps": 16, "epochs": 1}
    tfdist.train(**settings, **QUICK, algorithm=algorithm, steps=64, evaluation=False, directory=tmp_path / "run")
    values = tfdist.load_policy(tmp_path / "run").values(OBSERVATIONS)
    loaded = tfdist.load_model(tmp_path / "run", model=settings["model"])
    assert np.std(values) > 0.1
    np.testing.assert_allclose(loaded(OBSERVATIONS)["value"], values, atol=1e-3)
