"""A network for Connect Four, as configs/connect-four.yaml names it."""

import keras
from keras import ops


def model(observation_space, action_space):
    """One layer looks at each 4 by 4 square of the board, so a line that it learns in one place is known in all.

    That is a convolution. Written as a dense layer, it can be compiled by XLA, which is several times quicker on a CPU.
    """
    inputs = {name: keras.Input(space.shape, name=name) for name, space in observation_space.items()}
    board = ops.cast(inputs["observation"], "float32")
    squares = [board[:, top : top + 4, left : left + 4] for top in range(3) for left in range(4)]
    squares = ops.reshape(ops.concatenate(squares, 1), (-1, 12, 32))
    lines = keras.layers.Flatten()(keras.layers.Dense(64, "relu")(squares))
    hidden = keras.layers.Dense(128, "relu")(lines)
    logits = keras.layers.Dense(action_space.n.item(), kernel_initializer="zeros")(hidden)
    return keras.Model(inputs, {"logits": logits, "value": keras.layers.Dense(1)(hidden)})
