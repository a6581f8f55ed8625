"""Runs the docs' blocks of Python with the names that they leave to the reader."""

import gymnasium
import numpy as np
import pytest
from in_process import code_in
from processes import free_address

import tfdist
from tfdist.cli import main


@pytest.fixture
def names(tmp_path, monkeypatch, tf):
    import keras

    env = gymnasium.make("CartPole-v1")
    names = {"tf": tf, "tfdist": tfdist, "o": env.observation_space, "a": env.action_space, "latency": 0.1}
    names |= dict.fromkeys(("observation", "features", "final_features"), np.zeros(4, np.float32))
    names |= {"make_env": lambda: gymnasium.make("CartPole-v1"), "optimizer": keras.optimizers.SGD(0.1)}
    names["model"] = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    names["old_rule"] = lambda observation: 0
    monkeypatch.chdir(tmp_path)
    return names


def test_the_readme_trains_a_run_that_exports(names):
    code = (
        code_in("README.md", "tfdist.train(")
        .replace("200_000", "4096")
        .replace("env=make_env", "env=make_env, workers=0")
    )
    # After so few steps, sampling may score better, and its export would take noise.
    exec(code.replace("model=model, steps", "model=model, evaluation={'deterministic': True}, steps"), names)
    assert (names["result"].steps, names["batch"].rewards.size) == (4096, 2048)
    assert names["decision"].action in (0, 1)
    assert main(["export", str(names["result"].directory), "cartpole_model"]) == 0
    exec(code_in("docs/using-a-policy.md", "saved_model.load"), names)
    assert names["action"] == names["result"].policy.act([0.0, 0.1, 0.0, -0.1])


def test_a_loop_over_episodes_can_take_its_gradients_from_the_workers(names):
    def train_step(model, episodes):
        exec(code_in("docs/gradients.md", "def loss_fn"), names)

    names |= {"rounds": 1, "train_step": train_step}
    before = names["model"].get_weights()[0]
    exec(code_in("docs/migrating.md", "chief.episodes(16)").replace("workers=8", "workers=0"), names)
    assert len(names["episodes"]) == 16
    np.testing.assert_allclose(names["model"].get_weights()[0], before - 0.1 * names["gradients"][0], atol=1e-4)


def test_the_agent_decides_before_it_has_a_trainer(names):
    names |= {"least_loaded": lambda _: 1, "healthy": [True, True]}
    exec(code_in("docs/live-agent.md", "least_loaded").replace("trainer:2222", free_address()), names)
    assert (names["decision"].action, names["agent"].stats()["decisions"]) == (1, 1)
