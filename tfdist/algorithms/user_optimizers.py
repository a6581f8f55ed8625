"""Makes the Keras optimizer that `algorithm.optimizer` describes, and refuses one that cannot work."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType

import tensorflow as tf

from tfdist.config.optimizers import OptimizerRecipe, OptimizerSettings, is_multi_optimizer, is_optimizer
from tfdist.config.values import describe, import_object, suggestion
from tfdist.core.errors import ConfigError
from tfdist.policy.keras_backend import keras
from tfdist.policy.user_models import Variable

_KEY = "algorithm.optimizer"

_taken: weakref.WeakSet[keras.optimizers.Optimizer] = weakref.WeakSet()
"""The user's optimizer instances that are already in use, and so must be copied for any further use."""


def make_optimizer(source: object) -> keras.optimizers.Optimizer:
    """Returns an unbuilt Keras optimizer for a value of `algorithm.optimizer`, or raises ConfigError.

    If the value is an optimizer instance, the first call returns that instance, and later calls return copies.
    """
    try:
        return _take(_resolve(source))
    except ConfigError:
        raise
    except Exception as error:
        name = describe(source.name if isinstance(source, OptimizerSettings) else source)
        raise ConfigError(
            f"{_KEY}: cannot make {name}: {type(error).__name__}: {error!s:.500}\n"
            "Check the name and its kwargs. A factory is called with those kwargs, or with no arguments."
        ) from error


def _take(optimizer: keras.optimizers.Optimizer) -> keras.optimizers.Optimizer:
    _refuse_unusable(optimizer)
    if is_multi_optimizer(optimizer):
        take_part = functools.cache(_take)
        return keras.optimizers.MultiOptimizer(lambda variable: take_part(optimizer._optimizer_map(variable)))
    if optimizer.built or optimizer in _taken:
        return OptimizerRecipe(optimizer).make()
    _taken.add(optimizer)
    return optimizer


def parts_of(optimizer: keras.optimizers.Optimizer) -> list[keras.optimizers.Optimizer]:
    """Returns the optimizers inside a built `MultiOptimizer`, or else a list of the optimizer itself."""
    return list(optimizer.optimizers) if is_multi_optimizer(optimizer) else [optimizer]


@contextlib.contextmanager
def with_paths(variables: Sequence[Variable]) -> Iterator[None]:
    """Gives each plain `tf.Variable` a `path` attribute during a `with` block, as some Keras optimizers need one."""
    plain = [variable for variable in variables if not hasattr(variable, "path")]
    try:
        for variable in plain:
            variable.path = variable.name.removesuffix(":0")
        yield
    finally:
        for variable in plain:
            vars(variable).pop("path", None)


@contextlib.contextmanager
def scaled_learning_rates(optimizers: Sequence[keras.optimizers.Optimizer], share: tf.Tensor) -> Iterator[None]:
    """Multiplies each optimizer's learning rate by `share`, for the gradient steps traced inside the `with` block."""
    own_rates = [optimizer._learning_rate for optimizer in optimizers]
    try:
        for optimizer in optimizers:
            rate = share * tf.cast(tf.convert_to_tensor(optimizer.learning_rate), tf.float32)
            vars(optimizer)["_learning_rate"] = functools.partial(tf.identity, rate)
        yield
    finally:
        for optimizer, own_rate in zip(optimizers, own_rates, strict=True):
            vars(optimizer)["_learning_rate"] = own_rate


def align_ftrl(optimizer: keras.optimizers.Ftrl) -> None:
    """Sets an Ftrl optimizer's accumulated sums to match the present weights and learning rate, before each step.

    Ftrl computes each weight anew from those sums. So its first step would erase the weights, and a falling rate would
    shrink them to 0. At a constant rate, this changes nothing after the first step.
    """
    for variable, total, squares in zip(
        optimizer._trainable_variables, optimizer._linears, optimizer._accumulators, strict=True
    ):
        weights = tf.convert_to_tensor(variable)
        rate = tf.cast(tf.convert_to_tensor(optimizer.learning_rate), weights.dtype)
        curvature = (tf.convert_to_tensor(squares) ** -optimizer.learning_rate_power + optimizer.beta) / rate
        curvature += 2 * optimizer.l2_regularization_strength
        aligned = -weights * curvature - tf.sign(weights) * optimizer.l1_regularization_strength
        total.assign(tf.where(weights == 0, tf.convert_to_tensor(total), aligned))


def _resolve(source: object) -> keras.optimizers.Optimizer:
    kwargs = {}
    if isinstance(source, OptimizerSettings):
        kwargs = dict(source.kwargs)
        source = source.name
    if isinstance(source, str):
        source = _find(source, keras.optimizers, keras.optimizers.Optimizer)
    if "learning_rate" in kwargs:
        kwargs["learning_rate"] = _learning_rate(kwargs["learning_rate"])
    if isinstance(source, keras.optimizers.schedules.LearningRateSchedule):
        raise ConfigError(f"{_KEY}: this is a schedule; pass it to an optimizer, as in keras.optimizers.Adam(schedule)")
    if is_optimizer(source) and kwargs:
        raise ConfigError(f"{_KEY}: its name is that of an instance, which takes no kwargs; remove them")
    return source(**kwargs) if callable(source) and not is_optimizer(source) else source


def _learning_rate(value: object) -> object:
    if not isinstance(value, Mapping):
        return float(value) if isinstance(value, int | str) else value
    if not isinstance(value.get("name"), str) or set(value) - {"name", "kwargs"}:
        raise ConfigError(
            f"{_KEY}: its learning_rate is a number, or a Keras schedule such as {{name: CosineDecay, kwargs: "
            f"{{initial_learning_rate: 0.001, decay_steps: 10000}}}}, but got {value!r:.200}"
        )
    schedules = keras.optimizers.schedules
    return _find(value["name"], schedules, schedules.LearningRateSchedule)(**value.get("kwargs", {}))


def _find(name: str, module: ModuleType, base: type) -> Callable[..., object]:
    """Returns the object for `name`, which is `module:callable` or the name of a subclass of `base` in `module`.

    Letter case and underscores in a class name are ignored.
    """
    if ":" in name:
        return import_object(name)
    classes = {key.lower(): kind for key, kind in vars(module).items() if isinstance(kind, type)}
    known = {key: kind for key, kind in classes.items() if issubclass(kind, base) and kind is not base}
    key = name.lower().replace("_", "")
    if key not in known:
        raise ConfigError(f"{_KEY}: {module.__name__} has no {name!r}; {suggestion(key, sorted(known))}")
    return known[key]


def _refuse_unusable(optimizer: keras.optimizers.Optimizer) -> None:
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise ConfigError(
            f"{_KEY}: expected a Keras 3 optimizer, but got {optimizer!r:.100}. Use one from keras.optimizers, "
            "which also trains tf_keras models and tf.Modules."
        )
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer) or optimizer.loss_scale_factor:
        raise ConfigError(
            f"{_KEY}: tfdist scales the loss itself under mixed_float16. Pass the inner_optimizer of a "
            "LossScaleOptimizer, and leave loss_scale_factor unset."
        )
    if optimizer.use_ema and not optimizer.ema_overwrite_frequency:
        raise ConfigError(
            f"{_KEY}: with use_ema alone, the averaged weights would never reach the policy. "
            "Set ema_overwrite_frequency too, or unset use_ema."
        )
