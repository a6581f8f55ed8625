"""Soft actor-critic (Haarnoja et al., 2018): twin critics, a squashed Gaussian, and a learned temperature."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.algorithms.off_policy import OffPolicy, for_each_minibatch
from tfdist.algorithms.optimizer import Adam, tracked_optimizers
from tfdist.config.algorithms import SACSettings
from tfdist.errors import ConfigError
from tfdist.experience import Experience
from tfdist.policy.distributions import HALF_LOG_2PI, centre_and_radius, flatten_leaf, is_bounded, softplus
from tfdist.policy.models import ValueModel
from tfdist.policy.network import Blueprint, Network, Outputs

_METRICS = ("critic_loss", "policy_loss", "entropy", "q_value", "temperature")
_CRITIC_ONLY_STEPS, _RAMP_STEPS = 1000, 2000
_LOW_TEMPERATURE = 0.05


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
        self._learned, self._following = (
            [variable for critic in critics for variable in critic.variables]
            for critics in (self.critics, self.targets)
        )
        self._follow(1.0)
        self.log_temperature = tf.Variable(math.log(settings.initial_temperature), name="log_temperature")
        float16 = self.network.uses_float16
        groups = (
            (self._learned, float16),
            (self.network.trainable_variables, float16),
            ([self.log_temperature], False),
        )
        self._optimizers = [Adam(group, settings.max_gradient_norm, 1e-8, scaled) for group, scaled in groups]
        self._warm_up = _Countdown()

    def _critic(self, name: str) -> ValueModel:
        style = self.network.style  # after a CNN it has no hidden layer, which would leave Q linear in the action
        critic = ValueModel(self.network.inputs, replace(style, hidden=style.hidden or (256, 256)), name)
        critic(self.network.example()[0], extra=tf.zeros([2, self.network.action_size]))
        return critic

    def tracked(self) -> dict[str, Any]:
        optimizers = dict(
            zip(("critic_optimizer", "optimizer", "temperature_optimizer"), self._optimizers, strict=True)
        )
        critics = SimpleNamespace(variables=self._learned + self._following)
        own = {"critics": critics, "temperature": self.log_temperature, "warm_up": self._warm_up}
        return {**tracked_optimizers(**optimizers), **own, **super().tracked()}

    def warm_start(self, state: Mapping[str, np.ndarray]) -> None:
        variables = {f"critics/{i}": variable for i, variable in enumerate(self._learned + self._following)}
        variables["temperature/0"] = self.log_temperature
        stored = {key: state[key] for key in variables if key in state}
        if all(key in stored and stored[key].shape == tuple(variable.shape) for key, variable in variables.items()):
            for key, variable in variables.items():
                variable.assign(stored[key])
            return
        # New critics would lead the policy astray, and a high temperature would make it random.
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
        return {**now, "policy_rate": share * now["learning_rate"]}

    def update(self, batch: Experience, step: int) -> dict[str, Any]:
        metrics = super().update(batch, step)
        self._warm_up.left -= metrics["gradient_steps"]
        return metrics

    def noise(self, generator: np.random.Generator, shape: tuple[int, ...]) -> Any:
        return generator.standard_normal((*shape, 2, self.network.action_size), np.float32)

    def learn(self, drawn: dict[str, Any], count: Any, now: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        return for_each_minibatch(drawn, count, lambda minibatch: self._step(minibatch, now), _METRICS)

    def _q_values(self, critics: list[ValueModel], observations: Any, unit_actions: Any) -> Any:
        observations = self.network.normalizer(observations)
        return [critic(observations, extra=unit_actions) for critic in critics]

    def targets_for(self, minibatch: dict[str, Any]) -> Any:
        following = minibatch["next_observations"]
        actions, log_probs = squashed_sample(self.network(following), minibatch["noise"][:, 0])
        soft_value = tf.minimum(*self._q_values(self.targets, following, actions))
        soft_value -= tf.exp(self.log_temperature) * log_probs
        return minibatch["rewards"] + minibatch["discounts"] * soft_value

    def _step(self, minibatch: dict[str, Any], now: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        critic_optimizer, policy_optimizer, temperature_optimizer = self._optimizers
        observations, temperature = minibatch["observations"], tf.exp(self.log_temperature)
        targets = self.targets_for(minibatch)
        with tf.GradientTape() as tape:
            q_values = tf.stack(self._q_values(self.critics, observations, self.network.to_unit(minibatch["actions"])))
            critic_loss = tf.reduce_mean(minibatch["weights"] * tf.square(q_values - targets))
        critic_optimizer.apply(critic_optimizer.gradients(tape, critic_loss), now["learning_rate"])

        with tf.GradientTape() as tape:
            actions, log_probs = squashed_sample(self.network(observations, training=True), minibatch["noise"][:, 1])
            value = tf.minimum(*self._q_values(self.critics, observations, actions))
            policy_loss = tf.reduce_mean(temperature * log_probs - value) + self.network.penalty()
        policy_optimizer.apply(policy_optimizer.gradients(tape, policy_loss), now["policy_rate"])

        entropy, wanted = -tf.reduce_mean(log_probs), self.settings.target_entropy
        temperature_optimizer.apply(
            [entropy - (-self.network.action_size if wanted is None else wanted)], now["policy_rate"]
        )
        self._follow(self.settings.tau)
        metrics = (critic_loss, policy_loss, entropy, tf.reduce_mean(q_values), temperature)
        return dict(zip(_METRICS, metrics, strict=True)), tf.reduce_mean(tf.abs(q_values - targets), 0)

    def _follow(self, share: float) -> None:
        for following, learned in zip(self._following, self._learned, strict=True):
            following.assign((1 - share) * following + share * learned)
