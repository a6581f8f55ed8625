"""Measures how well some numbers predict others, with a small regression that needs only NumPy."""

from typing import NamedTuple

import numpy as np

_HIDDEN_UNITS = 256
_FOLDS = 4
_PENALTIES = (1e-5, 1e-3, 1e-1)


class Fit(NamedTuple):
    """The quality of a regression for each of its targets, on rows that it was not fitted to."""

    explained: np.ndarray
    """The share of each target's variance that the regression explains, from 0 to 1."""
    persistence: np.ndarray
    """The correlation of each target's error with its error in the row before."""


def fit(inputs: np.ndarray, targets: np.ndarray, follows: np.ndarray) -> Fit:
    """Predicts `targets` from `inputs`, both `[rows, columns]`, by ridge regression on random nonlinear features.

    `follows` flags the rows that continue the row before. Each block of rows is predicted from the other blocks.
    """
    inputs = np.clip(_standardized(inputs), -5, 5)
    targets = _standardized(targets)
    generator = np.random.default_rng(0)
    weights = generator.normal(size=(inputs.shape[1], _HIDDEN_UNITS)) / np.sqrt(inputs.shape[1])
    hidden = np.maximum(inputs @ weights + generator.normal(size=_HIDDEN_UNITS), 0)
    design = _standardized(np.hstack([inputs, np.abs(inputs), inputs**2, hidden]))
    blocks = np.array_split(np.arange(len(design)), _FOLDS)
    products = [(design[rows].T @ design[rows], design[rows].T @ targets[rows]) for rows in blocks]
    squares, crosses = map(sum, zip(*products, strict=True))
    errors = np.empty((len(_PENALTIES), *targets.shape))
    for rows, (own_squares, own_crosses) in zip(blocks, products, strict=True):
        for error, penalty in zip(errors, _PENALTIES, strict=True):
            ridge = squares - own_squares + penalty * len(design) * np.eye(design.shape[1])
            error[rows] = targets[rows] - design[rows] @ np.linalg.solve(ridge, crosses - own_crosses)
    best = np.take_along_axis(errors, (errors**2).mean(1, keepdims=True).argmin(0, keepdims=True), 0)[0]
    later = np.flatnonzero(follows[1:]) + 1
    pairs = _standardized(best[later]) * _standardized(best[later - 1]) if len(later) else np.zeros_like(best)
    return Fit(np.clip(1 - (best**2).mean(0), 0, 1), pairs.mean(0))


def correlations(columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Returns the correlation of each of `[rows, columns]` with `values`. It is 0 where either is constant."""
    return (_standardized(columns) * _standardized(values)[:, None]).mean(0)


def _standardized(values: np.ndarray) -> np.ndarray:
    values = values.astype(np.float64)
    return (values - values.mean(0)) / np.where(np.ptp(values, axis=0) > 0, values.std(0), np.inf)
