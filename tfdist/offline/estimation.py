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
    """An off-policy estimate of the mean reward that a policy would have got on logged decisions, with intervals.

    found = tfdist.evaluate("runs/iql", data="april.csv")
    is_better = found.gain_low > 0
    """

    estimate: float
    low: float
    high: float
    """The upper end of the 95% confidence interval for the policy's mean reward, capped at the best logged reward."""
    logged_mean: float
    """The mean reward that the logged decisions really got, under the policy that made them."""
    gain: float
    """How much the policy's estimated mean reward exceeds that of the logged decisions: `estimate - logged_mean`."""
    gain_low: float
    gain_high: float
    """The upper end of the 95% confidence interval for the policy's gain in mean reward over the logged decisions."""
    decisions: int
    """The number of logged decisions that the estimate uses."""
    effective_decisions: float
    """The effective sample size: how many on-policy decisions would give an equally precise estimate."""


class Logged(NamedTuple):
    """N logged decisions, prepared for off-policy evaluation. A is the size of a Discrete action space, or else 1."""

    numbers: np.ndarray
    """The position of each decision in the log, `[N]`."""
    observations: np.ndarray
    """The observations as flat rows, `[N, size]`."""
    actions: np.ndarray
    """The logged actions, counted from 0, `[N]`."""
    rewards: np.ndarray
    weights: np.ndarray
    """The importance weights, `[N]`: the evaluated policy's chance of each logged action, over the logged chance."""
    shares: np.ndarray
    """The chance that the evaluated policy takes each action, `[N, A]`. It is one-hot if the policy is greedy."""
    scores: np.ndarray
    """The chance of each action when the policy samples, which helps to predict the reward, `[N, A]`."""
    is_guessed: np.ndarray
    """True for each decision whose reward is missing, and was replaced by the log's worst reward (at most 0), `[N]`."""


class RewardModel:
    """Predicts each action's reward by ridge regression. Each fold of the log is predicted from the other folds."""

    def __init__(self, sample: Logged) -> None:
        choices = min(sample.shares.shape[1], _MOST_FEATURES)  # further actions share weights with the first ones
        size = sample.observations.shape[1]
        self._mean = sample.observations.mean(0)
        self._deviation = sample.observations.std(0) + 1e-12
        width = max(_MOST_FEATURES // choices - 1, 0)
        self._projection = None if size <= width else np.random.default_rng(0).normal(0, size**-0.5, (size, width))
        inputs = self._inputs(sample)
        rows = np.arange(len(sample.rewards))
        features = np.zeros((len(rows), choices, inputs.shape[1]))
        features[rows, sample.actions % choices] = inputs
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
        """Returns the predicted reward of each action, `[N, A]`."""
        inputs = self._inputs(logged)
        predicted = np.zeros(logged.shares.shape)
        for fold, fit in enumerate(self._fits):
            own = logged.numbers % FOLDS == fold
            by_action = inputs[own] @ fit[2:].reshape(-1, inputs.shape[1]).T
            by_action = by_action.take(range(logged.shares.shape[1]), axis=1, mode="wrap")
            predicted[own] = fit[0] + fit[1] * logged.scores[own] + by_action
        return np.clip(predicted, *self._bounds)


class RunningMean:
    """Tracks the mean, the standard deviation and the range of numbers that arrive in chunks."""

    def __init__(self) -> None:
        self.count = 0
        self.mean = 0.0
        self.squares = 0.0  # the sum of the squared differences from the mean
        self.lowest = math.inf
        self.highest = -math.inf

    @property
    def deviation(self) -> float:
        return math.sqrt(self.squares / self.count)

    def add(self, values: np.ndarray) -> None:
        shift = float(values.mean()) - self.mean
        total = self.count + len(values)
        self.squares += float(values.var()) * len(values) + shift**2 * self.count * len(values) / total
        self.mean += shift * len(values) / total
        self.count = total
        self.lowest = min(self.lowest, float(values.min()))
        self.highest = max(self.highest, float(values.max()))

    def error(self, unseen: float = 0.0) -> float:
        """Returns the standard error of the mean, widened as if one more number lay `unseen` away from the mean."""
        return math.hypot(math.sqrt(self.squares), unseen) / self.count


class DoublyRobust:
    """Estimates a policy's mean reward as a model's prediction plus the model's importance-weighted errors."""

    def __init__(self) -> None:
        self._values = RunningMean()
        self._gains = RunningMean()
        self._rewards = RunningMean()
        self._weights = RunningMean()
        self._guessed_shortfalls = RunningMean()
        self._guessed_weights = RunningMean()
        self._possible_weight = 0.0

    def add(self, logged: Logged, predicted: np.ndarray, possible_weight: float = 0.0) -> None:
        """Adds logged decisions to the estimate, given the reward model's `predicted` reward of each action, `[N, A]`.

        `possible_weight` is the importance weight that a decision could have which is too rare to appear in the log. It
        widens the confidence interval.
        """
        self._possible_weight = max(self._possible_weight, possible_weight)
        errors = logged.rewards - predicted[np.arange(len(predicted)), logged.actions]
        values = (logged.shares * predicted).sum(1) + logged.weights * errors
        self._values.add(values)
        self._gains.add(values - logged.rewards)
        self._guessed_shortfalls.add(np.maximum(1 - logged.weights, 0) * logged.is_guessed)
        self._rewards.add(logged.rewards)
        self._weights.add(logged.weights)
        self._guessed_weights.add(logged.weights * logged.is_guessed)

    def result(self) -> Estimate:
        """Returns the estimated mean reward. Raises ConfigError if the log seldom takes the policy's actions."""
        weights = self._weights
        count = self._weights.count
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
        # The policy and the log share their luck wherever they agree, so the gain has an error of its own.
        logged_mean = self._rewards.mean
        gain = self._gains.mean
        gain_margin = _Z * self._gains.error(max(rare_weight, rare_reward))
        shortfalls = self._guessed_shortfalls
        room_for_the_log = (shortfalls.mean + _Z * shortfalls.error()) * span
        gains = (gain - gain_margin - room_for_the_log, gain + gain_margin + room_for_missing)
        gain_low, gain_high = np.clip(gains, -span, span).tolist()
        return Estimate(
            estimate=value,
            low=low,
            high=high,
            logged_mean=logged_mean,
            gain=value - logged_mean,
            gain_low=min(gain_low, value - logged_mean),
            gain_high=max(gain_high, value - logged_mean),
            decisions=count,
            effective_decisions=effective,
        )


class OwnDecisions:
    """Estimates a policy's mean reward from a log of live traffic, by averaging the decisions that it made itself."""

    def __init__(self) -> None:
        self._own = RunningMean()
        self._others = RunningMean()
        self._guessed_own = 0
        self._guessed_others = 0

    @property
    def is_enough(self) -> bool:
        return self._own.count >= _LEAST_EFFECTIVE_DECISIONS

    def add(self, rewards: np.ndarray, is_own: np.ndarray, is_guessed: np.ndarray) -> None:
        for mean, values in ((self._own, rewards[is_own]), (self._others, rewards[~is_own])):
            if len(values):
                mean.add(values)
        self._guessed_own += int((is_guessed & is_own).sum())
        self._guessed_others += int((is_guessed & ~is_own).sum())

    def result(self) -> Estimate:
        own = self._own
        others = self._others
        lowest, highest = min(own.lowest, others.lowest), max(own.highest, others.highest)
        span = highest - lowest
        margin = _Z * own.error(3 * span / _Z)
        room_for_missing = self._guessed_own / own.count * span
        # The gain over the whole record is the lead over the other decisions, times the share of those.
        share = others.count / (own.count + others.count)
        gain = share * (own.mean - others.mean)
        gain_margin = share * math.hypot(margin, _Z * others.error(3 * span / _Z)) if others.count else 0.0
        return Estimate(
            estimate=own.mean,
            low=max(own.mean - margin, lowest),
            high=min(own.mean + margin + room_for_missing, highest),
            logged_mean=own.mean - gain,
            gain=gain,
            gain_low=gain - gain_margin - self._guessed_others / (own.count + others.count) * span,
            gain_high=gain + gain_margin + share * room_for_missing,
            decisions=own.count,
            effective_decisions=float(own.count),
        )


def cannot_answer(reason: str) -> ConfigError:
    return ConfigError(f"the log cannot say how good this policy is, because {reason}.")
