"""Finds the `tf.distribute` strategy that a model or an optimizer was made under."""

from __future__ import annotations

import contextlib

import tensorflow as tf

from tfdist.core.errors import ConfigError


def strategy_of(owner: object) -> tf.distribute.Strategy | None:
    """None for one that was made outside any strategy's scope."""
    variables = getattr(owner, "variables", ())
    variables = variables() if callable(variables) else variables
    # A Keras 3 variable wraps a TensorFlow one. A Keras model that is not yet built has none, but knows its strategy.
    found = [getattr(getattr(variable, "_value", variable), "_distribute_strategy", None) for variable in variables]
    return next(filter(None, found or [getattr(owner, "_distribute_strategy", None)]), None)


def scope_of(owner: object) -> contextlib.AbstractContextManager[object]:
    """Variables that are made in here go on the same devices as those of `owner`."""
    strategy = strategy_of(owner)
    return contextlib.nullcontext() if strategy is None or tf.distribute.has_strategy() else strategy.scope()


def refuse_tracing_in_scope() -> None:
    """In a strategy's scope, a mirrored variable does not stand for any one of its copies."""
    strategy = tf.distribute.get_strategy()
    if tf.distribute.has_strategy() and not isinstance(strategy, tf.distribute.OneDeviceStrategy):
        raise ConfigError(
            f"tfdist cannot trace the workers' graph inside the scope of a {type(strategy).__name__}. Make the model "
            "and the optimizer in that scope, but make and use the Chief outside it."
        )
