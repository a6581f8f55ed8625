import math
from types import SimpleNamespace

import numpy as np
import pytest
import toys
from gymnasium.spaces import Box
from in_process import SMALL_ENGINE, Training
from stored_policies import steps_of
from updates import copy_state, learn

import tfdist
from tfdist.core.experience import flatten, take_columns, weighted_mean
from tfdist.policy.engines import TensorFlowEngine

SIZES = {"batch_steps": 64, "unroll_steps": 8, "discount": 0.5, "learning_rate": 0.02, "normalize_observations": True}
REPLAY = {**SIZES, "learning_starts": 64, "minibatch_steps": 32, "samples_per_insert": 8, "replay_steps": 500}
CASES = {
    "ppo": (toys.Match, {**SIZES, "name": "ppo", "epochs": 2}),
    "impala": (toys.Match, {**SIZES, "name": "impala"}),
    "appo": (toys.Match, {**SIZES, "name": "impala", "clip": 0.3}),
    "a2c": (toys.Match, {**SIZES, "name": "a2c"}),
    "dqn": (toys.Match, {**REPLAY, "name": "dqn", "target_every_steps": 128, "priority_exponent": 0.6, "epsilon": 0.5}),
    "sac": (toys.Push, {**REPLAY, "name": "sac", "learning_rate": 0.01, "initial_temperature": 0.05, "tau": 0.1}),
    "crossq": (toys.Push, {**REPLAY, "name": "crossq", "learning_rate": 0.01, "samples_per_insert": 48}),
    "own": (toys.Match, {**SIZES, "name": "own_algorithm:Reinforce"}),
}


@pytest.mark.parametrize("name", CASES)
def test_a_restored_algorithm_goes_on_exactly_from_what_it_has_learned(name):
    env, settings = CASES[name]
    run = Training(env, algorithm=settings, model={"hidden": [16]}).train(30)
    assert run.mean_return() > (4.3 if env is toys.Push else 4.99)

    # The restore goes into a fresh algorithm, so any state that is not tracked would show.
    other = Training(env, algorithm=settings, model={"hidden": [16]})
    copy_state(run, other)
    batch = run.batch() or steps_of(run, env, 8)
    assert learn(other, batch, run.steps) == learn(run, batch, run.steps)
    assert other.snapshot().sha256() == run.snapshot().sha256()


def test_the_averaged_a2c_gradient_equals_the_gradient_of_the_joined_batch(tf):
    from tfdist.policy.tracing import trace_function

    model = {"hidden": [8], "memory": "gru", "memory_size": 4}
    run = Training(toys.Push, algorithm={**SIZES, "name": "a2c"}, model=model)
    batch = steps_of(run, toys.Push, 8)
    arguments = np.float32([0.1, 2, 8, 1])
    worker = TensorFlowEngine(trace_function(run.algorithm.on_workers, run.network, 8, 4).graph)
    worker.load(run.snapshot().weights)
    shares = [[0], [1, 2], [3, 4, 5, 6, 7]]
    parts = [worker.run([*flatten(take_columns(batch, share)), arguments]) for share in shares]
    joined = run.algorithm.compile(run.algorithm.on_workers)(batch, arguments)
    assert all(np.abs(gradient).max() > 0 for gradient in joined)
    for found, expected in zip(weighted_mean(parts, [1, 2, 5]), joined, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("discount", [0.5, 0.95, 1])
@pytest.mark.parametrize("longest", [1, 0.1, 4])
def test_the_return_scale_is_the_root_mean_square_of_simulated_returns(longest, discount, tf):
    from tfdist.algorithms.scaling import ReturnScale, RewardSizes

    def take_in(batch):
        _, means = scale.on_workers(batch, scale.scale, scale.limit)
        scale.merge(batch.rewards.size, *map(np.asarray, means))

    generator = np.random.default_rng(0)
    rewards, ended = np.float32(generator.normal(30, 100, (400, 2000))), generator.random((400, 2000)) < 0.05
    elapsed = np.float32(generator.uniform(0, longest, (400, 2000)) if longest != 1 else np.ones((400, 2000)))
    returns = np.zeros(2000)
    for step in reversed(range(400)):
        returns = rewards[step] + discount ** elapsed[step] * returns * ~ended[step]
    scale = ReturnScale(discount, RewardSizes())
    for rows in np.split(np.arange(400), 100):
        batch = SimpleNamespace(
            rewards=rewards[rows], terminated=ended[rows], truncated=False, discounts=1.0, elapsed=elapsed[rows]
        )
        take_in(batch)
    assert scale.scale == pytest.approx(np.sqrt(np.mean(returns**2)), rel=0.06)

    before, batch.rewards[0, 0] = scale.scale, 1e9
    take_in(batch)
    assert scale.scale == pytest.approx(before, rel=0.01)


def test_the_sac_log_probability_is_the_slope_of_the_cumulative_distribution(tf):
    from tfdist.algorithms.soft_actor import squashed_sample
    from tfdist.policy.network import Outputs

    def density(action, mean, std, step=1e-7):
        below = [
            (1 + math.erf((math.atanh(action + side) - mean) / (std * math.sqrt(2)))) / 2 for side in (-step, step)
        ]
        return (below[1] - below[0]) / (2 * step)

    means, log_stds, noise = np.random.default_rng(0).uniform(-1, 1, (3, 50, 2)).astype(np.float32)
    actions, log_probs = squashed_sample(Outputs([{"mean": means, "log_std": log_stds}], None, None), noise)
    densities = np.vectorize(density)(np.float64(actions), np.float64(means), np.exp(np.float64(log_stds)))
    np.testing.assert_allclose(log_probs, np.log(densities).sum(1), atol=1e-3)
    far = squashed_sample(Outputs([{"mean": means * 1e3, "log_std": log_stds}], None, None), noise)[1]
    assert np.isfinite(far).all()


def test_the_sac_critics_of_an_image_env_are_not_linear_in_the_action():
    image = np.full((8, 8, 3), 99, np.uint8)
    env = toys.Cued(Box(0, 255, image.shape, np.uint8), [image] * 2, Box(-1, 1, (1,)), [[0]] * 2)
    critic = Training(env, algorithm={"name": "sac", "replay_steps": 99}).algorithm.critics[0]
    low, middle, high = critic(np.stack([image] * 3), extra=np.float32([[-1], [0], [1]])).numpy()
    assert abs(low + high - 2 * middle) > 1e-5


def test_dqn_bootstraps_through_a_time_limit_from_a_separate_target_network():
    settings = {**REPLAY, "name": "dqn", "target_every_steps": 64, "learning_rate": 0.02, "n_steps": 2, "epsilon": 1}
    run = Training(
        lambda: toys.Steady(3, "truncated", visible=False), algorithm=settings, model={"hidden": [8]}, xla=True
    )
    probe = np.zeros((1, 1), np.float32)
    first = run.network.q_values(probe).numpy()
    run.train(2)
    online = run.network.q_values(probe).numpy()
    assert not np.allclose(online, first)
    np.testing.assert_allclose(run.algorithm.compile(run.algorithm.target_q_values)(probe), first, atol=1e-6)
    np.testing.assert_array_equal(run.network.q_values(probe), online)
    np.testing.assert_allclose(run.train(25).network.q_values(probe), 1 / (1 - 0.5), atol=0.05)


def test_dqn_explores_the_legal_actions_by_each_envs_own_epsilon():
    settings = {"name": "dqn", "batch_steps": 6000, "unroll_steps": 2000, "epsilon": 0.6, "epsilon_spread": 2}
    run = Training(toys.Recall, algorithm=settings, model={"hidden": [4]}, inference=SMALL_ENGINE)
    batch = run.batch()  # the env asserts that each action is legal
    greedy = np.where(batch.action_masks, run.network.q_values(batch.observations), -np.inf).argmax(-1)
    epsilons, legal = 0.6 ** np.array([1, 2, 3]), batch.action_masks.sum(-1)
    np.testing.assert_allclose((batch.actions != greedy).mean(0), (epsilons * (1 - 1 / legal)).mean(0), atol=0.03)
    expected = epsilons / legal + (1 - epsilons) * (batch.actions == greedy)
    np.testing.assert_allclose(np.exp(batch.log_probs), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "memory"), [("ppo", "gru"), ("impala", "lstm"), pytest.param("ppo", None, marks=pytest.mark.slow)]
)
def test_only_a_recurrent_policy_solves_the_memory_task(name, memory):
    # Unrolls of 4 cut the episodes of 3, so the state must be carried from one to the next.
    settings = {"name": name, "batch_steps": 128, "unroll_steps": 4, "learning_rate": 0.02}
    settings |= {"epochs": 2} if name == "ppo" else {}
    run = Training(toys.Recall, algorithm=settings, model={"hidden": [8], "memory": memory, "memory_size": 8}).train(40)
    assert run.mean_return(60) == 1 if memory else run.mean_return(60) < 0.7
    batch = run.batch()
    log_probs = run.network.distribution(run.network.unroll(batch), batch.action_masks).log_prob(batch.actions)
    np.testing.assert_allclose(log_probs, batch.log_probs, atol=1e-4)
    if memory:
        at_start = batch.observations[0, :, 1] == 0
        assert (np.abs(batch.initial_state).sum(1) == 0).tolist() == at_start.tolist()


@pytest.mark.parametrize(
    ("env", "settings", "said"),
    [
        (toys.Push, {"algorithm": "dqn"}, "dqn needs discrete actions.*These suit it: ppo, impala, a2c, a3c, sac"),
        (toys.Match, {"algorithm": "sac"}, "sac needs Box actions.*These suit it: ppo, impala, a2c, a3c, dqn"),
        (toys.Match, {"algorithm": "dqn", "model": {"memory": "gru"}}, "cannot be recurrent"),
        (toys.Match, {"algorithm": {"name": "dqn", "replay_steps": 1e12}}, r"takes 27,008\.4 GiB"),
    ],
)
def test_an_algorithm_that_does_not_suit_is_refused_at_start_up(env, settings, said):
    with pytest.raises(tfdist.ConfigError, match=said):
        Training(env, **settings)


def test_the_reported_loss_of_a_replay_algorithm_covers_every_gradient_step():
    # Priorities cut the 100 steps into chunks of 25. The values start near 0, and reach 1 within the first chunk.
    settings = {**REPLAY, "name": "dqn", "discount": 0, "learning_starts": 0, "samples_per_insert": 50}
    run = Training(toys.Steady, algorithm={**settings, "priority_exponent": 1e-9}, model={"hidden": [8]})
    whole = Training(toys.Steady, algorithm=settings, model={"hidden": [8]})
    found, expected = run.update(run.batch()), whole.update(whole.batch())
    assert found["gradient_steps"] == 100
    assert found["loss"] == pytest.approx(expected["loss"], rel=0.2)
