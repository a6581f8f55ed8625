"""IMPALA (Espeholt et al., 2018): one gradient step a batch, with V-trace to correct for the policy's lag."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tfdist.algorithms.actor_critic import (
    ActorCritic,
    approximate_kl,
    clipped_surrogate,
    explained_variance,
    standardize,
)
from tfdist.algorithms.returns import vtrace
from tfdist.config.algorithms import ImpalaSettings
from tfdist.experience import Experience
from tfdist.policy.network import Blueprint


class Impala(ActorCritic):
    Settings = ImpalaSettings
    settings: ImpalaSettings

    def __init__(self, settings: ImpalaSettings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        self._learn_compiled = self.compile(self._learn)

    def warm_up(self, blank: Experience) -> None:
        self._learn_compiled.warm_up(blank, self.scheduled(0))

    def update(self, batch: Experience, step: int) -> dict[str, Any]:
        now = self.scheduled(step)
        metrics = self._learn_compiled(self.scale_rewards(batch), now)
        self.network.normalizer.update(batch.observations)
        return {**metrics, "learning_rate": now["learning_rate"]}

    def _learn(self, batch: Experience, now: dict[str, Any]) -> dict[str, Any]:
        with tf.GradientTape() as tape:
            loss, metrics = self.loss(batch, now)
        norm = self.optimizer.apply(self.optimizer.gradients(tape, loss), now["learning_rate"])
        return {**metrics, "gradient_norm": norm}

    def loss(self, batch: Experience, now: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        settings, outputs = self.settings, self.network.unroll(batch, training=True)
        penalty = self.network.penalty()
        distribution = self.network.distribution(outputs, batch.action_masks)
        log_probs = distribution.log_prob(batch.actions)
        log_ratios = log_probs - batch.log_probs
        targets, advantages = vtrace(
            batch.rewards,
            outputs.value,
            self.next_values(batch, outputs),
            log_ratios,
            terminated=batch.terminated,
            truncated=batch.truncated,
            discount=settings.discount,
            trace_lambda=settings.trace_lambda,
            max_rho=settings.max_rho,
            max_c=settings.max_c,
        )
        # The advantages hold a clipped importance weight. The surrogate brings its own, and standardising needs none.
        rhos = tf.stop_gradient(tf.minimum(tf.exp(tf.minimum(log_ratios, 20.0)), settings.max_rho))
        advantages = tf.math.divide_no_nan(advantages, rhos)
        if settings.normalize_advantages:
            advantages = standardize(advantages)
        if settings.clip:
            policy_loss = clipped_surrogate(log_ratios, advantages, settings.clip)
        else:
            policy_loss = -tf.reduce_mean(rhos * advantages * log_probs)
        value_loss = 0.5 * tf.reduce_mean(tf.square(outputs.value - targets))
        entropy = tf.reduce_mean(distribution.entropy())
        return policy_loss + settings.value_weight * value_loss - now["entropy_weight"] * entropy + penalty, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": approximate_kl(log_ratios),
            "explained_variance": explained_variance(outputs.value, targets),
        }
