"""Real runs on Gymnasium's envs, read back in every way."""

import numpy as np
import pytest
from in_process import QUICK, code_in
from stored_policies import sample

import tfdist

slow = pytest.mark.slow


@pytest.mark.parametrize("env", ["Taxi", pytest.param("Blackjack", marks=slow), pytest.param("Pendulum", marks=slow)])
def test_a_trained_run_gives_the_same_actions_in_each_form(env, tmp_path, monkeypatch):
    import gymnasium
    import onnxruntime

    monkeypatch.chdir(tmp_path)
    name = max(key for key in gymnasium.registry if key.startswith(f"{env}-v"))
    algorithm = {"batch_steps": 128, "unroll_steps": 32, "normalize_observations": env == "Pendulum"}
    evaluation = {"episodes": 1, "deterministic": True}
    result = tfdist.train(
        env=name, steps=128, algorithm=algorithm, evaluation=evaluation, model={"hidden": [16]}, **QUICK
    )
    policy = tfdist.load_policy(result.directory)
    singles, batch = sample(policy.observation_space, 100)
    mask, masks = (np.ones(6, bool), np.ones((100, 6), bool)) if env == "Taxi" else (None, None)
    expected = np.array([policy.act(observation, mask=mask) for observation in singles])
    np.testing.assert_allclose(policy.act_batch(batch, masks=masks), expected, atol=1e-5)
    assert np.isfinite([policy.log_prob(batch, expected, masks=masks), result.policy.values(batch)]).all()

    session = onnxruntime.InferenceSession(tfdist.export(result.directory, "policy.onnx"))
    arrays = [*batch] if env == "Blackjack" else [batch, masks] if env == "Taxi" else [batch]
    inputs = {given.name: array for given, array in zip(session.get_inputs(), arrays, strict=True)}
    np.testing.assert_allclose(session.run(["action"], inputs)[0], expected, atol=1e-5)

    names = {"tfdist": tfdist, "result": result, "observations": batch}
    if env == "Pendulum":
        names["actions"] = np.clip(tfdist.load_model(result.directory)(batch)["mean"], -2, 2)
    else:
        exec(code_in("docs/using-a-policy.md", "load_model"), names)
    np.testing.assert_allclose(names["actions"], expected, atol=1e-5)
