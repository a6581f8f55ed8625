"""Compiles a function, such as an algorithm's whole update, into a TensorFlow graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np
import tensorflow as tf

from tfdist.core.errors import ConfigError
from tfdist.core.experience import Experience, Nest, as_dict
from tfdist.core.quiet import silenced
from tfdist.policy.inspection import has_convolutions
from tfdist.policy.quick_calls import as_tensors, call_quickly, signature_of


def on_cpu() -> bool:
    """Returns True if TensorFlow sees no GPU."""
    return not tf.config.list_logical_devices("GPU")


class Compiled:
    """A function that is traced into a graph once for each set of argument shapes.

    Arguments may be arrays, numbers, nests of them, or `Experience`. `xla` turns XLA on or off. With None, XLA is used
    unless the graph has convolutions on a CPU, which XLA makes many times slower.
    """

    def __init__(self, function: Callable[..., Nest], xla: bool | None) -> None:
        self._function = function
        self._xla = xla
        self._concrete: dict[Hashable, tf.types.experimental.ConcreteFunction] = {}

    def __call__(self, *arguments: Nest) -> Nest:
        tensors = _tensors(arguments)
        signature = signature_of(tensors)
        if signature not in self._concrete and (outputs := self._compile(arguments, tensors)):
            return outputs[0]
        return call_quickly(self._concrete[signature], tensors)

    def warm_up(self, *arguments: Nest) -> None:
        """Compiles the function for arguments of these shapes, and leaves every variable as it was."""
        self._compile(arguments, _tensors(arguments), undo=True)

    def _compile(self, arguments: tuple[Nest, ...], tensors: list[tf.Tensor], undo: bool = False) -> list[Nest]:
        """Compiles the function for `arguments`, which `tensors` holds as a flat list.

        XLA compiles a function only by running it. The result is then `[outputs]`, and without XLA it is `[]`. With
        `undo`, any variable that the run changed is restored.
        """
        self._concrete[signature_of(tensors)] = graph = self._trace(arguments, tensors)
        if self._xla is False or (self._xla is None and on_cpu() and has_convolutions(graph.graph.as_graph_def())):
            return []
        jitted = tf.function(lambda *tensors: graph(*tensors), autograph=False, jit_compile=True)
        before = [(variable, variable.numpy()) for variable in graph.variables if undo]
        with silenced():
            try:
                concrete = jitted.get_concrete_function(*tensors)
                outputs = concrete(*tensors)
            except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
                if self._xla:  # compiling failed, so no variable has changed
                    raise ConfigError(f"xla: XLA cannot compile this model; unset xla.\n{error.message}") from None
                return []
        for variable, value in before:
            variable.assign(value)
        self._concrete[signature_of(tensors)] = concrete
        return [outputs]

    def _trace(self, arguments: tuple[Nest, ...], tensors: list[tf.Tensor]) -> tf.types.experimental.ConcreteFunction:
        nest = _as_nest(arguments)

        def call(*inputs: tf.Tensor) -> Nest:
            remaining = iter(inputs)
            rebuilt = tf.nest.map_structure(lambda value: None if value is None else next(remaining), nest)
            pairs = zip(rebuilt, arguments, strict=True)
            return self._function(*(Experience(**new) if isinstance(old, Experience) else new for new, old in pairs))

        return tf.function(call, autograph=False).get_concrete_function(*tensors)


def _as_nest(arguments: tuple[Nest, ...]) -> list[Nest]:
    return [as_dict(argument) if isinstance(argument, Experience) else argument for argument in arguments]


def _tensors(arguments: tuple[Nest, ...]) -> list[tf.Tensor]:
    values = (value for value in tf.nest.flatten(_as_nest(arguments)) if value is not None)
    return as_tensors(np.float32(value) if isinstance(value, float) else value for value in values)
