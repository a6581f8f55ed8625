"""Scales rewards for algorithms whose chief sees only means from its workers, and never an episode."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from tfdist.experience import Experience
from tfdist.policy.normalizer import CLIP


class ReturnScale:
    """The root mean square of the discounted return, were each step's reward and ending drawn independently.

    Values of about 100 saturate a tanh network, which then cannot tell good states from nearly good ones.
    """

    def __init__(self, discount: float) -> None:
        self._discount = discount
        self._steps, self._means = 0.0, np.zeros(3)

    @staticmethod
    def scaled_rewards(batch: Experience, scale: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value(batch.rewards / scale, -CLIP, CLIP)

    @classmethod
    def means(cls, batch: Experience, scale: tf.Tensor) -> tf.Tensor:
        """For `merge`, from a worker. The rewards are clipped first, so that one outlier cannot set the scale."""
        rewards = scale * cls.scaled_rewards(batch, scale)
        ended = tf.cast(tf.logical_or(batch.terminated, batch.truncated), tf.float32)
        return tf.stack([tf.reduce_mean(values) for values in (rewards, tf.square(rewards), ended)])

    def merge(self, steps: int, means: np.ndarray) -> None:
        self._steps += steps
        self._means = self._means + (means - self._means) * steps / self._steps

    @property
    def value(self) -> float:
        mean, square, ending = self._means
        if not square:
            return 1.0
        going = 1 - max(ending, 1 / self._steps)  # which keeps it finite with no discount
        expected = mean / (1 - self._discount * going)
        return math.sqrt((square + 2 * self._discount * going * mean * expected) / (1 - self._discount**2 * going))

    def state(self) -> dict[str, np.ndarray]:
        return {"steps": np.array(self._steps), "means": self._means}

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._steps, self._means = float(state["steps"]), np.array(state["means"])
