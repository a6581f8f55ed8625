import gymnasium
import numpy as np
import pytest
import toys
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from in_process import SMALL_ENGINE, Training, pool_of

import tfdist
from tfdist.core.spaces import Spaces

QUICK = {"batch_steps": 128, "unroll_steps": 8, "minibatch_steps": 128, "epochs": 4, "learning_rate": 0.01}
DARK = np.zeros((3, 8, 8), np.uint8)

# Each kind of space appears once as an observation and once as an action, with a member for each of two cues.
KINDS = {
    "Discrete": (Discrete(3, start=-5), [-5, -3]),
    "MultiDiscrete": (MultiDiscrete([2, 3], start=[1, -1]), [np.array([1, 1]), np.array([2, -1])]),
    "MultiBinary": (MultiBinary(2), [np.int8([0, 1]), np.int8([1, 0])]),
    "Box": (Box(-1, 3, (2, 1), np.float64), [np.array([[0.0], [2]]), np.array([[2.0], [1]])]),
    "Dict and Tuple": (
        Dict(b=Tuple([Discrete(2), Box(-1, 1, (1,))]), a=MultiBinary(1)),
        [{"b": (0, np.float32([0.5])), "a": np.int8([1])}, {"b": (1, np.float32([-0.5])), "a": np.int8([0])}],
    ),
}


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind == "MultiBinary")) for kind in (*KINDS, "image")]
)
def test_ppo_finds_the_best_policy_for_each_kind_of_space(kind):
    seen = KINDS.get(kind, (Box(0, 255, DARK.shape, np.uint8), [DARK, DARK + 200]))
    space, best = KINDS.get(kind, KINDS["Discrete"])
    settings, updates = ({**QUICK, "learning_rate": 0.001}, 20) if kind == "image" else (QUICK, 12)
    model = {"hidden": [16], "initial_log_std": -1}
    run = Training(toys.Cued(*seen, space, best), algorithm=settings, model=model).train(updates)
    assert kind != "image" or run.batch().observations.dtype == np.uint8
    policy = run.policy()
    for observation, wanted in zip(seen[1], best, strict=True):
        found = policy.act(observation)
        assert space.contains(found)
        np.testing.assert_allclose(*(gymnasium.spaces.flatten(space, one) for one in (found, wanted)), atol=0.35)


def test_actions_are_valid_for_every_odd_kind_of_bound():
    space = Box(
        np.array([-np.inf, 5, -np.inf, -0.1, 2, -3e38]), np.array([np.inf, np.inf, -7, 1e3, 2, 3e38]), dtype=np.float64
    )
    best = [np.array([0, 5, -7, 0, 2, 0])] * 2
    run = Training(toys.Cued(Discrete(2), [0, 1], space, best), algorithm=QUICK, inference=SMALL_ENGINE).train(2)
    batch = run.batch()  # the env has checked each action that it got
    assert np.isfinite(batch.actions).all()
    assert np.isfinite(batch.log_probs).all()
    assert np.abs(batch.actions).max() < 1e4


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_huge_observation_does_not_outweigh_the_mask(algorithm):
    settings = {"name": algorithm, "batch_steps": 4, "unroll_steps": 4}
    policy = Training(toys.Recall, algorithm=settings, model={"activation": "relu"}, inference=SMALL_ENGINE).policy()
    for observation in np.random.default_rng(0).normal(size=(10, 2)) * 1e18:
        for greedy in (True, False):
            assert [policy.act(observation, mask=mask, deterministic=greedy) for mask in np.eye(3)] == [0, 1, 2]


def test_very_low_logits_do_not_give_a_choice_beyond_its_range(tf):
    from tfdist.policy.distributions import Categorical

    choices = Categorical(tf.constant([[-3e12, -2e12, -1e12, -2e12, -3e12]]), [2, 3])
    assert choices.sample(tf.zeros((1, 5))).numpy().tolist() == [[1, 0]]


def test_on_taxi_no_masked_action_is_taken_in_training_or_evaluation():
    class Strict(gymnasium.Wrapper):
        def step(self, action):
            assert self.unwrapped.action_mask(self.unwrapped.s)[action]
            return self.env.step(action)

    taxi = max(name for name in gymnasium.registry if name.startswith("Taxi-"))
    run = Training(taxi, env_wrappers=[Strict], algorithm=QUICK, model={"hidden": [8]}, inference=SMALL_ENGINE).train(4)
    batch = run.batch()
    assert not batch.action_masks.all()
    assert np.take_along_axis(batch.action_masks, batch.actions[..., None], -1).all()
    assert run.mean_return(2) <= 20
    assert [run.policy().act(0, mask=np.eye(6)[only]) for only in (5, 2)] == [5, 2]


class MaskInObservation(gymnasium.ObservationWrapper):
    observation_space = Dict(action_mask=MultiBinary(2), age=Box(0, 1, (1,)))

    def observation(self, observation):
        return {"action_mask": [0, 1], "age": observation}


class MaskByMethod(toys.Steady):
    def action_masks(self):
        return [False, True]


@pytest.mark.parametrize(
    "env",
    [
        lambda: toys.Scripted(Discrete(1), 0, [], first_info={"action_mask": np.int8([0, 1])}),
        lambda: MaskInObservation(toys.Steady()),
        lambda: gymnasium.wrappers.TimeLimit(MaskByMethod(), 5),
    ],
    ids=["info", "observation", "method"],
)
def test_a_mask_is_found_by_each_convention(env):
    assert pool_of(env).frame[-1].tolist() == [[False, True]]


def test_a_mask_that_allows_nothing_is_refused():
    with pytest.raises(tfdist.EnvError, match="allows no action"):
        pool_of(toys.Scripted(Discrete(1), 0, [], first_info={"action_mask": [0, 0]}))


def test_other_spaces_are_refused_by_name():
    with pytest.raises(tfdist.ConfigError, match=r"observation\['note'\] is Text"):
        pool_of(toys.Scripted(Dict(note=Text(5)), {"note": "a"}, []))


def test_a_dict_with_its_keys_in_another_order_is_told_so():
    def of(**parts):
        return Spaces(Dict(**parts), Discrete(2))

    number = Box(0, 1, (1,))
    assert "another order" in of(size=number, delay=number).how_to_fit(of(delay=number, size=number))
    assert of(size=number, delay=number).how_to_fit(of(size=number)) == "make them equal"
