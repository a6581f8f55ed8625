"""Implicit Q-learning (Kostrikov, Nair and Levine, 2021): it imitates the better of the stored actions.

The critics are evaluated only on actions in the data, so they cannot overrate unseen ones. For bandit data (one-step
episodes with a Discrete action), the policy instead imitates the actions that a model of the rewards rates highest.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box

from tfdist.algorithms.base import Metrics, Scheduled
from tfdist.algorithms.off_policy import for_each_minibatch, move_targets
from tfdist.algorithms.offline import Offline
from tfdist.algorithms.optimizer import Optimizer, tracked_optimizers
from tfdist.algorithms.reward_model import ChoiceModel
from tfdist.config.algorithms import IQLSettings
from tfdist.core.experience import Experience, Nest
from tfdist.core.spaces import centre_and_radius
from tfdist.policy.blueprint import Blueprint
from tfdist.policy.distributions import flatten_leaf
from tfdist.policy.models import ValueModel

_LARGEST_WEIGHT = 100.0


class IQL(Offline):
    """Implicit Q-learning, which weights each stored action by its advantage, and imitates the result."""

    Settings = IQLSettings
    settings: IQLSettings

    def __init__(self, settings: IQLSettings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        network = self.network
        spaces = blueprint.spaces
        style = network.critic_style
        self.critic_inputs = self.make_critic_inputs()
        self.value = ValueModel(self.critic_inputs.plans, style, "value")
        self.critics = [ValueModel(self.critic_inputs.plans, style, f"critic_{i}") for i in range(2)]
        self.targets = [ValueModel(self.critic_inputs.plans, style, f"target_{i}") for i in range(2)]
        observations = self.critic_inputs.example()
        actions = spaces.action.nest([s.zeros(2) for s in spaces.action_specs])
        self.value(observations)
        self._run([*self.critics, *self.targets], observations, self._flat(actions))
        self._critic_variables = [variable for critic in self.critics for variable in critic.variables]
        self._target_variables = [variable for target in self.targets for variable in target.variables]
        move_targets(self._target_variables, self._critic_variables, 1.0)
        trained = [*self._critic_variables, *self.value.variables]
        self.critic_optimizer = Optimizer.of(settings, network, 1e-8, trained)
        # Rewards are divided by this scale, so that their unit does not matter. It is 0 until the critics learn.
        self._reward_scale = tf.Variable(0.0, trainable=False, name="reward_scale")
        self._choice_model: ChoiceModel | None = None

    def tracked(self) -> dict[str, object]:
        variables = [*self._critic_variables, *self._target_variables, *self.value.variables, self._reward_scale]
        optimizers = tracked_optimizers(optimizer=self.optimizer, critic_optimizer=self.critic_optimizer)
        own = {"critics": SimpleNamespace(variables=[*variables, *self.critic_inputs.variables])}
        return {**own, **super().tracked(), **optimizers}

    def study(self, read: Callable[[], Iterable[Experience]]) -> None:
        """Fits a reward model to use in place of the critics, if the data is from a bandit (one-step episodes).

        Each `read()` yields all the data. Nothing is fitted if the critics have been trained, or if the user has
        changed `expectile` or `tau`.
        """
        usual = IQLSettings()
        tunes_critics = (self.settings.expectile, self.settings.tau) != (usual.expectile, usual.tau)
        if not tunes_critics and not self.critic_optimizer.steps:
            self._choice_model = ChoiceModel.fit(self.network.spaces, read, self.blueprint.seed)

    def update(self, batch: Experience, step: int) -> Metrics:
        if self._choice_model:
            best = self._choice_model.best_actions(batch.observations, batch.action_masks, batch.actions)
            keeps_logged = self.generator(step).spawn(1)[0].random(best.shape) < math.exp(-self.settings.greed)
            return super().update(replace(batch, actions=np.where(keeps_logged, batch.actions, best)), step)
        if not self._reward_scale.numpy():
            self._reward_scale.assign(np.sqrt(np.square(batch.rewards, dtype=np.float64).mean()))
        return super().update(batch, step)

    def learn(self, drawn: dict[str, Nest], count: tf.Tensor, now: Scheduled) -> tuple[Metrics, tf.Tensor]:
        if self._choice_model:
            return super().learn(drawn, count, now)
        names = ["critic_loss", "value_loss", "q_value", *self.policy_metrics]
        return for_each_minibatch(drawn, count, lambda minibatch: self._step(minibatch, now), names)

    def _step(self, minibatch: dict[str, Nest], now: Scheduled) -> tuple[Metrics, tf.Tensor]:
        settings = self.settings
        weights = minibatch["weights"]
        normalizer = self.critic_inputs.normalizer
        observations = normalizer(minibatch["observations"])
        actions = self._flat(minibatch["actions"])
        next_values = self.value(normalizer(minibatch["next_observations"]))
        rewards = tf.math.divide_no_nan(minibatch["rewards"], self._reward_scale)
        targets = rewards + minibatch["discounts"] * next_values
        stored_q_values = tf.reduce_min(self._run(self.targets, observations, actions), 0)
        with tf.GradientTape() as tape:
            advantages = stored_q_values - self.value(observations)
            value_loss = tf.reduce_mean(weights * expectile_loss(advantages, settings.expectile))
            q_values = self._run(self.critics, observations, actions)
            critic_loss = tf.reduce_mean(weights * tf.square(q_values - targets))
            loss = value_loss + critic_loss
        self.critic_optimizer.apply(self.critic_optimizer.gradients(tape, loss), now.get("learning_rate"))
        move_targets(self._target_variables, self._critic_variables, settings.tau)
        metrics, _ = self.step_policy(minibatch, weights * imitation_weights(advantages, settings.greed), now)
        own = {"critic_loss": critic_loss, "value_loss": value_loss}
        own["q_value"] = tf.reduce_mean(q_values) * self._reward_scale
        return own | metrics, tf.reduce_mean(tf.abs(q_values - targets), 0)

    def _flat(self, actions: Nest) -> tf.Tensor:
        """Returns each action as a vector for the critics: one-hot if discrete, and otherwise scaled to [-1, 1]."""
        rows = []
        for leaf in self.blueprint.spaces.action.leaves:
            flat = flatten_leaf(leaf, leaf.pick(actions))
            if leaf.choices:
                rows += [tf.one_hot(flat[:, i], count) for i, count in enumerate(leaf.choices)]
            else:
                centre, radius = centre_and_radius(leaf) if isinstance(leaf.space, Box) else (0.5, 0.5)
                rows.append((tf.cast(flat, tf.float32) - centre) / radius)
        return tf.concat(rows, -1)

    def _run(self, critics: list[ValueModel], observations: Nest, actions: tf.Tensor) -> tf.Tensor:
        if self.blueprint.spaces.observation.chosen_set:
            return tf.stack([critic(observations, choice=actions) for critic in critics])
        return tf.stack([critic(observations, extra=actions) for critic in critics])


def expectile_loss(errors: tf.Tensor, expectile: float) -> tf.Tensor:
    """Returns squared errors, weighted by `expectile` if positive and by `1 - expectile` if not (IQL, equation 5)."""
    return tf.where(errors > 0, expectile, 1 - expectile) * tf.square(errors)


def imitation_weights(advantages: tf.Tensor, greed: float) -> tf.Tensor:
    """Returns how strongly to imitate each action: exp(greed * standardised advantage), capped, with a mean of 1."""
    exponents = greed * advantages / (tf.math.reduce_std(advantages) + 1e-8)
    weights = tf.exp(tf.minimum(exponents - tf.minimum(tf.reduce_max(exponents), 0.0), math.log(_LARGEST_WEIGHT)))
    return weights / tf.reduce_mean(weights)
