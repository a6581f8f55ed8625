"""IMPALA (Espeholt et al., 2018): one gradient step a batch, with V-trace to correct for the policy's lag."""

from __future__ import annotations

import tensorflow as tf

from tfdist.algorithms.actor_critic import ActorCritic, approximate_kl, clipped_surrogate, explained_variance
from tfdist.algorithms.base import Metrics, Scheduled
from tfdist.algorithms.extra_loss import ExtraLoss
from tfdist.algorithms.returns import vtrace
from tfdist.config.algorithms import ImpalaSettings
from tfdist.core.experience import Experience
from tfdist.policy.blueprint import Blueprint


class Impala(ActorCritic):
    """The IMPALA algorithm, which takes one V-trace gradient step on each batch. With `clip` set, it is APPO."""

    Settings = ImpalaSettings
    settings: ImpalaSettings

    def __init__(self, settings: ImpalaSettings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        self.extra_loss = ExtraLoss(settings, self.network, settings.unroll_steps, settings.unrolls)
        self._learn_compiled = self._compile_update(self._learn)

    def warm_up(self, blank: Experience) -> None:
        self._learn_compiled.warm_up(blank, blank.rewards, self.update_arguments(blank, 0))

    def update(self, batch: Experience, step: int) -> Metrics:
        now = self.update_arguments(batch, step)
        learning_rate = self.optimizer.learning_rate(now)
        metrics = self._learn_compiled(batch, self.scaled_rewards(batch), now)
        self.extra_loss.require_finite(metrics)
        self.finish_update(batch, metrics)
        return {**metrics, "learning_rate": learning_rate}

    def _learn(self, batch: Experience, rewards: tf.Tensor, now: Scheduled) -> Metrics:
        with tf.GradientTape() as tape:
            loss, metrics, weights = self.loss(batch, rewards, now)
        norm = self.optimizer.apply(
            self.optimizer.gradients(tape, loss), now.get("learning_rate"), self.gradient_allowance(weights)
        )
        self.training_mode.update_statistics(batch)
        return {**metrics, "gradient_norm": norm}

    def loss(self, batch: Experience, rewards: tf.Tensor, now: Scheduled) -> tuple[tf.Tensor, Metrics, tf.Tensor]:
        """Returns the total loss, the numbers to log, and each step's scaled advantage."""
        settings = self.settings
        outputs = self.network.unroll(batch, named=bool(self.extra_loss))
        penalty = self.training_mode.penalty(batch)
        distribution = self.network.distribution(outputs, batch.action_masks)
        log_probs = distribution.log_prob(batch.actions)
        log_ratios = log_probs - batch.log_probs
        targets, advantages = vtrace(
            rewards,
            outputs.value,
            self.next_values(batch, outputs),
            log_ratios,
            terminated=batch.terminated,
            truncated=batch.truncated,
            discount=self.discounts(batch),
            trace_lambda=settings.trace_lambda,
            max_rho=settings.max_rho,
            max_c=settings.max_c,
        )
        # The advantages hold a clipped importance weight. The surrogate brings its own, and standardising needs none.
        rhos = tf.stop_gradient(tf.minimum(tf.exp(tf.minimum(log_ratios, 20.0)), settings.max_rho))
        weights, weight_metrics = self.policy_weights(tf.math.divide_no_nan(advantages, rhos), now)
        weights = self.step_weights(weights)
        if settings.clip:
            policy_loss = clipped_surrogate(log_ratios, weights, settings.clip)
        else:
            policy_loss = -tf.reduce_mean(rhos * weights * log_probs)
        value_loss = 0.5 * tf.reduce_mean(tf.square(outputs.value - targets))
        entropy = tf.reduce_mean(distribution.entropy())
        loss = policy_loss + settings.value_weight * value_loss - now["entropy_weight"] * entropy + penalty
        extra = self.extra_loss(batch, outputs.named)
        metrics = {
            **extra,
            **weight_metrics,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": approximate_kl(log_ratios),
            "explained_variance": explained_variance(outputs.value, targets),
        }
        return sum(extra.values(), loss), metrics, weights
