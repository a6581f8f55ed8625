"""The base class of SAC and CrossQ: a squashed Gaussian policy, twin critics, and a learned temperature."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import tensorflow as tf

from tfdist.algorithms.base import Metrics, Scheduled
from tfdist.algorithms.off_policy import OffPolicy
from tfdist.algorithms.optimizer import Optimizer, tracked_optimizers
from tfdist.config.algorithms import SoftActorSettings
from tfdist.core.errors import ConfigError
from tfdist.core.experience import Experience, Nest
from tfdist.core.spaces import centre_and_radius, is_bounded
from tfdist.policy.blueprint import Blueprint
from tfdist.policy.distributions import HALF_LOG_2PI, flatten_leaf, softplus
from tfdist.policy.keras_backend import keras
from tfdist.policy.models import Style
from tfdist.policy.network import Network, Outputs
from tfdist.policy.user_models import Variable
from tfdist.sampling.sampler import SamplingOptions

_CRITIC_ONLY_STEPS = 1000
_RAMP_STEPS = 2000
_LOW_TEMPERATURE = 0.05
_TEMPERATURE_RATE = 1e-3
"""The temperature's learning rate when `algorithm.learning_rate` is null."""


def squashed_sample(outputs: Outputs, noise: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns flat actions in (-1, 1) from a tanh-squashed Gaussian, and their log-densities.

    The density is equation 21 of Haarnoja et al. (2018), in a form that does not overflow.
    """
    mean, log_std = (tf.concat([part[key] for part in outputs.parameters], -1) for key in ("mean", "log_std"))
    log_std = tf.clip_by_value(log_std, -20.0, 2.0)
    raw = mean + tf.exp(log_std) * noise
    log_slope = 2 * (math.log(2) - raw - softplus(-2 * raw))
    return tf.tanh(raw), -tf.reduce_sum(0.5 * noise * noise + log_std + HALF_LOG_2PI + log_slope, -1)


class SquashedGaussian(Network):
    """A policy network that samples from a Gaussian, and squashes the sample into the action's bounds with tanh."""

    default_hidden = (256, 256)
    default_activation = "relu"
    orthogonal = False

    def __init__(self, blueprint: Blueprint, name: str) -> None:
        self._leaves = leaves = blueprint.spaces.action.leaves
        for leaf in leaves:
            if not is_bounded(leaf).all():
                raise ConfigError(
                    f"algorithm: {name} needs finite bounds, but {leaf.name} is {leaf.space}; give some, or use ppo"
                )
        self._centre, self._radius = map(np.concatenate, zip(*map(centre_and_radius, leaves), strict=True))
        self.action_size = len(self._centre)
        super().__init__(blueprint, head="squashed")
        self.set_first_log_std(blueprint.model_settings.initial_log_std)

    def set_first_log_std(self, log_std: float) -> None:
        """Sets how widely the untrained default model samples. A user's model is left as it is."""
        for head in self.model.action_heads if self.is_default else ():
            head.bias.assign(np.repeat([0.0, log_std], head.units // 2))

    def act(self, outputs: Outputs, masks: tf.Tensor | None, noise: tf.Tensor) -> tuple[list[tf.Tensor], tf.Tensor]:
        unit, log_prob = squashed_sample(outputs, noise)
        parts = tf.split(self._centre + self._radius * unit, [leaf.size for leaf in self._leaves], -1)
        actions = [tf.reshape(part, [-1, *leaf.shape]) for part, leaf in zip(parts, self._leaves, strict=True)]
        return actions, log_prob - np.log(self._radius).sum()

    def to_unit(self, actions: Nest) -> tf.Tensor:
        """Returns the env's actions flattened, and scaled from their bounds to (-1, 1)."""
        flat = tf.concat([flatten_leaf(leaf, leaf.pick(actions)) for leaf in self._leaves], -1)
        return (flat - self._centre) / self._radius


class _LearningRateRamp:
    """A countdown of the gradient steps over which a learning rate rises from 0 after a warm start."""

    left = 0

    @property
    def share(self) -> float:
        """The fraction of the learning rate to use, which rises from 0 to 1 as the countdown ends."""
        return min(max(1 - self.left / _RAMP_STEPS, 0.0), 1.0) ** 2

    def state(self) -> dict[str, np.ndarray]:
        return {"left": np.array(self.left)} if self.left > 0 else {}

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        self.left = int(state["left"])


class SoftActor(OffPolicy):
    """The base of SAC and CrossQ, which trains the policy and the temperature. A subclass trains the critics."""

    settings: SoftActorSettings
    network: SquashedGaussian
    Actor: ClassVar[type[SquashedGaussian]] = SquashedGaussian

    def __init__(self, settings: SoftActorSettings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint, self.Actor(blueprint, settings.name))
        self.critic_inputs = self.make_critic_inputs()
        trained, critic_state = self.make_critics(self.network.critic_style)
        self._critic_state = [*critic_state, *self.critic_inputs.variables]
        self.critic_optimizer = Optimizer.of(settings, self.network, 1e-8, trained, self.adam_beta_1)
        self.log_temperature = tf.Variable(math.log(settings.initial_temperature), name="log_temperature")
        # Always Adam: weight decay, or a rate that suits a network, would move the temperature off its target.
        self._temperature_optimizer = Optimizer(
            keras.optimizers.Adam(beta_1=self.adam_beta_1, epsilon=1e-8),
            [self.log_temperature],
            settings.max_gradient_norm,
            self.network.warn,
        )
        self.default_target_entropy = float(-self.network.action_size)
        self._policy_ramp = _LearningRateRamp()
        self._critic_ramp = _LearningRateRamp()

    @abstractmethod
    def make_critics(self, style: Style) -> tuple[Sequence[Variable], list[Variable]]:
        """Builds the critics. Returns the variables to train, and all the variables that a checkpoint must hold."""

    @abstractmethod
    def q_values(self, observations: Nest, unit_actions: tf.Tensor) -> tf.Tensor:
        """Returns the two critics' values, `[2, N]`, for actions that are scaled to (-1, 1)."""

    @property
    def gradient_steps(self) -> int:
        return self.critic_optimizer.steps

    def sampling_options(self) -> SamplingOptions:
        return super().sampling_options()._replace(noise_correlation=self.settings.noise_correlation or 0.0)

    def tracked(self) -> dict[str, object]:
        optimizers = tracked_optimizers(
            critic_optimizer=self.critic_optimizer,
            optimizer=self.optimizer,
            temperature_optimizer=self._temperature_optimizer,
        )
        critics = SimpleNamespace(variables=self._critic_state)
        own = {"critics": critics, "temperature": self.log_temperature}
        ramps = {"warm_up": self._policy_ramp, "critic_warm_up": self._critic_ramp}
        return {**own, **optimizers, **ramps, **super().tracked()}

    def warm_start(self, state: Mapping[str, np.ndarray]) -> None:
        super().warm_start(state)
        variables = {f"critics/{i}": variable for i, variable in enumerate(self._critic_state)}
        variables["temperature/0"] = self.log_temperature
        stored = {key: state[key] for key in variables if key in state}
        if all(key in stored and stored[key].shape == tuple(variable.shape) for key, variable in variables.items()):
            for key, variable in variables.items():
                variable.assign(stored[key])
            # The new replay is small, and holds only this policy's actions, so the critics would forget all others.
            self._policy_ramp.left = self._critic_ramp.left = _RAMP_STEPS
            return
        # Untrained critics would give the policy wrong gradients, and a high temperature would make it random.
        # New critics know only the actions near the policy's, so the policy must not move faster than they learn.
        self._policy_ramp.left = _CRITIC_ONLY_STEPS + _RAMP_STEPS
        if "initial_temperature" not in self.settings.model_fields_set:
            self.log_temperature.assign(math.log(_LOW_TEMPERATURE))
        self.network.warn(
            f"warm_start: it holds a policy but no critics that fit, so the first {_CRITIC_ONLY_STEPS:,} gradient "
            "steps train new critics and leave the policy alone. To keep the critics, name the directory of a "
            f"{self.settings.name} run."
        )

    def scheduled(self, step: int) -> dict[str, float]:
        shares = {"policy_share": self._policy_ramp.share, "critic_share": self._critic_ramp.share}
        return {**super().scheduled(step), **shares}

    def update(self, batch: Experience, step: int) -> Metrics:
        metrics = super().update(batch, step)
        for ramp in (self._policy_ramp, self._critic_ramp):
            ramp.left -= int(metrics["gradient_steps"])
        if "q_value" in metrics:
            metrics["q_value"] *= self.reward_scale
        return metrics

    def minibatches(self, slots: np.ndarray, weights: np.ndarray, generator: np.random.Generator) -> dict[str, Nest]:
        """Returns the drawn minibatches with scaled rewards, so that the temperature means the same in any env."""
        drawn = super().minibatches(slots, weights, generator)
        return drawn | {"rewards": drawn["rewards"] / np.float32(self.reward_scale)}

    def noise(self, generator: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return generator.standard_normal((*shape, 2, self.network.action_size), np.float32)

    def next_actions(self, minibatch: dict[str, Nest]) -> tuple[tf.Tensor, tf.Tensor]:
        """Samples the policy's actions for the next observations, and returns them with their log-densities."""
        return squashed_sample(self.network(minibatch["next_observations"]), minibatch["noise"][:, 0])

    def soft_targets(
        self, minibatch: dict[str, Nest], next_q_values: tf.Tensor, next_log_probs: tf.Tensor
    ) -> tf.Tensor:
        """Returns the critics' targets: the reward plus the discounted lower next value with its entropy bonus."""
        soft_value = tf.reduce_min(next_q_values, 0) - tf.exp(self.log_temperature) * next_log_probs
        return tf.stop_gradient(minibatch["rewards"] + minibatch["discounts"] * soft_value)

    def step_critics(self, tape: tf.GradientTape, loss: tf.Tensor, now: Scheduled) -> None:
        gradients = self.critic_optimizer.gradients(tape, loss)
        self.critic_optimizer.apply_share(gradients, now.get("learning_rate"), now["critic_share"])

    def step_policy(self, minibatch: dict[str, Nest], now: Scheduled) -> Metrics:
        """Takes one gradient step for the policy and one for the temperature, and returns the numbers to log."""
        temperature = tf.exp(self.log_temperature)
        with tf.GradientTape() as tape:
            outputs = self.training_outputs(minibatch)
            actions, log_probs = squashed_sample(outputs, minibatch["noise"][:, 1])
            value = tf.reduce_min(self.q_values(minibatch["observations"], actions), 0)
            policy_loss = tf.reduce_mean(temperature * log_probs - value) + self.network.penalty()
            extra = self.extra_terms(minibatch, outputs)
            total = sum(extra.values(), policy_loss)
        self.optimizer.apply_share(self.optimizer.gradients(tape, total), now.get("learning_rate"), now["policy_share"])
        entropy = -tf.reduce_mean(log_probs)
        wanted = self.settings.target_entropy
        rate = now["policy_share"] * now.get("learning_rate", _TEMPERATURE_RATE)
        self._temperature_optimizer.apply([entropy - (self.default_target_entropy if wanted is None else wanted)], rate)
        return {"policy_loss": policy_loss, "entropy": entropy, "temperature": temperature, **extra}

    @property
    def policy_metrics(self) -> list[str]:
        """The names of the metrics that a gradient step on the policy and the temperature reports."""
        return ["policy_loss", "entropy", "temperature", *self.extra_loss.names]
