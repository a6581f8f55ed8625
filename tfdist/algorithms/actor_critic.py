"""What the policy-gradient algorithms share: a policy with a value, one optimizer, and the normalisers."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from tfdist.algorithms.base import Algorithm, Metrics, Scheduled
from tfdist.algorithms.central_critic import CentralNetwork
from tfdist.algorithms.optimizer import Optimizer, tracked_optimizers
from tfdist.algorithms.reward_sizes import RewardSizes
from tfdist.algorithms.scaling import AdvantageScale, RewardNormalizer, gradient_allowance
from tfdist.config.algorithms import ActorCriticSettings
from tfdist.core.experience import Experience
from tfdist.policy.network import Blueprint, Network, Outputs
from tfdist.policy.training_mode import TrainingMode

_ADVANTAGE_VARIANCE = "advantage_variance"
_SCALE_JUMP = 4
"""A reward scale that grows by this factor in one update has met a rare, large reward."""


class ActorCritic(Algorithm):
    def __init__(self, settings: ActorCriticSettings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        self.network = Network(blueprint, value=True) if blueprint.state_space is None else CentralNetwork(blueprint)
        self.critic = self.network.critic if isinstance(self.network, CentralNetwork) else None
        self.optimizer = Optimizer.of(settings, self.network, epsilon=1e-5)
        self.training_mode = TrainingMode(self.network)
        self.reward_sizes = RewardSizes()
        self._reward_normalizer = RewardNormalizer(settings.discount, self.reward_sizes, settings.clip_rewards)
        self._advantage_scale = AdvantageScale()

    def tracked(self) -> dict[str, object]:
        critic = {"central_critic": self.critic} if self.critic else {}
        scales = {
            "rewards": self._reward_normalizer,
            "reward_sizes": self.reward_sizes,
            "advantage_scale": self._advantage_scale,
        }
        return {**critic, **tracked_optimizers(optimizer=self.optimizer), **scales}

    def warm_start(self, state: Mapping[str, np.ndarray]) -> None:
        if "rewards/moments" in state:  # the values that the network has learned are in that scale
            self._reward_normalizer.start_from(state["rewards/moments"])
        self.reward_sizes.start_from(state)
        if self.critic:
            self.critic.start_from(state, self.network.warnings.append)

    def update_arguments(self, batch: Experience, step: int) -> dict[str, float]:
        """Returns the schedules' values, and what `policy_weights` needs."""
        return self.scheduled(step) | self._advantage_scale.arguments(batch.rewards.size)

    def policy_weights(self, advantages: tf.Tensor, now: Scheduled) -> tuple[tf.Tensor, Metrics]:
        """Returns a whole batch's advantages as the policy's loss takes them, and a metric for `finish_update`."""
        if not self.settings.normalize_advantages or self.settings.clip_rewards:
            return advantages, {}
        weights, variance = AdvantageScale.standardize(advantages, now)
        return weights, {_ADVANTAGE_VARIANCE: variance}

    def step_weights(self, weights: tf.Tensor) -> tf.Tensor:
        """Returns the weights of one gradient step. With `clip_rewards`, each step standardises its own."""
        return standardize(weights) if self.settings.normalize_advantages and self.settings.clip_rewards else weights

    def allowance(self, weights: tf.Tensor) -> tf.Tensor | float:
        """Returns the gradient clip's allowance for a step with these weights."""
        return (
            gradient_allowance(weights) if self.settings.normalize_rewards and not self.settings.clip_rewards else 1.0
        )

    def finish_update(self, batch: Experience, metrics: Metrics) -> None:
        """Moves the normalisers. The update came first, since it must see observations as the behaviour policy did."""
        if _ADVANTAGE_VARIANCE in metrics:
            self._advantage_scale.note(batch.rewards.size, float(metrics.pop(_ADVANTAGE_VARIANCE)))
        self.network.normalizer.update(batch.observations)
        if self.critic:
            self.critic.normalizer.update((batch.observations, batch.global_states))

    def scaled_rewards(self, batch: Experience) -> np.ndarray:
        """What the values are learned from. The batch keeps the env's own rewards, for the extra loss."""
        if not self.settings.normalize_rewards:
            return batch.rewards
        old_scale = self._reward_normalizer.measured_scale
        rewards = self._reward_normalizer(batch)
        self.follow_reward_scale(old_scale, self._reward_normalizer.measured_scale)
        return rewards

    def follow_reward_scale(self, old: float, new: float) -> None:
        """Converts the optimizer's moments to the new reward scale, if that has jumped.

        Adam remembers about 1,000 steps. It would otherwise take tiny steps for that long, just when a rare reward has
        shown the policy to be wrong.
        """
        if 0 < _SCALE_JUMP * old < new and not self.settings.clip_rewards:
            self.optimizer.rescale_moments(old / new)

    def next_values(self, batch: Experience, outputs: Outputs) -> tf.Tensor:
        """The value of each of `next_observations`, given the network's outputs along the batch."""
        if self.critic:
            return self.critic(batch.next_observations, batch.next_global_states)
        return self.network(batch.next_observations, outputs.state).value


def clipped_surrogate(log_ratios: tf.Tensor, advantages: tf.Tensor, clip: tf.Tensor | float) -> tf.Tensor:
    """PPO's policy loss (Schulman et al., 2017, equation 7)."""
    ratios = tf.exp(tf.minimum(log_ratios, 20.0))
    return -tf.reduce_mean(tf.minimum(ratios * advantages, tf.clip_by_value(ratios, 1 - clip, 1 + clip) * advantages))


def approximate_kl(log_ratios: tf.Tensor) -> tf.Tensor:
    """An unbiased estimate of KL(behaviour, learner) that is never negative."""
    return tf.reduce_mean(tf.math.expm1(tf.minimum(log_ratios, 20.0)) - log_ratios)


def standardize(values: tf.Tensor) -> tf.Tensor:
    return (values - tf.reduce_mean(values)) / (tf.math.reduce_std(values) + 1e-8)


def explained_variance(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    return 1 - tf.math.reduce_variance(targets - values) / tf.maximum(tf.math.reduce_variance(targets), 1e-8)
