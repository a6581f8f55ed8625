"""Scales the rewards and advantages of the policy-gradient algorithms, so that their unit does not matter.

Each scale moves slowly. One that followed a single batch would shrink just the batches that hold a rare, large reward,
and the policy would then learn as if that reward were small.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from tfdist.algorithms.reward_sizes import RewardSizes, octave_shares
from tfdist.core.experience import Experience
from tfdist.policy.normalizer import merge_moments

CLIP = 10.0
"""With `clip_rewards`, no scaled reward is larger."""
_STRAY_FACTOR = 8
"""A reward counts as at most so many times the largest one that recurs."""
_WARM_START_STEPS = 10_000
_ADVANTAGE_STEPS = 50_000
_USUAL_ADVANTAGES = 5.0
_QUIET_BATCH = 1 / 3


class RewardNormalizer:
    """Divides rewards by the running deviation of each env's discounted sum of them."""

    def __init__(self, discount: float, sizes: RewardSizes, clips: bool = False) -> None:
        self._discount = discount
        self._sizes = sizes
        self._clips = clips
        self._moments = (0.0, 0.0, 1.0)
        self._carried: dict[int, float] = {}  # each env's sum at the end of its last unroll

    @property
    def measured_scale(self) -> float:
        """The deviation that rewards are divided by, or 0 until a reward other than 0 has been measured."""
        count, mean, variance = self._moments
        return math.sqrt(max(variance, 0.01 * mean**2)) if count else 0.0  # a constant reward has no deviation

    def __call__(self, batch: Experience) -> np.ndarray:
        self._sizes.add(batch.rewards)
        limit = _STRAY_FACTOR * self._sizes.recurring
        rewards = np.clip(batch.rewards.astype(np.float64), -limit, limit)
        usual = self._sizes.recurring * self._sizes.has_several
        sums = self._running_sums(batch, np.clip(rewards, -usual, usual))
        self._moments = merge_moments(self._moments, (sums.size, sums.mean(), sums.var()))
        if self._clips:
            _, mean, variance = self._moments
            variance = max(variance, 0.01 * mean**2)
            return np.clip(batch.rewards / np.sqrt(variance + 1e-8), -CLIP, CLIP).astype(np.float32)
        return (rewards / (self.measured_scale or self._sizes.recurring or 1.0)).astype(np.float32)

    def _running_sums(self, batch: Experience, sums: np.ndarray) -> np.ndarray:
        """Turns the rewards in `sums` into their discounted sums so far, in place."""
        decays = self._discount * batch.discounts.astype(np.float64) * ~(batch.terminated | batch.truncated)
        for t in range(1, len(sums)):
            sums[t] += decays[t - 1] * sums[t - 1]
        reach = np.cumprod(np.concatenate([np.ones_like(decays[:1]), decays[:-1]]), axis=0)
        for column, env in enumerate(batch.env_indices.tolist()):  # one env may fill several columns, in order
            sums[:, column] += reach[:, column] * self._carried.get(env, 0.0)
            self._carried[env] = decays[-1, column] * sums[-1, column]
        return sums

    def state(self) -> dict[str, np.ndarray]:
        return {"moments": np.array(self._moments), "carried": np.array(list(self._carried.items())).reshape(-1, 2)}

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._moments = tuple(state["moments"])
        self._carried = {int(env): value for env, value in state["carried"]}

    def start_from(self, moments: np.ndarray) -> None:
        """Takes another run's scale, but counts it as few steps, since this run's rewards may differ."""
        count, mean, variance = moments
        self._moments = (min(count, _WARM_START_STEPS), mean, variance)


class ReturnScale:
    """Scales rewards for an algorithm whose chief sees only means from its workers, and never an episode.

    The scale is the root mean square of the discounted return, were each step's reward and ending drawn independently.
    Values of about 100 saturate a tanh network, which then cannot tell good states from nearly good ones.
    """

    def __init__(self, discount: float, sizes: RewardSizes, clips: bool = False) -> None:
        self._discount = discount
        self._sizes = sizes
        self._clips = clips
        self._steps = 0.0
        self._means = np.zeros(3)

    @property
    def scale(self) -> float:
        mean, square, ending = self._means
        if not square:
            return 1.0 if self._clips else self.limit or 1.0
        going = 1 - max(ending, 1 / self._steps)  # which keeps it finite with no discount
        expected = mean / (1 - self._discount * going)
        return math.sqrt((square + 2 * self._discount * going * mean * expected) / (1 - self._discount**2 * going))

    @property
    def measured_scale(self) -> float:
        """The scale, or 0 until a reward other than 0 has been measured."""
        return self.scale if self._means[1] else 0.0

    @property
    def limit(self) -> float:
        """The size at which a worker caps the rewards. It is 0 until the chief knows how large they are."""
        return CLIP * self.scale if self._clips else _STRAY_FACTOR * self._sizes.recurring * self._sizes.has_several

    @staticmethod
    def on_workers(batch: Experience, scale: tf.Tensor, limit: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Returns the scaled rewards, and the means that `merge` takes."""
        capped = tf.clip_by_value(batch.rewards, -limit, limit)
        ended = tf.where(tf.logical_or(batch.terminated, batch.truncated), 1.0, 1 - batch.discounts)
        exact = tf.cast(capped, tf.float64)
        means = [tf.reduce_mean(exact), tf.reduce_mean(tf.square(exact)), tf.cast(tf.reduce_mean(ended), tf.float64)]
        return capped / scale, [tf.stack(means), octave_shares(batch.rewards)]

    def merge(self, steps: int, means: np.ndarray, shares: np.ndarray) -> None:
        self._sizes.add_shares(steps, shares)
        if means[1] or self._steps or self._clips:  # or else the rewards may have been capped at 0
            self._merge_means(steps, means)

    def _merge_means(self, steps: int, means: np.ndarray) -> None:
        self._steps += steps
        self._means = self._means + (means - self._means) * steps / self._steps

    def state(self) -> dict[str, np.ndarray]:
        return {"steps": np.array(self._steps), "means": self._means}

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._steps = float(state["steps"])
        self._means = np.array(state["means"])

    def start_from(self, means: np.ndarray, steps: int) -> None:
        """Takes another run's scale, counted as so many `steps`."""
        self._merge_means(steps, means)


class AdvantageScale:
    """The variance of the advantages over about the last 50,000 steps."""

    def __init__(self) -> None:
        self._steps = 0.0
        self._variance = 0.0

    def arguments(self, steps: int) -> dict[str, float]:
        """Returns what `standardize` needs for a batch of so many steps."""
        share = steps / min(self._steps + steps, max(_ADVANTAGE_STEPS, steps))
        return {"earlier_variance": (1 - share) * self._variance, "batch_share": share}

    @staticmethod
    def standardize(advantages: tf.Tensor, now: Mapping[str, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns a whole batch's standardised advantages, and the variance to pass to `note`."""
        variance = now["earlier_variance"] + now["batch_share"] * tf.math.reduce_variance(advantages)
        return (advantages - tf.reduce_mean(advantages)) / (tf.sqrt(variance) + 1e-8), variance

    def note(self, steps: int, variance: float) -> None:
        self._steps += steps
        self._variance = variance

    def state(self) -> dict[str, np.ndarray]:
        return {"steps": np.array(self._steps), "variance": np.array(self._variance)} if self._steps else {}

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._steps = float(state["steps"])
        self._variance = float(state["variance"])


def gradient_allowance(scaled_advantages: tf.Tensor) -> tf.Tensor:
    """Returns how many times `max_gradient_norm` a gradient may be, so that the clip hides no rare, large reward."""
    return tf.maximum(tf.reduce_max(tf.abs(scaled_advantages)) / _USUAL_ADVANTAGES, 1.0)


def trust_share(standardized_advantages: tf.Tensor) -> tf.Tensor:
    """Returns the share of PPO's clip that a batch may use, which is less if its advantages are far under the usual.

    PPO moves as far as its clip allows, however small the gain. Many batches of small gains would then outweigh the one
    with a large loss.
    """
    return tf.minimum(tf.math.reduce_std(standardized_advantages) / _QUIET_BATCH, 1.0)
