"""DQN (Mnih et al., 2015), with double Q-learning, a dueling head, n-step returns and prioritised replay."""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace

import numpy as np
import tensorflow as tf

from tfdist.algorithms.base import Metrics, Scheduled
from tfdist.algorithms.off_policy import OffPolicy, for_each_minibatch
from tfdist.algorithms.optimizer import tracked_optimizers
from tfdist.config.algorithms import DQNSettings
from tfdist.core.experience import Experience, Nest
from tfdist.core.formats import LAST_PLAIN_Q_REVISION
from tfdist.policy.blueprint import Blueprint
from tfdist.policy.epsilon_greedy import QValues, as_actions, as_choices, noise_for_exploring
from tfdist.policy.network import Network, Outputs
from tfdist.policy.program import Noise
from tfdist.policy.user_models import Variable


class EpsilonGreedy(Network):
    """A Q-network that takes a random action with probability epsilon, and otherwise its best one.

    Epsilon is one of the network's variables, so it reaches the workers in each snapshot.
    """

    default_activation = "relu"
    orthogonal = False

    def __init__(self, blueprint: Blueprint, settings: DQNSettings) -> None:
        self.epsilon = tf.Variable(settings.epsilon.start, trainable=False, dtype=tf.float32, name="epsilon")
        self._spread = settings.epsilon_spread
        self.default_hidden = (128, 128) if blueprint.revision > LAST_PLAIN_Q_REVISION else (256, 256)
        super().__init__(blueprint, head="dueling" if settings.dueling else "q_values")

    @property
    def variables(self) -> list[Variable]:
        return [*super().variables, self.epsilon]

    def q_values(self, observations: Nest, training: bool = False) -> tf.Tensor:
        return self(observations, training=training).parameters[0]["q_values"]

    @property
    def noise(self) -> Noise:
        return noise_for_exploring(self.choices)

    def act(self, outputs: Outputs, masks: tf.Tensor | None, noise: tf.Tensor) -> tuple[list[tf.Tensor], tf.Tensor]:
        chances, rank, scores = tf.split(noise, [width for _, width in self.noise], -1)
        epsilon = tf.convert_to_tensor(self.epsilon)
        if self._spread:  # Ape-X (Horgan et al., 2018)
            epsilon = tf.exp(tf.math.log(tf.maximum(epsilon, 1e-30)) * (1 + self._spread * rank))
        q_values = QValues(self.choices, outputs.parameters[0]["q_values"], masks)
        choices, log_probs = q_values.explore(epsilon, chances, scores)
        return as_actions(self.choices, choices), log_probs


class DQN(OffPolicy):
    """Deep Q-learning, for actions of one or more discrete choices, with a target network and a replay buffer."""

    Settings = DQNSettings
    settings: DQNSettings
    network: EpsilonGreedy

    def __init__(self, settings: DQNSettings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint, EpsilonGreedy(blueprint, settings))
        self._online = [variable for variable in self.network.model.variables if "float" in str(variable.dtype)]
        self._target = [tf.Variable(np.asarray(variable.numpy()), trainable=False) for variable in self._online]
        self._copy_compiled = self.compile(lambda: _assign(self._target, self._online))

    def tracked(self) -> dict[str, object]:
        target = SimpleNamespace(variables=self._target)
        return {**tracked_optimizers(optimizer=self.optimizer), "target": target, **super().tracked()}

    def warm_start(self, state: Mapping[str, np.ndarray]) -> None:
        super().warm_start(state)
        _assign(self._target, self._online)
        self.network.epsilon.assign(self.settings.epsilon.start)  # the loaded weights hold the other run's epsilon

    def follow_reward_scale(self, scale: float) -> None:
        if self.network.q_scale is not None and self.settings.normalize_rewards:
            self.network.q_scale.assign(scale)

    def update(self, batch: Experience, step: int) -> Metrics:
        end = step + batch.rewards.size
        every = self.settings.target_every_steps
        if end // every > step // every:
            self._copy_compiled()
        metrics = super().update(batch, step)
        epsilon = self.scheduled(end)["epsilon"]
        self.network.epsilon.assign(epsilon)
        return {**metrics, "epsilon": epsilon}

    def target_q_values(self, observations: Nest) -> tf.Tensor:
        """Returns the target network's Q-values for the observations.

        Not every model can be cloned, so the one model runs with the target's weights swapped in.
        """
        online = [tf.identity(tf.convert_to_tensor(variable)) for variable in self._online]
        _assign(self._online, self._target)
        q_values = self.network.q_values(observations)
        with tf.control_dependencies([q_values]):
            _assign(self._online, online)
        return q_values

    def learn(self, drawn: dict[str, Nest], count: tf.Tensor, now: Scheduled) -> tuple[Metrics, tf.Tensor]:
        def step(minibatch: dict[str, Nest]) -> tuple[Metrics, tf.Tensor]:
            targets = self.targets(minibatch)
            table = self.network.choices
            choices = as_choices(table, minibatch["actions"])
            with tf.GradientTape() as tape:
                outputs = self.training_outputs(minibatch)
                q_values = QValues(table, outputs.parameters[0]["q_values"]).value_of(choices)
                errors = targets - q_values
                # Not Huber's loss: it damps the large errors at terminations, without which the values diverge.
                loss = 0.5 * tf.reduce_mean(minibatch["weights"] * tf.square(errors))
                total = loss + self.network.penalty()
                extra = self.extra_terms(minibatch, outputs)
                # The Q-values and the terms are in the env's units. The gradient is as if they were scaled.
                total = sum(extra.values(), total) / tf.square(now["reward_scale"])
            norm = self.optimizer.apply(self.optimizer.gradients(tape, total), now.get("learning_rate"))
            return {"loss": loss, "q_value": tf.reduce_mean(q_values), "gradient_norm": norm, **extra}, errors

        drawn = {**drawn, "next_q_values": self.target_q_values(drawn["next_observations"])}
        return for_each_minibatch(drawn, count, step, ("loss", "q_value", "gradient_norm", *self.extra_loss.names))

    def targets(self, minibatch: dict[str, Nest]) -> tf.Tensor:
        """Returns the n-step target for the Q-value of each transition's action.

        With `double`, the online network chooses the next action and the target network values it (van Hasselt, 2016).
        """
        target_values = minibatch["next_q_values"]
        choosing_values = (
            self.network.q_values(minibatch["next_observations"]) if self.settings.double else target_values
        )
        table = self.network.choices
        best = QValues(table, choosing_values, minibatch["next_masks"]).best()
        return minibatch["rewards"] + minibatch["discounts"] * QValues(table, target_values).value_of(best)


def _assign(variables: list[Variable], values: list[tf.Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
