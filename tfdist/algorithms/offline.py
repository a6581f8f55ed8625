"""What `bc` and `iql` share: a policy that is fitted to stored actions, each with a weight."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tfdist.algorithms.base import Metrics, Scheduled
from tfdist.algorithms.off_policy import OffPolicy
from tfdist.algorithms.optimizer import tracked_optimizers
from tfdist.config.algorithms import OfflineSettings
from tfdist.core.experience import Nest
from tfdist.policy.network import Blueprint, Network


class OfflinePolicy(Network):
    default_hidden, default_activation, orthogonal = (128, 128), "relu", False


class Offline(OffPolicy):
    """The replay shuffles the rows that stream through it."""

    def __init__(self, settings: OfflineSettings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint, OfflinePolicy(blueprint))

    def tracked(self) -> dict[str, object]:
        return {**tracked_optimizers(optimizer=self.optimizer), **super().tracked()}

    def minibatches(self, slots: np.ndarray, weights: np.ndarray, generator: np.random.Generator) -> dict[str, Nest]:
        return super().minibatches(slots, weights, generator) | {"masks": self.replay.masks(slots)}

    def step_policy(self, minibatch: dict[str, Nest], weights: tf.Tensor, now: Scheduled) -> tuple[Metrics, tf.Tensor]:
        """Makes the stored actions likelier. Also returns their log-probabilities."""
        with tf.GradientTape() as tape:
            outputs = self.training_outputs(minibatch)
            distribution = self.network.distribution(outputs, minibatch["masks"])
            log_probs = distribution.log_prob(minibatch["actions"])
            loss = -tf.reduce_mean(weights * log_probs)
            extra = self.extra_terms(minibatch, outputs)
            total = sum(extra.values(), loss + self.network.penalty())
        self.optimizer.apply(self.optimizer.gradients(tape, total), now.get("learning_rate"))
        return {"policy_loss": loss, "entropy": tf.reduce_mean(distribution.entropy()), **extra}, log_probs

    @property
    def policy_metrics(self) -> list[str]:
        """The names of what `step_policy` returns."""
        return ["policy_loss", "entropy", *self.extra_loss.names]
