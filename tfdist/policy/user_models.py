"""Builds and calls a model of the user's, whichever kind it is."""

from __future__ import annotations

import contextlib
import inspect
import os
import random
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Dict, Space

from tfdist.config.names import import_object
from tfdist.core.errors import ConfigError
from tfdist.core.experience import Nest
from tfdist.core.spaces import Spaces
from tfdist.policy.keras_backend import keras

Variable: TypeAlias = keras.Variable | tf.Variable
Model: TypeAlias = keras.Layer | tf.Module
"""A `tf_keras` model is a `tf.Module`."""


@contextlib.contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Keras seeds unseeded initializers from `random`. This makes them follow `seed`, and leaves no trace."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def is_model(value: object) -> bool:
    return not isinstance(value, type) and hasattr(type(value), "trainable_variables")


def make_model(source: Any, spaces: Spaces) -> Model:
    """A model as it is, or what a factory returns. A factory may take either space, or both, by name."""
    if isinstance(source, str) and source.endswith(".keras"):
        try:
            source = keras.saving.load_model(os.path.expanduser(source), compile=False)
        except Exception as error:
            raise ConfigError(
                f"model: cannot load {source}: {error!s:.300}\nFor custom layers, name a module:callable that loads it."
            ) from error
    if isinstance(source, str):
        try:
            source = import_object(source)
        except ImportError as error:
            raise ConfigError(f"model: cannot import {source}: {error}") from error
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
    """Lets the user's code branch on tensors. tfdist's own is traced without AutoGraph, which takes seconds."""
    autograph = tf.__internal__.autograph
    converted = autograph.tf_convert(function, autograph.control_status_ctx())
    return lambda *args, **kwargs: (function if tf.executing_eagerly() else converted)(*args, **kwargs)


class ModelCaller:
    """Calls a Keras 3 model, a `tf_keras` model or a `tf.Module` in the way that it expects."""

    def __init__(self, model: Model, observation_space: Space) -> None:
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
        with contextlib.nullcontext() if training else _without_cell_dropout(self._model):
            return self._call(observations, state, training)

    def _call(self, observations: Nest, state: tf.Tensor | None, training: bool) -> Nest:
        options: dict[str, object] = {"training": training} if self._takes_training else {}
        if self._state_position is not None:
            return self._model(_with_state(self._inputs, self._state_position, observations, state), **options)
        if self.state_size:
            options["state"] = state
        return self._model(_as_inputs(self._inputs, observations), **options)


def _state_position(model: Model, observation_space: Space) -> int | str | None:
    """Returns the index or key of a functional model's `state` input, or None if the model is not recurrent."""
    inputs = model.input
    if not (isinstance(model.output, dict) and "state" in model.output and isinstance(inputs, dict | list | tuple)):
        return None
    if len(inputs) < 2:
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
    """Arranges observations and state as a recurrent functional model's `inputs` are."""
    if isinstance(position, str):
        others = {key: given for key, given in inputs.items() if key != position}
        if isinstance(observations, dict) and others.keys() <= observations.keys():
            return {**_as_inputs(others, observations), position: state}
        return {**{key: _as_inputs(given, observations) for key, given in others.items()}, position: state}
    arranged = [_as_inputs(inputs[1 - position], observations)] if len(inputs) == 2 else list(observations)
    arranged.insert(position, state)
    return arranged


@contextlib.contextmanager
def _without_cell_dropout(model: object) -> Iterator[None]:
    """Keras 3's RNNs draw dropout masks even outside training. That writes their seed, which a worker cannot do."""
    cells = [layer for layer in layers_of(model) if hasattr(layer, "get_recurrent_dropout_mask")]
    rates = [(cell.dropout, cell.recurrent_dropout) for cell in cells]
    try:
        for cell in cells:
            cell.dropout = cell.recurrent_dropout = 0.0
        yield
    finally:
        for cell, (dropout, recurrent_dropout) in zip(cells, rates, strict=True):
            cell.dropout, cell.recurrent_dropout = dropout, recurrent_dropout


def refuse_bfloat16_variables(variables: Sequence[Variable]) -> None:
    """Snapshots hold NumPy's own dtypes, so that they can be read without TensorFlow."""
    for variable in variables:
        if tf.as_dtype(variable.dtype) == tf.bfloat16:
            raise ConfigError(
                f"model: the variable {getattr(variable, 'path', variable.name)} is bfloat16, which a snapshot cannot "
                "hold. Use the mixed_bfloat16 policy, which keeps variables in float32."
            )


def layers_of(model: Model) -> list[Model]:
    """The model and all the layers inside it, at any depth."""
    if hasattr(model, "_flatten_layers"):
        return list(model._flatten_layers())
    return [model, *getattr(model, "submodules", ())]


def total_loss(model: Model) -> tf.Tensor | None:
    """The sum of the regularisers, and of what `add_loss` was given in the last call. None if there are none."""
    losses = [tf.cast(tf.reduce_sum(loss), tf.float32) for loss in getattr(model, "losses", [])]
    return tf.add_n(losses) if losses else None


def set_total_loss(model: Model, total: tf.Tensor) -> None:
    """Makes `model.losses` sum to `total`. After calls inside a graph loop, it holds tensors that cannot be read."""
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
    """A `Normalization` layer computes with copies of its variables. A graph traced in here reads the variables."""
    layers = [layer for layer in layers_of(model) if hasattr(layer, "adapt_mean")]
    copies = [(layer.mean, layer.variance) for layer in layers]
    try:
        for layer in layers:
            layer.finalize_state()
        yield
    finally:
        for layer, (mean, variance) in zip(layers, copies, strict=True):
            layer.mean, layer.variance = mean, variance


def untraceable(model: Model, error: Exception) -> ConfigError:
    """Names the innermost layer that was running when a call to the model raised."""
    text = re.sub(r"\x1b\[\d+m", "", str(error))
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    owners: list[Any] = [frame.f_locals.get("self") for frame in frames]
    layers = [
        f"{owner.name!r} ({type(owner).__name__})" for owner in owners if is_model(owner) and hasattr(owner, "name")
    ]
    named = re.findall(r"Exception encountered when calling (?:layer )?(.+?)(?:\.call\(\))?\.\n", text)
    where = named[-1] if named else layers[-1] if layers else type(model).__name__
    return ConfigError(
        f"model: layer {where} cannot be traced on a batch of observations. Workers run the model as a graph, so "
        f"it must fit the observation space and use only TensorFlow or Keras ops.\n{type(error).__name__}: {text}"
    )
