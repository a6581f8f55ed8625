"""Traces a function of experience, such as a loss and its gradient, for workers to run."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tfdist.core.errors import ConfigError, TfdistError
from tfdist.core.experience import Experience, flatten, take_columns, unflatten
from tfdist.core.spaces import ArraySpec
from tfdist.policy.network import Network
from tfdist.policy.program import Function
from tfdist.policy.tracing import trace
from tfdist.policy.user_models import Variable, statistics_from_variables, with_autograph
from tfdist.sampling.unrolls import Unrolls


def experience_specs(
    network: Network, steps: int | None, columns: int | None
) -> tuple[Experience, list[tf.TensorSpec]]:
    """A blank batch, and a spec for each of its arrays. `columns` may vary if None. With no `steps`, an episode."""

    def blank(varying: int) -> Experience:
        unrolls = Unrolls.blank(network.spaces, network.state_size, steps or varying, range(columns or varying), 0)
        batch = unrolls.experience(network.spaces)
        return batch if steps else take_columns(batch, 0)

    # The sizes that may vary are those in which two examples differ.
    template, other = blank(1), blank(2)
    return template, [
        tf.TensorSpec([a if a == b else None for a, b in zip(one.shape, two.shape, strict=True)], one.dtype)
        for one, two in zip(flatten(template), flatten(other), strict=True)
    ]


def trace_function(
    function: Callable[[Experience, tf.Tensor], Sequence[tf.Tensor]],
    network: Network,
    unroll_steps: int | None,
    arguments: int = 0,
    may_write: bool = True,
) -> Function:
    """`function` takes a batch of unrolls, or with no `unroll_steps` one episode, and a vector of arguments.

    With `may_write`, it may change the network's variables, but only a worker's copies and only for that call.
    """
    template, specs = experience_specs(network, unroll_steps, None)
    outputs: list[ArraySpec] = []

    def call(*inputs: tf.Tensor) -> Sequence[tf.Tensor]:
        with statistics_from_variables(network.model):
            results = function(unflatten(template, inputs[:-1]), inputs[-1])
        shapes = ((tuple(result.shape), np.dtype(result.dtype.as_numpy_dtype)) for result in results)
        outputs[:] = [ArraySpec(f"output {i}", *shape) for i, shape in enumerate(shapes)]
        return results

    graph = trace(call, [*specs, tf.TensorSpec([arguments])], network.variables, freeze=False, may_write=may_write)
    return Function(uuid.uuid4().hex, graph, outputs)


def dense_gradients(
    tape: tf.GradientTape, loss: tf.Tensor, variables: Sequence[Variable], scale: tf.Tensor | None = None
) -> list[tf.Tensor]:
    """Of the loss times `scale`. Zeros for a variable that the loss does not depend on."""
    pairs = zip(tape.gradient(loss, variables, output_gradients=scale), variables, strict=True)
    return [
        tf.zeros(variable.shape, variable.dtype) if gradient is None else tf.ensure_shape(gradient, variable.shape)
        for gradient, variable in pairs
    ]


def trace_loss(loss_fn: Callable[[Experience], tf.Tensor], network: Network, unroll_steps: int | None) -> Function:
    """The outputs are the loss, and its gradient for each trainable variable."""

    def loss_and_gradients(experience: Experience, _: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = with_autograph(loss_fn)(experience)
        if not tf.is_tensor(loss) or loss.shape.rank != 0:
            raise ConfigError(f"loss_fn must return one number as a tensor, not {loss!r:.100}; use tf.reduce_mean")
        return [loss, *dense_gradients(tape, loss, network.trainable_variables)]

    try:
        return trace_function(loss_and_gradients, network, unroll_steps, may_write=False)
    except TfdistError:
        raise
    except Exception as error:
        raise ConfigError(
            "loss_fn cannot be traced. Workers run it as a graph on tensors, so use only TensorFlow ops, "
            f"chief.model, chief.distribution and tfdist.returns.\n{type(error).__name__}: {error}"
        ) from error
