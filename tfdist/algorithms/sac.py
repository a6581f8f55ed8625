"""Soft actor-critic (Haarnoja et al., 2018): twin critics, a squashed Gaussian, and a learned temperature."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import tensorflow as tf

from tfdist.algorithms.base import Metrics, Scheduled
from tfdist.algorithms.off_policy import OffPolicy, for_each_minibatch
from tfdist.algorithms.optimizer import Optimizer, tracked_optimizers
from tfdist.config.algorithms import SACSettings
from tfdist.errors import ConfigError
from tfdist.experience import Experience, Nest
from tfdist.policy.distributions import HALF_LOG_2PI, centre_and_radius, flatten_leaf, is_bounded, softplus
from tfdist.policy.keras_backend import keras
from tfdist.policy.models import ValueModel
from tfdist.policy.network import Blueprint, Network, Outputs

_METRICS = ("critic_loss", "policy_loss", "entropy", "q_value", "temperature")
_CRITIC_ONLY_STEPS, _RAMP_STEPS = 1000, 2000
_LOW_TEMPERATURE = 0.05
_TEMPERATURE_RATE = 1e-3
"""Its learning rate, if `algorithm.learning_rate` is null."""


def squashed_sample(outputs: Outputs, noise: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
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

    def act(self, outputs: Outputs, masks: tf.Tensor | None, noise: tf.Tensor) -> tuple[list[tf.Tensor], tf.Tensor]:
        unit, log_prob = squashed_sample(outputs, noise)
        parts = tf.split(self._centre + self._radius * unit, [leaf.size for leaf in self._leaves], -1)
        actions = [tf.reshape(part, [-1, *leaf.shape]) for part, leaf in zip(parts, self._leaves, strict=True)]
        return actions, log_prob - np.log(self._radius).sum()

    def to_unit(self, actions: Nest) -> tf.Tensor:
        flat = tf.concat([flatten_leaf(leaf, leaf.pick(actions)) for leaf in self._leaves], -1)
        return (flat - self._centre) / self._radius


class _Countdown:
    """A number of steps, which is in a checkpoint only while some are left."""

    left = 0

    def state(self) -> dict[str, np.ndarray]:
        return {"left": np.array(self.left)} if self.left > 0 else {}

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        self.left = int(state["left"])


class SAC(OffPolicy):
    Settings = SACSettings
    settings: SACSettings
    network: SquashedGaussian

    def __init__(self, settings: SACSettings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint, SquashedGaussian(blueprint))
        self.critics, self.targets = ([self._critic(f"{role}_{i}") for i in range(2)] for role in ("critic", "target"))
        self._critic_variables, self._target_variables = (
            [variable for critic in critics for variable in critic.variables]
            for critics in (self.critics, self.targets)
        )
        self._move_targets(1.0)
        self.log_temperature = tf.Variable(math.log(settings.initial_temperature), name="log_temperature")
        self._critic_optimizer = Optimizer.of(settings, self.network, 1e-8, self._critic_variables)
        # Always Adam: weight decay, or a rate that suits a network, would move the temperature off its target.
        self._temperature_optimizer = Optimizer(
            keras.optimizers.Adam(epsilon=1e-8),
            [self.log_temperature],
            settings.max_gradient_norm,
            self.network.warnings,
        )
        self._warm_up = _Countdown()

    def _critic(self, name: str) -> ValueModel:
        style = self.network.style  # after a CNN it has no hidden layer, which would leave Q linear in the action
        critic = ValueModel(self.network.inputs, replace(style, hidden=style.hidden or (256, 256)), name)
        critic(self.network.example()[0], extra=tf.zeros([2, self.network.action_size]))
        return critic

    def tracked(self) -> dict[str, object]:
        optimizers = tracked_optimizers(
            critic_optimizer=self._critic_optimizer,
            optimizer=self.optimizer,
            temperature_optimizer=self._temperature_optimizer,
        )
        critics = SimpleNamespace(variables=self._critic_variables + self._target_variables)
        own = {"critics": critics, "temperature": self.log_temperature, "warm_up": self._warm_up}
        return {**optimizers, **own, **super().tracked()}

    def warm_start(self, state: Mapping[str, np.ndarray]) -> None:
        variables = {
            f"critics/{i}": variable for i, variable in enumerate(self._critic_variables + self._target_variables)
        }
        variables["temperature/0"] = self.log_temperature
        stored = {key: state[key] for key in variables if key in state}
        if all(key in stored and stored[key].shape == tuple(variable.shape) for key, variable in variables.items()):
            for key, variable in variables.items():
                variable.assign(stored[key])
            return
        # Untrained critics would give the policy wrong gradients, and a high temperature would make it random.
        self._warm_up.left = _CRITIC_ONLY_STEPS + _RAMP_STEPS
        if "initial_temperature" not in self.settings.model_fields_set:
            self.log_temperature.assign(math.log(_LOW_TEMPERATURE))
        self.network.warnings.append(
            f"warm_start: it holds a policy but no critics that fit, so the first {_CRITIC_ONLY_STEPS:,} gradient "
            "steps train new critics and leave the policy alone. To keep the critics, name a sac run's directory."
        )

    def scheduled(self, step: int) -> dict[str, float]:
        now = super().scheduled(step)
        # New critics know only the actions near the policy's, so it must not leave those faster than they learn.
        share = min(max(1 - self._warm_up.left / _RAMP_STEPS, 0.0), 1.0) ** 2
        return {**now, "policy_share": share, "policy_rate": share * now.get("learning_rate", _TEMPERATURE_RATE)}

    def update(self, batch: Experience, step: int) -> Metrics:
        metrics = super().update(batch, step)
        self._warm_up.left -= int(metrics["gradient_steps"])
        return metrics

    def noise(self, generator: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return generator.standard_normal((*shape, 2, self.network.action_size), np.float32)

    def learn(self, drawn: dict[str, Nest], count: tf.Tensor, now: Scheduled) -> tuple[Metrics, tf.Tensor]:
        names = [*_METRICS, *self.extra_loss.names]
        return for_each_minibatch(drawn, count, lambda minibatch: self._step(minibatch, now), names)

    def _q_values(self, critics: list[ValueModel], observations: Nest, unit_actions: tf.Tensor) -> list[tf.Tensor]:
        observations = self.network.normalizer(observations)
        return [critic(observations, extra=unit_actions) for critic in critics]

    def targets_for(self, minibatch: dict[str, Nest]) -> tf.Tensor:
        next_observations = minibatch["next_observations"]
        actions, log_probs = squashed_sample(self.network(next_observations), minibatch["noise"][:, 0])
        soft_value = tf.minimum(*self._q_values(self.targets, next_observations, actions))
        soft_value -= tf.exp(self.log_temperature) * log_probs
        return minibatch["rewards"] + minibatch["discounts"] * soft_value

    def _step(self, minibatch: dict[str, Nest], now: Scheduled) -> tuple[Metrics, tf.Tensor]:
        observations, temperature = minibatch["observations"], tf.exp(self.log_temperature)
        targets = self.targets_for(minibatch)
        with tf.GradientTape() as tape:
            q_values = tf.stack(self._q_values(self.critics, observations, self.network.to_unit(minibatch["actions"])))
            critic_loss = tf.reduce_mean(minibatch["weights"] * tf.square(q_values - targets))
        self._critic_optimizer.apply(self._critic_optimizer.gradients(tape, critic_loss), now.get("learning_rate"))

        with tf.GradientTape() as tape:
            outputs = self.training_outputs(minibatch)
            actions, log_probs = squashed_sample(outputs, minibatch["noise"][:, 1])
            value = tf.minimum(*self._q_values(self.critics, observations, actions))
            policy_loss = tf.reduce_mean(temperature * log_probs - value) + self.network.penalty()
            extra = self.extra_terms(minibatch, outputs)
            total = sum(extra.values(), policy_loss)
        self._step_policy(self.optimizer.gradients(tape, total), now)

        entropy, wanted = -tf.reduce_mean(log_probs), self.settings.target_entropy
        self._temperature_optimizer.apply(
            [entropy - (-self.network.action_size if wanted is None else wanted)], now["policy_rate"]
        )
        self._move_targets(self.settings.tau)
        metrics = (critic_loss, policy_loss, entropy, tf.reduce_mean(q_values), temperature)
        return dict(zip(_METRICS, metrics, strict=True)) | extra, tf.reduce_mean(tf.abs(q_values - targets), 0)

    def _step_policy(self, gradients: list[tf.Tensor], now: Scheduled) -> None:
        if "learning_rate" in now:
            self.optimizer.apply(gradients, now["policy_rate"])
            return
        # The optimizer's own learning rate cannot be lowered for a warm start, so part of its step is taken back.
        variables = self.network.trainable_variables
        before = [tf.identity(tf.convert_to_tensor(variable)) for variable in variables]
        self.optimizer.apply(gradients, None)
        for variable, old in zip(variables, before, strict=True):
            new = tf.convert_to_tensor(variable)
            variable.assign(new - tf.cast(1 - now["policy_share"], new.dtype) * (new - old))

    def _move_targets(self, share: float) -> None:
        for target, learned in zip(self._target_variables, self._critic_variables, strict=True):
            target.assign((1 - share) * target + share * learned)
