"""What `set_env` does to envs, and what events and rows of metrics hold."""

import copy
import dataclasses
import pickle
from types import MappingProxyType, SimpleNamespace

import gymnasium
import numpy as np
import pytest
from chunks import PLAIN
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from in_process import pool_of, sampler_of

import tfdist
from tfdist.config import tagged
from tfdist.core.chunk import Chunk, Sums
from tfdist.core.events import attach_run
from tfdist.reporting.statistics import RunStatistics


def state(**attributes):
    return {name: tagged.dumps(value) for name, value in attributes.items()}


def cartpoles(kind):
    return lambda num_envs: kind([lambda: gymnasium.make("CartPole-v1")] * num_envs)


class OldStyle:
    """Of the old Gym's shape, inside a wrapper that forwards what it lacks."""

    def __init__(self):
        self.env = gymnasium.make("CartPole-v1").unwrapped

    def __getattr__(self, name):
        return getattr(self.env, name)


@pytest.mark.parametrize(
    ("env", "vector"),
    [
        ("CartPole-v1", False),
        (OldStyle, False),
        ("CartPole-v1", True),
        (cartpoles(SyncVectorEnv), True),
        (cartpoles(AsyncVectorEnv), True),
    ],
    ids=["wrapped", "adapted", "native", "sync", "async"],
)
def test_an_attribute_is_set_only_where_the_simulator_has_it(env, vector):
    pool = pool_of(env, 2, vector_env=vector)
    sampler = sampler_of(pool)

    def first_push():
        return np.diff(sampler.sample([0, 1], 1, PLAIN).unrolls[0].frames[0][:, :, 1], axis=0)[0]

    try:
        np.testing.assert_allclose(first_push(), -0.195, atol=0.003)
        pool.set_state([0, 1], state(force_mag=20.0))
        np.testing.assert_allclose(first_push(), -0.39, atol=0.003)
        with pytest.raises(tfdist.ConfigError, match="no attribute or settable property 'force_magnitude'"):
            pool.set_state([0, 1], state(force_magnitude=1))
    finally:
        pool.close()


class Tuned(gymnasium.Wrapper):
    def __init__(self, made):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.calls, self.breaks = [], False
        made.append(self)

    level = property(fset=lambda self, value: self.calls.append(value))
    score = property(lambda self: 0)

    def reset(self, **arguments):
        self.calls.append("reset")
        return super().reset(**arguments)

    def step(self, action):
        if self.breaks:
            raise ConnectionError
        return super().step(action)


MADE = []


def tuned():
    return Tuned(MADE)


@pytest.fixture
def tuned_pool():
    MADE.clear()
    pool = pool_of("CartPole-v1", restart_on=ConnectionError)
    pool = type(pool)(dataclasses.replace(pool._factory, source=tuned), [0, 1], pool.watchdog, print, 0)
    pool.open([0, 1])
    for attributes in ({"level": [1]}, {"level": [1], "gravity": 1.0}):
        pool.set_state([0, 1], state(**attributes))
    return pool


def test_a_setter_runs_once_for_each_change(tuned_pool):
    assert MADE[0].calls == MADE[1].calls == ["reset", [1]]
    assert MADE[0].calls[1] is not MADE[1].calls[1]


def test_a_replaced_env_is_set_before_its_first_reset(tuned_pool):
    MADE[0].breaks = True
    sampler_of(tuned_pool).sample([0], 1, PLAIN)
    assert (MADE[2].calls, MADE[2].unwrapped.gravity) == ([[1], "reset"], 1.0)


def test_only_what_can_be_assigned_is_settable(tuned_pool):
    assert tuned_pool.settable_names() & {"level", "gravity", "score", "step"} == {"level", "gravity"}


def test_an_events_run_is_no_part_of_its_data():
    update = tfdist.Update(steps=1, episodes=0, policy_version=1, metrics=MappingProxyType({"loss": 1.0}))
    for event in (update, tfdist.Episode(1.0, 2, 0), tfdist.Saved(path="a", steps=1, policy_version=1)):
        assert event.run is None
        attach_run(event, run := SimpleNamespace(is_open=True, unpicklable=lambda: 0))
        assert event.run is run
        assert list(vars(event)) == [field.name for field in dataclasses.fields(event)]
        for other in (pickle.loads(pickle.dumps(event)), copy.deepcopy(event)):
            assert (other == event, other.run) == (True, None)
        run.is_open = False
        assert event.run is None


def test_an_update_has_the_keys_of_a_row_for_itself_alone():
    statistics, updates = RunStatistics(iter(range(100)).__next__), []
    for version, success in enumerate([0.0, 1.0]):
        episode = tfdist.Episode(success, 4, 0, {"is_success": success})
        statistics.count(
            [Chunk(version=version, steps=4, columns=1, episodes=[episode], sums=Sums({"info/x": (success, 1)}))]
        )
        statistics.log({"level": version})
        statistics.updated({"loss": 2 * success}, version + 1)
        updates.append(statistics.last_update)
    row, keys = statistics.row(), ("success_rate", "info/x", "loss", "level", "steps")
    assert list(row) == list(updates[0]) == list(updates[1])
    assert [[one[key] for key in keys] for one in (*updates, row)] == [
        [0, 0, 0, 0, 4],
        [1, 1, 2, 1, 8],
        [0.5, 0.5, 1, 1, 8],
    ]
