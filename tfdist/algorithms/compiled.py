"""Compiles a function, such as an algorithm's whole update, into a TensorFlow graph."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable

import numpy as np
import tensorflow as tf

from tfdist.core.errors import ConfigError
from tfdist.core.experience import Experience, Nest, as_dict
from tfdist.core.quiet import silenced
from tfdist.policy.inspection import has_convolutions
from tfdist.policy.keras_backend import without_cudnn_rnn
from tfdist.policy.quick_calls import as_tensors, call_quickly, signature_of

# The last is what XLA raises on a GPU whose CUDA lacks libdevice.
_COMPILER_ERRORS = (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError, tf.errors.InternalError)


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
        tensors = flat_tensors(arguments)
        signature = signature_of(tensors)
        if signature not in self._concrete and (outputs := self._compile(arguments, tensors)):
            return outputs[0]
        return call_quickly(self._concrete[signature], tensors)

    def warm_up(self, *arguments: Nest) -> None:
        """Compiles the function for arguments of these shapes, and leaves every variable as it was."""
        self._compile(arguments, flat_tensors(arguments), undo=True)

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
            except _COMPILER_ERRORS as error:
                if self._xla:  # compiling failed, so no variable has changed
                    raise ConfigError(f"xla: XLA cannot compile this model; unset xla.\n{error.message}") from None
                return []
        for variable, value in before:
            variable.assign(value)
        self._concrete[signature_of(tensors)] = concrete
        return [outputs]

    def time(self, *arguments: Nest) -> float:
        """Returns the seconds that a call takes once the function is compiled, and leaves every variable as it was."""
        self.warm_up(*arguments)
        variables = self._concrete[signature_of(flat_tensors(arguments))].variables
        before = [variable.numpy() for variable in variables]
        began = time.monotonic()
        try:
            for output in tf.nest.flatten(self(*arguments)):
                output.numpy()  # a GPU has not finished until then
            return time.monotonic() - began
        finally:
            for variable, value in zip(variables, before, strict=True):
                variable.assign(value)

    def _trace(self, arguments: tuple[Nest, ...], tensors: list[tf.Tensor]) -> tf.types.experimental.ConcreteFunction:
        call = tf.function(taking_flat_tensors(self._function, arguments), autograph=False)
        with without_cudnn_rnn():
            return call.get_concrete_function(*tensors)


def taking_flat_tensors(function: Callable[..., Nest], arguments: tuple[Nest, ...]) -> Callable[..., Nest]:
    """Returns `function` as a function of the `flat_tensors` of arguments that are nested as `arguments` are."""
    nest = _as_nest(arguments)

    def call(*inputs: tf.Tensor) -> Nest:
        remaining = iter(inputs)
        rebuilt = tf.nest.map_structure(lambda value: None if value is None else next(remaining), nest)
        pairs = zip(rebuilt, arguments, strict=True)
        return function(*(Experience(**new) if isinstance(old, Experience) else new for new, old in pairs))

    return call


def _as_nest(arguments: tuple[Nest, ...]) -> list[Nest]:
    return [as_dict(argument) if isinstance(argument, Experience) else argument for argument in arguments]


def flat_tensors(arguments: tuple[Nest, ...]) -> list[tf.Tensor]:
    """Returns the arrays and numbers in a function's arguments as one list of tensors."""
    values = (value for value in tf.nest.flatten(_as_nest(arguments)) if value is not None)
    return as_tensors(np.float32(value) if isinstance(value, float) else value for value in values)
