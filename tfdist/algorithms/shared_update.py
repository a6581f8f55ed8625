"""Runs an algorithm's update on several learners. The variables stay on the chief, so an update can be repeated."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable
from typing import NamedTuple

import tensorflow as tf

from tfdist.algorithms.compiled import Compiled, flat_tensors, taking_flat_tensors
from tfdist.core.errors import ConfigError, Warn
from tfdist.core.experience import Nest
from tfdist.policy.keras_backend import as_without_gpu
from tfdist.policy.quick_calls import as_tensors, signature_of
from tfdist.policy.sharding import Learners, LearnersGone, tracing_for


class _Traced(NamedTuple):
    """An update as a function from `rank, *variables' values, *arguments` to `*variables' values, *outputs`."""

    function: tf.types.experimental.ConcreteFunction
    variables: list[tf.Variable]
    output_structure: Nest


class SharedUpdate:
    """A function like `Compiled`, whose networks each learner runs on a share of the rows."""

    def __init__(self, function: Callable[..., Nest], alone: Compiled, learners: Learners, warn: Warn) -> None:
        """Prepares to share `function` among `learners`. `alone` is the same function, compiled for the chief."""
        self._function = function
        self._learners = learners
        self._warn = warn
        self._alone = alone
        self._traced: dict[Hashable, _Traced] = {}
        self._set_up: set[Hashable] = set()  # each function that has run, with the learners' restarts until then
        self._has_compared = False

    def warm_up(self, *arguments: Nest) -> None:
        """Traces the function for arguments of these shapes."""
        self._trace(arguments, flat_tensors(arguments))

    def __call__(self, *arguments: Nest) -> Nest:
        tensors = flat_tensors(arguments)
        function, variables, output_structure = self._trace(arguments, tensors)
        began = time.monotonic()
        try:
            results = self._learners.run(function, [tensor.numpy() for tensor in (*variables, *tensors)])
        except LearnersGone:
            return self._alone(*arguments)
        for variable, value in zip(variables, results, strict=False):
            variable.assign(value)
        call = (function, self._learners.restarts)
        if call in self._set_up and not self._has_compared:  # the time of a first call is mostly that of setting up
            self._has_compared = True
            self._compare_with_one_learner(arguments, time.monotonic() - began)
        self._set_up.add(call)
        return tf.nest.pack_sequence_as(output_structure, as_tensors(results[len(variables) :]))

    def _trace(self, arguments: tuple[Nest, ...], tensors: list[tf.Tensor]) -> _Traced:
        signature = signature_of(tensors)
        if signature not in self._traced:
            self._traced[signature] = self._trace_anew(taking_flat_tensors(self._function, arguments), tensors)
        return self._traced[signature]

    def _trace_anew(self, call: Callable[..., Nest], tensors: list[tf.Tensor]) -> _Traced:
        @tf.function(autograph=False)
        def update(rank: tf.Tensor, *inputs: tf.Tensor) -> Nest:
            with tracing_for(self._learners.count, rank):
                return call(*inputs)

        rank = tf.TensorSpec([], tf.int32)
        with as_without_gpu():  # the learners may have other devices than the chief
            graph = update.get_concrete_function(rank, *tensors)
        variables = list(graph.variables)
        if sum(tensor.dtype == tf.resource for tensor in graph.captured_inputs) > len(variables):
            raise ConfigError("learners: the model holds a lookup table or a like resource, which only one learner can")

        @tf.function(autograph=False, experimental_attributes={"_noinline": True})  # so each learner's loops match
        def stateless(rank: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
            for variable, value in zip(variables, inputs, strict=False):
                variable.assign(value)
            outputs = graph(rank, *inputs[len(variables) :])
            return [*(variable.read_value() for variable in variables), *tf.nest.flatten(outputs)]

        values = [tf.TensorSpec(variable.shape, variable.dtype) for variable in variables]
        return _Traced(stateless.get_concrete_function(rank, *values, *tensors), variables, graph.structured_outputs)

    def _compare_with_one_learner(self, arguments: tuple[Nest, ...], shared_seconds: float) -> None:
        try:
            alone_seconds = self._alone.time(*arguments)
        except tf.errors.ResourceExhaustedError:  # so the learners are needed
            return
        if alone_seconds < shared_seconds:
            self._warn(
                f"learners: {self._learners.count} learners took {1000 * shared_seconds:,.0f} ms for gradient steps "
                f"that the chief alone takes in {1000 * alone_seconds:,.0f} ms. More learners pay only for a large "
                "network, with a GPU or a machine each; unset `learners` and cluster.learner."
            )
