"""What `check` says of Gymnasium's own envs, as they are and with one ordinary mistake put in."""

import random
import time
import warnings
from functools import partial

import gymnasium
import numpy as np
import pytest
from games import Guessing, Nim
from gymnasium import wrappers
from gymnasium.spaces import Box, Dict
from in_process import pool_of
from set_envs import Backends, Offers

import tfdist
from tfdist.tools.env_notes import notes_on
from tfdist.tools.env_play import RandomPlay, describe_play
from tfdist.tools.env_probe import gather_evidence
from tfdist.tools.regression import correlations, fit

CART, SWING, LAKE = "CartPole-v1", "Pendulum-v1", "FrozenLake-v1"
WITH_TIME = [{"name": "TimeLimit", "kwargs": {"max_episode_steps": 19}}, "TimeAwareObservation"]


def make(name, **kwargs):
    return gymnasium.make(name, disable_env_checker=True, **{"max_episode_steps": 60, **kwargs})


class Changed(gymnasium.Wrapper):
    """An env in which `change(self, observation, reward, terminated, truncated, info)` rewrites each step's result."""

    def __init__(self, name, change, seed_of=lambda seed: seed, **kwargs):
        super().__init__(make(name, **kwargs))
        self.change = change
        self.seed_of = seed_of
        self.steps_ever = 0

    def reset(self, *, seed=None, options=None):
        self.first, info = self.env.reset(seed=self.seed_of(seed))
        self.previous = self.first
        self.steps = self.total = 0
        return self.first, info

    def step(self, action):
        result = self.env.step(action)
        self.steps += 1
        self.steps_ever += 1
        self.total += result[1]
        changed = self.change(self, *result)
        self.previous = result[0]
        return changed


def same(_, *result):
    return result


def seeing(name, function, size=None):
    env = make(name)
    return wrappers.TransformObservation(env, function, Box(-np.inf, np.inf, (size,)) if size else None)


def acting(name, function, space=None):
    return wrappers.TransformAction(make(name), function, space)


def paying(name, function):
    return wrappers.TransformReward(make(name), function)


class Walk(gymnasium.Env):
    """A point that is paid for being near a goal, which it may not be shown."""

    action_space = Box(-1, 1, (1,))

    def __init__(self, shows_goal=True, goes_home=True):
        self.observation_space = Box(-np.inf, np.inf, (1 + shows_goal,))
        self.goes_home = goes_home
        self.state = np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[not self.goes_home :] = self.np_random.uniform(-1, 1, 1 + self.goes_home)
        self.steps = 0
        return self.state[: self.observation_space.shape[0]].copy(), {}

    def step(self, action):
        self.state[0] += 0.1 * action[0]
        self.steps += 1
        reward = -abs(float(self.state[0] - self.state[1]))
        return self.state[: self.observation_space.shape[0]].copy(), reward, False, self.steps == 20, {}


class WalkToAGoal(gymnasium.ObservationWrapper):
    """A `Walk` with the observation of a goal env, in which the achieved goal repeats the state."""

    def __init__(self):
        super().__init__(Walk())
        self.observation_space = Dict(
            {key: Box(-np.inf, np.inf, (1,)) for key in ("observation", "achieved_goal")}
            | {"desired_goal": Box(-1, 1, (2,))}
        )

    def observation(self, state):
        return {"observation": state[:1], "achieved_goal": state[:1], "desired_goal": np.float32([state[1], 0])}


class Cooling(Walk):
    """A `Walk` whose point falls half of the way to 0 in every step, and so seems to change its scale."""

    def __init__(self):
        super().__init__(shows_goal=False)

    def step(self, action):
        self.state *= [0.5, 0]
        return super().step(action)


class Scheduled(Walk):
    """A `Walk` whose goal follows `goals`, one for each step. Its episodes terminate when they run out."""

    def __init__(self, goals=(-0.5,) * 10 + (0.5,) * 10):
        super().__init__()
        self.goals = goals

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[1] = self.goals[0]
        return self.state.copy(), {}

    def step(self, action):
        self.state[1] = self.goals[self.steps + 1]
        observation, reward, *_ = super().step(action)
        return observation, reward, self.steps == len(self.goals) - 1, False, {}


MISTAKES = {
    "no reward": (lambda: paying(SWING, lambda _: 0.0), "reward was always 0"),
    "a cost for staying alive": (lambda: paying(CART, lambda r: -r), "pays for ending early"),
    "a shaped cost for staying alive": (
        lambda: Changed(CART, lambda _, o, r, *rest: (o, -0.1 - abs(o[2]), *rest)),
        "pay for ending early",
    ),
    "a cost as the reward": (lambda: paying(SWING, lambda r: -r), "pays for moving away from 0"),
    "effort as the reward": (lambda: paying("MountainCarContinuous-v0", lambda r: -r), "lowest with action[0] near 0"),
    "a named cost as the reward": (
        lambda: Changed(SWING, lambda _, o, r, a, b, i: (o, float(o[0] + 1), a, b, {"cost": o[0] + 1})),
        "rose with info['cost']",
    ),
    "a global generator": (lambda: seeing(CART, lambda o: o + np.random.normal(0, 1e-3)), "global generator"),
    "a penalty at the goal": (lambda: paying(LAKE, lambda r: -r), "only rewards were negative"),
    "a running total": (lambda: Changed(SWING, lambda e, o, r, *rest: (o, e.total, *rest)), "running total"),
    "a reward that is noise": (
        lambda: Changed(SWING, lambda e, o, r, *rest: (o, e.np_random.normal(), *rest)),
        "gave the same rewards",
    ),
    "a hidden goal": (lambda: Walk(shows_goal=False), "may depend on a hidden state"),
    "hidden velocities": (lambda: seeing(CART, lambda o: o[::2], 2), "velocity or another state may be hidden"),
    "a schedule with no clock": (Scheduled, "observation[1] changed at step 10 of every episode"),
    "a stuck sensor": (lambda: seeing(CART, lambda o: o * [1, 1, 0, 1]), "observation[2] never changed"),
    "a copied feature": (lambda: seeing(CART, lambda o: o[[0, 1, 2, 2]]), "[3] always equalled observation[2]"),
    "degrees for radians": (lambda: seeing(CART, lambda o: o * [1, 1, 57, 1]), "observation[2] went outside"),
    "the first observation": (lambda: Changed(CART, lambda e, o, *rest: (e.first, *rest)), "No step changed"),
    "an old observation": (lambda: Changed(CART, lambda e, o, *rest: (e.previous, *rest)), "1 step late"),
    "a reset in other units": (
        lambda: Changed(SWING, lambda e, o, *rest: (o / 100, *rest)),
        "jumped in the first step",
    ),
    "a step in larger units": (
        lambda: Changed(SWING, lambda e, o, *rest: (o * 10, *rest)),
        "observation[0], observation[1] had another scale",
    ),
    "a step in units of half the size": (
        lambda: Changed(CART, lambda e, o, *rest: (o * [2, 1, 1, 1], *rest)),
        "observation[0] had another scale",
    ),
    "an ignored action": (lambda: acting(SWING, lambda a: 0 * a), "may ignore its action"),
    "an ignored part": (lambda: acting(SWING, lambda a: a[:1], Box(-2, 2, (2,))), "Changing action[1] never"),
    "a rounded action": (lambda: acting(SWING, np.trunc), "clip or round"),
    "two actions as one": (lambda: acting("MountainCar-v0", lambda a: min(a, 1)), "actions 1, 2 had the same"),
    "an ignored seed": (lambda: Changed(CART, same, lambda _: None), "may ignore its seed"),
    "a fixed seed": (lambda: Changed(CART, same, lambda _: 42), "began with the same observation"),
    "a position that is kept": (lambda: Walk(goes_home=False), "began with observation[0] as the last one ended"),
    "a clock that is kept": (
        lambda: Changed(SWING, lambda e, o, r, _, __, i: (o, r, False, e.steps_ever >= 50, i)),
        "Every episode but the first ended after one step",
    ),
    "a time limit that terminates": (
        lambda: Changed(SWING, lambda e, o, r, _, cut, i: (o, r, cut, False, i)),
        "Every episode terminated at step 60",
    ),
    "a time limit among failures": (
        lambda: Changed(CART, lambda e, o, r, over, cut, i: (o, r, over or cut, cut, i), max_episode_steps=25),
        "terminated at step 25",
    ),
    "swapped flags": (lambda: Changed(CART, lambda e, o, r, a, b, i: (o, r, b, a, i)), "truncated at different steps"),
    "no time limit": (lambda: make(SWING).unwrapped, "had not ended after 1,200 steps"),
    "no termination": (lambda: Changed(LAKE, lambda e, o, r, _, *rest: (o, r, False, *rest)), "stopped changing"),
}


def played(env, **settings):
    (evidence,) = gather_evidence(pool_of(env, **settings), 1200).values()
    return RandomPlay(evidence)


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_note_points_to_the_mistake(mistake):
    env, expected = MISTAKES[mistake]
    notes = notes_on(played(env), is_game=False)
    assert any(expected in note for note in notes), notes
    assert len(notes) <= 4, notes


@pytest.mark.parametrize(
    ("env", "settings", "expected"),
    [
        (SWING, {}, []),
        (CART, {}, ["The reward was always 1."]),
        (CART, {"vector_env": True, "count": 3}, ["The reward was always 1."]),
        (Walk, {}, ["observation[1] changed only at a reset."]),
        (WalkToAGoal, {}, []),
        (Cooling, {}, []),
        (Scheduled, {"env_wrappers": WITH_TIME}, []),
        (lambda: Scheduled((-0.5, 0.5) * 10), {}, ["Every episode terminated at step 19."]),
    ],
)
def test_a_sound_env_gets_only_the_notes_that_are_true_of_it(env, settings, expected):
    notes = notes_on(played(env, **settings), is_game=False)
    assert [note[: note.index(". ") + 1] for note in notes] == expected


def test_an_ending_is_not_said_to_pay_if_calmer_actions_would_earn_more():
    """As in Ant-v5, random actions cost more than the reward for staying alive."""
    play = played(lambda: Changed(CART, lambda e, o, r, *rest: (o, 1 - 2 * e.np_random.exponential(), *rest)))
    assert correlations(play.lengths[:, None], play.returns)[0] < -0.6
    assert [note for note in notes_on(play, is_game=False) if "ending early" in note] == []


class Jobs(gymnasium.Env):
    """Shows up to three jobs, or none. Their second number is stuck."""

    observation_space = gymnasium.spaces.Sequence(Box(5, 9, (2,)), stack=True)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        sizes = self.np_random.integers(5, 10, self.np_random.integers(4))
        return np.float32([[size, 7] for size in sizes]).reshape(-1, 2), float(action), False, not len(sizes), {}


def test_a_set_is_described_without_its_padding():
    play = played(Jobs)
    ranges = ["len(observation): 0 to 3", "observation[i][0]: 5 to 9", "observation[i][1]: always 7"]
    assert describe_play(play)[2:] == ranges
    of_features = [note.partition(". ")[0] for note in notes_on(play, is_game=False) if "observation[" in note]
    assert of_features == ["observation[i][1] never changed"]


@pytest.mark.parametrize(
    ("env", "choose", "count"), [(Backends, "backends", 0), (lambda: Offers(masked=True), "offers", 1)]
)
def test_a_sound_env_with_a_set_gets_no_note_on_its_features(env, choose, count):
    assert len(notes_on(played(env, choose=choose), is_game=False)) == count


class GuessingGlobally(Guessing):
    def reset(self, seed=None, options=None):
        self.generator = np.random
        return super().reset()


@pytest.mark.parametrize(("game", "count"), [(Guessing, 0), (Nim, 0), (GuessingGlobally, 1)])
def test_a_game_that_draws_from_a_global_generator_is_told_so_once(game, count):
    found = gather_evidence(pool_of(game), 400).values()
    notes = [note for evidence in found for note in notes_on(RandomPlay(evidence), is_game=True)]
    assert sum("weights then depend on `workers`" in note for note in notes) == count


def test_an_action_whose_bounds_are_the_largest_floats_stays_small():
    largest = np.finfo(np.float32).max
    assert np.abs(played(lambda: acting(SWING, lambda a: a, Box(-largest, largest, (1,)))).actions).max() <= 1


class Counting(gymnasium.Env):
    observation_space = Box(0, 9, (3,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, seconds=0.0):
        self.seconds = seconds

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(3, np.float32), {}

    def step(self, action):
        time.sleep(self.seconds)
        self.steps += 1
        return np.float32([self.steps, 0, 0]), 6.0 * (self.steps == 4), False, self.steps == 4, {}


def test_the_description_gives_what_was_seen():
    assert describe_play(played(Counting)) == [
        "In 1,200 random steps, 300 episodes ended: 0 terminated, 300 truncated. Lengths: always 4.",
        "Rewards: 0 to 6, mean 1.5, and 0 in all but 300 steps (25%). Returns: always 6.",
        "observation: [0] 0 to 4, [1]..[2] always 0",
    ]


def test_a_narrow_range_far_from_zero_gets_the_digits_that_show_it():
    play = played(lambda: seeing(SWING, lambda o: np.sign(o[:2]) * [0.2, 0.002] + [300.2, 1.002], 2))
    assert describe_play(play)[2] == "observation: [0] 300 to 300.4, [1] 1 to 1.004"


def test_a_slow_env_gets_few_steps_from_which_nothing_is_concluded(monkeypatch):
    monkeypatch.setattr("tfdist.tools.env_probe._RANDOM_SECONDS", 0.2)
    monkeypatch.setattr("tfdist.tools.env_probe._REPLAY_SECONDS", 0.2)
    play = played(Counting, env_kwargs={"seconds": 0.1})
    assert (len(play.rewards) <= 2, notes_on(play, is_game=False)) == (True, [])


def test_the_callers_global_generators_are_left_alone():
    random.seed(5)
    played(Counting)
    assert random.random() == random.Random(5).random()


@pytest.fixture
def check(monkeypatch, capsys):
    """A function that checks an env in this process, on 400 random steps, and returns what was printed."""
    monkeypatch.setattr("tfdist.tools.env_trial.gather_evidence", partial(gather_evidence, random_steps=400))

    def run(env, **settings):
        tfdist.check(env=env, workers=0, envs=1, inference="tensorflow", model={"hidden": [2]}, **settings)
        return capsys.readouterr().out

    return run


def test_check_passes_an_env_that_only_has_notes(check):
    said = check("CartPole-v1", info_keys="cost")
    assert said.count("Note: The reward was always 1.") == 1
    assert said.endswith("No problems found. Check that the note above describes what you intend.\n")


def test_check_describes_an_evaluation_env_that_differs(check):
    said = check(lambda: Walk(), evaluation={"env": lambda: Walk(goes_home=False)})
    assert "may leave state behind" in said.partition("Evaluation env")[2]


def test_check_refuses_a_gpu_that_training_would_not_find(check, tf):
    if tf.config.get_visible_devices("GPU"):
        pytest.skip("needs a machine with no GPU")
    with pytest.raises(tfdist.ConfigError, match="device=gpu, but TensorFlow finds none"):
        check(CART, device="gpu")


def test_check_shows_a_warning_once_though_each_process_gives_it(capfd):
    def make_and_warn():
        warnings.warn("the solver is old", stacklevel=1)
        return gymnasium.make(CART)

    settings = {"start_method": "exec", "inference": "tensorflow", "model": {"hidden": [2]}}
    tfdist.check(env=make_and_warn, workers=1, envs=1, **settings)
    assert capfd.readouterr().err.count("UserWarning: the solver is old") == 1


def test_a_regression_explains_the_known_share_of_a_noisy_function():
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=(3000, 2))
    signal = np.abs(inputs[:, 0] - inputs[:, 1])
    noise = np.repeat(generator.normal(size=600), 5) * signal.std()
    found = fit(inputs, np.stack([signal, signal + noise], 1), np.ones(3000, bool))
    assert (*found.explained, found.persistence[1]) == pytest.approx((1, 0.5, 0.8), abs=0.06)
    assert correlations(inputs, noise) == pytest.approx(np.corrcoef(inputs.T, noise)[2, :2])
