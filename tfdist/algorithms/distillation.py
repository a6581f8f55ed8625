"""Trains a network to act as a stored policy or a rule does, for a warm start that has no weights to load."""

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
from tfdist.core.spaces import Leaf, Spaces, centre_and_radius
from tfdist.policy.choices import ChoiceTable
from tfdist.policy.distributions import FORBIDDEN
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

# These sizes of a continuous action are shares of half its range.
_LEAST_STORED_STD = 0.1
_LEAST_RULE_STD = 0.01
_MOST_RULE_STD = 0.1
_AGREEING_DISTANCE = 0.1

_RULE_NOISE = 0.25
"""The standard deviation that a rule teaches for a continuous action, as a share of that of all the rule's actions."""
_SURE_LOGIT = 30.0


def distil(network: Network, teacher: Program, snapshot: Snapshot, frames: Sequence[np.ndarray]) -> float:
    """Trains `network` to imitate a stored policy: the graph `teacher`, with the weights in `snapshot`.

    `frames` holds the observations to train on, as one array for each part. Returns the fraction of them for which the
    two policies have about the same best action.
    """
    if network.state_size:
        raise ConfigError("warm_start: a recurrent policy cannot start from bc or iql; unset model.memory")
    student = Student(network, teacher.spaces, _LEAST_STORED_STD)
    student.observe(frames)
    return student.learn(frames, _stored_parameters(teacher, snapshot, frames))


class Student:
    """Trains a network towards given parameters of an action distribution, such as logits, for given observations."""

    def __init__(self, network: Network, spaces: Spaces, least_std: float = _LEAST_RULE_STD) -> None:
        """Prepares to train `network` on observations of `spaces`. `least_std` is a share of half an action's range."""
        self._least_std = least_std
        self._network = network
        self._spaces = spaces
        variables = network.trainable_variables
        self._optimizer = Optimizer(keras.optimizers.Adam(), variables, 1.0, network.warn, network.uses_float16)
        self._learn_compiled = Compiled(self._learn, None)

    def observe(self, frames: Sequence[np.ndarray]) -> None:
        """Adds observations to the statistics by which the network normalises its inputs."""
        self._network.normalizer.update(self._spaces.split([frame[:, None] for frame in frames])[0])

    def learn(self, frames: Sequence[np.ndarray], taught: list[Parameters]) -> float:
        """Trains the network, and returns the share of `frames` in which its best action is about the one taught."""
        count = len(frames[0])
        self._learn_compiled(list(frames), taught, np.random.default_rng(0).integers(count, size=(_STEPS, _MINIBATCH)))
        stride = max(count // _CHUNK, 1)
        some, wanted = tf.nest.map_structure(lambda x: tf.constant(x[::stride]), (list(frames), taught))
        return float(self._compare(some, wanted, training=False)[1])

    def _learn(self, arrays: list[tf.Tensor], wanted: list[Parameters], drawn: tf.Tensor) -> Metrics:
        optimizer = self._optimizer

        def step(i: tf.Tensor, _: tuple[()]) -> tuple[Metrics, tuple[()]]:
            with tf.GradientTape() as tape:
                loss = self._compare(*tf.nest.map_structure(lambda x: tf.gather(x, drawn[i]), (arrays, wanted)))[0]
            optimizer.apply(optimizer.gradients(tape, loss), _LEARNING_RATE * (1 - tf.cast(i, tf.float32) / _STEPS))
            return {"loss": loss}, ()

        return repeat(_STEPS, step, ["loss"])[0]

    def _compare(
        self, arrays: list[tf.Tensor], wanted: list[Parameters], training: bool = True
    ) -> tuple[tf.Tensor, tf.Tensor]:
        network = self._network
        spaces = self._spaces
        leaves = spaces.action.leaves
        observations, masks = spaces.split(arrays)
        masks = tf.ones([arrays[0].shape[0], spaces.mask_size], tf.bool) if masks is None else masks
        own_masks = tf.split(masks, [sum(leaf.choices) for leaf in leaves], -1)
        own = network(observations, training=training).parameters
        if network.head in Q_HEADS:
            own = _as_logits(network.choices, own[0]["q_values"], masks if spaces.masked else None)
        parts = zip(leaves, own, wanted, own_masks, strict=True)
        losses, agreements = zip(*(_compare_part(network.head, self._least_std, *part) for part in parts), strict=True)
        return tf.add_n(losses), tf.reduce_mean(tf.cast(tf.concat(agreements, -1), tf.float32))


def parameters_for(leaves: Sequence[Leaf], actions: Sequence[np.ndarray]) -> list[Parameters]:
    """Returns the parameters of a distribution that takes a batch of a rule's `actions`, and explores close to them."""
    taught = []
    for leaf, array in zip(leaves, actions, strict=True):
        rows = array.reshape(len(array), leaf.size).astype(np.float32)
        if isinstance(leaf.space, Box):
            radius = centre_and_radius(leaf)[1]
            # A rule may use a small part of a wide space, where the usual noise would drown its actions.
            std = np.clip(_RULE_NOISE * rows.std(0), _LEAST_RULE_STD * radius, _MOST_RULE_STD * radius)
            taught.append({"mean": rows, "log_std": np.tile(np.log(std), (len(rows), 1))})
        elif leaf.choices:
            is_taken = np.hstack([rows[:, [part]] == np.arange(count) for part, count in enumerate(leaf.choices)])
            taught.append({"logits": np.float32(_SURE_LOGIT) * is_taken})
        else:
            taught.append({"logits": _SURE_LOGIT * (2 * rows - 1)})
    return taught


def _stored_parameters(teacher: Program, snapshot: Snapshot, frames: Sequence[np.ndarray]) -> list[Parameters]:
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


def _compare_part(
    head: str, least_std: float, leaf: Leaf, own: Parameters, wanted: Parameters, mask: tf.Tensor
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
        spread_errors = own_log_std - tf.maximum(log_std, np.log(least_std, dtype=np.float32))
        return tf.reduce_mean(tf.square(errors) + 0.1 * tf.square(spread_errors)), tf.abs(errors) < _AGREEING_DISTANCE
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
