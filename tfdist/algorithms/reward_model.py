"""Predicts the reward of each discrete action from logged bandit data, in which every episode has one step.

A ridge regression for each action does most of the work, because noisy rewards such as clicks support little more. A
small network then predicts what the regression missed, and is weighted by how well it does on held-out rows.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from gymnasium.spaces import Discrete

from tfdist.core.experience import Experience, Nest
from tfdist.core.spaces import Layout, Spaces

_MOST_ROWS = 200_000
_MOST_NUMBERS = 2**23
_MOST_NUMBER_FEATURES = 1024
_MOST_INDICATORS = 512
_LEAST_ROWS_FOR_A_NETWORK = 100
_BLOCK_ROWS = 8192
_PENALTIES = np.logspace(-3, 6, 19)
_CAUTION = 0.5
"""Each predicted reward is lowered by this many standard errors, so that a seldom tried action must prove itself."""
_LEAST_SUPPORT = 0.002
"""An action is recommended only if the logging policy's chance of it is over this, divided by the action count."""

_HIDDEN_UNITS = 64
_MINIBATCH_ROWS = 256
_STEPS_PER_CHECK = 50
_MOST_CHECKS = 120
_PATIENCE = 8
_LEAST_IMPROVEMENT = 0.003
_MOST_HELD_OUT_ROWS = 20_000


class ChoiceModel:
    """A reward model for bandit data. It finds the best action of those that were logged for similar observations."""

    @classmethod
    def fit(cls, spaces: Spaces, read: Callable[[], Iterable[Experience]], seed: int) -> ChoiceModel | None:
        """Fits a reward model to the batches that `read()` yields.

        Returns None unless all episodes have one step, the action is Discrete, and the observations are small vectors.
        """
        space = spaces.action.space
        leaves = spaces.observation.leaves
        width = sum(leaf.size for leaf in leaves if not leaf.choices)
        if not isinstance(space, Discrete) or width > _MOST_NUMBER_FEATURES or any(len(x.shape) > 1 for x in leaves):
            return None
        if spaces.observation.sets:  # a regression would weigh each item by its position
            return None
        counts = np.zeros(space.n, np.int64)
        for piece in read():
            if not piece.terminated.all():
                return None
            counts += np.bincount(piece.actions.ravel(), minlength=space.n)
        width += min(sum(sum(leaf.choices) for leaf in leaves), _MOST_INDICATORS)
        rows = min(_MOST_ROWS, _MOST_NUMBERS // max(width, space.n))
        generator = np.random.default_rng(seed)
        return cls(spaces.observation, _sample(spaces.observation, read(), counts, rows, generator), counts, generator)

    def __init__(self, layout: Layout, sample: _Decisions, counts: np.ndarray, generator: np.random.Generator) -> None:
        self._layout = layout
        self._features = _Features(layout, sample.observations)
        self._is_tried = counts > 0
        inputs = self._features(sample.observations)
        targets = (sample.rewards - sample.rewards.mean()) / (sample.rewards.std() or 1.0)
        # What the observation says of every action alike is fitted first, so that each action need learn only the rest.
        _, _, targets = _fit_ridges(inputs, targets, np.zeros(len(targets), int), 1)
        self._slopes, self._variances, errors = _fit_ridges(inputs, targets, sample.actions, len(counts))
        self._correction: _SmallNetwork | None = None
        self._habits: _SmallNetwork | None = None
        self._trust = 0.0
        if len(inputs) >= _LEAST_ROWS_FOR_A_NETWORK:
            self._fit_networks(inputs, sample.actions, errors / (errors.std() or 1.0), generator)
            self._trust *= errors.std()

    def _fit_networks(
        self, inputs: np.ndarray, actions: np.ndarray, errors: np.ndarray, generator: np.random.Generator
    ) -> None:
        order = generator.permutation(len(inputs))
        held_out, trained = np.split(order, [min(len(order) // 5, _MOST_HELD_OUT_ROWS)])

        def squared_error(outputs: tf.Tensor, actions: tf.Tensor, errors: tf.Tensor) -> tf.Tensor:
            return tf.square(tf.gather(outputs, actions, batch_dims=1) - errors)

        def surprise(outputs: tf.Tensor, actions: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
            return tf.nn.sparse_softmax_cross_entropy_with_logits(actions, outputs)

        columns = (inputs, actions, errors.astype(np.float32))
        self._correction = _SmallNetwork(inputs.shape[1], len(self._is_tried), generator)
        self._correction.fit(squared_error, columns, trained, held_out, generator)
        self._habits = _SmallNetwork(inputs.shape[1], len(self._is_tried), generator)
        self._habits.fit(surprise, columns, trained, held_out, generator)
        predicted = self._correction(inputs[held_out]).numpy()[np.arange(len(held_out)), actions[held_out]]
        products = predicted * errors[held_out]
        # The early stop has chosen on these same rows, so a slight fit to them is no evidence.
        if products.sum() > 3 * np.linalg.norm(products):
            self._trust = min(products.sum() / np.square(predicted).sum(), 1.0)

    def best_actions(self, observations: Nest, masks: np.ndarray | None, logged: np.ndarray) -> np.ndarray:
        """Returns the action with the best predicted reward for each of `[T, B]` observations.

        The candidates are the legal actions that the data has tried often enough, and `logged`, the action that was
        taken.
        """
        inputs = self._features(_rows_of(self._layout, observations))
        scores = inputs @ self._slopes - _CAUTION * np.sqrt(np.square(inputs) @ self._variances)
        is_candidate = np.tile(self._is_tried, (len(inputs), 1))
        if self._correction and self._habits:
            scores += self._trust * self._correction(inputs).numpy()
            is_candidate &= tf.nn.softmax(self._habits(inputs)).numpy() > _LEAST_SUPPORT / len(self._is_tried)
        if masks is not None:
            is_candidate &= masks.reshape(is_candidate.shape)
        is_candidate[np.arange(len(inputs)), logged.ravel()] = True
        return np.where(is_candidate, scores, -np.inf).argmax(1).reshape(logged.shape).astype(logged.dtype)


class _Decisions(NamedTuple):
    observations: list[np.ndarray]
    actions: np.ndarray
    rewards: np.ndarray


def _rows_of(layout: Layout, observations: Nest) -> list[np.ndarray]:
    return [leaf.pick(observations).reshape(-1, leaf.size) for leaf in layout.leaves]


def _sample(
    layout: Layout, pieces: Iterable[Experience], counts: np.ndarray, most: int, generator: np.random.Generator
) -> _Decisions:
    """Returns a random sample of up to about `most` decisions from the batches in `pieces`.

    `counts` says how often each action was taken. Only decisions with the commonest actions are dropped.
    """
    ordered = np.sort(counts)
    quotas = (most - np.cumsum(ordered) + ordered) / np.arange(len(counts), 0, -1)
    chances = np.minimum(quotas.max() / np.maximum(counts, 1), 1)
    kept = []
    for piece in pieces:
        actions = piece.actions.ravel()
        is_kept = generator.random(len(actions)) < chances[actions]
        columns = [*_rows_of(layout, piece.observations), actions, piece.rewards.ravel()]
        kept.append([column[is_kept] for column in columns])
    *observations, actions, rewards = map(np.concatenate, zip(*kept, strict=True))
    return _Decisions(observations, actions, rewards.astype(np.float64))


class _Features:
    """Turns observations into rows of standardised numbers, indicators of the commonest categories, and a constant."""

    def __init__(self, layout: Layout, sample: Sequence[np.ndarray]) -> None:
        self._leaves = layout.leaves
        numbers, codes = self._split(sample)
        self._mean = numbers.mean(0, np.float64)
        deviation = numbers.std(0, np.float64)
        self._scale = np.divide(1, deviation, np.zeros_like(deviation), where=deviation > 0)
        counts = np.bincount(codes.ravel(), minlength=sum(sum(leaf.choices) for leaf in self._leaves))
        commonest = np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), _MOST_INDICATORS)]
        self._width = len(self._mean) + len(commonest) + 1
        self._columns = np.full(len(counts), self._width - 1)  # the constant overwrites the indicators of rare codes
        self._columns[commonest] = len(self._mean) + np.arange(len(commonest))

    def _split(self, observations: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Splits observations into numeric columns and category codes. No two columns share a code."""
        numbers = [np.zeros((len(observations[0]), 0), np.float32)]
        codes = [np.zeros((len(observations[0]), 0), np.int64)]
        first = 0
        for leaf, array in zip(self._leaves, observations, strict=True):
            if leaf.choices:
                codes.append(array - np.ravel(leaf.space.start) + first + np.cumsum([0, *leaf.choices[:-1]]))
                first += sum(leaf.choices)
            else:
                numbers.append(array)
        return np.concatenate(numbers, 1, dtype=np.float32), np.concatenate(codes, 1, dtype=np.int64)

    def __call__(self, observations: Sequence[np.ndarray]) -> np.ndarray:
        numbers, codes = self._split(observations)
        inputs = np.zeros((len(numbers), self._width), np.float32)
        inputs[:, : numbers.shape[1]] = np.clip((numbers - np.float32(self._mean)) * np.float32(self._scale), -10, 10)
        np.put_along_axis(inputs, self._columns[codes], 1, 1)
        inputs[:, -1] = self._width**0.5  # so that an action's mean is penalised less than its slopes
        return inputs


def _fit_ridges(
    inputs: np.ndarray, targets: np.ndarray, groups: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fits a ridge regression for each group, with the one penalty that gives the least leave-one-out error.

    Returns the slopes and their variances, both `[features, groups]`, and each row's leave-one-out error.
    """
    errors = np.zeros((len(inputs), len(_PENALTIES)), np.float32)
    factors = {}
    for group in np.unique(groups):
        rows = np.flatnonzero(groups == group)
        blocks = np.array_split(rows, -(-len(rows) // _BLOCK_ROWS))
        triangle: Any = np.zeros((0, inputs.shape[1]))  # has the singular values and vectors of the rows so far
        for block in blocks:
            triangle = np.linalg.qr(np.concatenate([triangle, inputs[block]]), mode="r")
        _, values, right = np.linalg.svd(triangle, full_matrices=False)
        moments = right @ sum(targets[block].astype(np.float64) @ inputs[block] for block in blocks)
        inverses = 1 / (values[:, None] ** 2 + _PENALTIES)
        for block in blocks:
            rotated = inputs[block] @ right.T
            residuals = targets[block, None] - rotated @ (moments[:, None] * inverses)
            errors[block] = residuals / np.maximum(1 - np.square(rotated) @ inverses, 1e-9)
        factors[group] = values, right, moments
    best = np.einsum("np,np->p", errors, errors, dtype=np.float64).argmin()
    penalty = _PENALTIES[best]
    noise = np.square(errors[:, best]).mean()
    slopes = np.zeros((inputs.shape[1], count), np.float32)
    variances = np.zeros_like(slopes)
    for group, (values, right, moments) in factors.items():
        slopes[:, group] = right.T @ (moments / (values**2 + penalty))
        variances[:, group] = (
            noise / penalty * np.maximum(1 - np.square(right).T @ (values**2 / (values**2 + penalty)), 0)
        )
    return slopes, variances, errors[:, best]


class _SmallNetwork:
    """A dense network with an output for each action. Its training stops when held-out rows stop improving."""

    def __init__(self, inputs: int, outputs: int, generator: np.random.Generator) -> None:
        arrays = []
        for rows, columns in itertools.pairwise([inputs, _HIDDEN_UNITS, _HIDDEN_UNITS]):
            arrays += [generator.normal(0, rows**-0.5, (rows, columns)), np.zeros(columns)]
        arrays += [np.zeros((_HIDDEN_UNITS, outputs)), np.zeros(outputs)]
        self._variables = [tf.Variable(array, dtype=tf.float32) for array in arrays]

    def __call__(self, inputs: np.ndarray | tf.Tensor) -> tf.Tensor:
        *hidden, (kernel, bias) = zip(self._variables[::2], self._variables[1::2], strict=True)
        for hidden_kernel, hidden_bias in hidden:
            inputs = tf.nn.relu(tf.matmul(inputs, hidden_kernel) + hidden_bias)
        return tf.matmul(inputs, kernel) + bias

    def fit(
        self,
        losses: Callable[..., tf.Tensor],
        columns: Sequence[np.ndarray],
        trained: np.ndarray,
        held_out: np.ndarray,
        generator: np.random.Generator,
    ) -> None:
        """Trains the network on the rows with the indices `trained`, until the `held_out` rows stop improving.

        `columns` holds the inputs, and then any targets. `losses(outputs, *targets)` gives the loss of each row.
        """
        optimizer = keras.optimizers.Adam(3e-3)
        optimizer.build(self._variables)

        def loss(inputs: tf.Tensor, *others: tf.Tensor) -> tf.Tensor:
            return tf.reduce_mean(losses(self(inputs), *others))

        @tf.function
        def learn(minibatches: list[tf.Tensor], checked: list[tf.Tensor]) -> tf.Tensor:
            for step in tf.range(_STEPS_PER_CHECK):
                with tf.GradientTape() as tape:
                    value = loss(*(column[step] for column in minibatches))
                optimizer.apply(tape.gradient(value, self._variables), self._variables)
            return loss(*checked)

        checked = [tf.constant(column[held_out]) for column in columns]
        lowest = float(loss(*checked))
        best_check = 0
        best = [variable.numpy() for variable in self._variables]
        for check in range(_MOST_CHECKS):
            rows = generator.choice(trained, (_STEPS_PER_CHECK, _MINIBATCH_ROWS))
            found = float(learn([tf.constant(column[rows]) for column in columns], checked))
            if found < lowest - _LEAST_IMPROVEMENT:
                lowest = found
                best_check = check
                best = [variable.numpy() for variable in self._variables]
            if check - best_check >= _PATIENCE:
                break
        for variable, array in zip(self._variables, best, strict=True):
            variable.assign(array)
