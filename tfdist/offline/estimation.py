"""Estimates a policy's mean reward from decisions that another policy made (Dudik, Langford and Li, 2011)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from tfdist.core.errors import ConfigError

FOLDS = 5
_MOST_FEATURES = 1024
_PENALTIES = (1.0, 10.0, 100.0, 1e3, 1e4, 1e9)
_LEAST_EFFECTIVE_DECISIONS = 30
_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A policy's mean reward for each decision, had it made those of a log."""

    estimate: float
    low: float
    high: float
    """With `low`, a 95% interval. It lies within the range of the log's rewards."""
    logged_mean: float
    """What the log's own decisions got."""
    decisions: int
    effective_decisions: float
    """How many of the policy's own the log is worth."""


class Logged(NamedTuple):
    """N decisions. With actions that are not one Discrete, A is 1: the model then goes by the observation alone."""

    numbers: np.ndarray
    """Each one's position in the log, `[N]`."""
    observations: np.ndarray
    """`[N, size]`."""
    actions: np.ndarray
    """`[N]`, from 0 to A."""
    rewards: np.ndarray
    weights: np.ndarray
    """The chance of the logged action under the policy, over its chance when it was logged, `[N]`."""
    shares: np.ndarray
    """The chance that the policy takes each action, `[N, A]`."""
    scores: np.ndarray
    """How much the policy likes each action, `[N, A]`. It is a good sign of the reward."""
    is_guessed: np.ndarray
    """Whether the reward is missing, so that `rewards` holds the worst one in its place, `[N]`."""


class RewardModel:
    """Ridge regression on the observation, for each action. Each fold is predicted from the other folds."""

    def __init__(self, sample: Logged) -> None:
        choices, size = sample.shares.shape[1], sample.observations.shape[1]
        self._mean, self._deviation = sample.observations.mean(0), sample.observations.std(0) + 1e-12
        width = max(_MOST_FEATURES // choices - 1, 0)
        self._projection = None if size <= width else np.random.default_rng(0).normal(0, size**-0.5, (size, width))
        inputs, rows = self._inputs(sample), np.arange(len(sample.rewards))
        features = np.zeros((len(rows), choices, inputs.shape[1]))
        features[rows, sample.actions] = inputs
        features = np.column_stack(
            [np.ones(len(rows)), sample.scores[rows, sample.actions], features.reshape(len(rows), -1)]
        )
        folds = [sample.numbers % FOLDS == fold for fold in range(FOLDS)]
        sums = [(features[fold].T @ features[fold], features[fold].T @ sample.rewards[fold]) for fold in folds]
        gram, moments = (np.sum(parts, 0) for parts in zip(*sums, strict=True))

        def fit(penalty: float) -> np.ndarray:
            ridge = np.diag(np.r_[1e-9, 0.1, np.full(len(gram) - 2, penalty)])
            return np.array([np.linalg.solve(gram - own + ridge, moments - own_moments) for own, own_moments in sums])

        def error(fits: np.ndarray) -> float:
            predicted = np.einsum("nf,nf->n", features, fits[sample.numbers % FOLDS])
            return float(np.sum((1 + sample.weights) * np.square(sample.rewards - predicted)))

        self._fits = min(map(fit, _PENALTIES), key=error)
        self._bounds = sample.rewards.min(), sample.rewards.max()

    def _inputs(self, logged: Logged) -> np.ndarray:
        standard = np.clip((logged.observations - self._mean) / self._deviation, -5, 5)
        inputs = standard if self._projection is None else standard @ self._projection
        return np.column_stack([np.ones(len(inputs)), inputs])

    def predict(self, logged: Logged) -> np.ndarray:
        """The reward of each action, `[N, A]`."""
        inputs, predicted = self._inputs(logged), np.zeros(logged.shares.shape)
        for fold, fit in enumerate(self._fits):
            own = logged.numbers % FOLDS == fold
            by_action = inputs[own] @ fit[2:].reshape(-1, inputs.shape[1]).T
            predicted[own] = fit[0] + fit[1] * logged.scores[own] + by_action
        return np.clip(predicted, *self._bounds)


class _Mean:
    """Of numbers that come in chunks."""

    def __init__(self) -> None:
        self.count, self.mean, self.squares = 0, 0.0, 0.0  # of the differences from the mean
        self.lowest, self.highest = math.inf, -math.inf

    @property
    def deviation(self) -> float:
        return math.sqrt(self.squares / self.count)

    def add(self, values: np.ndarray) -> None:
        shift, total = float(values.mean()) - self.mean, self.count + len(values)
        self.squares += float(values.var()) * len(values) + shift**2 * self.count * len(values) / total
        self.mean, self.count = self.mean + shift * len(values) / total, total
        self.lowest, self.highest = min(self.lowest, float(values.min())), max(self.highest, float(values.max()))

    def error(self, unseen: float = 0.0) -> float:
        """The standard error, had there been one more number that lies `unseen` from the mean."""
        return math.hypot(math.sqrt(self.squares), unseen) / self.count


class DoublyRobust:
    """The model's prediction, corrected by its weighted errors. With true probabilities, it is unbiased."""

    def __init__(self) -> None:
        self._values, self._rewards, self._weights = _Mean(), _Mean(), _Mean()
        self._guessed_weights = _Mean()
        self._possible_weight = 0.0

    def add(self, logged: Logged, predicted: np.ndarray, possible_weight: float = 0.0) -> None:
        """`possible_weight` is what the log's least likely action would have had, had the policy wanted it."""
        self._possible_weight = max(self._possible_weight, possible_weight)
        errors = logged.rewards - predicted[np.arange(len(predicted)), logged.actions]
        self._values.add((logged.shares * predicted).sum(1) + logged.weights * errors)
        self._rewards.add(logged.rewards)
        self._weights.add(logged.weights)
        self._guessed_weights.add(logged.weights * logged.is_guessed)

    def result(self) -> Estimate:
        """Raises if the log cannot answer."""
        weights, count = self._weights, self._weights.count
        effective = (count * weights.mean) ** 2 / max(weights.squares + count * weights.mean**2, 1e-300)
        if effective < _LEAST_EFFECTIVE_DECISIONS:
            raise cannot_answer(
                f"it has too little overlap with the policy: its {count:,} decisions are worth {effective:.1f} of the "
                f"policy's own, and {_LEAST_EFFECTIVE_DECISIONS} are needed. Log more, or explore more while logging"
            )
        # The mean weight is 1 in expectation. A shortfall may be that of a few rare decisions, which are absent.
        shortfall = max(count * (1 - weights.mean), 0)
        absent_weight = max(weights.highest, min(self._possible_weight, shortfall))
        if weights.mean < 0.5 or abs(weights.mean - 1) > max(4 * weights.error(absent_weight), 0.05):
            raise cannot_answer(
                f"it has too little overlap with the policy: about {1 - weights.mean:.0%} of the policy's actions are "
                "ones that the log never takes, or its probabilities are wrong. Explore while logging"
                if weights.mean < 1
                else f"its probabilities are too small for how often its actions were taken, by {weights.mean:.3g} "
                "times. Each must be the chance of the action that was taken"
            )
        # The usual interval is too narrow if the log happens to lack a rare decision: one with a large weight, or one
        # with a rare reward. For that, it follows the rule of three: what n trials never saw has a chance of 3 / n.
        # The decisions that make up a shortfall may have any reward, however alike those in the log are.
        rare_weight = self._rewards.deviation * absent_weight
        span = self._rewards.highest - self._rewards.lowest
        unseen = min(self._possible_weight, shortfall + _Z * math.sqrt(shortfall))
        rare_reward = (3 * count / effective + unseen) * span / _Z
        margin = _Z * self._values.error(max(rare_weight, rare_reward))
        value = self._values.mean
        # The estimate takes each missing reward as the worst. The interval also holds their being the best.
        guessed = self._guessed_weights
        room_for_missing = (guessed.mean + _Z * guessed.error()) * span
        found = (value, value - margin, value + margin + room_for_missing)
        value, low, high = np.clip(found, self._rewards.lowest, self._rewards.highest).tolist()
        return Estimate(
            estimate=value,
            low=low,
            high=high,
            logged_mean=self._rewards.mean,
            decisions=count,
            effective_decisions=effective,
        )


def cannot_answer(reason: str) -> ConfigError:
    return ConfigError(f"the log cannot say how good this policy is, because {reason}.")
