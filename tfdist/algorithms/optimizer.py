"""Wraps a Keras optimizer for the built-in algorithms, with gradient clipping and loss scaling for float16."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace

import numpy as np
import tensorflow as tf

from tfdist.algorithms.user_optimizers import align_ftrl, make_optimizer, parts_of, scaled_learning_rates, with_paths
from tfdist.config.algorithms import BuiltInSettings
from tfdist.config.optimizers import is_multi_optimizer
from tfdist.core.errors import ConfigError, Warn
from tfdist.policy.keras_backend import keras
from tfdist.policy.network import Network
from tfdist.policy.sharding import mean_over_learners
from tfdist.policy.tracing import dense_gradients
from tfdist.policy.user_models import Variable, strategy_of

_FIRST_SCALE = 2.0**15
_MIN_SCALE = 2.0**-15
_MAX_SCALE = 2.0**24
_STEPS_TO_DOUBLE = 500


class LossScale:
    """A factor on the loss that keeps small float16 gradients from becoming 0 (Micikevicius et al., 2018).

    Keras's `LossScaleOptimizer` is not used, because it cannot take gradients that workers computed with an older
    scale.
    """

    def __init__(self) -> None:
        self.value = tf.Variable(_FIRST_SCALE, trainable=False, name="loss_scale")
        self._good_steps = tf.Variable(0, dtype=tf.int64, trainable=False, name="good_steps")
        self.variables = [self.value, self._good_steps]

    def adapt(self, overflowed: tf.Tensor | bool, used: tf.Tensor | float) -> None:
        """Updates the loss scale after a gradient step that was computed with the scale `used`.

        If the gradients `overflowed`, the scale falls to half of `used`. After many steps with no overflow, it doubles.
        """
        good_steps = tf.where(overflowed, tf.zeros_like(self._good_steps), self._good_steps + 1)
        grown = tf.where(good_steps == _STEPS_TO_DOUBLE, tf.minimum(2 * self.value, _MAX_SCALE), self.value)
        self.value.assign(tf.where(overflowed, tf.minimum(self.value, used / 2), grown))
        self._good_steps.assign(good_steps % _STEPS_TO_DOUBLE)


def overflowed(norm: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
    """Returns a tensor that is true if the gradients' `norm` is not finite and a lower loss scale could mend that.

    At the lowest scale the fault is in the loss itself. The step is then taken, so that the run reports it.
    """
    return tf.logical_and(~tf.math.is_finite(norm), scale > _MIN_SCALE)


def global_norm(gradients: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.linalg.global_norm([tf.cast(gradient, tf.float32) for gradient in gradients])


class Optimizer:
    """A Keras optimizer for a fixed list of variables, whose gradients are first clipped by their global norm.

    Some Keras optimizers copy the weights when they are built. So the Keras optimizer is built at its first use, after
    a warm start or a checkpoint has been loaded, and `Algorithm.tracked` must list it after its variables.
    """

    def __init__(
        self,
        optimizer: keras.optimizers.Optimizer,
        variables: Sequence[Variable],
        max_norm: float,
        warn: Warn,
        float16: bool = False,
    ) -> None:
        self._optimizer = optimizer
        self._variables = list(variables)
        self._max_norm = max_norm
        self._warn = warn
        self._kind = type(optimizer).__name__
        for variable in self._variables:
            if tf.as_dtype(variable.dtype) == tf.float16:
                raise ConfigError(
                    f"model: the variable {getattr(variable, 'path', variable.name)} is float16, which is too coarse "
                    f"for {self._kind}. Use the mixed_float16 policy, which keeps variables in float32."
                )
        self.loss_scale = LossScale() if float16 else None

    @classmethod
    def of(
        cls,
        settings: BuiltInSettings,
        network: Network,
        epsilon: float,
        variables: Sequence[Variable] | None = None,
        beta_1: float = 0.9,
    ) -> Optimizer:
        """Returns the optimizer that `settings` names, or else Adam with `epsilon` and `beta_1`.

        The optimizer trains `variables`, which by default are all the trainable variables of `network`.
        """
        if settings.optimizer is None:
            optimizer = keras.optimizers.Adam(beta_1=beta_1, epsilon=epsilon)
        else:
            optimizer = make_optimizer(settings.optimizer)
        _refuse_a_strategy(settings, network, optimizer)
        if variables is None:
            variables = network.trainable_variables
            _warn_if_compiled(settings, network)
        return cls(optimizer, variables, settings.max_gradient_norm, network.warn, network.uses_float16)

    def _parts(self) -> list[keras.optimizers.Optimizer]:
        """Returns the built Keras optimizers: the ones inside a `MultiOptimizer`, or else a list of just one."""
        if not self._optimizer.built:
            with tf.init_scope(), self._as_config_error("be built for this model"):
                self._optimizer.build(self._variables)
            self._warn_of_two_clips()
        return parts_of(self._optimizer)

    def _warn_of_two_clips(self) -> None:
        for part in parts_of(self._optimizer):
            for name in ("clipnorm", "global_clipnorm", "clipvalue"):
                if self._max_norm and (limit := getattr(part, name)):
                    self._warn(
                        f"algorithm.optimizer: gradients are clipped twice, first to algorithm.max_gradient_norm="
                        f"{self._max_norm:g} and then by its {name}={limit:g}. To leave clipping to the optimizer, set "
                        "algorithm.max_gradient_norm=0."
                    )

    @contextlib.contextmanager
    def _as_config_error(self, action: str) -> Iterator[None]:
        try:
            with with_paths(self._variables):
                yield
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(
                f"algorithm.optimizer: {self._kind} cannot {action}. It runs inside a graph, so it and its schedule "
                f"must use only TensorFlow or Keras ops.\n{type(error).__name__}: {error}"
            ) from error

    @property
    def iterations(self) -> tf.Tensor:
        return tf.convert_to_tensor(self._optimizer.iterations)

    @property
    def steps(self) -> int:
        """The number of gradient steps taken, without those that were skipped after an overflow."""
        return int(self._optimizer.iterations.numpy())

    @property
    def has_one_plain_rate(self) -> bool:
        """True if the Keras optimizer's learning rate can be set: it is one number, and no schedule."""
        return not is_multi_optimizer(self._optimizer) and isinstance(self._optimizer._learning_rate, keras.Variable)

    def learning_rate(self, now: Mapping[str, float]) -> float:
        """Returns the next step's learning rate, or the largest one if there are several optimizers.

        `now` holds the current values of the scheduled settings. A `learning_rate` there is returned as it is.
        """
        if "learning_rate" in now:
            return now["learning_rate"]
        parts = self._parts()
        with self._as_config_error("give its learning rate"):
            return max(float(tf.convert_to_tensor(part.learning_rate)) for part in parts)

    def _slots(self) -> dict[str, Variable]:
        """Returns the optimizer's state variables by checkpoint key.

        The learning rate is a setting, so it is left out. Older checkpoints hold it under key 1.
        """
        rates = {id(getattr(part, "_learning_rate", None)) for part in [*self._parts(), self._optimizer]}
        iterations, *slots = (variable for variable in self._optimizer.variables if id(variable) not in rates)
        return {"0": iterations, **{str(key): variable for key, variable in enumerate(slots, 2)}}

    def state(self) -> dict[str, np.ndarray]:
        state = {key: np.asarray(variable.numpy()) for key, variable in self._slots().items()}
        kind = self._stored_kind()
        return state if kind == "Adam" else {**state, "kind": np.frombuffer(kind.encode(), np.uint8)}

    def _stored_kind(self) -> str:
        return " + ".join(type(part).__name__ for part in self._parts())

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        kind = state["kind"].tobytes().decode() if "kind" in state else "Adam"
        slots = self._slots()
        stored = {key: state[key] for key in state if key not in ("1", "kind")}
        shapes = {key: tuple(variable.shape) for key, variable in slots.items()}
        own_kind = self._stored_kind()
        if kind == own_kind and shapes == {key: array.shape for key, array in stored.items()}:
            for key, variable in slots.items():
                variable.assign(stored[key])
            return
        other = kind if kind != own_kind else f"{kind} with other options or other trainable variables"
        self._warn(
            f"algorithm.optimizer: the checkpoint holds the state of {other}, so {own_kind} starts afresh, at step 0 "
            "of any schedule of its own. The weights are kept."
        )

    def gradients(self, tape: tf.GradientTape, loss: tf.Tensor, scale: tf.Tensor | None = None) -> list[tf.Tensor]:
        """Returns the gradient of `loss` for each variable. A worker passes the chief's loss scale as `scale`."""
        if not self.loss_scale:
            return mean_over_learners(dense_gradients(tape, loss, self._variables))
        scale = tf.convert_to_tensor(self.loss_scale.value if scale is None else scale)
        scaled = mean_over_learners(dense_gradients(tape, loss, self._variables, scale))
        return [gradient / tf.cast(scale, gradient.dtype) for gradient in scaled]

    def apply(
        self, gradients: Sequence[tf.Tensor], learning_rate: tf.Tensor | None, allowance: tf.Tensor | float = 1.0
    ) -> tf.Tensor:
        """Takes one gradient step, and returns the gradients' norm before clipping, or 0 if float16 overflowed.

        With no `learning_rate`, the Keras optimizer uses its own. `allowance` multiplies the norm at which gradients
        are clipped. A step whose gradients overflowed is skipped.
        """
        norm = global_norm(gradients)
        if not self.loss_scale:
            return self._step(gradients, learning_rate, norm, allowance)
        scale = tf.convert_to_tensor(self.loss_scale.value)
        skips = overflowed(norm, scale)
        self.loss_scale.adapt(skips, scale)
        return tf.cond(skips, lambda: 0.0, lambda: self._step(gradients, learning_rate, norm, allowance))

    def apply_share(self, gradients: Sequence[tf.Tensor], learning_rate: tf.Tensor | None, share: tf.Tensor) -> None:
        """Takes one gradient step with the learning rate multiplied by `share`."""
        if learning_rate is not None:
            self.apply(gradients, share * learning_rate)
            return
        with scaled_learning_rates(self._parts(), share):
            self.apply(gradients, None)

    def rescale_moments(self, factor: float) -> None:
        """Changes Adam's moments to what they would be if each past gradient had been multiplied by `factor`."""
        for part in self._parts():
            if isinstance(part, keras.optimizers.Adam):
                for momentum in part._momentums:
                    momentum.assign(factor * momentum)
                for velocity in [*part._velocities, *getattr(part, "_velocity_hats", ())]:  # amsgrad has the latter
                    velocity.assign(factor**2 * velocity)

    def reported_norm(self, gradients: Sequence[tf.Tensor]) -> tf.Tensor:
        """Returns the gradients' global norm for the log, or 0 after a float16 overflow. No step is taken."""
        norm = global_norm(gradients)
        return tf.where(tf.math.is_finite(norm), norm, 0.0) if self.loss_scale else norm

    def _step(
        self,
        gradients: Sequence[tf.Tensor],
        learning_rate: tf.Tensor | None,
        norm: tf.Tensor,
        allowance: tf.Tensor | float,
    ) -> tf.Tensor:
        if self._max_norm:
            limit = self._max_norm * allowance
            factor = limit / tf.maximum(norm, limit)
            gradients = [gradient * tf.cast(factor, gradient.dtype) for gradient in gradients]
        parts = self._parts()
        with self._as_config_error("take a step"):
            if learning_rate is not None:
                self._optimizer.learning_rate = learning_rate
            for part in parts:
                if isinstance(part, keras.optimizers.Ftrl):
                    align_ftrl(part)
            self._optimizer.apply(gradients, self._variables)
        return norm


def tracked_optimizers(**optimizers: Optimizer) -> dict[str, object]:
    """Returns what a checkpoint must hold for these optimizers, by name, for `Algorithm.tracked`.

    Their float16 loss scales get an entry of their own, so that a run can resume under another precision.
    """
    scales = [variable for one in optimizers.values() if one.loss_scale for variable in one.loss_scale.variables]
    return {**optimizers, "loss_scales": SimpleNamespace(variables=scales)} if scales else dict(optimizers)


def _refuse_a_strategy(settings: BuiltInSettings, network: Network, optimizer: keras.optimizers.Optimizer) -> None:
    optimizer_key = "algorithm" if settings.optimizer is None else "algorithm.optimizer"
    for key, owner in (("model", network.model), (optimizer_key, optimizer)):
        strategy = strategy_of(owner)
        has_plain_variables = key == "model" and isinstance(strategy, tf.distribute.OneDeviceStrategy)
        if strategy and not has_plain_variables:
            raise ConfigError(
                f"{key}: it was made under the scope of a {type(strategy).__name__}, but {settings.name} uses no "
                "strategy. Make it and call tfdist.train outside the scope, with learners=N for several devices, or "
                "write your own loop with tfdist.Chief."
            )


def _warn_if_compiled(settings: BuiltInSettings, network: Network) -> None:
    if settings.optimizer is None and (optimizer := getattr(network.model, "optimizer", None)) is not None:
        name = type(getattr(optimizer, "inner_optimizer", optimizer)).__name__
        network.warn(
            f"model: it was compiled with the optimizer {name}, but tfdist ignores what `compile` set, and uses its "
            f"own Adam. To train with {name}, pass it as algorithm.optimizer."
        )
