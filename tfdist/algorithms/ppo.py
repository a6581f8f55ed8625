"""Proximal policy optimisation (Schulman et al., 2017)."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import tensorflow as tf

from tfdist.algorithms.actor_critic import ActorCritic, approximate_kl, clipped_surrogate, explained_variance
from tfdist.algorithms.base import Metrics, Scheduled, repeat
from tfdist.algorithms.compiled import on_cpu
from tfdist.algorithms.extra_loss import ExtraLoss
from tfdist.algorithms.returns import gae
from tfdist.algorithms.scaling import ppo_clip_share
from tfdist.config.algorithms import PPOSettings
from tfdist.core.experience import Experience, map_nested, map_rows, take_columns
from tfdist.policy.blueprint import Blueprint
from tfdist.policy.network import Outputs
from tfdist.policy.sharding import mean_over_learners

_AVERAGED = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction", "gradient_norm")
_KL_MARGIN = 1.5
"""The factor on `target_kl` at which an update stops. It is the same as in Stable-Baselines3."""


class PPO(ActorCritic):
    """Proximal policy optimisation, which takes several epochs of clipped gradient steps on each batch."""

    Settings = PPOSettings
    settings: PPOSettings

    def __init__(self, settings: PPOSettings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        size = self._minibatches((settings.unroll_steps, settings.unrolls), 0).shape[1]
        self.extra_loss = ExtraLoss(
            settings, self.network, settings.unroll_steps if self.network.state_size else 1, size
        )
        self._learn_compiled = self._compile_update(self._learn)

    def warm_up(self, blank: Experience) -> None:
        self._learn_compiled.warm_up(
            blank, blank.rewards, self._minibatches(blank.rewards.shape, 0), self.update_arguments(blank, 0)
        )

    def update(self, batch: Experience, step: int) -> Metrics:
        now = self.update_arguments(batch, step)
        learning_rate = self.optimizer.learning_rate(now)
        minibatches = self._minibatches(batch.rewards.shape, step)
        metrics = self._learn_compiled(batch, self.scaled_rewards(batch), minibatches, now)
        self.extra_loss.require_finite(metrics)
        self.finish_update(batch, metrics)
        return {**metrics, "learning_rate": learning_rate}

    def _minibatches(self, shape: tuple[int, int], step: int) -> np.ndarray:
        """Returns one row of shuffled indices for each minibatch: of steps, or for a recurrent policy of unrolls."""
        steps = shape[0] * shape[1]
        items = shape[1] if self.network.state_size else steps
        count = min(max(round(steps / self.settings.minibatch_steps), 1), items)
        orders = self.generator(step).permuted(
            np.tile(np.arange(items, dtype=np.int32), (self.settings.epochs, 1)), axis=1
        )
        return orders[:, : items - items % count].reshape(-1, items // count)

    def _learn(self, batch: Experience, rewards: tf.Tensor, minibatches: tf.Tensor, now: Scheduled) -> Metrics:
        outputs = self.network.unroll(batch)
        steps_before = self.optimizer.iterations
        values = outputs.value
        advantages = gae(
            rewards,
            values,
            self.next_values(batch, outputs),
            terminated=batch.terminated,
            truncated=batch.truncated,
            discount=self.discounts(batch),
            gae_lambda=self.settings.gae_lambda,
        )
        weights, weight_metrics = self.policy_weights(advantages, now)
        if weight_metrics:
            now = {**now, "clip": now["clip"] * ppo_clip_share(weights)}
        columns = batch if self.extra_loss else _without_unused_fields(batch)
        estimates = (values, values + advantages, weights)
        if not self.network.state_size:  # steps stand alone, so each becomes an unroll of length 1
            columns = _one_step_columns(columns)
            estimates = map_nested(_as_one_row, estimates)

        target_kl = self.settings.target_kl

        def step(index: tf.Tensor, goes_on: tf.Tensor) -> tuple[Metrics, tf.Tensor]:
            chosen = minibatches[index]
            minibatch = take_columns(columns, chosen, tf.gather)
            old_values, targets, weights = (tf.gather(estimate, chosen, axis=1) for estimate in estimates)
            with tf.GradientTape() as tape:
                loss, metrics = self.loss(minibatch, old_values, targets, weights, now)
            gradients = self.optimizer.gradients(tape, loss)

            def apply() -> tf.Tensor:
                norm = self.optimizer.apply(gradients, now.get("learning_rate"), self.gradient_allowance(weights))
                # Statistics move at each step, so that later ratios show the change and the clip limits it.
                self.training_mode.update_statistics(minibatch)
                return norm

            if target_kl is None:
                return {**metrics, "gradient_norm": apply()}, goes_on
            # Policy lag can put even the first minibatch over the limit, and then nothing would be learned.
            (divergence,) = mean_over_learners([metrics["approx_kl"]])  # so that all stop at once, however they round
            goes_on = tf.logical_or(index == 0, ~(divergence > _KL_MARGIN * target_kl))
            norm = tf.cond(goes_on, apply, lambda: self.optimizer.reported_norm(gradients))
            return {**metrics, "gradient_norm": norm}, goes_on

        names = [*_AVERAGED, *self.extra_loss.names]
        metrics, _ = repeat(minibatches.shape[0], step, names, tf.constant(True), while_carried=target_kl is not None)
        metrics["explained_variance"] = explained_variance(values, values + advantages)
        return {**metrics, **weight_metrics, "gradient_steps": self.optimizer.iterations - steps_before}

    def next_values(self, batch: Experience, outputs: Outputs) -> tf.Tensor:
        """Returns the value of each of `batch.next_observations`.

        For a CNN on a CPU, most of the values are copied from the next step's, which saves a forward pass. That is not
        done under XLA, which needs fixed shapes.
        """
        network = self.network
        has_plain_values = not (network.state_size or self.critic or network.critic_only)
        if not has_plain_values or not network.has_images or self.blueprint.xla or not on_cpu():
            return super().next_values(batch, outputs)
        ended = tf.logical_or(batch.terminated, batch.truncated)
        unseen = tf.where(tf.concat([ended[:-1], tf.ones_like(ended[:1])], 0))
        values = network(map_nested(lambda array: tf.gather_nd(array, unseen), batch.next_observations)).value
        return tf.tensor_scatter_nd_update(tf.roll(outputs.value, -1, 0), unseen, values)

    def loss(
        self, batch: Experience, old_values: tf.Tensor, targets: tf.Tensor, weights: tf.Tensor, now: Scheduled
    ) -> tuple[tf.Tensor, Metrics]:
        """Returns one minibatch's total loss, and the numbers to log. `weights` are the scaled advantages."""
        outputs = self.network.unroll(batch, named=bool(self.extra_loss))
        distribution = self.network.distribution(outputs, batch.action_masks)
        log_ratios = distribution.log_prob(batch.actions) - batch.log_probs
        policy_loss = clipped_surrogate(log_ratios, self.step_weights(weights), now["clip"])

        errors = tf.square(outputs.value - targets)
        if limit := self.settings.value_clip:
            held = old_values + tf.clip_by_value(outputs.value - old_values, -limit, limit)
            errors = tf.maximum(errors, tf.square(held - targets))
        value_loss = 0.5 * tf.reduce_mean(errors)

        entropy = tf.reduce_mean(distribution.entropy())
        loss = policy_loss + self.settings.value_weight * value_loss - now["entropy_weight"] * entropy
        loss += self.training_mode.penalty(batch)
        extra = self.extra_loss(batch, outputs.named)
        return sum(extra.values(), loss), {
            **extra,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": approximate_kl(log_ratios),
            "clip_fraction": tf.reduce_mean(tf.cast(tf.abs(tf.math.expm1(log_ratios)) > now["clip"], tf.float32)),
        }


def _as_one_row(array: tf.Tensor) -> tf.Tensor:
    return tf.reshape(array, [1, -1, *array.shape[2:]])


def _without_unused_fields(batch: Experience) -> Experience:
    """Returns the batch with None for each field that PPO's loss does not read, so no minibatch gathers it."""
    unread = ("rewards", "discounts", "elapsed", "info", "policy_versions")
    return replace(batch, **dict.fromkeys((*unread, "next_observations", "next_action_masks", "next_global_states")))


def _one_step_columns(batch: Experience) -> Experience:
    """Reshapes a `[T, B]` batch to `[1, T * B]`."""
    env_indices = tf.tile(batch.env_indices, batch.log_probs.shape[:1])
    return replace(map_rows(_as_one_row, batch), env_indices=env_indices)
