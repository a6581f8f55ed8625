"""Keeps AutoGraph out of tfdist's code when a user's `tf.function` calls it."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def without_autograph(function: F) -> F:
    """Marks a function so that AutoGraph calls it as it is. Converting it and all that it calls would take seconds.

    The mark is that of `tf.autograph.experimental.do_not_convert`, which cannot be used without importing TensorFlow.
    """
    vars(function)["autograph_info__"] = None
    return function
