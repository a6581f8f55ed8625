"""Computes the probabilities of a stored policy's actions from its network's outputs, in NumPy and float64."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box

from tfdist.core.spaces import Layout, Leaf
from tfdist.policy.choices import ChoiceTable
from tfdist.policy.program import Head

_LARGEST_BELOW_ONE = float(np.nextafter(np.float32(1), np.float32(0)))


@dataclass(frozen=True)
class ActionLikelihoods:
    """Gives the probabilities with which a policy chooses its actions, for a batch of N observations."""

    layout: Layout
    head: Head
    parameters: Sequence[dict[str, np.ndarray]]
    """The network's `[N, width]` outputs, such as logits, for each part of the action space."""
    masks: np.ndarray | None

    def probabilities(self) -> list[np.ndarray | None]:
        """Returns, for each part of the action, the chance of each choice or of each flag being 1; None for a Box."""
        found: list[np.ndarray | None] = []
        for leaf, given, mask in self._leaves():
            if leaf.choices:
                found.append(np.exp(self._log_probs_of_choices(leaf, given, mask)))
            elif isinstance(leaf.space, Box):
                found.append(None)
            else:
                found.append(np.exp(-np.logaddexp(0, -given["logits"])).reshape(-1, *leaf.shape))
        return found

    def log_prob(self, actions: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the log-probability of each of N actions, given as `[N, size]` for each part of the action."""
        terms = []
        for (leaf, given, mask), action in zip(self._leaves(), actions, strict=True):
            if leaf.choices:
                starts = np.cumsum([0, *leaf.choices[:-1]])
                terms.append(np.take_along_axis(self._log_probs_of_choices(leaf, given, mask), action + starts, 1))
            elif not isinstance(leaf.space, Box):
                terms.append(action * given["logits"] - np.logaddexp(0, given["logits"]))
            elif self.head == "squashed":
                terms.append(_squashed_log_density(leaf, action, given["mean"], np.clip(given["log_std"], -20, 2)))
            else:
                terms.append(_normal_log_density(action, given["mean"], np.clip(given["log_std"], -20, 20)))
        return np.concatenate(terms, 1).sum(1)

    def _leaves(self) -> Iterator[tuple[Leaf, dict[str, np.ndarray], np.ndarray]]:
        start = 0
        for leaf, outputs in zip(self.layout.leaves, self.parameters, strict=True):
            given = {key: array.astype(np.float64) for key, array in outputs.items()}
            width = sum(leaf.choices)
            yield leaf, given, np.ones((1, width), bool) if self.masks is None else self.masks[:, start:][:, :width]
            start += width

    def _log_probs_of_choices(self, leaf: Leaf, given: dict[str, np.ndarray], mask: np.ndarray) -> np.ndarray:
        groups = np.split(np.where(mask, given["logits"], -np.inf), np.cumsum(leaf.choices[:-1], dtype=int), 1)
        shifted = [group - group.max(1, keepdims=True) for group in groups]
        return np.concatenate([group - np.log(np.exp(group).sum(1, keepdims=True)) for group in shifted], 1)


class EpsilonGreedyLikelihoods:
    """Gives the probabilities with which a policy that acts on Q-values explores, for a batch of N observations."""

    def __init__(self, layout: Layout, q_values: np.ndarray, masks: np.ndarray | None, epsilon: float) -> None:
        self._table = table = ChoiceTable(layout, q_values.shape[1])
        self._epsilon = epsilon
        legal = table.legal_options(masks, len(q_values))
        self._is_best = (table.best(q_values, legal) + table.starts)[:, table.owners] == np.arange(table.options)
        self._evenly = legal / np.add.reduceat(legal, table.starts, 1, np.float64)[:, table.owners]

    def probabilities(self) -> list[np.ndarray]:
        """Returns, for each part of the action, the chance of each choice, or of each flag being 1."""
        chances = self._epsilon * self._evenly + (1 - self._epsilon) * self._is_best
        parts = ((leaf, chances[:, options]) for leaf, options in self._table.option_slices())
        return [part if leaf.choices else part[:, 1::2].reshape(-1, *leaf.shape) for leaf, part in parts]

    def log_prob(self, actions: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the log-probability of each of N actions, given as `[N, size]` for each part of the action."""
        options = np.concatenate(actions, 1) + self._table.starts
        evenly, is_best = (np.take_along_axis(array, options, 1) for array in (self._evenly, self._is_best))
        if self._table.is_joint:
            evenly = evenly.prod(1, keepdims=True)
            is_best = is_best.min(1, keepdims=True)
        with np.errstate(divide="ignore"):
            return np.log(self._epsilon * evenly + (1 - self._epsilon) * is_best).sum(1)


def _normal_log_density(x: np.ndarray, mean: np.ndarray, log_std: np.ndarray) -> np.ndarray:
    return -0.5 * np.square((x - mean) / np.exp(log_std)) - log_std - 0.5 * math.log(2 * math.pi)


def _squashed_log_density(leaf: Leaf, action: np.ndarray, mean: np.ndarray, log_std: np.ndarray) -> np.ndarray:
    """Returns the log-density of the action `centre + radius * tanh(x)`, where x is normally distributed.

    An action on a bound has a finite density, because float32 rounds a large x onto the bound.
    """
    low, high = (np.ravel(bound).astype(np.float64) for bound in (leaf.space.low, leaf.space.high))
    radius = np.where(high > low, (high - low) / 2, 1)
    unit = np.clip((action - (low + high) / 2) / radius, -_LARGEST_BELOW_ONE, _LARGEST_BELOW_ONE)
    density = _normal_log_density(np.arctanh(unit), mean, log_std) - np.log(radius * (1 - unit * unit))
    slack = 1e-6 * np.maximum(np.abs(low), np.abs(high))  # for a bound that went through float32
    return np.where((action < low - slack) | (action > high + slack), -np.inf, density)
