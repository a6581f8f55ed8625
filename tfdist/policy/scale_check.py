"""Checks a run's first observations for features that are too large or too small for the network to use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfdist.policy.blueprint import InputPlan

_MIN_CHECKED_STEPS = 256
MAX_CHECKED_STEPS = 4096
SMALLEST_DEVIATION = 1e-12
"""The smallest standard deviation that the normaliser divides by."""

_LARGE = 50.0
_SMALL = 3e-3
_MIN_DEVIATION = 1e-3
_NORMALIZE = "Set algorithm.normalize_observations=true, or rescale it in the env."


class _ScaleProblem(NamedTuple):
    feature: str
    cause: str
    fix: str


def scale_warning(
    inputs: Sequence[InputPlan], steps: int, mean: np.ndarray, variance: np.ndarray, model_rescales: bool
) -> str | None:
    """Returns a warning that names the badly scaled features and the fix, or None if there are none.

    `mean` and `variance` are over `steps` observations, and hold the features of the arrays `inputs` one after another.
    `model_rescales` is true if the model scales its inputs itself, so that their size does not matter.
    """
    problems = []
    start = 0
    for given in inputs:
        part = slice(start, start + given.leaf.size)
        start = part.stop
        checks_size = not (given.normalized or model_rescales)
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
    given: InputPlan, steps: int, mean: np.ndarray, deviation: np.ndarray, checks_size: bool
) -> _ScaleProblem | None:
    """Returns the problem and the fix for the first badly scaled feature of an observation array, or None."""

    def first(where: np.ndarray, cause: str, fix: str) -> _ScaleProblem:
        at = int(np.argmax(where))
        index = list(map(int, np.unravel_index(at, given.leaf.shape))) or ""
        others = f" (and {where.sum() - 1} more of its features)" if where.sum() > 1 else ""
        numbers = {"mean": mean[at], "deviation": deviation[at], "size": np.hypot(mean[at], deviation[at])}
        return _ScaleProblem(f"{given.leaf.name}{index}{others}", cause.format(**numbers), fix)

    size = np.hypot(mean, deviation)
    varies = deviation > 1e-7 * np.abs(mean)
    if (lost := (np.abs(mean) >= 1e4) & (deviation < 1e-6 * np.abs(mean))).any():
        cause = "stays near {mean:.3g}, where float32 cannot hold small changes"
        return first(lost, cause, "Subtract the offset in the env, because observations are sent as float32.")
    if checks_size and (large := size > _LARGE * given.divisor).any():
        return first(large, "has a size of about {size:.3g}", _NORMALIZE)
    if steps < _MIN_CHECKED_STEPS:  # too few to tell that a feature stays small
        return None
    if given.normalized and (faint := varies & (deviation < SMALLEST_DEVIATION / 10)).any():
        return first(faint, "varies by only {deviation:.3g}, too little to normalise", "Rescale it in the env.")
    if checks_size and (small := varies & ((size < _SMALL) | (deviation < _MIN_DEVIATION))).any():
        return first(small, "varies by only {deviation:.3g}", _NORMALIZE)
    return None


def _whole_leaf_problem(given: InputPlan, size: float) -> _ScaleProblem | None:
    """Describes how a whole observation array, such as an image, is badly scaled, or returns None if it is not.

    `size` is the largest root mean square of any of its elements, since a few dark pixels are no problem.
    """
    fix = "Give its Box the true bounds." if given.is_large_image else _NORMALIZE
    if size > _LARGE * given.divisor or 0 < size < _SMALL:
        return _ScaleProblem(given.leaf.name, f"has a size of about {size:.3g}", fix)
    if 0 < size < given.divisor / 20:
        cause = f"has a size of about {size:.3g}, but is divided by its upper bound of {given.divisor:g}"
        return _ScaleProblem(given.leaf.name, cause, fix)
    return None
