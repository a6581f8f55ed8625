"""CrossQ (Bhatt et al., 2024): SAC with batch renormalisation in the critics, in place of target networks.

A transition's own observation and action, and the next ones, go through a critic as one batch, so that both are
normalised alike.

What a run meets first decides much of where it ends, so three things differ from the paper: the first actions are
small, the first returns are short, and a run with sparse rewards explores boldly. docs/algorithms.md gives the reasons.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from tfdist.algorithms.base import Metrics, Scheduled
from tfdist.algorithms.off_policy import for_each_minibatch
from tfdist.algorithms.reward_search import Phase, RewardSearch
from tfdist.algorithms.soft_actor import SoftActor, SquashedGaussian
from tfdist.config.algorithms import CrossQSettings
from tfdist.core.experience import Experience, Nest, map_nested
from tfdist.core.formats import LAST_PLAIN_CROSSQ_REVISION
from tfdist.policy.blueprint import Blueprint, InputPlan
from tfdist.policy.keras_backend import keras
from tfdist.policy.models import Encoder, Style
from tfdist.policy.sharding import moments, split_rows
from tfdist.policy.user_models import Variable
from tfdist.sampling.sampler import SamplingOptions

MOMENTUM = 0.99
EPSILON = 1e-3
PLAIN_STEPS = 100_000
"""The number of first steps that use plain batch normalisation, while the running statistics lag behind the weights."""
MAX_SCALE = 3.0
MAX_SHIFT = 5.0

_GENTLE_LOG_STD = -1.0
_BOLD_NOISE_CORRELATION = 0.9
_SEARCH_N_STEPS = 8
_FIRST_CUT = 0.2
"""The fraction by which each target's discount is cut at the start of a run, which makes returns about 5 steps long."""
_LONGEST_RAMP_STEPS = 25_000


class BatchRenorm(keras.layers.Layer):
    """A layer that applies batch renormalisation (Ioffe, 2017) to `[N, features]`, in float32."""

    def __init__(self) -> None:
        super().__init__(dtype="float32")

    def build(self, shape: tuple[int, int]) -> None:
        self.scale = self.add_weight(shape=shape[1:], initializer="ones", name="scale")
        self.shift = self.add_weight(shape=shape[1:], initializer="zeros", name="shift")
        self.mean = self.add_weight(shape=shape[1:], initializer="zeros", trainable=False, name="mean")
        self.variance = self.add_weight(shape=shape[1:], initializer="ones", trainable=False, name="variance")
        self.steps = self.add_weight(shape=(), initializer="zeros", trainable=False, name="steps")

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        running_deviation = tf.sqrt(self.variance + EPSILON)
        if not training:
            return (x - self.mean) * (self.scale / running_deviation) + self.shift
        mean, variance = moments(x, [0])
        deviation = tf.sqrt(variance + EPSILON)
        # The ratio and offset move the result towards what the running statistics give. They take no gradient.
        ratio = tf.clip_by_value(deviation / running_deviation, 1 / MAX_SCALE, MAX_SCALE)
        offset = tf.clip_by_value((mean - self.mean) / running_deviation, -MAX_SHIFT, MAX_SHIFT)
        is_plain = self.steps < PLAIN_STEPS
        ratio = tf.stop_gradient(tf.where(is_plain, 1.0, ratio))
        offset = tf.stop_gradient(tf.where(is_plain, 0.0, offset))
        self.mean.assign(MOMENTUM * self.mean + (1 - MOMENTUM) * mean)
        self.variance.assign(MOMENTUM * self.variance + (1 - MOMENTUM) * variance)
        self.steps.assign(tf.minimum(self.steps + 1, PLAIN_STEPS))
        return (x - mean) * (self.scale * ratio / deviation) + (self.scale * offset + self.shift)


class Critic(keras.Model):
    """A Q-network with batch renormalisation before each dense layer."""

    def __init__(self, inputs: Sequence[InputPlan], style: Style, name: str) -> None:
        super().__init__(name=name, autocast=False)
        self.encoder = Encoder(inputs, style)
        self.dense_layers = [*style.tower("hidden"), style.head(1, "head")]
        self.norms = [BatchRenorm() for _ in self.dense_layers]

    def call(self, observations: Nest, unit_actions: tf.Tensor, training: bool = False) -> tf.Tensor:
        x = tf.concat([tf.cast(self.encoder(observations), tf.float32), unit_actions], -1)
        for norm, dense in zip(self.norms, self.dense_layers, strict=True):
            x = dense(norm(x, training=training))
        return tf.cast(x[:, 0], tf.float32)


class NormalizedActor(SquashedGaussian):
    # On a CPU, more gradient steps with narrow layers learn sooner than fewer with wide ones.
    default_hidden = (128, 128)
    batch_norm = True


class _HorizonRamp:
    """Cuts the discount of the first `length` steps' targets, by a fraction that falls to 0."""

    def __init__(self, length: int) -> None:
        self.length = length

    def cut(self, steps: int) -> float:
        return _FIRST_CUT * (1 - steps / self.length) ** 2.5 if steps < self.length else 0.0

    def state(self) -> dict[str, np.ndarray]:
        return {"length": np.array(self.length)}

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        self.length = int(state["length"])


class CrossQ(SoftActor):
    """The CrossQ algorithm: soft actor-critic with batch-normalised critics and no target networks."""

    Settings = CrossQSettings
    settings: CrossQSettings
    adam_beta_1 = 0.5
    Actor = NormalizedActor

    def __init__(self, settings: CrossQSettings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        is_plain = blueprint.revision <= LAST_PLAIN_CROSSQ_REVISION
        self._horizon = _HorizonRamp(0 if is_plain else self._ramp_steps())
        if not is_plain:
            self.default_target_entropy /= 2
        self._search = RewardSearch(settings.learning_starts)
        if settings.noise_correlation is None and self.network.action_size > 1:
            self.network.set_first_log_std(blueprint.model_settings.initial_log_std or _GENTLE_LOG_STD)
        if settings.noise_correlation is not None or settings.hindsight:
            self._search.phase = Phase.OVER

    def _ramp_steps(self) -> int:
        """Returns the steps for which returns are short. A critic with more inputs needs more data."""
        inputs: int = self.critics[0].norms[0].scale.shape[0]
        half_of_run = (self.blueprint.steps or math.inf) / 2
        return int(min(2 * inputs**2, _LONGEST_RAMP_STEPS, half_of_run))

    def warm_start(self, state: Mapping[str, np.ndarray]) -> None:
        super().warm_start(state)
        self._horizon.length = 0
        self._search.phase = Phase.OVER

    def tracked(self) -> dict[str, object]:
        return {**super().tracked(), "reward_search": self._search, "horizon": self._horizon}

    def scheduled(self, step: int) -> dict[str, float]:
        cut = self._horizon.cut(self._run_step(step) + self._prefilled.steps)
        return {**super().scheduled(step), "discount_cut": cut}

    def sampling_options(self) -> SamplingOptions:
        options = super().sampling_options()
        return options._replace(noise_correlation=_BOLD_NOISE_CORRELATION) if self._is_searching else options

    @property
    def n_steps(self) -> int:
        # Taking the lower of two critics loses a little value at each step, and a rare reward fades within a few.
        return max(self.settings.n_steps, _SEARCH_N_STEPS) if self._is_searching else self.settings.n_steps

    @property
    def _is_searching(self) -> bool:
        return self._search.phase is Phase.SEARCHING

    @property
    def is_ready(self) -> bool:
        # Critics that have seen only one reward are all error, and the policy would narrow to follow that error.
        return not self._search.has_found_nothing or bool(self.extra_loss)

    def prefill(self, stored: Experience) -> None:
        super().prefill(stored)
        self._search.add(stored)

    def _begin_search(self) -> None:
        if not self.gradient_steps:  # the first actions are then no longer kept small
            self.network.set_first_log_std(self.blueprint.model_settings.initial_log_std)
        self.network.warn(
            "algorithm: almost every step has had the same reward. Until that changes, crossq explores more boldly, "
            f"and sums at least {_SEARCH_N_STEPS} rewards in each target. To choose the exploration yourself, set "
            "algorithm.noise_correlation."
        )

    def make_critics(self, style: Style) -> tuple[Sequence[Variable], list[Variable]]:
        self.critics = [Critic(self.critic_inputs.plans, style, f"critic_{i}") for i in range(2)]
        for critic in self.critics:
            critic(self.critic_inputs.example(), tf.zeros([2, self.network.action_size]))
        trained = [variable for critic in self.critics for variable in critic.trainable_variables]
        return trained, [variable for critic in self.critics for variable in critic.variables]

    def q_values(self, observations: Nest, unit_actions: tf.Tensor, training: bool = False) -> tf.Tensor:
        def values(inputs: tuple[Nest, tf.Tensor]) -> list[tf.Tensor]:
            normalized = self.critic_inputs.normalizer(inputs[0])
            return [critic(normalized, inputs[1], training=training) for critic in self.critics]

        return tf.stack(split_rows(values, (observations, unit_actions)))

    def values_and_targets(self, minibatch: dict[str, Nest]) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the two critics' values, `[2, N]`, and their targets. The critics' running statistics are updated."""
        next_actions, next_log_probs = self.next_actions(minibatch)
        observations = map_nested(
            lambda *both: tf.concat(both, 0), minibatch["observations"], minibatch["next_observations"]
        )
        actions = tf.concat([self.network.to_unit(minibatch["actions"]), tf.stop_gradient(next_actions)], 0)
        q_values, next_q_values = tf.split(self.q_values(observations, actions, training=True), 2, axis=1)
        return q_values, self.soft_targets(minibatch, next_q_values, next_log_probs)

    def learn(self, drawn: dict[str, Nest], count: tf.Tensor, now: Scheduled) -> tuple[Metrics, tf.Tensor]:
        names = ["critic_loss", "q_value", "policy_steps", *self.policy_metrics]
        drawn = drawn | {"discounts": drawn["discounts"] * (1 - now["discount_cut"])}
        return for_each_minibatch(drawn, count, lambda minibatch: self._step(minibatch, now), names)

    def _step(self, minibatch: dict[str, Nest], now: Scheduled) -> tuple[Metrics, tf.Tensor]:
        with tf.GradientTape() as tape:
            q_values, targets = self.values_and_targets(minibatch)
            loss = tf.reduce_mean(minibatch["weights"] * tf.square(q_values - targets))
        self.step_critics(tape, loss, now)
        policy_metrics = tf.cond(
            self.critic_optimizer.iterations % self.settings.policy_delay == 0,
            lambda: {**self.step_policy(minibatch, now), "policy_steps": tf.constant(1.0)},
            lambda: dict.fromkeys([*self.policy_metrics, "policy_steps"], tf.constant(0.0)),
        )
        metrics = {"critic_loss": loss, "q_value": tf.reduce_mean(q_values), **policy_metrics}
        return metrics, tf.reduce_mean(tf.abs(q_values - targets), 0)

    def update(self, batch: Experience, step: int) -> Metrics:
        """Learns from a batch. The policy's metrics are means over only the gradient steps that trained the policy."""
        self._search.add(batch)
        if self._search.advance():
            self._begin_search()
        metrics = dict(super().update(batch, step))
        share = metrics.pop("policy_steps", 0)
        sums = {name: metrics.pop(name) for name in self.policy_metrics if name in metrics}
        return metrics | {name: total / share for name, total in sums.items() if share}
