"""The optimizer of the built-in algorithms: Adam, with gradient clipping, and loss scaling for float16."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace

import tensorflow as tf

from tfdist.errors import ConfigError
from tfdist.policy.functions import dense_gradients
from tfdist.policy.keras_backend import keras
from tfdist.policy.network import Network

_FIRST_SCALE, _LEAST_SCALE, _MOST_SCALE = 2.0**15, 2.0**-15, 2.0**24
_STEPS_TO_DOUBLE = 500


class LossScale:
    """Multiplies the loss, so that small float16 gradients do not become 0 (Micikevicius et al., 2018).

    Keras's `LossScaleOptimizer` cannot take gradients that workers computed with an older scale.
    """

    def __init__(self) -> None:
        self.value = tf.Variable(_FIRST_SCALE, trainable=False, name="loss_scale")
        self._good_steps = tf.Variable(0, dtype=tf.int64, trainable=False, name="good_steps")
        self.variables = [self.value, self._good_steps]

    def adapt(self, overflowed: tf.Tensor | bool, used: tf.Tensor | float) -> None:
        """Halves the scale that was `used` if it overflowed, and doubles it after many steps that did not."""
        good_steps = tf.where(overflowed, tf.zeros_like(self._good_steps), self._good_steps + 1)
        grown = tf.where(good_steps == _STEPS_TO_DOUBLE, tf.minimum(2 * self.value, _MOST_SCALE), self.value)
        self.value.assign(tf.where(overflowed, tf.minimum(self.value, used / 2), grown))
        self._good_steps.assign(good_steps % _STEPS_TO_DOUBLE)


def overflowed(norm: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
    """At the least scale, the fault is in the loss itself. The step is then taken, so that the run reports it."""
    return tf.logical_and(~tf.math.is_finite(norm), scale > _LEAST_SCALE)


def global_norm(gradients: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.linalg.global_norm([tf.cast(gradient, tf.float32) for gradient in gradients])


class Adam:
    """Keras's Adam over fixed variables, with clipping by the global norm."""

    def __init__(
        self,
        variables: Sequence[keras.Variable | tf.Variable],
        max_norm: float,
        epsilon: float = 1e-5,
        float16: bool = False,
    ) -> None:
        self._variables, self._max_norm = list(variables), max_norm
        for variable in self._variables:
            if tf.as_dtype(variable.dtype) == tf.float16:
                raise ConfigError(
                    f"model: the variable {getattr(variable, 'path', variable.name)} is float16, which is too coarse "
                    "for Adam. Use the mixed_float16 policy, which keeps variables in float32."
                )
        self._optimizer = keras.optimizers.Adam(epsilon=epsilon)
        self._optimizer.build(self._variables)
        self.variables = self._optimizer.variables
        self.loss_scale = LossScale() if float16 else None

    def gradients(self, tape: tf.GradientTape, loss: tf.Tensor, scale: tf.Tensor | None = None) -> list[tf.Tensor]:
        """`scale` stands in for the loss scale on a worker, which has none of the optimizer's variables."""
        if not self.loss_scale:
            return dense_gradients(tape, loss, self._variables)
        scale = tf.convert_to_tensor(self.loss_scale.value if scale is None else scale)
        scaled = dense_gradients(tape, loss, self._variables, scale)
        return [gradient / tf.cast(scale, gradient.dtype) for gradient in scaled]

    def apply(self, gradients: Sequence[tf.Tensor], learning_rate: tf.Tensor) -> tf.Tensor:
        """Takes one step, and returns the gradients' norm before clipping. After an overflow it skips, and gives 0."""
        norm = global_norm(gradients)
        if not self.loss_scale:
            return self._step(gradients, learning_rate, norm)
        scale = tf.convert_to_tensor(self.loss_scale.value)
        skips = overflowed(norm, scale)
        self.loss_scale.adapt(skips, scale)
        return tf.cond(skips, lambda: 0.0, lambda: self._step(gradients, learning_rate, norm))

    def _step(self, gradients: Sequence[tf.Tensor], learning_rate: tf.Tensor, norm: tf.Tensor) -> tf.Tensor:
        if self._max_norm:
            factor = self._max_norm / tf.maximum(norm, self._max_norm)
            gradients = [gradient * tf.cast(factor, gradient.dtype) for gradient in gradients]
        self._optimizer.learning_rate = learning_rate
        self._optimizer.apply(gradients, self._variables)
        return norm


def tracked_optimizers(**optimizers: Adam) -> dict[str, object]:
    """Loss scales have a name of their own, so that a run can resume under another precision."""
    scales = [variable for one in optimizers.values() if one.loss_scale for variable in one.loss_scale.variables]
    return {**optimizers, "loss_scales": SimpleNamespace(variables=scales)} if scales else dict(optimizers)


def warn_if_compiled(network: Network) -> None:
    if (optimizer := getattr(network.model, "optimizer", None)) is not None:
        name = type(getattr(optimizer, "inner_optimizer", optimizer)).__name__
        network.warnings.append(
            f"model: it was compiled with the optimizer {name}, but tfdist ignores what `compile` set, and uses its "
            "own Adam. Set algorithm.learning_rate, or use your optimizer in a loop of your own with tfdist.Chief."
        )
