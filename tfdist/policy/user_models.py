"""Builds a user's model, calls it and reads its outputs, for Keras 3, `tf_keras` and `tf.Module` alike."""

import contextlib
import inspect
import os
import random
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn, TypeAlias

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Space

from tfdist.config.values import import_object
from tfdist.core.errors import ConfigError, one_line
from tfdist.core.experience import Nest
from tfdist.core.spaces import Leaf, Spaces
from tfdist.policy.keras_backend import keras
from tfdist.policy.symbolic import ops_for

Variable: TypeAlias = keras.Variable | tf.Variable
Model: TypeAlias = keras.Layer | tf.Module
"""Any model that a user may give. A `tf_keras` model counts as a `tf.Module`."""


@contextlib.contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seeds the global generators of `random` and NumPy inside the block, and restores their state afterwards.

    Keras draws the seeds of unseeded initializers from `random`.
    """
    with contextlib.ExitStack() as restoring:
        restoring.callback(random.setstate, random.getstate())
        restoring.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        yield


def is_model(value: object) -> bool:
    return not isinstance(value, type) and hasattr(type(value), "trainable_variables")


def make_model(source: Any, spaces: Spaces) -> Model:
    """Returns the model that the `model` setting gives: an instance, a factory, `module:name` or a .keras file.

    A factory may take `observation_space`, `action_space` or both.
    """
    if isinstance(source, str) and source.endswith(".keras"):
        try:
            source = keras.saving.load_model(os.path.expanduser(source), compile=False)
        except Exception as error:
            raise ConfigError(
                f"model: cannot load {one_line(source)}: {error!s:.300}\n"
                "For custom layers, name a module:callable that loads it."
            ) from error
    if isinstance(source, str):
        try:
            source = import_object(source)
        except ImportError as error:
            raise ConfigError(f"model: cannot import {one_line(source)}: {error}") from error
    if is_model(source):
        return source
    offered = {"observation_space": spaces.observation.space, "action_space": spaces.action.space}
    signature = inspect.signature(source)
    arguments = {name: space for name, space in offered.items() if name in signature.parameters}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise ConfigError(
            f"model: a factory takes no arguments, or observation_space and action_space by those names ({error})"
        ) from None
    model = source(**arguments)
    if not is_model(model):
        raise ConfigError(f"model: the factory returned {model!r:.100}; return a Keras model or a tf.Module")
    return model


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a user's function so that AutoGraph converts it when it is traced, which lets it branch on tensors.

    tfdist's own code is traced without AutoGraph, because the conversion takes seconds.
    """
    autograph = tf.__internal__.autograph
    converted = autograph.tf_convert(function, autograph.control_status_ctx())
    return lambda *args, **kwargs: (function if tf.executing_eagerly() else converted)(*args, **kwargs)


class ModelCaller:
    """Calls any kind of model as `(observations, state, training)`, and passes on the arguments that it takes."""

    def __init__(self, model: Model, observation_space: Space) -> None:
        self._may_await_restore = isinstance(model, keras.Layer)
        self._is_keras = hasattr(model, "call")
        self._model = model if self._is_keras else with_autograph(model.__call__)
        parameters = inspect.signature(model.call if self._is_keras else model.__call__).parameters
        self._takes_training = self._is_keras or "training" in parameters
        self._inputs = model.input if getattr(model, "inputs", None) and not hasattr(model, "add") else None
        self._state_position = _state_position(model, observation_space) if self._inputs is not None else None
        self.state_size = 0 if self._state_position is None else model.input[self._state_position].shape[-1]
        if "state" in list(parameters)[1:]:  # the first is the observation, whatever it is called
            self.state_size = getattr(model, "state_size", None)
            if not isinstance(self.state_size, int):
                raise ConfigError("model: it takes `state`, so give it an integer `state_size`: that tensor's width")

    def __call__(self, observations: Nest, state: tf.Tensor | None, training: bool) -> Nest:
        options: dict[str, object] = {"training": training} if self._takes_training else {}
        if self._state_position is not None:
            inputs = _with_state(self._inputs, self._state_position, observations, state)
        else:
            inputs = _as_inputs(self._inputs, observations)
            options |= {"state": state} if self.state_size else {}
        with contextlib.nullcontext() if training else _without_cell_dropout(self._model):
            if self._may_await_restore:
                self._may_await_restore = False
                _build_then_restore(self._model, lambda: self._model(inputs, **options))
            return self._model(inputs, **options)


class ForeignModelLayer(keras.layers.Layer):
    """A Keras 3 layer that calls a `tf_keras` model or a `tf.Module`. Keras can run the layer, but cannot save it."""

    def __init__(self, call_model: ModelCaller) -> None:
        super().__init__(name="own_model", autocast=False)
        self._call_model = call_model
        self.built = True

    def call(self, observations: Nest, state: Nest = None) -> Nest:
        return self._call_model(observations, state, False)

    def get_config(self) -> NoReturn:
        raise ConfigError("a .keras file cannot hold a tf_keras model or a tf.Module; use tfdist.export instead")


def _state_position(model: Model, observation_space: Space) -> int | str | None:
    """Returns the index or key of a functional model's `state` input, or None if the model is not recurrent."""
    inputs = model.input
    returns_state = isinstance(model.output, dict) and "state" in model.output
    if not (returns_state and isinstance(inputs, dict | list | tuple) and len(inputs) > 1):
        return None
    if isinstance(inputs, dict):
        is_observed = isinstance(observation_space, Dict) and "state" in observation_space.spaces
        return "state" if "state" in inputs and not is_observed else None
    return next((index for index, given in enumerate(inputs) if getattr(given, "name", "") == "state"), None)


def _as_inputs(inputs: Nest, observations: Nest) -> Nest:
    """Arranges observations as a functional model's `inputs` are. The model may leave out parts of a Dict."""
    if isinstance(inputs, dict) and isinstance(observations, dict):
        return {key: observations[key] for key in inputs if key in observations}
    if isinstance(inputs, list) and isinstance(observations, tuple):
        return list(observations)
    return observations


def _with_state(inputs: Nest, position: int | str, observations: Nest, state: tf.Tensor | None) -> Nest:
    """Returns the observations and the recurrent state, nested in the same way as a functional model's `inputs`."""
    if isinstance(position, str):
        others = {key: given for key, given in inputs.items() if key != position}
        if isinstance(observations, dict) and others.keys() <= observations.keys():
            return {**_as_inputs(others, observations), position: state}
        return {**{key: _as_inputs(given, observations) for key, given in others.items()}, position: state}
    arranged = [_as_inputs(inputs[1 - position], observations)] if len(inputs) == 2 else list(observations)
    arranged.insert(position, state)
    return arranged


def _build_then_restore(model: Model, call: Callable[[], object]) -> None:
    """If a `tf.train.Checkpoint` has values for a model's unbuilt layers, builds those with `call` and restores them.

    TensorFlow restores each variable as it is made, which fails while Keras 3 builds a subclassed model. Keras hides
    that error and builds again, so one variable is not restored, and `model.save` writes a file that loads no weights.
    """
    layers = layers_of(model)
    held = [(layer, dict(values)) for layer in layers if (values := getattr(layer, "_deferred_dependencies", None))]
    if not held:
        return
    for layer, _ in held:
        layer._deferred_dependencies.clear()
    call()
    for layer, values in held:
        layer._deferred_dependencies.update(values)
        for name in values:
            if (part := layer._lookup_dependency(name)) is not None:
                layer._handle_deferred_dependencies(name, part)
    for layer in layers_of(model):
        if hasattr(layer, "adapt_mean"):  # a `Normalization` layer computes with copies of its variables
            layer.finalize_state()


@contextlib.contextmanager
def _without_cell_dropout(model: object) -> Iterator[None]:
    """Sets the dropout rates of a model's RNN cells to 0 inside the block.

    Keras 3's cells draw dropout masks even outside training. A draw writes a seed variable, which a worker cannot do.
    """
    cells = [layer for layer in layers_of(model) if hasattr(layer, "get_recurrent_dropout_mask")]
    with contextlib.ExitStack() as restoring:
        for cell in cells:
            restoring.callback(setattr, cell, "dropout", cell.dropout)
            restoring.callback(setattr, cell, "recurrent_dropout", cell.recurrent_dropout)
            cell.dropout = cell.recurrent_dropout = 0.0
        yield


def refuse_bfloat16_variables(variables: Sequence[Variable]) -> None:
    """Raises ConfigError if a variable is bfloat16, because a snapshot holds only NumPy's own dtypes."""
    for variable in variables:
        if tf.as_dtype(variable.dtype) == tf.bfloat16:
            raise ConfigError(
                f"model: the variable {getattr(variable, 'path', variable.name)} is bfloat16, which a snapshot cannot "
                "hold. Use the mixed_bfloat16 policy, which keeps variables in float32."
            )


def layers_of(model: Model) -> list[Model]:
    """Returns the model and all the layers inside it, at any depth."""
    if hasattr(model, "_flatten_layers"):
        return list(model._flatten_layers())
    return [model, *getattr(model, "submodules", ())]


def total_loss(model: Model) -> tf.Tensor | None:
    """Returns the sum of `model.losses`, which holds regularisers and `add_loss` terms, or None if it is empty."""
    losses = [tf.cast(tf.reduce_sum(loss), tf.float32) for loss in getattr(model, "losses", [])]
    return tf.add_n(losses) if losses else None


def set_total_loss(model: Model, total: tf.Tensor) -> None:
    """Replaces `model.losses` with terms that sum to `total`.

    After calls inside a graph loop, `model.losses` holds tensors that cannot be read outside that loop.
    """
    if not hasattr(model, "_clear_losses"):
        return
    model._clear_losses()
    if not isinstance(model, keras.Layer):
        # With no loss from a call, a tf_keras layer reports the symbolic one from when its model was put together.
        for layer in layers_of(model):
            if layer._losses:
                layer._eager_losses.append(tf.zeros([]))
    of_weights = total_loss(model)
    of_calls = total if of_weights is None else total - of_weights
    if isinstance(model, keras.Layer):
        keras.Layer.add_loss(model, tf.cast(of_calls, keras.config.floatx()))  # a functional model's own raises
    else:
        model._eager_losses.append(of_calls)  # tf_keras's add_loss would keep it for every later call


@contextlib.contextmanager
def statistics_from_variables(model: Model) -> Iterator[None]:
    """Makes a model's `Normalization` layers read their variables in any graph that is traced inside the block.

    Otherwise such a layer computes with cached copies, which a worker's snapshot would not update.
    """
    layers = [layer for layer in layers_of(model) if hasattr(layer, "adapt_mean")]
    with contextlib.ExitStack() as restoring:
        for layer in layers:
            restoring.callback(setattr, layer, "mean", layer.mean)
            restoring.callback(setattr, layer, "variance", layer.variance)
            layer.finalize_state()
        yield


def tracing_error(model: Model, error: Exception) -> ConfigError:
    """Returns the ConfigError for a model that raised while it was traced. The message names the failing layer."""
    text = re.sub(r"\x1b\[\d+m", "", str(error))
    owners: list[Any] = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    layers = [f"{one.name!r} ({type(one).__name__})" for one in owners if is_model(one) and hasattr(one, "name")]
    named = re.findall(r"Exception encountered when calling (?:layer )?(.+?)(?:\.call\(\))?\.\n", text)
    where = named[-1] if named else layers[-1] if layers else type(model).__name__
    return ConfigError(
        f"model: layer {where} cannot be traced on a batch of observations. Workers run the model as a graph, so "
        f"it must fit the observation space and use only TensorFlow or Keras ops.\n{type(error).__name__}: {text}"
    )


def strategy_of(owner: object) -> tf.distribute.Strategy | None:
    """Returns the `tf.distribute` strategy in whose scope a model or an optimizer was made, or None."""
    variables = getattr(owner, "variables", ())
    variables = variables() if callable(variables) else variables
    # A Keras 3 variable wraps a TensorFlow one. A Keras model that is not yet built has none, but knows its strategy.
    found = [getattr(getattr(variable, "_value", variable), "_distribute_strategy", None) for variable in variables]
    return next(filter(None, found or [getattr(owner, "_distribute_strategy", None)]), None)


def scope_of(owner: object) -> contextlib.AbstractContextManager[object]:
    """Returns a context in which new variables go on the same devices as those of the given model or optimizer."""
    strategy = strategy_of(owner)
    return contextlib.nullcontext() if strategy is None or tf.distribute.has_strategy() else strategy.scope()


def find_output(outputs: Nest, leaf: Leaf, key: str, *, may_be_unnamed: bool = False) -> tf.Tensor | None:
    """Returns the model's output named `key` for the action's part `leaf`, or None if there is no such output.

    With `path` as that part's keys in the action space, the output may be at `outputs[key][path]` or
    `outputs[path][key]`. If `may_be_unnamed` is true, it may also be at `outputs[path]`.
    """
    if is_actor_and_critic(outputs, leaf):
        outputs = {"logits": outputs[0]}
    for path in ((key, *leaf.path), (*leaf.path, key), *([leaf.path] if may_be_unnamed else [])):
        found: Nest = outputs
        for step in path:
            if isinstance(found, Mapping):
                found = found.get(step)
            else:
                found = found[int(step)] if isinstance(found, list | tuple) and step in range(len(found)) else None
        if tf.is_tensor(found) or isinstance(found, keras.KerasTensor):
            return found
        if isinstance(found, list | tuple) and len(leaf.choices) > 1:  # a head for each choice
            widths = [tuple(getattr(head, "shape", ())[1:]) for head in found]
            if widths == [(count,) for count in leaf.choices]:
                return ops_for(found).concat(list(found), -1)
    return None


def find_value(outputs: Nest, leaves: Sequence[Leaf]) -> tf.Tensor | None:
    """Returns the model's value output, or None if it has none. `leaves` are the parts of the action."""
    if is_actor_and_critic(outputs, leaves[0]):
        return outputs[1]
    return outputs.get("value") if isinstance(outputs, dict) else None


def is_actor_and_critic(outputs: Nest, leaf: Leaf) -> bool:
    """Returns True if a model's outputs are the pair `(logits, value)`. `leaf` is any part of the action.

    A pair means something else for a nested action, which has an output for each part, and for a Box, where the
    second may be a spread.
    """
    if leaf.path or isinstance(leaf.space, Box) or not isinstance(outputs, list | tuple):
        return False
    widths = [tf.TensorShape(getattr(output, "shape", None))[1:].num_elements() for output in outputs]
    return widths == [sum(leaf.choices) or leaf.size, 1]


def name_outputs(
    outputs: Nest, leaves: Sequence[Leaf], parameters: Sequence[Mapping[str, tf.Tensor]], rows: tf.Tensor
) -> dict[str, Nest]:
    """Returns the model's extra outputs and its action distribution's parameters in one dict, for an extra loss.

    The parameters are nested as the action space is. Floats become float32, and a scalar is repeated to the length of
    `rows`, which is any tensor with one row for each observation.
    """

    def per_row(name: str, output: object) -> tf.Tensor:
        tensor = tf.convert_to_tensor(output)
        tensor = tf.cast(tensor, tf.float32) if tensor.dtype.is_floating else tensor
        if tensor.shape.rank == 0:
            return tf.fill(tf.shape(rows)[:1], tensor)
        if not tensor.shape[:1].is_compatible_with(rows.shape[:1]):
            raise ConfigError(
                f"model: algorithm.extra_loss needs a row of each output for each observation, but {name!r} has "
                f"shape {tensor.shape} for {rows.shape[0]} observations. Give it a batch axis, or leave it out."
            )
        return tensor

    extra = [key for key in unread_outputs(outputs, leaves) if outputs[key] is not None]
    named = {key: tf.nest.map_structure(partial(per_row, key), outputs[key]) for key in extra}
    for leaf, of_leaf in zip(leaves, parameters, strict=True):
        for key, tensor in of_leaf.items():
            *parents, last = (key, *leaf.path)
            place: Nest = named
            for parent in parents:
                place = place.setdefault(parent, {})
            place[last] = tensor
    return named


def unread_outputs(outputs: Nest, leaves: Sequence[Leaf]) -> list[str]:
    """Returns the keys of the model's outputs that tfdist has no use for."""
    read = {"logits", "mean", "log_std", "q_values", "value", "state", *(leaf.path[0] for leaf in leaves if leaf.path)}
    return [key for key in outputs if key not in read] if isinstance(outputs, Mapping) else []


def main_key(leaf: Leaf, q_values: bool) -> str:
    """Returns the name of the output that a model must give for an action's part: `q_values`, `mean` or `logits`."""
    return "q_values" if q_values else "mean" if isinstance(leaf.space, Box) else "logits"
