"""Behaviour cloning: the policy learns to take the stored actions, whatever came of them."""

from __future__ import annotations

import tensorflow as tf

from tfdist.algorithms.base import Metrics, Scheduled
from tfdist.algorithms.off_policy import for_each_minibatch
from tfdist.algorithms.offline import Offline
from tfdist.config.algorithms import BCSettings
from tfdist.core.experience import Nest


class BC(Offline):
    Settings = BCSettings

    def learn(self, drawn: dict[str, Nest], count: tf.Tensor, now: Scheduled) -> tuple[Metrics, tf.Tensor]:
        def step(minibatch: dict[str, Nest]) -> tuple[Metrics, tf.Tensor]:
            return self.step_policy(minibatch, minibatch["weights"], now)

        return for_each_minibatch(drawn, count, step, self.policy_metrics)
