"""Computes confidence bounds for a mean, from Student's t distribution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from tfdist.sampling.evaluation import standard_error


def lower_bound(values: Sequence[float], risk: float) -> float:
    """Returns a bound that is above the true mean of `values` with a chance of `risk`. One value gives -inf."""
    error = standard_error(values)
    return -math.inf if error is None else fmean(values) - _t_quantile(1 - risk, len(values) - 1) * error


def upper_bound(values: Sequence[float], risk: float) -> float:
    return -lower_bound([-value for value in values], risk)


def _t_quantile(level: float, freedom: int) -> float:
    """Returns a quantile of Student's t. With t = sqrt(freedom) tan(x), the density of x is a power of its cosine."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    masses = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(2 * level - 1, masses / masses[-1], edges[1:]))
