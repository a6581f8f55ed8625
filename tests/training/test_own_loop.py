"""One Chief, in a process whose TensorFlow is running, with an env that only this process has registered."""

import dataclasses
import os
import sys
from types import SimpleNamespace

import gymnasium
import numpy as np
import psutil
import pytest
from processes import is_alive, rows

import tfdist
from tfdist.store.checkpoints import read_latest

SIBLING = """
import gymnasium, numpy as np

class Shelf(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(-99, 99, (3,)), gymnasium.spaces.Box(-1, 3, (1,))

    def __init__(self, path, env_index):
        self.price, self.index = float(open(path).read()), env_index
        open(f"index-{env_index}", "x").close()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.age = (options or {}).get("level", 99), 0
        return [self.index, self.level / 10, 0], {}

    def step(self, action):
        self.age += 1
        observation = [self.index, self.level / 10, self.np_random.normal()]
        return observation, self.price, self.age == self.level, False, {"stock": {"left": 3}}
"""


class Listener(tfdist.Callback):
    def __init__(self):
        self.heard, self.stop = [], False

    def on_update(self, event):
        self.heard.append(event)
        return self.stop

    on_episode = on_evaluation = on_checkpoint = on_end = lambda self, event: self.heard.append(event)


def tensorflow_state(tf):
    threads = tf.config.threading
    devices = [device.name for device in tf.config.list_logical_devices()]
    return tf.executing_eagerly(), devices, threads.get_intra_op_parallelism_threads(), tf.distribute.has_strategy()


@pytest.fixture(scope="module")
def run(tmp_path_factory, tf):
    import keras

    folder = tmp_path_factory.mktemp("own")
    (folder / "shelf.py").write_text(SIBLING)
    (folder / "price.txt").write_text("2.5")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.syspath_prepend(folder)
        gymnasium.register("Shelf-v7", "shelf:Shelf", kwargs={"path": "price.txt"}, max_episode_steps=6)
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)])
        model.predict(np.zeros((1, 3)), verbose=0)
        run = SimpleNamespace(folder=folder, model=model, listener=Listener(), before=tensorflow_state(tf))
        run.track = {"optimizer": keras.optimizers.Adam(0.1), "notes": {"level": 1}}
        settings = {"workers": 2, "envs_per_worker": 2, "directory": "run", "evaluation": {"episodes": 2}}
        with tfdist.Chief(env="Shelf-v7", model=model, track=run.track, callbacks=[run.listener], **settings) as chief:
            run.chief = chief
            yield run


def test_workers_find_an_env_that_only_the_caller_has_registered(run):
    (episode,) = run.chief.episodes(1)
    assert episode.rewards.tolist() == [2.5] * 6
    assert (episode.truncated.tolist(), episode.terminated.any()) == ([False] * 5 + [True], False)
    assert episode.observations.shape == episode.next_observations.shape == (6, 3)
    assert "shelf" not in sys.modules


def test_each_episode_gets_its_own_reset_options(run):
    levels = [1, 5, 2, 4, 3, 1, 2]
    episodes = run.chief.episodes(7, reset_options=[{"level": level} for level in levels])
    assert [len(episode.rewards) for episode in episodes] == levels
    assert all(episode.terminated[-1] for episode in episodes)
    assert [len(episode.rewards) for episode in run.chief.episodes(2, reset_options={"level": 2})] == [2, 2]


def test_asking_for_more_without_publishing_gives_more_of_the_same_version(run):
    start, published = run.chief.steps, run.chief.policy.version
    batches = list(run.chief.batches(steps=100, batch_steps=33, unroll_steps=7))
    assert [batch.rewards.shape for batch in batches] == [(7, 5)] * 3
    assert {version for batch in batches for version in batch.policy_versions.flat} == {published}
    assert run.chief.steps == start + 105


@pytest.fixture(scope="module")
def updated(run, tf):
    """The loop has made its one step of the optimizer, and published it as version 1."""
    chief, batch = run.chief, next(run.chief.batches(batch_steps=200, unroll_steps=10))
    with tf.GradientTape() as tape:
        log_probs = chief.distribution(batch.observations).log_prob(batch.actions)
    gradients = tape.gradient(log_probs, chief.trainable_variables)
    run.track["optimizer"].apply(gradients, chief.trainable_variables)
    chief.publish({"loss": 1.5})
    return SimpleNamespace(batch=batch, log_probs=log_probs, gradients=gradients)


def test_the_differentiable_distribution_matches_what_the_workers_sampled(run, updated):
    chief = run.chief
    assert updated.batch.actions.min() < -1, "actions are as sampled, before clipping"
    np.testing.assert_allclose(updated.log_probs, updated.batch.log_probs, atol=1e-4)
    assert sum(gradient is not None for gradient in updated.gradients) == len(run.model.trainable_variables) + 1
    after = next(chief.batches(batch_steps=8, unroll_steps=2))
    assert (after.policy_versions == 1).all()
    np.testing.assert_allclose(chief.distribution(after).log_prob(after.actions), after.log_probs, atol=1e-4)
    assert chief.model is run.model


def test_the_workers_return_the_mean_gradient_of_a_loss(run, tf):
    chief, traces = run.chief, []

    def loss_fn(episode):
        traces.append(1)
        first = episode.observations[0] * [0, 1, 0]
        return tf.reduce_sum(chief.model(first[None])) * tf.reduce_sum(episode.rewards)

    for _ in range(2):
        gradients, loss = chief.gradients(loss_fn, episodes=3, reset_options=[{"level": n} for n in (1, 2, 5)])
    with tf.GradientTape() as tape:
        expected = tf.reduce_mean([run.model(np.float32([[0, n / 10, 0]]))[0, 0] * 2.5 * n for n in (1, 2, 5)])
    assert (loss, len(traces)) == (pytest.approx(float(expected), rel=1e-4), 1)
    for found, wanted in zip(gradients, [*tape.gradient(expected, run.model.trainable_variables), [0]], strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_a_loss_over_a_batch_is_weighted_by_each_workers_share(run, tf):
    def loss_fn(batch):
        return tf.cast(tf.shape(batch.rewards)[1], tf.float32)

    assert run.chief.gradients(loss_fn, batch_steps=12, unroll_steps=4)[1] == pytest.approx((2 * 2 + 1 * 1) / 3)


def test_a_bad_argument_fails_that_call_alone(run, tf):
    chief, weight = run.chief, tf.Variable(1.0, name="weight")
    calls = {
        "whole number": lambda: chief.episodes(0),
        "episodes: 1,000,000,000 is over the limit": lambda: chief.episodes(10**9),
        "batch_steps: .* over the limit": lambda: chief.batches(batch_steps=1e12),
        "a list of 2": lambda: chief.episodes(2, reset_options=[{}]),
        "not plain data": lambda: chief.episodes(1, reset_options={"file": sys}),
        "or else batch_steps": lambda: chief.gradients(len),
        "cannot be traced": lambda: chief.gradients(lambda episode: episode.rewards.numpy(), episodes=1),
        "one number": lambda: chief.gradients(lambda episode: episode.rewards, episodes=1),
        "the variable weight": lambda: chief.gradients(lambda episode: weight * episode.rewards[0], episodes=1),
        "has no value": lambda: chief.values(np.zeros((1, 3))),
        "single numbers": lambda: chief.publish({"loss": [1, 2]}),
    }
    for said, call in calls.items():
        with pytest.raises(tfdist.ConfigError, match=said):
            call()
    assert next(chief.batches(batch_steps=4, unroll_steps=4)).rewards.shape == (4, 1)


@pytest.fixture(scope="module")
def closed(run, updated):
    """A callback has stopped the loop, which has left its block. Tests that need the chief open go above."""
    run.listener.stop, run.track["notes"]["level"] = True, 4
    children = psutil.Process().children(recursive=True)
    with run.chief as chief:
        published = [chief.publish() for _ in chief.batches(batch_steps=8, unroll_steps=2)]
        stopped = chief.stopped
    return SimpleNamespace(published=published, stopped=stopped, alive=[one for one in children if is_alive(one.pid)])


def test_a_run_that_a_callback_has_stopped_leaves_nothing(run, closed, tf):
    assert (closed.published, closed.stopped, closed.alive) == ([None], True, [])
    assert tensorflow_state(tf) == run.before
    with pytest.raises(tfdist.ConfigError, match="closed"):
        run.chief.episodes(1)


def test_callbacks_heard_each_kind_of_frozen_event(run, closed):
    heard = run.listener.heard
    assert [type(event).__name__ for event in heard[-4:]] == ["Update", "Evaluation", "Saved", "Result"]
    assert sum(type(event).__name__ == "Episode" for event in heard) == heard[-1].episodes
    assert heard[-3].policy.version == heard[-1].policy_version == 2
    for event in (heard[0], *heard[-4:]):
        with pytest.raises(dataclasses.FrozenInstanceError):
            event.steps = 0
    logged = rows(run.folder / "run/metrics.jsonl")
    assert (logged[0]["info/stock/left"], logged[0]["loss"]) == (3, 1.5)


def test_every_env_had_its_own_index_the_evaluators_included(run, closed):
    assert sorted(name for name in os.listdir(run.folder) if "index" in name) == [f"index-{i}" for i in range(6)]


def test_tracked_objects_come_back_from_the_checkpoint(run, closed):
    import keras

    from tfdist.store.tracked import restore

    fresh = {"optimizer": keras.optimizers.Adam(0.1), "notes": {}}
    restore(fresh, read_latest(run.folder / "run/checkpoints", print).state, run.chief.trainable_variables)
    assert (fresh["notes"], int(fresh["optimizer"].iterations)) == ({"level": 4}, 1)
    for restored, kept in zip(fresh["optimizer"].variables, run.track["optimizer"].variables, strict=True):
        np.testing.assert_array_equal(restored, kept)
