"""Proximal policy optimisation (Schulman et al., 2017)."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.algorithms.actor_critic import (
    ActorCritic,
    approximate_kl,
    clipped_surrogate,
    explained_variance,
    standardize,
)
from tfdist.algorithms.base import repeat
from tfdist.algorithms.compiled import on_cpu
from tfdist.algorithms.returns import gae
from tfdist.config.algorithms import PPOSettings
from tfdist.experience import Experience, map_nested, take_columns
from tfdist.policy.network import Blueprint, Outputs

_AVERAGED = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction", "gradient_norm")


class PPO(ActorCritic):
    Settings = PPOSettings
    settings: PPOSettings

    def __init__(self, settings: PPOSettings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        self._learn_compiled = self.compile(self._learn)

    def warm_up(self, blank: Experience) -> None:
        self._learn_compiled.warm_up(blank, self._minibatches(blank, 0), self.scheduled(0))

    def update(self, batch: Experience, step: int) -> dict[str, Any]:
        now = self.scheduled(step)
        metrics = self._learn_compiled(self.scale_rewards(batch), self._minibatches(batch, step), now)
        # Only now, so that the update saw each observation as the behaviour policy did.
        self.network.normalizer.update(batch.observations)
        return {**metrics, "learning_rate": now["learning_rate"]}

    def _minibatches(self, batch: Experience, step: int) -> np.ndarray:
        """The steps in each minibatch of each epoch; for a recurrent policy, the unrolls."""
        steps = batch.rewards.size
        items = batch.rewards.shape[1] if self.network.state_size else steps
        count = min(max(round(steps / self.settings.minibatch_steps), 1), items)
        orders = self.generator(step).permuted(
            np.tile(np.arange(items, dtype=np.int32), (self.settings.epochs, 1)), axis=1
        )
        return orders[:, : items - items % count].reshape(-1, items // count)

    def _learn(self, batch: Experience, minibatches: Any, now: dict[str, Any]) -> dict[str, Any]:
        outputs = self.network.unroll(batch)
        values = outputs.value
        advantages = gae(
            batch.rewards,
            values,
            self.next_values(batch, outputs),
            terminated=batch.terminated,
            truncated=batch.truncated,
            discount=self.settings.discount,
            gae_lambda=self.settings.gae_lambda,
        )
        columns, estimates = batch, (values, advantages)
        if not self.network.state_size:  # steps stand alone, so each becomes an unroll of length 1
            columns, estimates = _one_step_columns(batch), map_nested(_as_one_row, estimates)

        def step(index: Any, nothing: Any) -> tuple[dict[str, Any], Any]:
            chosen = minibatches[index]
            minibatch = take_columns(columns, chosen, tf.gather)
            old_values, weights = (tf.gather(estimate, chosen, axis=1) for estimate in estimates)
            with tf.GradientTape() as tape:
                loss, metrics = self.loss(minibatch, old_values, weights, now)
            norm = self.optimizer.apply(self.optimizer.gradients(tape, loss), now["learning_rate"])
            return {**metrics, "gradient_norm": norm}, nothing

        metrics, _ = repeat(minibatches.shape[0], step, _AVERAGED)
        return {**metrics, "explained_variance": explained_variance(values, values + advantages)}

    def next_values(self, batch: Experience, outputs: Outputs) -> Any:
        """Most are the next row's values, which saves a CNN a pass. XLA needs fixed shapes, so it gains nothing."""
        network = self.network
        if network.state_size or not network.has_images or self.blueprint.xla or not on_cpu():
            return super().next_values(batch, outputs)
        ended = tf.logical_or(batch.terminated, batch.truncated)
        unseen = tf.where(tf.concat([ended[:-1], tf.ones_like(ended[:1])], 0))
        values = network(map_nested(lambda array: tf.gather_nd(array, unseen), batch.next_observations)).value
        return tf.tensor_scatter_nd_update(tf.roll(outputs.value, -1, 0), unseen, values)

    def loss(
        self, batch: Experience, old_values: Any, advantages: Any, now: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        outputs = self.network.unroll(batch, training=True)
        distribution = self.network.distribution(outputs, batch.action_masks)
        log_ratios = distribution.log_prob(batch.actions) - batch.log_probs
        weights = standardize(advantages) if self.settings.normalize_advantages else advantages
        policy_loss = clipped_surrogate(log_ratios, weights, now["clip"])

        targets = old_values + advantages
        errors = tf.square(outputs.value - targets)
        if limit := self.settings.value_clip:
            held = old_values + tf.clip_by_value(outputs.value - old_values, -limit, limit)
            errors = tf.maximum(errors, tf.square(held - targets))
        value_loss = 0.5 * tf.reduce_mean(errors)

        entropy = tf.reduce_mean(distribution.entropy())
        loss = policy_loss + self.settings.value_weight * value_loss - now["entropy_weight"] * entropy
        return loss + self.network.penalty(), {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": approximate_kl(log_ratios),
            "clip_fraction": tf.reduce_mean(tf.cast(tf.abs(tf.math.expm1(log_ratios)) > now["clip"], tf.float32)),
        }


def _as_one_row(array: Any) -> Any:
    return tf.reshape(array, [1, -1, *array.shape[2:]])


def _one_step_columns(batch: Experience) -> Experience:
    """The fields that the loss reads, with `[T, B]` laid out as `[1, T * B]`."""
    read = ("observations", "actions", "log_probs", "action_masks")
    return Experience(
        **{name: map_nested(_as_one_row, value) if name in read else None for name, value in vars(batch).items()}
    )
