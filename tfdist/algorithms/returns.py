"""Computes returns and advantages from time-major experience, in NumPy arrays or TensorFlow tensors.

Every argument is `[T, ...]`, and row t is one whole transition. `next_values[t]` is the value of
`next_observations[t]`, so an episode that a time limit cut off bootstraps from its true final observation, and one that
terminated does not. Tensors in give tensors out, with no gradient; arrays in give arrays out. `discount` is one number,
or one for each step, such as `0.99**batch.elapsed * batch.discounts`.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from tfdist.core.autograph import without_autograph


@without_autograph
def discounted(
    rewards: Any, *, discount: Any, terminated: Any = None, truncated: Any = None, next_values: Any = None
) -> Any:
    """Returns the discounted sum of the rewards from each step to the end of its episode, or to the last row.

    With `next_values`, a sum that stops short of a termination goes on from the value there. For example:

        returns = tfdist.returns.discounted(episode.rewards, discount=0.99)
    """
    xp, (rewards, terminated, truncated, next_values) = _floats(rewards, terminated, truncated, next_values)
    discount = _per_step(discount, rewards)
    going = (1 - terminated) * (1 - truncated)
    not_last = xp.concat([xp.ones_like(rewards[1:]), xp.zeros_like(rewards[:1])], 0)
    tails = discount * (1 - terminated) * (1 - going * not_last) * next_values
    return _sum_backwards(rewards + tails, discount * going)


@without_autograph
def gae(
    rewards: Any,
    values: Any,
    next_values: Any,
    *,
    terminated: Any,
    truncated: Any,
    discount: Any,
    gae_lambda: float = 0.95,
) -> Any:
    """Returns generalised advantage estimates (Schulman et al., 2016). Add `values` to get the value targets.

    `gae_lambda` trades bias (0) against variance (1). For example:

        advantages = tfdist.returns.gae(
            batch.rewards, values, next_values, terminated=batch.terminated, truncated=batch.truncated, discount=0.99
        )
    """
    _, (rewards, values, next_values, terminated, truncated) = _floats(
        rewards, values, next_values, terminated, truncated
    )
    discount = _per_step(discount, rewards)
    errors = rewards + discount * (1 - terminated) * next_values - values
    return _sum_backwards(errors, discount * gae_lambda * (1 - terminated) * (1 - truncated))


@without_autograph
def vtrace(
    rewards: Any,
    values: Any,
    next_values: Any,
    log_ratios: Any,
    *,
    terminated: Any,
    truncated: Any,
    discount: Any,
    trace_lambda: float = 1.0,
    max_rho: float = 1.0,
    max_c: float = 1.0,
) -> tuple[Any, Any]:
    """Returns V-trace's value targets and policy-gradient advantages (Espeholt et al., 2018).

    `log_ratios` is the learner's log-probability of each action less the behaviour policy's. The importance weights are
    clipped to `max_rho` for a step's own error, and to `max_c` for later ones. The advantages include the clipped
    weight. For example:

        ends = {"terminated": batch.terminated, "truncated": batch.truncated}
        targets, advantages = tfdist.returns.vtrace(rewards, values, next_values, log_ratios, discount=0.99, **ends)
    """
    xp, (rewards, values, next_values, log_ratios, terminated, truncated) = _floats(
        rewards, values, next_values, log_ratios, terminated, truncated
    )
    discount = _per_step(discount, rewards)
    ratios = xp.exp(xp.minimum(log_ratios, 50.0))
    rhos = xp.minimum(ratios, max_rho)
    traces = trace_lambda * xp.minimum(ratios, max_c)
    carries = discount * (1 - terminated) * (1 - truncated)
    errors = rewards + discount * (1 - terminated) * next_values - values
    corrections = _sum_backwards(rhos * errors, carries * traces)
    next_corrections = xp.concat([corrections[1:], xp.zeros_like(corrections[:1])], 0)
    return values + corrections, rhos * (errors + carries * trace_lambda * next_corrections)


def discount_over(elapsed: Any, discount: float) -> Any:
    """Returns `discount` raised to each time in `elapsed`, as float32.

    The power is taken in float64, since the discount for a small unit of time, such as 1 - 1e-8, is 1 in float32.
    """
    if tf := _tensorflow_for(elapsed):
        return tf.cast(tf.constant(discount, tf.float64) ** tf.cast(elapsed, tf.float64), tf.float32)
    return np.power(discount, elapsed, dtype=np.float64).astype(np.float32)


class _NumPy:
    """A namespace of the NumPy functions that the returns need, under TensorFlow's names."""

    concat = staticmethod(np.concatenate)
    exp = np.exp
    minimum = np.minimum
    ones_like = staticmethod(np.ones_like)
    zeros_like = staticmethod(np.zeros_like)


def _tensorflow_for(*values: Any) -> Any:
    tf = sys.modules.get("tensorflow")
    return tf if tf and any(tf.is_tensor(value) for value in values) else None


def _floats(*values: Any) -> tuple[Any, list[Any]]:
    """Returns the array library that suits the values, NumPy or TensorFlow, and the values as float32 arrays.

    None becomes zeros. Raises ValueError if the values differ in shape.
    """
    tf = _tensorflow_for(*values)

    def convert(value: Any) -> Any:
        return tf.stop_gradient(tf.cast(value, tf.float32)) if tf else np.asarray(value, np.float32)

    first = convert(values[0])
    floats = [(tf or np).zeros_like(first) if value is None else convert(value) for value in values]
    for array in floats:
        if not (array.shape.is_compatible_with(first.shape) if tf else array.shape == first.shape):
            raise ValueError(f"every argument must have the rewards' shape, {first.shape}, but one has {array.shape}")
    return tf or _NumPy, floats


def _per_step(discount: Any, rewards: Any) -> Any:
    """Returns `discount` as one number, or as an array that is checked to have the rewards' shape."""
    return _floats(rewards, discount)[1][1] if len(np.shape(discount)) else discount


def _sum_backwards(terms: Any, decays: Any) -> Any:
    """Returns the sums for which `sums[t] = terms[t] + decays[t] * sums[t + 1]`."""
    if tf := _tensorflow_for(terms):
        return tf.scan(
            lambda later, row: row[0] + row[1] * later, (terms, decays), tf.zeros_like(terms[0]), reverse=True
        )
    sums = terms.copy()
    for t in reversed(range(len(sums) - 1)):
        sums[t] += decays[t] * sums[t + 1]
    return sums
