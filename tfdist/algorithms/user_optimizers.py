"""Makes the Keras optimizer that `algorithm.optimizer` describes, and refuses one that cannot work."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import ModuleType

from tfdist.config.names import describe, import_object
from tfdist.config.optimizers import OptimizerRecipe, OptimizerSettings, is_optimizer
from tfdist.config.values import suggestion
from tfdist.errors import ConfigError
from tfdist.policy.keras_backend import keras

_KEY = "algorithm.optimizer"


def make_optimizer(source: object) -> keras.optimizers.Optimizer:
    """An optimizer that is not built. An instance is used itself once, and after that it is copied."""
    try:
        optimizer = _resolve(source)
        _refuse_unusable(optimizer)
        return OptimizerRecipe(optimizer).make() if optimizer.built else optimizer
    except ConfigError:
        raise
    except Exception as error:
        name = describe(source.name if isinstance(source, OptimizerSettings) else source)
        raise ConfigError(
            f"{_KEY}: cannot make {name}: {type(error).__name__}: {error!s:.500}\n"
            "Check the name and its kwargs. A factory is called with those kwargs, or with no arguments."
        ) from error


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
    """`module:callable`, or a subclass of `base` in a Keras module, whatever the letter case and underscores."""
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
