"""Trains a network to act as a stored policy does, for a warm start between networks of different shapes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box

from tfdist.algorithms.base import Metrics, repeat
from tfdist.algorithms.compiled import Compiled
from tfdist.algorithms.optimizer import Optimizer
from tfdist.core.errors import ConfigError
from tfdist.core.snapshot import Snapshot
from tfdist.core.spaces import Leaf
from tfdist.policy.choices import ChoiceTable
from tfdist.policy.distributions import FORBIDDEN, centre_and_radius
from tfdist.policy.engines import TensorFlowEngine
from tfdist.policy.epsilon_greedy import QValues
from tfdist.policy.keras_backend import keras
from tfdist.policy.network import Network
from tfdist.policy.program import Q_HEADS, Program

Parameters = dict[str, tf.Tensor]

_STEPS = 3000
_MINIBATCH = 128
_LEARNING_RATE = 3e-3
_CHUNK = 512
_Q_TEMPERATURE = 0.1
"""The temperature that turns Q-values into logits while a Q-network is trained to imitate a policy."""
_MIN_PROBABILITY = 0.02
"""The probability that is spread over all actions of an imitated policy, so that the new policy still explores."""
_MIN_STD = 0.1
"""The lowest standard deviation that imitation teaches for a continuous action, as a fraction of half its range."""


def distil(network: Network, teacher: Program, snapshot: Snapshot, frames: Sequence[np.ndarray]) -> float:
    """Trains `network` to imitate a stored policy: the graph `teacher`, with the weights in `snapshot`.

    `frames` holds the observations to train on, as one array for each part. Returns the fraction of them for which the
    two policies have about the same best action.
    """
    if network.state_size:
        raise ConfigError("warm_start: a recurrent policy cannot start from bc or iql; unset model.memory")
    spaces = teacher.spaces
    head = network.head
    count = len(frames[0])
    leaves = spaces.action.leaves
    taught = _parameters(teacher, snapshot, frames)
    network.normalizer.update(spaces.split([frame[:, None] for frame in frames])[0])
    optimizer = Optimizer(keras.optimizers.Adam(), network.trainable_variables, 1.0, network.warn, network.uses_float16)

    def compare(
        arrays: list[tf.Tensor], wanted: list[Parameters], training: bool = True
    ) -> tuple[tf.Tensor, tf.Tensor]:
        observations, masks = spaces.split(arrays)
        masks = tf.ones([arrays[0].shape[0], spaces.mask_size], tf.bool) if masks is None else masks
        own_masks = tf.split(masks, [sum(leaf.choices) for leaf in leaves], -1)
        own = network(observations, training=training).parameters
        if head in Q_HEADS:
            own = _as_logits(network.choices, own[0]["q_values"], masks if spaces.masked else None)
        parts = zip(leaves, own, wanted, own_masks, strict=True)
        losses, agreements = zip(*(_compare(head, *part) for part in parts), strict=True)
        return tf.add_n(losses), tf.reduce_mean(tf.cast(tf.concat(agreements, -1), tf.float32))

    def learn(arrays: list[tf.Tensor], wanted: list[Parameters], drawn: tf.Tensor) -> Metrics:
        def step(i: tf.Tensor, _: tuple[()]) -> tuple[Metrics, tuple[()]]:
            with tf.GradientTape() as tape:
                loss = compare(*tf.nest.map_structure(lambda x: tf.gather(x, drawn[i]), (arrays, wanted)))[0]
            optimizer.apply(optimizer.gradients(tape, loss), _LEARNING_RATE * (1 - tf.cast(i, tf.float32) / _STEPS))
            return {"loss": loss}, ()

        return repeat(_STEPS, step, ["loss"])[0]

    Compiled(learn, None)(list(frames), taught, np.random.default_rng(0).integers(count, size=(_STEPS, _MINIBATCH)))
    some, wanted = tf.nest.map_structure(lambda x: tf.constant(x[:: max(count // _CHUNK, 1)]), (list(frames), taught))
    return float(compare(some, wanted, training=False)[1])


def _parameters(teacher: Program, snapshot: Snapshot, frames: Sequence[np.ndarray]) -> list[Parameters]:
    assert teacher.outputs_graph
    engine = TensorFlowEngine(teacher.outputs_graph.graph)
    observations = frames[: len(teacher.spaces.observation.leaves)]
    engine.load(snapshot.weights)
    pieces = [
        engine.run([array[at : at + _CHUNK] for array in observations]) for at in range(0, len(frames[0]), _CHUNK)
    ]
    return teacher.outputs_graph.unpack([np.concatenate(parts) for parts in zip(*pieces, strict=True)])[0]


def _as_logits(table: ChoiceTable, q_values: tf.Tensor, masks: tf.Tensor | None) -> list[Parameters]:
    """Returns the logits, for each part of the action, of a policy that prefers the actions with high Q-values."""
    logits = QValues(table, q_values, masks).option_logits(_Q_TEMPERATURE)
    parts = ((leaf, logits[:, options]) for leaf, options in table.option_slices())
    return [{"logits": part if leaf.choices else part[:, 1::2] - part[:, ::2]} for leaf, part in parts]


def _compare(
    head: str, leaf: Leaf, own: Parameters, wanted: Parameters, mask: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the imitation loss for one part of the action, and `[N, leaf.size]` flags of where the policies agree.

    `own` and `wanted` are the student's and the teacher's distribution parameters. `head` names the student's kind of
    output layer, and `mask` marks the legal actions.
    """
    if isinstance(leaf.space, Box):
        centre, radius = centre_and_radius(leaf)
        mean = (wanted["mean"] - centre) / radius
        log_std = wanted["log_std"] - np.log(radius)
        if head == "squashed":
            errors = tf.tanh(own["mean"]) - tf.clip_by_value(mean, -0.99, 0.99)
            own_log_std = own["log_std"]
        else:
            errors = (own["mean"] - centre) / radius - mean
            own_log_std = own["log_std"] - np.log(radius)
        spread_errors = own_log_std - tf.maximum(log_std, np.log(_MIN_STD, dtype=np.float32))
        return tf.reduce_mean(tf.square(errors) + 0.1 * tf.square(spread_errors)), tf.abs(errors) < _MIN_STD
    logits = own["logits"]
    if not leaf.choices:
        chances = (1 - _MIN_PROBABILITY) * tf.sigmoid(wanted["logits"]) + _MIN_PROBABILITY / 2
        loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(chances, logits))
        return loss, (logits > 0) == (wanted["logits"] > 0)
    losses = []
    agreements = []
    for ours, theirs, legal in zip(
        *(tf.split(x, leaf.choices, -1) for x in (logits, wanted["logits"], mask)), strict=True
    ):
        ours = tf.where(legal, ours, FORBIDDEN)
        theirs = tf.where(legal, theirs, FORBIDDEN)
        evenly = tf.where(legal, 0.0, FORBIDDEN)
        chances = (1 - _MIN_PROBABILITY) * tf.nn.softmax(theirs) + _MIN_PROBABILITY * tf.nn.softmax(evenly)
        losses.append(-tf.reduce_mean(tf.reduce_sum(chances * tf.nn.log_softmax(ours), -1)))
        agreements.append(tf.argmax(ours, -1) == tf.argmax(theirs, -1))
    return tf.add_n(losses), tf.stack(agreements, -1)
