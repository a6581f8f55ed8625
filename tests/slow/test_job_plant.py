"""A process engineer's job: PC-Gym's stirred reactor, in raw units, from `check` to exports that run the reactor.

It needs pcgym, with casadi, do-mpc, jax and diffrax.
"""

import numpy as np
import pytest

import tfdist

STEPS_OF_AN_EPISODE = 99
COLDEST, WARMEST = 295, 302  # the coolant, in kelvin
WITH_TIME = [{"name": "TimeLimit", "kwargs": {"max_episode_steps": STEPS_OF_AN_EPISODE}}, "TimeAwareObservation"]


def make_reactor():
    """Returns the reactor of PC-Gym's quick start. It shows its concentration, its temperature and the set point."""
    return pytest.importorskip("pcgym").make_env(
        {
            "model": "cstr",
            "N": STEPS_OF_AN_EPISODE + 1,
            "tsim": 25,
            "SP": {"Ca": [0.85] * 50 + [0.9] * 50},
            "x0": np.array([0.8, 330, 0.8]),
            "o_space": {"low": np.array([0.7, 300, 0.8]), "high": np.array([1, 350, 0.9])},
            "a_space": {"low": np.array([COLDEST]), "high": np.array([WARMEST])},
            "normalise_a": False,
            "normalise_o": False,
        }
    )


def score(control):
    """Returns the return of one episode, in which `control` maps a batch of one observation to the coolant."""
    reactor = make_reactor()
    observation, _ = reactor.reset()
    total = 0.0
    for step in range(STEPS_OF_AN_EPISODE):
        (coolant,) = control(np.float32([[*observation, step]]))
        assert COLDEST <= coolant[0] <= WARMEST
        observation, reward, *_ = reactor.step(coolant)
        total += reward
    return total


def test_exports_run_the_reactor_far_better_than_any_constant_coolant(tmp_path, capsys, tf):
    onnxruntime = pytest.importorskip("onnxruntime")
    reactor = make_reactor()
    settings = {"env": reactor, "algorithm": "crossq", "workers": 0}
    tfdist.check(**settings)
    advice = capsys.readouterr().out

    result = tfdist.train(**settings, env_wrappers=WITH_TIME, steps=2000, directory=tmp_path / "run")
    saved = tf.saved_model.load(tfdist.export(result.directory, tmp_path / "model")).signatures["serving_default"]
    onnx = onnxruntime.InferenceSession(tfdist.export(result.directory, tmp_path / "model.onnx"))
    # A policy that samples takes noise too, and 0.5 gives its likeliest action.
    rest = {} if result.evaluation.deterministic else {"noise": np.float32([[0.5]])}
    scores = [
        score(lambda batch: saved(observation=batch, **rest)["action"].numpy()),
        score(lambda batch: onnx.run(["action"], {"observation": batch, **rest})[0]),
    ]
    own = score(lambda batch: result.policy.act_batch(batch, deterministic=True))
    constant = max(score(lambda _, at=at: np.float32([[at]])) for at in np.linspace(COLDEST, WARMEST, 15))
    print(f"{advice}exports {scores}, policy {own}, evaluation {result.evaluation}, best constant {constant}")

    assert "observation[2] changed at step 51 of every episode" in advice
    assert "TimeAwareObservation" in advice
    assert scores == pytest.approx([own, own], rel=0.01)
    assert result.evaluation.mean_return == pytest.approx(own, rel=0.01 if not rest else 0.3)
    assert min(scores) > constant / 2, "the squared error should be under half of the best constant's"
