"""A loop of the user's own on two logical CPUs, which only a new process can set up. Prints what it saw, as JSON."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
import toys
from in_process import code_in

import tfdist

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
DEVICES = ["CPU:0", "CPU:1"]
docs = {"tf": tf, "keras": keras, "tfdist": tfdist, "devices": DEVICES}
code = code_in("docs/customizing.md", "MirroredStrategy")
exec(code.replace("200_000", "4096").replace("Chief(", "Chief(workers=0, "), docs)
strategy = docs["strategy"]  # the collective ops of two strategies would clash


def build():
    with strategy.scope():
        layers = [keras.layers.Dense(8, "tanh"), keras.layers.BatchNormalization(momentum=0.5), keras.layers.Dense(2)]
        return keras.Sequential([keras.Input((1,)), *layers]), keras.optimizers.Adam(0.05)


def on_each_device(variables):
    """The values on the first device, if those on the second are the same."""
    copies = [strategy.experimental_local_results(getattr(one, "_value", one)) for one in variables]
    assert all(len(pair) == 2 and np.array_equal(*(copy.numpy() for copy in pair)) for pair in copies)
    return [pair[0].numpy().tolist() for pair in copies]


def loop(directory, steps):
    model, optimizer = build()
    settings = {"env": toys.Push, "workers": 0, "envs": 8, "directory": directory, "algorithm": {"batch_steps": 128}}
    with tfdist.Chief(model=model, track={"optimizer": optimizer}, **settings) as chief:

        def replica_step(observations, actions, advantages):
            with tf.GradientTape() as tape:
                log_probs = chief.distribution(observations, training=True).log_prob(actions)
                loss = -tf.reduce_mean(log_probs * advantages) / strategy.num_replicas_in_sync
            optimizer.apply(tape.gradient(loss, chief.trainable_variables), chief.trainable_variables)

        step = tf.function(lambda shares: strategy.run(replica_step, shares))
        seen = {"first": on_each_device([*chief.trainable_variables, *optimizer.variables])}
        with strategy.scope():
            optimizer.build(chief.trainable_variables)
        for batch in chief.batches(steps=steps, unroll_steps=16):
            seen.setdefault("first_reward", float(batch.rewards.mean()))
            arrays = batch.observations, batch.actions, batch.rewards - batch.rewards.mean()
            step(
                strategy.experimental_distribute_values_from_function(
                    lambda context, arrays=arrays: tuple(
                        tf.constant(array[:, context.replica_id_in_sync_group :: 2]) for array in arrays
                    )
                )
            )
            chief.publish()
        batch = next(chief.batches(unroll_steps=16))
        expected = chief.distribution(batch.observations).log_prob(batch.actions)
        gradients, _ = chief.gradients(
            lambda part: -tf.reduce_mean(chief.distribution(part).log_prob(part.actions)), batch_steps=128
        )
        return seen | {
            "last": on_each_device([*chief.trainable_variables, *optimizer.variables]),
            "iterations": int(optimizer.iterations.numpy()),
            "reward": float(batch.rewards.mean()),
            "log_prob_gap": float(np.abs(batch.log_probs - expected).max()),
            "gradients": [bool(np.any(gradient)) for gradient in gradients],
        }


def refusals(directory):
    said = []
    for settings in ({"model": build()[0]}, {"algorithm": {"optimizer": build()[1]}}):
        try:
            tfdist.train(env=toys.Push, workers=0, steps=1, directory=directory, progress=False, **settings)
        except tfdist.ConfigError as error:
            said.append(str(error))
    return said


def main():
    with strategy.scope(), pytest.raises(tfdist.ConfigError) as in_scope:
        tfdist.Chief(env=toys.Push, workers=0)
    return {
        "starts": [loop("run", steps) for steps in (30 * 128, 35 * 128)],
        "docs_iterations": int(docs["optimizer"].iterations.numpy()),
        "in_scope": str(in_scope.value),
        "refusals": refusals("train"),
    }


if __name__ == "__main__":
    print("SEEN", json.dumps(main()))
