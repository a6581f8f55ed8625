"""Soft actor-critic (Haarnoja et al., 2018): twin critics, a squashed Gaussian, and a learned temperature."""

from __future__ import annotations

import math
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.algorithms.base import Adam
from tfdist.algorithms.off_policy import OffPolicy, for_each_minibatch
from tfdist.config.algorithms import SACSettings
from tfdist.errors import ConfigError
from tfdist.policy.distributions import HALF_LOG_2PI, centre_and_radius, flatten_leaf, is_bounded, softplus
from tfdist.policy.models import ValueModel
from tfdist.policy.network import Blueprint, Network, Outputs

_METRICS = ("critic_loss", "policy_loss", "entropy", "q_value", "temperature")


def squashed_sample(outputs: Outputs, noise: Any) -> tuple[Any, Any]:
    """Flat actions in (-1, 1), and their log-density there (equation 21, in a form that does not overflow)."""
    mean, log_std = (tf.concat([part[key] for part in outputs.parameters], -1) for key in ("mean", "log_std"))
    log_std = tf.clip_by_value(log_std, -20.0, 2.0)
    raw = mean + tf.exp(log_std) * noise
    log_slope = 2 * (math.log(2) - raw - softplus(-2 * raw))
    return tf.tanh(raw), -tf.reduce_sum(0.5 * noise * noise + log_std + HALF_LOG_2PI + log_slope, -1)


class SquashedGaussian(Network):
    default_hidden, default_activation, orthogonal = (256, 256), "relu", False

    def __init__(self, blueprint: Blueprint) -> None:
        self._leaves = leaves = blueprint.spaces.action.leaves
        for leaf in leaves:
            if not is_bounded(leaf).all():
                raise ConfigError(
                    f"algorithm: sac needs finite bounds, but {leaf.name} is {leaf.space}; give some, or use ppo"
                )
        self._centre, self._radius = map(np.concatenate, zip(*map(centre_and_radius, leaves), strict=True))
        self.action_size = len(self._centre)
        super().__init__(blueprint, head="squashed")

    def act(self, outputs: Outputs, masks: Any, noise: Any) -> tuple[list[Any], Any]:
        unit, log_prob = squashed_sample(outputs, noise)
        parts = tf.split(self._centre + self._radius * unit, [leaf.size for leaf in self._leaves], -1)
        actions = [tf.reshape(part, [-1, *leaf.shape]) for part, leaf in zip(parts, self._leaves, strict=True)]
        return actions, log_prob - np.log(self._radius).sum()

    def to_unit(self, actions: Any) -> Any:
        flat = tf.concat([flatten_leaf(leaf, leaf.pick(actions)) for leaf in self._leaves], -1)
        return (flat - self._centre) / self._radius


class SAC(OffPolicy):
    Settings = SACSettings
    settings: SACSettings
    network: SquashedGaussian

    def __init__(self, settings: SACSettings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint, SquashedGaussian(blueprint))
        self.critics, self.targets = ([self._critic(f"{role}_{i}") for i in range(2)] for role in ("critic", "target"))
        self._learned, self._following = (
            [variable for critic in critics for variable in critic.variables]
            for critics in (self.critics, self.targets)
        )
        self._follow(1.0)
        self.log_temperature = tf.Variable(math.log(settings.initial_temperature), name="log_temperature")
        groups = (self._learned, self.network.trainable_variables, [self.log_temperature])
        self._optimizers = [Adam(group, settings.max_gradient_norm, epsilon=1e-8) for group in groups]

    def _critic(self, name: str) -> ValueModel:
        spaces = self.blueprint.spaces
        style = self.network.style  # after a CNN it has no hidden layer, which would leave Q linear in the action
        critic = ValueModel(spaces.observation, replace(style, hidden=style.hidden or (256, 256)), name)
        observations = spaces.observation.nest([tf.constant(spec.zeros(1)) for spec in spaces.frame_specs])
        critic(observations, extra=tf.zeros([1, self.network.action_size]))
        return critic

    def tracked(self) -> dict[str, Any]:
        optimizers = dict(
            zip(("critic_optimizer", "optimizer", "temperature_optimizer"), self._optimizers, strict=True)
        )
        critics = SimpleNamespace(variables=self._learned + self._following)
        return {**optimizers, "critics": critics, "temperature": self.log_temperature, "replay": self.replay}

    def noise(self, generator: np.random.Generator, shape: tuple[int, ...]) -> Any:
        return generator.standard_normal((*shape, 2, self.network.action_size), np.float32)

    def learn(self, drawn: dict[str, Any], count: Any, now: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        return for_each_minibatch(drawn, count, lambda minibatch: self._step(minibatch, now["learning_rate"]), _METRICS)

    def _q_values(self, critics: list[ValueModel], observations: Any, unit_actions: Any) -> Any:
        observations = self.network.normalizer(observations)
        return [critic(observations, extra=unit_actions) for critic in critics]

    def targets_for(self, minibatch: dict[str, Any]) -> Any:
        following = minibatch["next_observations"]
        actions, log_probs = squashed_sample(self.network(following), minibatch["noise"][:, 0])
        soft_value = tf.minimum(*self._q_values(self.targets, following, actions))
        soft_value -= tf.exp(self.log_temperature) * log_probs
        return minibatch["rewards"] + minibatch["discounts"] * soft_value

    def _step(self, minibatch: dict[str, Any], learning_rate: Any) -> tuple[dict[str, Any], Any]:
        critic_optimizer, policy_optimizer, temperature_optimizer = self._optimizers
        observations, temperature = minibatch["observations"], tf.exp(self.log_temperature)
        targets = self.targets_for(minibatch)
        with tf.GradientTape() as tape:
            q_values = tf.stack(self._q_values(self.critics, observations, self.network.to_unit(minibatch["actions"])))
            critic_loss = tf.reduce_mean(minibatch["weights"] * tf.square(q_values - targets))
        critic_optimizer.apply(critic_optimizer.gradients(tape, critic_loss), learning_rate)

        with tf.GradientTape() as tape:
            actions, log_probs = squashed_sample(self.network(observations, training=True), minibatch["noise"][:, 1])
            value = tf.minimum(*self._q_values(self.critics, observations, actions))
            policy_loss = tf.reduce_mean(temperature * log_probs - value) + self.network.penalty()
        policy_optimizer.apply(policy_optimizer.gradients(tape, policy_loss), learning_rate)

        entropy, wanted = -tf.reduce_mean(log_probs), self.settings.target_entropy
        temperature_optimizer.apply(
            [entropy - (-self.network.action_size if wanted is None else wanted)], learning_rate
        )
        self._follow(self.settings.tau)
        metrics = (critic_loss, policy_loss, entropy, tf.reduce_mean(q_values), temperature)
        return dict(zip(_METRICS, metrics, strict=True)), tf.reduce_mean(tf.abs(q_values - targets), 0)

    def _follow(self, share: float) -> None:
        for following, learned in zip(self._following, self._learned, strict=True):
            following.assign((1 - share) * following + share * learned)
