"""Scales rewards and advantages so that their unit does not matter, and caps rewards that are outliers.

Each scale moves slowly. A scale that followed a single batch would shrink just the batches that hold a rare, large
reward, and the policy would then learn as if that reward were small.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from tfdist.algorithms.returns import discount_over
from tfdist.core.experience import Experience
from tfdist.policy.normalizer import merge_moments

CLIP = 10.0
"""The largest absolute value that a scaled reward may have when the `clip_rewards` setting is true."""
_STRAY_FACTOR = 8
"""Rewards are capped at this multiple of the largest reward that has been seen several times."""
_WARM_START_STEPS = 10_000
_ADVANTAGE_STEPS = 50_000
_USUAL_ADVANTAGES = 5.0
_SMALL_DEVIATION = 1 / 3
_OCTAVES = 192
_LOWEST_EXPONENT = -64
_OCCURRENCES = 3
"""A size of reward counts as recurring once this many rewards have been at least that large."""


def _octaves(sizes: np.ndarray | tf.Tensor) -> np.ndarray | tf.Tensor:
    """Returns the histogram bin of each reward magnitude. Each bin runs from one power of 2 to the next."""
    xp = tf.experimental.numpy if tf.is_tensor(sizes) else np
    exponents = xp.floor(xp.log2(xp.maximum(sizes, 2.0**_LOWEST_EXPONENT)))
    return xp.asarray(xp.minimum(exponents - _LOWEST_EXPONENT, _OCTAVES - 1), np.int32)


def octave_shares(rewards: tf.Tensor) -> tf.Tensor:
    """Returns a histogram of the rewards' absolute values, as the fraction of all the rewards that is in each bin.

    Each bin runs from one power of 2 to the next. Rewards of 0 are in no bin.
    """
    sizes = tf.abs(tf.reshape(rewards, [-1, 1]))
    return tf.reduce_mean(tf.one_hot(_octaves(sizes[:, 0]), _OCTAVES) * tf.sign(sizes), 0)


class RewardSizes:
    """A histogram of the absolute values of all of a run's rewards, used to tell rare large rewards from outliers."""

    def __init__(self) -> None:
        self.steps = 0.0
        self._counts: np.ndarray = np.zeros(_OCTAVES)
        self._squares: np.ndarray = np.zeros(_OCTAVES)

    def add(self, rewards: np.ndarray, weight: float = 1.0) -> None:
        """Counts each of `rewards` as `weight` steps."""
        sizes = np.abs(rewards[rewards != 0], dtype=np.float64)
        octaves = _octaves(sizes)
        self.steps += weight * rewards.size
        self._counts += weight * np.bincount(octaves, minlength=_OCTAVES)
        self._squares += weight * np.bincount(octaves, np.square(sizes), _OCTAVES)

    def add_shares(self, steps: int, shares: np.ndarray) -> None:
        """Adds a worker's histogram of `steps` rewards, where `shares` is the fraction of those rewards in each bin.

        Only the counts are updated, and not the sums of squares that `root_mean_square` uses.
        """
        self.steps += steps
        self._counts += np.round(shares.astype(np.float64) * steps)

    @property
    def has_several(self) -> bool:
        """True if the run has had more than one reward other than 0. A lone reward cannot be told from an outlier."""
        return bool(self._counts.sum() > 1)

    @property
    def recurring(self) -> float:
        """The largest magnitude that at least 3 rewards have reached, rounded up to a power of 2.

        With fewer than 3 nonzero rewards it is that of the smallest, and with none it is 0.
        """
        at_least = np.cumsum(self._counts[::-1])[::-1]
        if not at_least[0]:
            return 0.0
        octave = np.flatnonzero(at_least >= min(_OCCURRENCES, at_least[0]))[-1]
        return 2.0 ** (int(octave) + 1 + _LOWEST_EXPONENT)

    def root_mean_square(self, limit: float) -> float:
        """Returns the root mean square of all the rewards, with each capped at `limit`."""
        return math.sqrt(np.minimum(self._squares, self._counts * limit**2).sum() / max(self.steps, 1))

    def state(self) -> dict[str, np.ndarray]:
        return {"steps": np.array(self.steps), "counts": self._counts, "squares": self._squares} if self.steps else {}

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        self.steps = float(state["steps"])
        self._counts = np.array(state["counts"])
        self._squares = np.array(state["squares"])

    def start_from(self, tracked: Mapping[str, np.ndarray]) -> None:
        """Loads the histogram from `tracked`, another run's checkpoint arrays, scaled down to at most 10,000 steps.

        A size that had recurred there still has.
        """
        if "reward_sizes/steps" in tracked:
            share = min(_WARM_START_STEPS / float(tracked["reward_sizes/steps"]), 1.0)
            self.load_state({name: share * tracked[f"reward_sizes/{name}"] for name in ("steps", "counts", "squares")})
            self._counts = np.maximum(self._counts, np.minimum(tracked["reward_sizes/counts"], _OCCURRENCES))


class RewardNormalizer:
    """A callable that divides a batch's rewards by the running deviation of each env's discounted return."""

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
        """Turns the rewards in `sums` into each episode's discounted sum so far, in place, and returns them."""
        going = ~(batch.terminated | batch.truncated)
        decays = self._discount ** batch.elapsed.astype(np.float64) * batch.discounts * going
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
        """Loads the count, mean and variance of another run's returns, weighted as at most 10,000 steps."""
        count, mean, variance = moments
        self._moments = (min(count, _WARM_START_STEPS), mean, variance)


class ReturnScale:
    """Estimates the number that A2C and A3C divide rewards by, from the means that workers report.

    The scale is the root mean square that the discounted return would have if each step's reward and ending were
    independent. Unscaled values of about 100 saturate a tanh network.
    """

    def __init__(self, discount: float, sizes: RewardSizes, clips: bool = False) -> None:
        self._discount = discount
        self._sizes = sizes
        self._clips = clips
        self._steps = 0.0
        self._means = np.zeros(4)  # of the reward, its square, the ending, and what its time adds to the discount

    @property
    def scale(self) -> float:
        mean, square, ending, added_discount = self._means
        if not square:
            return 1.0 if self._clips else self.limit or 1.0
        going = 1 - max(ending, 1 / self._steps)  # under 1, so that a discount of 1 gives a finite scale
        discount = min(max(self._discount + added_discount, 0.0), 1.0)
        expected = mean / (1 - discount * going)
        return math.sqrt((square + 2 * discount * going * mean * expected) / (1 - discount**2 * going))

    @property
    def measured_scale(self) -> float:
        """The number that rewards are divided by, or 0 until a reward other than 0 has been measured."""
        return self.scale if self._means[1] else 0.0

    @property
    def limit(self) -> float:
        """The size at which workers cap the rewards, or 0 until the chief knows how large rewards are."""
        return CLIP * self.scale if self._clips else _STRAY_FACTOR * self._sizes.recurring * self._sizes.has_several

    def on_workers(self, batch: Experience, scale: tf.Tensor, limit: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Returns a batch's rewards, clipped to `limit` and divided by `scale`, and their statistics for the chief."""
        capped = tf.clip_by_value(batch.rewards, -limit, limit)
        ended = tf.where(tf.logical_or(batch.terminated, batch.truncated), 1.0, 1 - batch.discounts)
        exact = tf.cast(capped, tf.float64)
        means = [tf.reduce_mean(exact), tf.reduce_mean(tf.square(exact)), tf.cast(tf.reduce_mean(ended), tf.float64)]
        added_discounts = discount_over(batch.elapsed, self._discount) - np.float32(self._discount)
        means.append(tf.cast(tf.reduce_mean(added_discounts), tf.float64))
        return capped / scale, [tf.stack(means), octave_shares(batch.rewards)]

    def merge(self, steps: int, means: np.ndarray, shares: np.ndarray) -> None:
        self._sizes.add_shares(steps, shares)
        if means[1] or self._steps or self._clips:  # the first limit is 0, and those means say nothing
            self._merge_means(steps, means)

    def _merge_means(self, steps: int, means: np.ndarray) -> None:
        self._steps += steps
        self._means = self._means + (means - self._means) * steps / self._steps

    def state(self) -> dict[str, np.ndarray]:
        return {"steps": np.array(self._steps), "means": self._means}

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._steps = float(state["steps"])
        self._means = self._with_all_means(state["means"])

    def start_from(self, means: np.ndarray, steps: int) -> None:
        """Loads another run's reward statistics, with the weight of `steps` steps."""
        self._merge_means(steps, self._with_all_means(means))

    def _with_all_means(self, stored: np.ndarray) -> np.ndarray:
        """Appends zeros to reward statistics that an older release stored, which had fewer entries."""
        return np.pad(stored, (0, len(self._means) - len(stored)))


class AdvantageScale:
    """The running variance of the advantages, over about the last 50,000 steps."""

    def __init__(self) -> None:
        self._steps = 0.0
        self._variance = 0.0

    def arguments(self, steps: int) -> dict[str, float]:
        """Returns the two numbers that mix a batch of `steps` steps into the running variance of the advantages.

        The new variance is `earlier_variance + batch_share * the batch's variance`.
        """
        share = steps / min(self._steps + steps, max(_ADVANTAGE_STEPS, steps))
        return {"earlier_variance": (1 - share) * self._variance, "batch_share": share}

    @staticmethod
    def standardize(advantages: tf.Tensor, now: Mapping[str, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns a batch's advantages, centred and divided by their running deviation, and the new running variance.

        `now` holds the two numbers that the `arguments` method returned for this batch.
        """
        variance = now["earlier_variance"] + now["batch_share"] * tf.math.reduce_variance(advantages)
        return (advantages - tf.reduce_mean(advantages)) / (tf.sqrt(variance) + 1e-8), variance

    def update(self, steps: int, variance: float) -> None:
        self._steps += steps
        self._variance = variance

    def state(self) -> dict[str, np.ndarray]:
        return {"steps": np.array(self._steps), "variance": np.array(self._variance)} if self._steps else {}

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._steps = float(state["steps"])
        self._variance = float(state["variance"])


def gradient_allowance(scaled_advantages: tf.Tensor) -> tf.Tensor:
    """Returns a factor of at least 1 for the gradient clipping limit, so that a rare, large advantage still counts."""
    return tf.maximum(tf.reduce_max(tf.abs(scaled_advantages)) / _USUAL_ADVANTAGES, 1.0)


def ppo_clip_share(standardized_advantages: tf.Tensor) -> tf.Tensor:
    """Returns the fraction of PPO's clip that a batch may use, which is under 1 if its advantages are unusually small.

    PPO moves as far as its clip allows, however small the gain. Many batches of small gains would otherwise outweigh
    the one batch with a large loss.
    """
    return tf.minimum(tf.math.reduce_std(standardized_advantages) / _SMALL_DEVIATION, 1.0)
