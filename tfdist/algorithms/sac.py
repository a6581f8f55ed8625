"""Soft actor-critic (Haarnoja et al., 2018): the critics learn from slowly moving copies of themselves."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tfdist.algorithms.base import Metrics, Scheduled
from tfdist.algorithms.off_policy import for_each_minibatch, move_targets
from tfdist.algorithms.soft_actor import SoftActor
from tfdist.config.algorithms import SACSettings
from tfdist.core.experience import Nest
from tfdist.policy.models import Style, ValueModel
from tfdist.policy.sharding import split_rows
from tfdist.policy.user_models import Variable


class SAC(SoftActor):
    """Soft actor-critic, for bounded Box actions, with a target network for each of its two critics."""

    Settings = SACSettings
    settings: SACSettings

    def make_critics(self, style: Style) -> tuple[Sequence[Variable], list[Variable]]:
        self.critics = [self._critic(style, f"critic_{i}") for i in range(2)]
        self.targets = [self._critic(style, f"target_{i}") for i in range(2)]
        self._critic_variables = [variable for critic in self.critics for variable in critic.variables]
        self._target_variables = [variable for target in self.targets for variable in target.variables]
        move_targets(self._target_variables, self._critic_variables, 1.0)
        return self._critic_variables, self._critic_variables + self._target_variables

    def _critic(self, style: Style, name: str) -> ValueModel:
        critic = ValueModel(self.critic_inputs.plans, style, name)
        critic(self.critic_inputs.example(), extra=tf.zeros([2, self.network.action_size]))
        return critic

    def q_values(self, observations: Nest, unit_actions: tf.Tensor) -> tf.Tensor:
        return self._run(self.critics, observations, unit_actions)

    def _run(self, critics: list[ValueModel], observations: Nest, unit_actions: tf.Tensor) -> tf.Tensor:
        def values(inputs: tuple[Nest, tf.Tensor]) -> list[tf.Tensor]:
            normalized = self.critic_inputs.normalizer(inputs[0])
            return [critic(normalized, extra=inputs[1]) for critic in critics]

        return tf.stack(split_rows(values, (observations, unit_actions)))

    def targets_for(self, minibatch: dict[str, Nest]) -> tf.Tensor:
        actions, log_probs = self.next_actions(minibatch)
        return self.soft_targets(minibatch, self._run(self.targets, minibatch["next_observations"], actions), log_probs)

    def learn(self, drawn: dict[str, Nest], count: tf.Tensor, now: Scheduled) -> tuple[Metrics, tf.Tensor]:
        names = ["critic_loss", "q_value", *self.policy_metrics]
        return for_each_minibatch(drawn, count, lambda minibatch: self._step(minibatch, now), names)

    def _step(self, minibatch: dict[str, Nest], now: Scheduled) -> tuple[Metrics, tf.Tensor]:
        targets = self.targets_for(minibatch)
        with tf.GradientTape() as tape:
            q_values = self.q_values(minibatch["observations"], self.network.to_unit(minibatch["actions"]))
            loss = tf.reduce_mean(minibatch["weights"] * tf.square(q_values - targets))
        self.step_critics(tape, loss, now)
        metrics = {"critic_loss": loss, "q_value": tf.reduce_mean(q_values), **self.step_policy(minibatch, now)}
        move_targets(self._target_variables, self._critic_variables, self.settings.tau)
        return metrics, tf.reduce_mean(tf.abs(q_values - targets), 0)
