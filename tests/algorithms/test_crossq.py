"""CrossQ against NumPy, how it starts a run, and exploration noise that is smooth in time."""

import gymnasium
import numpy as np
import pytest
import toys
from gymnasium.spaces import Box, Dict, Discrete
from in_process import QUICK, Training
from stored_policies import steps_of

import tfdist

SMALL = {"name": "crossq", "minibatch_steps": 32, "samples_per_insert": 16, "learning_starts": 0}


def critic_by_hand(critic, x, renormalizes):
    """Returns the values in training mode, and each normalisation's running statistics after it."""
    statistics = []
    for position, (norm, dense) in enumerate(zip(critic.norms, critic.dense_layers, strict=True)):
        scale, shift, running_mean, running_variance, _ = (np.float64(weight.numpy()) for weight in norm.weights)
        mean, deviation, running_deviation = x.mean(0), np.sqrt(x.var(0) + 1e-3), np.sqrt(running_variance + 1e-3)
        statistics += [0.99 * running_mean + 0.01 * mean, 0.99 * running_variance + 0.01 * x.var(0)]
        x = (x - mean) / deviation
        if renormalizes:
            x = x * np.clip(deviation / running_deviation, 1 / 3, 3) + np.clip(
                (mean - running_mean) / running_deviation, -5, 5
            )
        x = (x * scale + shift) @ dense.kernel.numpy() + dense.bias.numpy()
        x = np.maximum(x, 0) if position < len(critic.norms) - 1 else x
    return x[:, 0], statistics


@pytest.fixture(scope="module")
def trained():
    """A run whose running statistics have left their first values."""
    settings = {**SMALL, "normalize_observations": False}
    return Training("Pendulum-v1", algorithm=settings, model={"hidden": [8, 8]}).train(2)


@pytest.mark.parametrize("renormalizes", [False, True])
def test_the_critics_normalise_one_joint_batch(trained, renormalizes):
    from tfdist.algorithms.crossq import PLAIN_STEPS

    generator = np.random.default_rng(0)
    crossq = trained.algorithm
    for norm in (norm for critic in crossq.critics for norm in critic.norms):
        norm.steps.assign(PLAIN_STEPS * renormalizes)
    drawn = crossq.replay.transitions(crossq.replay.draw(generator, (1, 32), 0)[0][0], 1, 0.99)
    drawn["noise"] = generator.standard_normal((32, 2, 1), np.float32)

    outputs = trained.network.model(drawn["next_observations"])
    noise, log_std = np.float64(drawn["noise"][:, 0]), np.float64(outputs["log_std"])
    actions = np.tanh(np.float64(outputs["mean"]) + np.exp(log_std) * noise)
    log_probs = (-0.5 * noise**2 - log_std - 0.5 * np.log(2 * np.pi) - np.log(1 - actions**2))[:, 0]
    joint = np.block([[drawn["observations"], drawn["actions"] / 2], [drawn["next_observations"], actions]])
    values, statistics = zip(*(critic_by_hand(critic, joint, renormalizes) for critic in crossq.critics), strict=True)
    soft_values = np.min(values, 0)[32:] - np.exp(crossq.log_temperature.numpy()) * log_probs

    q_values, targets = crossq.values_and_targets(drawn)
    np.testing.assert_allclose(q_values, np.array(values)[:, :32], atol=1e-4)
    np.testing.assert_allclose(targets, drawn["rewards"] + 0.99 * soft_values, atol=1e-4)
    for critic, expected in zip(crossq.critics, statistics, strict=True):
        found = [weight.numpy() for norm in critic.norms for weight in (norm.mean, norm.variance)]
        np.testing.assert_allclose(np.concatenate(found), np.concatenate(expected), atol=1e-5)


def test_the_policy_is_trained_in_one_gradient_step_of_three():
    run = Training("Pendulum-v1", algorithm={**SMALL, "learning_rate": 1e-9}, model={"hidden": [8]})
    metrics = run.update(run.batch())
    assert (metrics["gradient_steps"], run.algorithm.optimizer.steps) == (32, 10)
    assert run.algorithm.critics[0].norms[0].steps.numpy() == 32
    assert metrics["temperature"] == pytest.approx(run.config.algorithm.initial_temperature)


@pytest.mark.slow
def test_crossq_learns_from_an_image_in_a_nest():
    space = Dict(view=Box(0, 255, (8, 8, 3), np.uint8), day=Discrete(3))
    cues = [{"view": np.full((8, 8, 3), shade, np.uint8), "day": 1} for shade in (0, 200)]
    env = toys.Cued(space, cues, Box(-1, 1, (1,)), [[-0.5], [0.5]])
    settings = {**SMALL, "initial_temperature": 0.03, "replay_steps": 2000, "policy_delay": 1}
    run = Training(env, algorithm=settings, model={"hidden": [16]})
    policies = (run.train(10).policy() for _ in range(6))
    assert any(policy.act(cues[0]) < -0.25 < 0.25 < policy.act(cues[1]) for policy in policies)


def test_crossq_trains_with_the_users_own_parts(tf):
    import keras

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(16, "relu"), keras.layers.Dense(2)])
    own = {"optimizer": keras.optimizers.AdamW(0.02), "extra_loss": lambda _, out: 1e-4 * tf.reduce_mean(out["mean"])}
    run = Training(toys.Push, algorithm={**SMALL, **own, "initial_temperature": 0.05, "discount": 0.5}, model=model)
    assert run.train(30).mean_return() > 4
    assert "loss/extra" in run.update(run.batch())


class Paying(gymnasium.Env):
    """Pays 1 at each step from `first_paid` on whose number is a multiple of `every`. It never ends."""

    action_space = Box(-1, 1, (2,))

    def __init__(self, first_paid=0, every=2, features=1):
        self.first_paid, self.every, self.age = first_paid, every, 0
        self.observation_space = Box(0, 1, (features,))

    def reset(self, *, seed=None, options=None):
        return self.observation_space.low.copy(), {}

    def step(self, action):
        self.age += 1
        is_paid = self.age >= self.first_paid and self.age % self.every == 0
        return self.observation_space.low.copy(), float(is_paid), False, False, {"age": self.age}


def paying(algorithm=(), model=(), **env_kwargs):
    model = {"hidden": [8], **dict(model)}
    return Training(Paying, env_kwargs=env_kwargs, algorithm={**SMALL, **dict(algorithm)}, model=model)


def noise_in(run, batches=12):
    """Returns the deviation of the actions before the tanh, and their correlation from one step to the next."""
    raw = np.arctanh(np.concatenate([run.batch().actions for _ in range(batches)], dtype=np.float64))
    return raw.std(), np.corrcoef(raw[:-1].ravel(), raw[1:].ravel())[0, 1]


@pytest.mark.parametrize(("correlation", "deviation"), [(None, np.exp(-1)), (0.0, 1.0)])
def test_the_first_actions_are_small_unless_the_user_chooses_the_noise(correlation, deviation):
    assert noise_in(paying({"noise_correlation": correlation})) == pytest.approx((deviation, 0), abs=0.08)


@pytest.mark.parametrize("name", ["sac", "crossq"])
def test_initial_log_std_sets_the_size_of_the_first_actions(name):
    run = paying({"name": name}, {"initial_log_std": -2})
    assert np.arctanh(steps_of(run, Paying, 96).actions).std() == pytest.approx(np.exp(-2), rel=0.15)


@pytest.mark.parametrize("learning_starts", [0, 256])
def test_a_run_with_no_reward_yet_explores_boldly_in_place_of_learning(learning_starts):
    run = paying({"learning_starts": learning_starts}, first_paid=10**6).train(6)
    assert run.algorithm.gradient_steps == 0
    assert noise_in(run) == pytest.approx((1, 0.9), abs=0.15)
    assert ["explores more boldly" in warning for warning in run.warnings if "crossq" in warning] == [True]


def test_the_search_for_rewards_lasts_until_they_are_common():
    run = paying({"learning_starts": 256}, first_paid=100, every=10).train(8)
    crossq = run.algorithm
    assert crossq.gradient_steps > 0
    assert (crossq.n_steps, crossq.sampling_options().noise_correlation) == (8, 0.9)
    run.train(4)
    assert (crossq.n_steps, crossq.sampling_options().noise_correlation) == (1, 0)


@pytest.mark.parametrize("reproducible", [False, True])
def test_no_step_is_lost_when_the_search_begins(reproducible):
    settings = {"env_kwargs": {"first_paid": 10**6}, "max_policy_lag": 1, "reproducible": reproducible, "workers": 1}
    run = Training(Paying, algorithm=SMALL, model={"hidden": [8]}, info_keys=["age"], **settings)
    ages = []
    for _ in range(8):
        ages += (batch := run.batch()).info["age"][:, batch.env_indices == 0].T.ravel().tolist()
        run.update(batch)
    assert run.algorithm.n_steps == 8
    assert ages == list(range(1, len(ages) + 1))


def test_a_run_that_never_finds_a_reward_names_that_cause(capfd):
    settings = {"env_kwargs": {"first_paid": 10**6}, "algorithm": SMALL, "model": {"hidden": [8]}}
    tfdist.train(env=Paying, steps=2048, evaluation={"max_episode_steps": 5}, **{**QUICK, "progress": True}, **settings)
    assert "Likeliest cause: the reward was 0 at each" in capfd.readouterr().err


def test_the_first_targets_have_a_shorter_discount():
    run = paying({"learning_starts": 64, "learning_rate": 1e-12}, features=8)
    crossq = run.algorithm
    crossq.remember(steps_of(run, lambda: Paying(features=8), 8))
    assert [crossq.scheduled(step)["discount_cut"] for step in (0, 100, 200)] == pytest.approx([0.2, 0.2 / 2**2.5, 0])
    for critic in crossq.critics:  # every value is now 10, so each error is the reward less the discounted part
        critic.dense_layers[-1].set_weights([np.zeros((8, 1)), np.float32([10])])
    crossq.log_temperature.assign(-50.0)
    drawn = crossq.minibatches(*crossq.replay.draw(crossq.generator(0), (1, 32), 0), crossq.generator(0))
    _, errors = crossq.compile(crossq.learn)(drawn, 1, crossq.scheduled(0))
    np.testing.assert_allclose(errors, np.abs(drawn["rewards"] + 0.8 * 0.99 * 10 - 10), atol=1e-4)


def test_a_resume_goes_on_with_the_start_that_a_warm_start_skips(tmp_path):
    settings = {"env_kwargs": {"first_paid": 10**6, "features": 30}, "algorithm": SMALL, "model": {"hidden": [8]}}
    tfdist.train(env=Paying, steps=256, directory=tmp_path, evaluation=False, **QUICK, **settings)
    resumed = Training(Paying, steps=512, directory=tmp_path, **settings).algorithm
    assert (resumed.n_steps, resumed.scheduled(0)["discount_cut"]) == (8, 0.2)
    warm = Training(Paying, warm_start=tmp_path, **settings).train(4).algorithm
    assert (warm.n_steps, warm.scheduled(0)["discount_cut"]) == (1, 0)


def test_smooth_noise_is_a_standard_normal_with_the_correlation_that_is_set():
    settings = {**SMALL, "noise_correlation": 0.8, "unroll_steps": 4, "batch_steps": 64}
    run = Training("Pendulum-v1", algorithm=settings, model={"hidden": [8]})
    batches = [run.batch() for _ in range(100)]
    observations, actions, log_probs = (
        np.concatenate([getattr(batch, name) for batch in batches]) for name in ("observations", "actions", "log_probs")
    )
    parameters = run.network(observations).parameters[0]
    noise = ((np.arctanh(np.float64(actions) / 2) - parameters["mean"].numpy()) / np.exp(parameters["log_std"]))[..., 0]
    assert noise.std() == pytest.approx(1, abs=0.08)
    assert np.corrcoef(noise[3:-1:4].ravel(), noise[4::4].ravel())[0, 1] == pytest.approx(0.8, abs=0.04)
    assert abs(np.corrcoef(noise[:, :-1].ravel(), noise[:, 1:].ravel())[0, 1]) < 0.1
    expected = run.policy().log_prob(observations.reshape(-1, 3), actions.reshape(-1, 1))
    np.testing.assert_allclose(log_probs.ravel(), expected, atol=0.01)


LIVE = {"observation_space": {"type": "Discrete", "n": 2}, "action_space": {"type": "Box", "low": 0, "high": 1}}


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"env": "X", "algorithm": {"noise_correlation": 0.9}}, "ppo cannot use it, but these can: sac, crossq"),
        ({**LIVE, "algorithm": {"name": "sac", "noise_correlation": 0.9}}, "cannot go with live agents"),
    ],
)
def test_smooth_noise_is_refused_where_it_cannot_work(settings, said):
    with pytest.raises(tfdist.ConfigError, match=said):
        tfdist.Config(**settings)
