"""The base class of the policy-gradient algorithms, with their critics and their shared loss terms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Tuple

from tfdist.algorithms.base import Algorithm, Metrics, Scheduled
from tfdist.algorithms.optimizer import Optimizer, tracked_optimizers
from tfdist.algorithms.scaling import AdvantageScale, RewardNormalizer, RewardSizes, gradient_allowance
from tfdist.config.algorithms import ActorCriticSettings
from tfdist.core.errors import Warn
from tfdist.core.experience import Array, Experience, Nest
from tfdist.core.snapshot import PRIVILEGED_CRITIC
from tfdist.core.spaces import Layout
from tfdist.policy.blueprint import Blueprint, plan_inputs
from tfdist.policy.critic_inputs import CriticInputs
from tfdist.policy.models import ValueModel
from tfdist.policy.network import Network, Outputs
from tfdist.policy.normalizer import ObservationNormalizer
from tfdist.policy.training_mode import TrainingMode
from tfdist.policy.user_models import Variable, scope_of

_ADVANTAGE_VARIANCE = "advantage_variance"
_SCALE_JUMP = 4
"""The factor by which the rewards' divisor must grow in one update for the optimizer's moments to be rescaled."""


class CentralCritic:
    """A value network that sees an agent's observation and the game's global state (MAPPO; Yu et al., 2022).

    The critic stays on the chief, and is no part of the policy that acts.
    """

    def __init__(self, actor: Network, blueprint: Blueprint) -> None:
        assert blueprint.state_space is not None
        self._layout = Layout(Tuple([blueprint.spaces.observation.space, blueprint.state_space]), "critic's input")
        inputs = plan_inputs(self._layout, blueprint.revision, blueprint.normalizes_for_critics)
        self.normalizer = ObservationNormalizer(self._layout, inputs, blueprint.revision)
        self.model = ValueModel(inputs, actor.critic_style, "central_critic")
        arrays = [tf.zeros([1, 1, *leaf.shape], leaf.space.dtype) for leaf in self._layout.leaves]
        self(*self._layout.nest(arrays))

    @property
    def variables(self) -> list[Variable]:
        return [*self.model.variables, *self.normalizer.variables]

    def start_from(self, state: Mapping[str, np.ndarray], warn: Warn) -> None:
        """Loads the critic's weights from `state`, another run's checkpoint arrays. Warns if they do not fit."""
        stored = [state[key] for key in state if key.startswith("central_critic/")]
        if [array.shape for array in stored] != [tuple(variable.shape) for variable in self.variables]:
            warn("warm_start: it holds no central critic that fits, so that starts afresh.")
            return
        for variable, array in zip(self.variables, stored, strict=True):
            variable.assign(array)

    def __call__(self, observations: Nest, states: Array) -> tf.Tensor:
        """Returns the `[T, B]` values of `[T, B, ...]` observations and global states."""
        pairs = zip(self._layout.flatten((observations, states)), self._layout.leaves, strict=True)
        rows = self._layout.nest([tf.reshape(array, [-1, *leaf.shape]) for array, leaf in pairs])
        return tf.reshape(self.model(self.normalizer(rows)), tf.shape(states)[:2])


class CentralNetwork(Network):
    """A policy network that gets its values from a `CentralCritic`. The critic's weights are not sent to workers."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        with scope_of(self.model):
            self.critic = CentralCritic(self, blueprint)

    @property
    def trainable_variables(self) -> list[Variable]:
        return [*super().trainable_variables, *self.critic.model.trainable_variables]

    def unroll(self, batch: Experience, training: bool = False, named: bool = False) -> Outputs:
        outputs = super().unroll(batch, training, named)
        value = self.critic(batch.observations, batch.global_states)
        return outputs._replace(value=value, named=outputs.named and {**outputs.named, "value": value})


class PrivilegedNetwork(Network):
    """A policy network with a critic that also sees parts of the observation that are hidden from the policy.

    The `critic_only` setting names those parts. The critic's variables come last in the weights that workers get, and
    workers use them only to compute gradients. A recurrent policy's critic also sees the recurrent state.
    """

    _critic_variables: Sequence[Variable] = ()

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        with scope_of(self.model):
            self.critic_inputs = CriticInputs(blueprint, self.inputs, self.normalizer, PRIVILEGED_CRITIC)
            self._critic = ValueModel(self.critic_inputs.plans, self.critic_style, PRIVILEGED_CRITIC)
            self._critic(self.critic_inputs.example(), extra=self.example()[1])
        self._critic_variables = [*self._critic.variables, *self.critic_inputs.variables]
        if self(*self.example()).value is not None:
            self.warn("model: with critic_only, tfdist's own critic gives the values, so its `value` is not trained.")

    @property
    def normalizers(self) -> list[ObservationNormalizer]:
        return [*self.critic_inputs.own_normalizers, *super().normalizers]

    @property
    def variables(self) -> list[Variable]:
        return [*super().variables, *self._critic_variables]

    @property
    def trainable_variables(self) -> list[Variable]:
        return [*super().trainable_variables, *self._critic.trainable_variables]

    def values(self, observations: Nest, states: tf.Tensor | None) -> tf.Tensor:
        """Returns the critic's `[T, B]` values. `states` are a recurrent policy's states before each observation."""
        layout = self.env_spaces.observation
        arrays = layout.flatten(observations)
        rows = [tf.reshape(array, [-1, *leaf.shape]) for array, leaf in zip(arrays, layout.leaves, strict=True)]
        states = None if states is None else tf.reshape(states, [-1, self.state_size])
        values = self._critic(self.critic_inputs.normalizer(layout.nest(rows)), extra=states)
        return tf.reshape(values, tf.shape(arrays[0])[:2])

    def unroll(self, batch: Experience, training: bool = False, named: bool = False) -> Outputs:
        outputs = super().unroll(batch, training, named)
        states = None
        if outputs.state is not None:
            has_ended = tf.logical_or(batch.terminated, batch.truncated)[:-1, :, None]
            states = tf.concat([batch.initial_state[None], tf.where(has_ended, 0.0, outputs.state[:-1])], 0)
        value = self.values(batch.observations, states)
        return outputs._replace(value=value, named=outputs.named and {**outputs.named, "value": value})


def _network_for(blueprint: Blueprint) -> Network:
    if blueprint.state_space is not None:  # a central critic sees the whole observation in any case
        return CentralNetwork(blueprint)
    return PrivilegedNetwork(blueprint) if blueprint.critic_only else Network(blueprint, value=True)


class ActorCritic(Algorithm):
    """The base of PPO, IMPALA and A2C: a policy with a value, one optimizer, and the scaling of rewards."""

    def __init__(self, settings: ActorCriticSettings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        self.network = _network_for(blueprint)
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
        if "rewards/moments" in state:  # the network has learned its values in the other run's scale
            self._reward_normalizer.start_from(state["rewards/moments"])
        self.reward_sizes.start_from(state)
        if self.critic:
            self.critic.start_from(state, self.network.warn)

    def update_arguments(self, batch: Experience, step: int) -> dict[str, float]:
        """Returns an update's scalar inputs by name: the scheduled settings and the advantages' running statistics."""
        return self.scheduled(step) | self._advantage_scale.arguments(batch.rewards.size)

    def policy_weights(self, advantages: tf.Tensor, now: Scheduled) -> tuple[tf.Tensor, Metrics]:
        """Returns a batch's advantages, scaled for the policy's loss, and metrics with their new running variance.

        `now` holds the numbers from `update_arguments`. If the settings ask for no scaling here, there are no metrics.
        """
        if not self.settings.normalize_advantages or self.settings.clip_rewards:
            return advantages, {}
        weights, variance = AdvantageScale.standardize(advantages, now)
        return weights, {_ADVANTAGE_VARIANCE: variance}

    def step_weights(self, weights: tf.Tensor) -> tf.Tensor:
        """Returns one gradient step's advantages, standardised if `normalize_advantages` and `clip_rewards` are set."""
        return standardize(weights) if self.settings.normalize_advantages and self.settings.clip_rewards else weights

    def gradient_allowance(self, weights: tf.Tensor) -> tf.Tensor | float:
        """Returns the factor that raises the gradient clipping limit if one of the advantages, `weights`, is large."""
        if self.settings.normalize_rewards and not self.settings.clip_rewards:
            return gradient_allowance(weights)
        return 1.0

    def finish_update(self, batch: Experience, metrics: Metrics) -> None:
        """Adds the batch to the running statistics of the advantages and observations.

        This comes after the gradient steps, which must see observations as the policy that sampled them did.
        """
        if _ADVANTAGE_VARIANCE in metrics:
            self._advantage_scale.update(batch.rewards.size, float(metrics.pop(_ADVANTAGE_VARIANCE)))
        for normalizer in self.network.normalizers:
            normalizer.update(batch.observations)
        if self.critic:
            self.critic.normalizer.update((batch.observations, batch.global_states))

    def scaled_rewards(self, batch: Experience) -> np.ndarray:
        """Returns the batch's rewards in the scale that values are learned in, and updates that scale."""
        if not self.settings.normalize_rewards:
            return batch.rewards
        old_scale = self._reward_normalizer.measured_scale
        rewards = self._reward_normalizer(batch)
        self.follow_reward_scale(old_scale, self._reward_normalizer.measured_scale)
        return rewards

    def follow_reward_scale(self, old: float, new: float) -> None:
        """Rescales the optimizer's moments if the divisor of the rewards has jumped from `old` to `new`.

        Adam remembers about 1,000 steps. It would otherwise take tiny steps for that long, just when a rare reward has
        shown the policy to be wrong.
        """
        if 0 < _SCALE_JUMP * old < new and not self.settings.clip_rewards:
            self.optimizer.rescale_moments(old / new)

    def next_values(self, batch: Experience, outputs: Outputs) -> tf.Tensor:
        """Returns the value estimates of `batch.next_observations`. `outputs` is the network's result for `batch`."""
        if self.critic:
            return self.critic(batch.next_observations, batch.next_global_states)
        if isinstance(self.network, PrivilegedNetwork):
            return self.network.values(batch.next_observations, outputs.state)
        return self.network(batch.next_observations, outputs.state).value


def clipped_surrogate(log_ratios: tf.Tensor, advantages: tf.Tensor, clip: tf.Tensor | float) -> tf.Tensor:
    """Returns PPO's clipped policy loss (Schulman et al., 2017, equation 7)."""
    ratios = tf.exp(tf.minimum(log_ratios, 20.0))
    return -tf.reduce_mean(tf.minimum(ratios * advantages, tf.clip_by_value(ratios, 1 - clip, 1 + clip) * advantages))


def approximate_kl(log_ratios: tf.Tensor) -> tf.Tensor:
    """Returns an unbiased estimate, never negative, of the KL divergence from the sampling policy to the learner."""
    return tf.reduce_mean(tf.math.expm1(tf.minimum(log_ratios, 20.0)) - log_ratios)


def standardize(values: tf.Tensor) -> tf.Tensor:
    return (values - tf.reduce_mean(values)) / (tf.math.reduce_std(values) + 1e-8)


def explained_variance(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    return 1 - tf.math.reduce_variance(targets - values) / tf.maximum(tf.math.reduce_variance(targets), 1e-8)
