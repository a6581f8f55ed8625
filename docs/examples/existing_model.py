"""Train a Keras model that you already have. Your instance ends up holding the trained weights."""

import keras
import numpy as np

import tfdist

keras.utils.set_random_seed(0)  # the run's `seed` cannot reach weights that are drawn before it
model = keras.Sequential(
    [
        keras.Input((4,)),
        keras.layers.Dense(64, "tanh"),
        keras.layers.LayerNormalization(),
        keras.layers.Dense(2, "softmax"),  # read as probabilities; tfdist adds a value network
    ]
)
falling_right = np.float32([[0, 0, 0.1, 1.0]])
print("Before:", model.predict(falling_right, verbose=0)[0, 1])  # TensorFlow is running, which does no harm

tfdist.train(env="CartPole-v1", model=model, steps=20_000)
print("After:", model.predict(falling_right, verbose=0)[0, 1])
