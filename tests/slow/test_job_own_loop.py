"""A Keras user's actor-critic moves its sampling onto workers, and keeps its model, loss, checkpoints and summaries."""

import json
import signal
import sys

import pytest
from processes import Command, install_beside
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROUNDS_ALONE, ROUNDS = 3, 150
PARTS = """
import gym_simplegrid, gymnasium, keras


class ToTheCorner(gymnasium.Wrapper):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed, options={"goal_loc": 63, **(options or {})})


def make_env():
    return ToTheCorner(gymnasium.make("SimpleGrid-8x8-v0", max_episode_steps=50))


@keras.saving.register_keras_serializable()
class ActorCritic(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.cells = keras.layers.Embedding(64, 32)
        self.common = keras.layers.Dense(64, "relu")
        self.actor = keras.layers.Dense(4)
        self.critic = keras.layers.Dense(1)

    def call(self, cells):
        features = self.common(self.cells(cells))
        return self.actor(features), self.critic(features)
"""
LEARNER = """
import keras, numpy as np, tensorflow as tf
from parts import ActorCritic, make_env

keras.utils.set_random_seed(0)
model, optimizer, rounds = ActorCritic(), keras.optimizers.Adam(0.01), tf.Variable(0, dtype=tf.int64)
checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer, rounds=rounds)
manager = tf.train.CheckpointManager(checkpoint, "checkpoints", max_to_keep=3)
manager.restore_or_initialize()
writer = tf.summary.create_file_writer("logs")
print("FROM", int(rounds))


@tf.function(reduce_retracing=True)
def train_step(cells, actions, rewards, next_cells, terminated):
    targets = rewards + 0.95 * model(next_cells)[1][:, 0] * (1 - tf.cast(terminated, tf.float32))
    with tf.GradientTape() as tape:
        logits, values = model(cells, training=True)
        errors = targets - values[:, 0]
        surprise = keras.losses.sparse_categorical_crossentropy(actions, logits, from_logits=True)
        entropy = keras.losses.categorical_crossentropy(tf.nn.softmax(logits), logits, from_logits=True)
        loss = tf.reduce_mean(surprise * tf.stop_gradient(errors) + errors**2 - 0.1 * entropy)
    optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))
    with writer.as_default():
        tf.summary.scalar("loss", loss, step=rounds)
    writer.flush()
    rounds.assign_add(1)
"""
ALONE = f"""{LEARNER}
env, act = make_env(), tf.function(lambda cell: tf.random.categorical(model(cell[None])[0], 1)[0, 0])
env.reset(seed=0)
while rounds < {ROUNDS_ALONE}:
    steps = []
    for _ in range(16):
        (cell, _), terminated, truncated = env.reset(), False, False
        while not (terminated or truncated):
            action = int(act(np.array(cell)))
            next_cell, reward, terminated, truncated, _ = env.step(action)
            steps.append((cell, action, np.float32(reward), next_cell, terminated))
            cell = next_cell
    train_step(*map(np.array, zip(*steps)))
    manager.save()
"""
ON_WORKERS = f"""{LEARNER}
import tfdist

with tfdist.Chief(env=make_env, model=model) as chief:
    while rounds < {ROUNDS}:
        steps = [(e.observations, e.actions, e.rewards, e.next_observations, e.terminated) for e in chief.episodes(16)]
        train_step(*map(np.concatenate, zip(*steps)))
        chief.publish()
        manager.save()
        print("ROUND", int(rounds), flush=True)
print("OPTIMIZER", int(optimizer.iterations))
model.save("trained.keras")
"""
WITHOUT_TFDIST = """
import json, sys
sys.modules["tfdist"] = None
import keras, numpy as np
from parts import make_env

moves, env, lengths = np.argmax(keras.saving.load_model("trained.keras")(np.arange(64))[0], -1), make_env(), []
grid, shortest = env.unwrapped.model, {(7, 7): 0}
for row, column in (queue := [(7, 7)]):
    for near in (row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1):
        if near not in shortest and grid.is_in_bounds(*near) and grid.is_free(*near):
            shortest[near] = shortest[row, column] + 1
            queue.append(near)
for start in queue[1:]:
    (cell, _), terminated, truncated = env.reset(options={"start_loc": start}), False, False
    while not (terminated or truncated):
        cell, _, terminated, truncated, info = env.step(moves[cell])
    lengths.append((info["step_count"], shortest[start]))
print("LENGTHS", json.dumps(lengths))
"""


def number_after(word, output):
    return json.loads(output.rpartition(word)[2].splitlines()[0])


@pytest.mark.timeout(600)
def test_a_keras_loop_goes_on_from_its_own_checkpoint_on_workers_and_finds_short_paths(tmp_path):
    env = install_beside(tmp_path, "gym-simplegrid")
    (tmp_path / "parts.py").write_text(PARTS)

    def python(script):
        (tmp_path / "script.py").write_text(script)
        return Command([sys.executable, "script.py"], tmp_path, env)

    with python(ALONE) as alone:
        alone.succeeds()
    with python(ON_WORKERS) as stopped:
        stopped.says("ROUND 10\n")
        stopped.process.send_signal(signal.SIGINT)
        assert stopped.wait() == -signal.SIGINT, stopped.output
        stopped.leaves_nothing()
    with python(ON_WORKERS) as resumed:
        resumed.succeeds()
    with python(WITHOUT_TFDIST) as used:
        taken, shortest = zip(*number_after("LENGTHS", used.succeeds()), strict=True)

    print(f"{sum(taken)} steps from {len(taken)} cells, against {sum(shortest)}")
    assert number_after("FROM", stopped.output) == ROUNDS_ALONE
    assert 10 <= number_after("FROM", resumed.output) < ROUNDS
    assert number_after("OPTIMIZER", resumed.output) == ROUNDS
    summaries = EventAccumulator(str(tmp_path / "logs"), {"tensors": 0}).Reload()
    assert {event.step for event in summaries.Tensors("loss")} == set(range(ROUNDS))
    assert "Gradients do not exist" not in stopped.output + resumed.output
    assert sum(taken) <= 3 * sum(shortest), "an untrained model takes six times as many"
