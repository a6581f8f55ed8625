"""DQN for actions that are made of several discrete choices."""

import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from in_process import QUICK, Training

import tfdist
from tfdist.core.spaces import Spaces
from tfdist.policy.choices import ChoiceTable
from tfdist.policy.likelihoods import EpsilonGreedyLikelihoods

CUE = Box(0, 1, (1,))
MIXED = Dict(
    {"flags": MultiBinary((1, 2)), "gear": Discrete(3, start=1), "valves": MultiDiscrete([2, 3], start=[5, 0])}
)
MIXED_COUNTS = [2, 2, 3, 2, 3]


def brute_force(q_values, mask, epsilon, is_joint):
    """Returns the value and the chance of each of MIXED's combinations, by going through them one by one."""
    legal = np.split(np.r_[[True] * 4, mask], np.cumsum(MIXED_COUNTS)[:-1])
    by_option = np.split(q_values, np.cumsum(MIXED_COUNTS)[:-1])
    combinations = list(itertools.product(*map(range, MIXED_COUNTS)))
    values = q_values if is_joint else [np.mean([by_option[i][x] for i, x in enumerate(one)]) for one in combinations]
    allowed = [one for one in combinations if all(legal[i][x] for i, x in enumerate(one))]
    best = max(allowed, key=lambda one: values[combinations.index(one)])

    def chance(one):
        if is_joint:
            return epsilon * (one in allowed) / len(allowed) + (1 - epsilon) * (one == best)
        return np.prod(
            [epsilon * legal[i][x] / legal[i].sum() + (1 - epsilon) * (x == best[i]) for i, x in enumerate(one)]
        )

    return np.int32(combinations), np.array(values), np.array([chance(one) for one in combinations])


@pytest.mark.parametrize("width", [72, 12])
@pytest.mark.parametrize("seed", range(3))
def test_acting_matches_a_search_through_all_combinations(width, seed, tf):
    from tfdist.policy.epsilon_greedy import QValues, noise_for_exploring

    generator = np.random.default_rng(seed)
    table = ChoiceTable(Spaces(CUE, MIXED).action, width)
    q_values = generator.normal(size=width).astype(np.float32)
    mask = np.concatenate([generator.permutation(np.arange(n) <= generator.integers(n)) for n in MIXED_COUNTS[2:]])
    combinations, values, chances = brute_force(q_values, mask, 0.5, is_joint=width == 72)
    rows, masks = (np.tile(row, (72 * 200, 1)) for row in (q_values, mask))

    np.testing.assert_allclose(QValues(table, rows[:72]).value_of(combinations), values, atol=1e-6)
    likelihoods = EpsilonGreedyLikelihoods(table.layout, rows[:72], masks[:72], 0.5)
    np.testing.assert_allclose(np.exp(likelihoods.log_prob(np.split(combinations, [2, 3], 1))), chances)
    explores, _, scores = (generator.random((len(rows), n), np.float32) for _, n in noise_for_exploring(table))
    choices, log_probs = QValues(table, tf.constant(rows), tf.constant(masks)).explore(
        0.5, explores, tf.constant(scores)
    )
    taken = np.ravel_multi_index(choices.numpy().T, MIXED_COUNTS)
    np.testing.assert_allclose(np.exp(log_probs), chances[taken], rtol=1e-4)
    np.testing.assert_allclose(np.bincount(taken, minlength=72) / len(taken), chances, atol=0.015)


class Switches(gymnasium.Env):
    """Pays what `pay` makes of a random cue, 0 or 1, and the action."""

    observation_space = CUE

    def __init__(self, action_space, pay, mask=None):
        self.action_space = action_space
        self.pay = pay
        self.info = {} if mask is None else {"action_mask": np.array(mask, bool)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.integers(2)
        return np.float32([self.cue]), self.info

    def step(self, action):
        assert self.action_space.contains(action)
        return np.float32([0]), float(self.pay(self.cue, action)), True, False, self.info


def learned_actions(action_space, pay, steps):
    algorithm = {"name": "dqn", "learning_starts": 256, "minibatch_steps": 32, "samples_per_insert": 16}
    run = Training(lambda: Switches(action_space, pay), algorithm=algorithm, steps=steps, model={"hidden": [32]})
    return run.train(steps // 256).policy().act_batch(np.float32([[0], [1]]), deterministic=True)


def test_it_finds_choices_that_pay_only_together():
    # The climbing game (Claus and Boutilier, 1998). Valued one at a time, each choice shuns its part of the best.
    payoffs = np.array([[11, -30, 0], [-30, 7, 6], [0, 0, 5]])
    best = learned_actions(MultiDiscrete([3, 3]), lambda cue, action: payoffs[tuple((action - cue) % 3)], 4096)
    assert best.tolist() == [[0, 0], [1, 1]]


def test_it_sets_more_flags_than_it_could_combine():
    wanted = np.random.default_rng(0).integers(2, size=(2, 24))
    best = learned_actions(MultiBinary(24), lambda cue, action: np.mean(action == wanted[cue]), 4096)
    assert np.mean(best == wanted) > 0.9


MASK = [True, False, True, False, True, True, True, False]


@pytest.fixture(scope="module")
def mixed_run(tmp_path_factory):
    def pay(cue, action):
        assert (action["gear"], *action["valves"]) in itertools.product([1, 3], [6], [0, 1])
        return cue

    directory = tmp_path_factory.mktemp("run")
    settings = {"algorithm": {"name": "dqn", "batch_steps": 32, "epsilon": 0.5}, "model": {"hidden": [8]}, **QUICK}
    tfdist.train(env=lambda: Switches(MIXED, pay, MASK), steps=32, evaluation=False, directory=directory, **settings)
    return directory


def test_an_export_chooses_as_the_policy_does(mixed_run, tmp_path):
    from onnxruntime import InferenceSession

    session = InferenceSession(tfdist.export(mixed_run, tmp_path / "policy.onnx"))
    feed = {"observation": np.float32([[0], [1]]), "action_mask": np.array([MASK] * 2)}
    outputs = dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))
    policy = tfdist.load_policy(mixed_run)
    for stem, call in (("action", policy.act_batch), ("probabilities", policy.probabilities)):
        for key, expected in call(feed["observation"], masks=feed["action_mask"]).items():
            np.testing.assert_allclose(outputs[f"{stem}_{key}"], expected, atol=1e-6)


def test_the_loaded_model_gives_a_value_for_each_combination(mixed_run, tmp_path):
    import keras

    tfdist.load_model(mixed_run).save(tmp_path / "model.keras")
    q_values = keras.saving.load_model(tmp_path / "model.keras")(np.float32([[1]]))["q_values"]
    assert q_values.shape == (1, 72)
    np.testing.assert_allclose(q_values, tfdist.load_policy(mixed_run).values([[1]]), atol=1e-5)


def run_with_outputs(width):
    import keras

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(width)])
    return Training(lambda: Switches(MultiDiscrete([3, 3]), lambda *_: 0), algorithm="dqn", model=model)


@pytest.mark.parametrize(("width", "is_joint"), [(6, False), (9, True)])
def test_a_users_model_may_value_options_or_combinations(width, is_joint, tf):
    assert run_with_outputs(width).network.choices.is_joint == is_joint


def test_a_model_with_another_number_of_values_is_told_both_numbers(tf):
    with pytest.raises(tfdist.ConfigError, match=r"gives 7 q_values.* 6 options.* 9 combinations"):
        run_with_outputs(7)
