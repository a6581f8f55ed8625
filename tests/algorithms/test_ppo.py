import dataclasses

import numpy as np
import oracles
import pytest
import toys
from in_process import SMALL_ENGINE, Training
from stored_policies import steps_of

SMALL = {"name": "ppo", "batch_steps": 64, "unroll_steps": 8, "minibatch_steps": 32, "epochs": 4}
FOR_VALUES = {**SMALL, "discount": 0.8, "normalize_rewards": False, "learning_rate": 0.01, "max_gradient_norm": 0}


@pytest.mark.parametrize("env", [toys.Match, toys.Push])
def test_the_loss_matches_the_paper(env):
    run = Training(env, algorithm={**SMALL, "value_clip": 0.3, "value_weight": 0.7})
    batch, generator = steps_of(run, env, 8), np.random.default_rng(0)
    for variable in run.network.trainable_variables:  # away from the near-uniform start
        variable.assign(variable + generator.normal(0, 0.1, variable.shape).astype(np.float32))
    old_values, advantages = generator.normal(size=(2, 8, 8)).astype(np.float32)

    outputs = run.network(batch.observations.reshape(64, 1))
    parameters = [np.array(value) for value in outputs.parameters[0].values()]
    density = oracles.categorical if env is toys.Match else oracles.gaussian
    actions = batch.actions.reshape(64, *batch.actions.shape[2:])
    log_probs, entropies = zip(*map(density, *parameters, actions), strict=True)
    behaviour = np.reshape(log_probs, (8, 8)) + generator.normal(0, 0.3, (8, 8))  # so that some ratios are clipped
    batch = dataclasses.replace(batch, log_probs=behaviour.astype(np.float32))
    weights, now = (advantages - advantages.mean()) / advantages.std(), {"clip": 0.2, "entropy_weight": 0.05}
    loss, metrics = run.algorithm.loss(batch, old_values, old_values + advantages, weights, now)
    expected = oracles.ppo_loss(
        log_probs,
        batch.log_probs.ravel(),
        entropies,
        np.array(outputs.value),
        old_values.ravel(),
        advantages.ravel(),
        clip=0.2,
        value_clip=0.3,
        weights={"value": 0.7, "entropy": 0.05},
    )
    assert 0.1 < metrics["clip_fraction"] < 1
    assert float(loss) == pytest.approx(expected, rel=1e-4)


def values_at(run, *observations):
    return np.array(run.network(np.float32(observations)[:, None]).value)


def test_after_a_termination_nothing_more_is_expected():
    run = Training(lambda: toys.Steady(4, "terminated"), algorithm=FOR_VALUES, model={"hidden": [16]}).train(60)
    np.testing.assert_allclose(values_at(run, 0, 0.25, 0.5, 0.75), [2.952, 2.44, 1.8, 1], atol=0.15)


def test_under_a_time_limit_the_value_tends_to_r_over_1_minus_discount():
    run = Training(lambda: toys.Steady(4, "truncated", visible=False), algorithm=FOR_VALUES, model={"hidden": [16]})
    assert values_at(run.train(60), 0) == pytest.approx(1 / (1 - 0.8), abs=0.15)


def test_a_truncated_step_holds_the_true_final_observation():
    batch = Training(lambda: toys.Steady(4, "truncated"), algorithm=SMALL, model={"hidden": []}).batch()
    assert batch.truncated[:, 0].tolist() == [False, False, False, True] * 2
    assert batch.observations[:, 0, 0].tolist() == [0, 0.25, 0.5, 0.75] * 2
    assert batch.next_observations[:, 0, 0].tolist() == [0.25, 0.5, 0.75, 1] * 2


def test_before_any_step_the_learner_agrees_with_the_litert_actor_even_with_a_normaliser():
    settings = {**SMALL, "learning_rate": 0, "normalize_observations": True}
    run = Training(toys.Push, algorithm=settings, model={"hidden": [4]}, inference=SMALL_ENGINE)
    seen = []
    for _ in range(3):
        seen.append(run.batch())
        metrics = run.update(seen[-1])
        assert metrics["approx_kl"] == pytest.approx(0, abs=1e-6)
    observations = np.concatenate([batch.observations for batch in seen])
    count, mean, variance = (variable.numpy() for variable in run.network.normalizer.variables)
    assert (run.program.engine, count) == (SMALL_ENGINE, 192)
    np.testing.assert_allclose([mean[0], variance[0]], [observations.mean(), observations.var()], atol=1e-5)


def test_rewards_are_scaled_by_the_deviation_of_each_envs_running_return(tf):
    from tfdist.algorithms.scaling import RewardNormalizer, RewardSizes

    run = Training(toys.Match, algorithm=SMALL, model={"hidden": []})
    normalizer = RewardNormalizer(0.9, RewardSizes())
    running, sums = np.zeros(8), []
    for _ in range(3):
        batch = run.batch()
        for rewards, ended in zip(batch.rewards, batch.terminated, strict=True):
            sums.append(0.9 * running + rewards)
            running = sums[-1] * ~ended
        np.testing.assert_allclose(normalizer(batch), batch.rewards / np.std(sums), rtol=1e-4)
