"""A2C and A3C (Mnih et al., 2016): the workers compute the gradients, and the chief's one optimizer applies them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from tfdist.algorithms.actor_critic import ActorCritic
from tfdist.algorithms.base import GradientAlgorithm, Metrics
from tfdist.algorithms.extra_loss import ExtraLoss, not_finite
from tfdist.algorithms.optimizer import global_norm, overflowed
from tfdist.algorithms.returns import gae
from tfdist.algorithms.scaling import ReturnScale
from tfdist.config.algorithms import A2CSettings, A3CSettings
from tfdist.core.experience import Experience
from tfdist.policy.blueprint import Blueprint

_METRICS = ("policy_loss", "value_loss", "entropy")


class A2C(GradientAlgorithm, ActorCritic):
    """Advantage actor-critic in which the chief waits for a whole batch, and steps once by the mean gradient."""

    Settings = A2CSettings
    settings: A2CSettings

    def __init__(self, settings: A2CSettings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        self.extra_loss = ExtraLoss(settings, self.network, settings.unroll_steps, None)
        self._scale = ReturnScale(settings.discount, self.reward_sizes, settings.clip_rewards)
        self._step_compiled = self.compile(self.optimizer.apply)

    def tracked(self) -> dict[str, object]:
        return super().tracked() | ({"return_scale": self._scale} if self.settings.normalize_rewards else {})

    def warm_start(self, state: Mapping[str, np.ndarray]) -> None:
        if "return_scale/means" in state:  # it counts as one batch, since this run's rewards may differ
            self._scale.start_from(state["return_scale/means"], self.settings.batch_steps)
        self.reward_sizes.start_from(state)

    def arguments(self, step: int) -> list[float]:
        loss_scale = float(self.optimizer.loss_scale.value.numpy()) if self.optimizer.loss_scale else 1.0
        return [self.scheduled(step)["entropy_weight"], self._scale.scale, self._scale.limit, loss_scale]

    def on_workers(self, batch: Experience, arguments: tf.Tensor) -> list[tf.Tensor]:
        """Computes, on a worker, the losses, gradients and statistics of the experience that the worker sampled.

        Every output is a mean over steps, so the average of the workers' outputs is the output for their joined batch.
        """
        entropy_weight, return_scale, reward_limit, loss_scale = tf.unstack(arguments, 4)
        scaled_rewards, reward_statistics = self._scale.on_workers(batch, return_scale, reward_limit)
        with tf.GradientTape() as tape:
            outputs = self.network.unroll(batch, named=bool(self.extra_loss))
            penalty = self.training_mode.penalty(batch)
            distribution = self.network.distribution(outputs, batch.action_masks)
            advantages = gae(
                scaled_rewards if self.settings.normalize_rewards else batch.rewards,
                outputs.value,
                self.next_values(batch, outputs),
                terminated=batch.terminated,
                truncated=batch.truncated,
                discount=self.discounts(batch),
                gae_lambda=self.settings.gae_lambda,
            )
            policy_loss = -tf.reduce_mean(distribution.log_prob(batch.actions) * advantages)
            value_loss = 0.5 * tf.reduce_mean(tf.square(outputs.value - tf.stop_gradient(outputs.value + advantages)))
            entropy = tf.reduce_mean(distribution.entropy())
            loss = policy_loss + self.settings.value_weight * value_loss - entropy_weight * entropy + penalty
            extra = list(self.extra_loss(batch, outputs.named).values())
            loss = sum(extra, loss)
        # A report must be finite, so a term that is not travels as a flag, and the chief names it.
        faults = [~tf.math.is_finite(term) for term in extra]
        numbers = [policy_loss, value_loss, entropy]
        numbers += [tf.where(fault, 0.0, term) for fault, term in zip(faults, extra, strict=True)]
        numbers += [tf.cast(fault, tf.float32) for fault in faults]
        if self.optimizer.loss_scale:
            # An overflow travels as a flag too, with the loss scale that caused it.
            gradients = self.optimizer.gradients(tape, loss, loss_scale)
            flag = overflowed(global_norm(gradients), loss_scale)
            faults.append(flag)
            numbers += [tf.cast(flag, tf.float32), loss_scale]
        else:
            gradients = self.optimizer.gradients(tape, loss)
        if faults:
            gradients = [tf.where(tf.reduce_any(faults), tf.zeros_like(one), one) for one in gradients]
        changes = self.training_mode.statistics_changes(batch)
        moments = [moment for one in self.network.normalizers for moment in one.moments(batch.observations)]
        return [tf.stack(numbers), *gradients, *changes, *moments, *reward_statistics]

    def apply(self, outputs: Sequence[np.ndarray], steps: int, step: int) -> Metrics:
        end = 1 + len(self.network.trainable_variables)
        now = self.scheduled(step)
        numbers = outputs[0]
        scale = self.optimizer.loss_scale
        learning_rate = self.optimizer.learning_rate(now)
        names = [*_METRICS, *self.extra_loss.names]
        if faulty := [name for name, fault in zip(self.extra_loss.names, numbers[len(names) :], strict=False) if fault]:
            raise not_finite(faulty)
        if scale and numbers[-2]:
            scale.adapt(True, numbers[-1])
            norm = 0.0
        else:
            norm = self._step_compiled(list(outputs[1:end]), now.get("learning_rate"))
        statistics = self.training_mode.statistics
        for variable, change in zip(statistics, outputs[end:], strict=False):
            variable.assign_add(np.asarray(change, variable.numpy().dtype))
        moments = outputs[end + len(statistics) : -2]
        for normalizer in self.network.normalizers:
            normalizer.merge(steps, moments)
            moments = moments[normalizer.moment_count :]
        old_scale = self._scale.measured_scale
        self._scale.merge(steps, *outputs[-2:])
        if self.settings.normalize_rewards:
            self.follow_reward_scale(old_scale, self._scale.measured_scale)
        return {**dict(zip(names, numbers, strict=False)), "gradient_norm": norm, "learning_rate": learning_rate}


class A3C(A2C):
    """Advantage actor-critic in which the chief applies each worker's gradient as it arrives.

    A gradient that is more than `max_policy_lag` versions old is dropped.
    """

    Settings = A3CSettings
    each_report = True
