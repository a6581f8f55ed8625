import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st

from tfdist.algorithms.replay import Replay
from tfdist.core.experience import Experience
from tfdist.core.spaces import Spaces

SPACES = Spaces(Box(0, 2**15 - 1, (), np.int16), Discrete(2))


class World:
    """Each observation is a new number, and `history` maps it to the transition that it began."""

    def __init__(self, generator, ending=0.15):
        self.generator, self.ending, self.history, self.current, self.count = generator, ending, {}, {}, 0

    def fresh(self):
        self.count += 1
        return self.count

    def batch(self, steps, envs):
        columns = [[self.step(env) for _ in range(steps)] for env in envs]
        names = ("observations", "rewards", "next_observations", "terminated", "truncated", "discounts", "elapsed")
        fields = {name: np.array([[row[i] for row in column] for column in columns]).T for i, name in enumerate(names)}
        blank = dict.fromkeys(Experience.__dataclass_fields__)
        return Experience(**{**blank, **fields, "actions": fields["observations"] % 2, "env_indices": np.array(envs)})

    def step(self, env):
        here, after = self.current.pop(env, None) or self.fresh(), self.fresh()
        terminated, truncated = self.generator.random(2) < self.ending
        own = (self.generator.random(), self.generator.choice([0, 0.25, 1, 30]))  # the discount and the time
        self.history[here] = (here, self.generator.normal(), after, terminated, truncated, *own)
        if not (terminated or truncated):
            self.current[env] = after
        return self.history[here]

    def n_step(self, observation, n, discount, is_timed):
        total, weight = 0.0, 1.0
        for _ in range(n):
            if observation not in self.history:
                break
            _, reward, observation, terminated, _, own_discount, time = self.history[observation]
            total += weight * reward
            weight *= discount ** (time if is_timed else 1) * own_discount * (not terminated)
        return total, weight, observation


@given(st.integers(0, 999), st.integers(1, 5), st.integers(1, 4), st.sampled_from([60, 1000]), st.booleans())
def test_n_step_targets_match_a_walk_through_the_episodes(seed, steps, n, capacity, is_timed):
    generator = np.random.default_rng(seed)
    world, replay = World(generator), Replay(SPACES, capacity, None, is_timed=is_timed)
    for _ in range(10):
        replay.add(world.batch(steps, [0, 1, 0]))
        if generator.random() < 0.2:
            world.current.clear()  # the worker restarts
    drawn = replay.transitions(replay.draw(generator, (1, 80), 0)[0][0], n, 0.9)
    expected = np.array([world.n_step(observation, n, 0.9, is_timed) for observation in drawn["observations"]])
    found = np.stack([drawn["rewards"], drawn["discounts"], drawn["next_observations"]], 1)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert (drawn["actions"] == drawn["observations"] % 2).all()


def test_each_observation_is_stored_once_in_its_own_dtype():
    world, replay = World(np.random.default_rng(0)), Replay(SPACES, 1000, None)
    for _ in range(10):
        replay.add(world.batch(4, [0, 1]))
    stored = replay.state()["frame0"]
    assert (sorted(stored), stored.dtype) == (list(range(1, world.count + 1)), np.int16)


def test_prioritised_draws_follow_the_paper():
    generator = np.random.default_rng(0)
    world, replay = World(generator, ending=0), Replay(SPACES, 100, None, priority_exponent=0.6)
    replay.add(world.batch(4, [0]))
    replay.prioritize(np.arange(4), np.array([1.0, -2, 0.5, 8]))
    replay.add(world.batch(1, [0]))  # a new transition gets the highest priority so far
    priorities = np.array([1, 2, 0.5, 8, 8]) ** 0.6
    chances = priorities / priorities.sum()
    (slots,), (weights,) = replay.draw(generator, (1, 100_000), correction=0.4)
    np.testing.assert_allclose(np.bincount(slots) / 100_000, chances, atol=0.005)
    expected = (5 * chances) ** -0.4
    assert weights == pytest.approx((expected / expected.max())[slots], rel=1e-4)


@pytest.mark.parametrize("n_steps", [1, 3])
def test_each_stratified_minibatch_has_the_replays_mean_return(n_steps):
    generator = np.random.default_rng(0)
    world, replay = World(generator), Replay(SPACES, 1000, None)
    for index in range(20):  # more than the ring holds
        batch = world.batch(30, [0, 1])
        batch.rewards[index, 0] = -1500 * (index % 6 == 0)
        replay.add(batch)
    every_slot = np.flatnonzero(replay.state()["priority"])
    expected = replay.transitions(every_slot, n_steps, 1)["rewards"].mean()
    slots, weights = replay.draw_stratified(generator, (200, 256), 100, n_steps)
    means = (weights * replay.transitions(slots, n_steps, 1)["rewards"]).mean(1)
    assert means.mean() == pytest.approx(expected, rel=0.05)
    uniform = replay.transitions(replay.draw(generator, (200, 256), 0)[0], n_steps, 1)["rewards"].mean(1)
    assert means.std() < uniform.std() / 4
