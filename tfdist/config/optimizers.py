"""Validates `algorithm.optimizer` and `algorithm.extra_loss`, and copies optimizers, without importing TensorFlow."""

import copy
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import Field

from tfdist.config.values import Section, normal_key

_REFERENCE = re.compile(r"[\w.]+:[\w.]+")
_EXCLUDED_VARIABLES = "_exclude_from_weight_decay"
_EXCLUDED_NAMES = "_exclude_from_weight_decay_pattern"
_FORMS = "a name such as adamw, {name: ..., kwargs: {...}}, module:callable, or in Python a Keras optimizer or factory"


class OptimizerSettings(Section):
    name: str
    """The name of a class in `keras.optimizers`, or `module:callable`."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """The optimizer's arguments. `learning_rate` may be a Keras schedule, as `{name: ..., kwargs: {...}}`."""


def is_optimizer(value: object) -> bool:
    return not isinstance(value, type) and hasattr(value, "apply_gradients")


def is_multi_optimizer(value: object) -> bool:
    return is_optimizer(value) and hasattr(value, "_optimizer_map")


def read_optimizer(value: object) -> object:
    if isinstance(value, Mapping):
        if unknown := [str(key) for key in value if normal_key(key) not in OptimizerSettings.model_fields]:
            raise ValueError(f"it takes only name and kwargs; put {', '.join(unknown)} under kwargs")
        return OptimizerSettings.model_validate(value)
    if isinstance(value, str):
        return value.strip()
    if value is None or isinstance(value, OptimizerSettings) or is_optimizer(value) or callable(value):
        return value
    raise ValueError(f"expected {_FORMS}, but got {value!r:.100}")


def read_extra_loss(value: object) -> object:
    if value is None or callable(value) or (isinstance(value, str) and _REFERENCE.fullmatch(value)):
        return value
    raise ValueError(f"expected module:callable, or in Python a function of (batch, outputs), but got {value!r:.100}")


def has_own_learning_rate(optimizer: object) -> bool:
    """Returns whether an optimizer setting brings its own learning rate, in place of `algorithm.learning_rate`.

    An instance or a factory always does. A Keras optimizer's name does only with `learning_rate` among its kwargs.
    """
    if isinstance(optimizer, Mapping | OptimizerSettings):
        parts = dict(optimizer)
        kwargs = parts.get("kwargs")
        return (isinstance(kwargs, Mapping) and "learning_rate" in kwargs) or has_own_learning_rate(parts.get("name"))
    if isinstance(optimizer, str):
        return ":" in optimizer
    return optimizer is not None


class OptimizerRecipe:
    """Makes fresh copies of a Keras optimizer, with no state. Unpickling a recipe gives such a copy.

    Keras's own serialisation loses the exclusions from weight decay, and fails on a class that is not registered.
    """

    def __init__(self, optimizer: Any) -> None:
        self._kind = type(optimizer)
        names = (_EXCLUDED_VARIABLES, _EXCLUDED_NAMES)
        self._exclusions = {name: getattr(optimizer, name) for name in names if getattr(optimizer, name, None)}
        rate = getattr(optimizer, "_learning_rate", None)
        if is_multi_optimizer(optimizer):
            self._config = {"optimizer_map": _with_recipes(optimizer._optimizer_map)}
        elif callable(rate):  # a schedule, which is shared as it is, because it may have no `get_config`
            stand_in = object.__new__(self._kind)
            vars(stand_in).update(vars(optimizer), _learning_rate=None)
            self._config = {**stand_in.get_config(), "learning_rate": rate}
        else:
            self._config = optimizer.get_config()

    def make(self) -> Any:
        return _make(self._kind, self._config, self._exclusions)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[object, ...]]:
        if _EXCLUDED_VARIABLES in self._exclusions:
            raise TypeError("algorithm.optimizer excludes a var_list from weight decay; use var_names")
        return _make, (self._kind, self._config, self._exclusions)


def _with_recipes(selector: Any) -> Any:
    """Copies a Keras `OptimizerMap`, with an `OptimizerRecipe` for each optimizer. A function is returned as it is."""
    if not hasattr(selector, "default_optimizer"):
        return selector
    recipe_for = functools.cache(OptimizerRecipe)
    copied = copy.copy(selector)
    copied._default_optimizer = recipe_for(selector.default_optimizer)
    copied._optimizer_map = {pattern: recipe_for(part) for pattern, part in selector.items()}
    return copied


def _make(kind: Any, config: dict[str, Any], exclusions: dict[str, object]) -> Any:
    optimizer = kind(**config) if "optimizer_map" in config else kind.from_config(dict(config))
    vars(optimizer).update(exclusions)
    return optimizer
