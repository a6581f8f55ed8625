"""REINFORCE in your own loop: the workers play the episodes, and one optimizer steps once a round."""

import keras
import numpy as np
import tensorflow as tf

import tfdist

keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(32, "tanh"), keras.layers.Dense(2)])
optimizer = keras.optimizers.Adam(0.02)

with tfdist.Chief(env="CartPole-v1", model=model, workers=2) as chief:
    for number in range(200):
        episodes = chief.episodes(10)
        mean_return = np.mean([episode.rewards.sum() for episode in episodes])
        print(f"Round {number}: return {mean_return:.0f}")
        if mean_return >= 400:
            break
        observations = np.concatenate([episode.observations for episode in episodes])
        actions = np.concatenate([episode.actions for episode in episodes])
        returns = np.concatenate([tfdist.returns.discounted(episode.rewards, discount=0.99) for episode in episodes])
        with tf.GradientTape() as tape:
            log_probs = chief.distribution(observations).log_prob(actions)
            loss = -tf.reduce_mean(log_probs * (returns - returns.mean()) / returns.std())
        optimizer.apply(tape.gradient(loss, chief.trainable_variables), chief.trainable_variables)
        chief.publish({"loss": loss})
