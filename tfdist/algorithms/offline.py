"""Behaviour cloning, and the part of it that `iql` shares: fitting a policy to stored actions."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np
import tensorflow as tf

from tfdist.algorithms.base import Metrics, Scheduled
from tfdist.algorithms.off_policy import OffPolicy, for_each_minibatch
from tfdist.algorithms.optimizer import tracked_optimizers
from tfdist.config.algorithms import BCSettings, OfflineSettings
from tfdist.core.experience import Experience, Nest
from tfdist.policy.blueprint import Blueprint
from tfdist.policy.network import Network


class OfflinePolicy(Network):
    """The default policy network of the offline algorithms: behaviour cloning and implicit Q-learning."""

    default_hidden = (128, 128)
    default_activation = "relu"
    orthogonal = False


class Offline(OffPolicy):
    """The base of algorithms that learn only from stored decisions. It uses a replay buffer to shuffle them."""

    def __init__(self, settings: OfflineSettings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint, OfflinePolicy(blueprint))

    def study(self, read: Callable[[], Iterable[Experience]]) -> None:
        """Lets a subclass go through the data before training starts or resumes. Each `read()` yields all the data."""

    def learn(self, drawn: dict[str, Nest], count: tf.Tensor, now: Scheduled) -> tuple[Metrics, tf.Tensor]:
        def step(minibatch: dict[str, Nest]) -> tuple[Metrics, tf.Tensor]:
            return self.step_policy(minibatch, minibatch["weights"], now)

        return for_each_minibatch(drawn, count, step, self.policy_metrics)

    def tracked(self) -> dict[str, object]:
        return {**tracked_optimizers(optimizer=self.optimizer), **super().tracked()}

    def minibatches(self, slots: np.ndarray, weights: np.ndarray, generator: np.random.Generator) -> dict[str, Nest]:
        return super().minibatches(slots, weights, generator) | {"masks": self.replay.masks(slots)}

    def step_policy(self, minibatch: dict[str, Nest], weights: tf.Tensor, now: Scheduled) -> tuple[Metrics, tf.Tensor]:
        """Takes a gradient step that makes the stored actions likelier. Returns metrics and log-probabilities."""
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
        """The names of the metrics that a gradient step on the policy reports, such as its loss and entropy."""
        return ["policy_loss", "entropy", *self.extra_loss.names]


class BC(Offline):
    """Behaviour cloning: the policy learns to take the stored actions, and ignores their rewards."""

    Settings = BCSettings
