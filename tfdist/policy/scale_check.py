"""Looks at the first observations of a run, and names the features whose size keeps the network from using them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfdist.policy.inputs import Input

LEAST_STEPS, MOST_STEPS = 256, 4096
SMALLEST_DEVIATION = 1e-12
"""The least that the normaliser divides by."""

_LARGE, _SMALL, _LEAST_CHANGE = 50.0, 3e-3, 1e-3
_NORMALIZE = "Set algorithm.normalize_observations=true, or rescale it in the env."


class _Problem(NamedTuple):
    feature: str
    cause: str
    fix: str


def scale_warning(
    inputs: Sequence[Input], steps: int, mean: np.ndarray, variance: np.ndarray, model_rescales: bool
) -> str | None:
    """`mean` and `variance` hold the features of `inputs`, one after another."""
    problems, start = [], 0
    for given in inputs:
        part = slice(start, start + given.leaf.size)
        start, checks_size = part.stop, not (given.normalized or model_rescales)
        found = None
        if not given.is_image:
            found = _feature_problem(given, steps, mean[part], np.sqrt(variance[part]), checks_size)
        if not found and checks_size and (given.is_image or given.divisor > 1):
            found = _whole_leaf_problem(given, float(np.sqrt(mean[part] ** 2 + variance[part]).max(initial=0)))
        if found:
            problems.append(found)
    if not problems:
        return None
    named = "; ".join(f"{problem.feature} {problem.cause}" for problem in problems[:3])
    more = f"; and {len(problems) - 3} more are alike" if len(problems) > 3 else ""
    fixes = " ".join(dict.fromkeys(problem.fix for problem in problems[:3]))
    return f"the network may not learn from some observations: {named}{more}. {fixes}"


def _feature_problem(
    given: Input, steps: int, mean: np.ndarray, deviation: np.ndarray, checks_size: bool
) -> _Problem | None:
    def first(where: np.ndarray, cause: str, fix: str) -> _Problem:
        at = int(np.argmax(where))
        index = list(map(int, np.unravel_index(at, given.leaf.shape))) or ""
        others = f" (and {where.sum() - 1} more of its features)" if where.sum() > 1 else ""
        numbers = {"mean": mean[at], "deviation": deviation[at], "size": np.hypot(mean[at], deviation[at])}
        return _Problem(f"{given.leaf.name}{index}{others}", cause.format(**numbers), fix)

    size, varies = np.hypot(mean, deviation), deviation > 1e-7 * np.abs(mean)
    if (lost := (np.abs(mean) >= 1e4) & (deviation < 1e-6 * np.abs(mean))).any():
        cause = "stays near {mean:.3g}, where float32 cannot hold small changes"
        return first(lost, cause, "Subtract the offset in the env, because observations are sent as float32.")
    if checks_size and (large := size > _LARGE * given.divisor).any():
        return first(large, "has a size of about {size:.3g}", _NORMALIZE)
    if steps < LEAST_STEPS:  # too few to tell that a feature stays small
        return None
    if given.normalized and (faint := varies & (deviation < SMALLEST_DEVIATION / 10)).any():
        return first(faint, "varies by only {deviation:.3g}, too little to normalise", "Rescale it in the env.")
    if checks_size and (small := varies & ((size < _SMALL) | (deviation < _LEAST_CHANGE))).any():
        return first(small, "varies by only {deviation:.3g}", _NORMALIZE)
    return None


def _whole_leaf_problem(given: Input, size: float) -> _Problem | None:
    """`size` is that of its largest element, since a few dark pixels are no problem."""
    fix = "Give its Box the true bounds." if given.is_large_image else _NORMALIZE
    if size > _LARGE * given.divisor or 0 < size < _SMALL:
        return _Problem(given.leaf.name, f"has a size of about {size:.3g}", fix)
    if 0 < size < given.divisor / 20:
        cause = f"has a size of about {size:.3g}, but is divided by its upper bound of {given.divisor:g}"
        return _Problem(given.leaf.name, cause, fix)
    return None
