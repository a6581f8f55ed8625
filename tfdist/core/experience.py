"""The class `Experience`, which holds sampled steps as plain arrays, and functions that rearrange it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy array, or inside a traced function, a tensor."""
Nest: TypeAlias = Any
"""An array or a tensor, or dicts and tuples of them, nested as a space is."""

NOT_SAMPLED = -1
"""The policy version that marks a live agent's action as not sampled: it was greedy, or came from a fallback rule."""

_PER_COLUMN = {"initial_state": 1, "env_indices": 0}
"""Maps each field of an `Experience` that has no time axis to the rank of its value for one env."""

_Layout: TypeAlias = tuple[tuple[str, int | None], ...]
"""The name of each field that TensorFlow sees, with the field's rank if it has been repeated for each step."""


def map_nested(function: Callable[..., Array], first: Nest, *others: Nest) -> Nest:
    """Applies `function` to the arrays of equally nested dicts and tuples. None stays None."""
    if first is None:
        return None
    if isinstance(first, dict):
        return {key: map_nested(function, first[key], *(other[key] for other in others)) for key in first}
    if isinstance(first, tuple):
        return tuple(map_nested(function, *parts) for parts in zip(first, *others, strict=True))
    return function(first, *others)


@dataclass(frozen=True, kw_only=True, eq=False)
class Experience:
    """Sampled steps, as a batch, `[T, B, ...]`, or one whole episode, `[T, ...]`. Row t is one whole transition.

    Observations and actions are nested like their spaces. It is a structure to `tf.nest`, `tf.function` and `tf.data`.

        discounts = 0.99**batch.elapsed * batch.discounts * ~batch.terminated
        targets = batch.rewards + discounts * value(batch.next_observations)
    """

    observations: Nest
    """The observations as the env returned them, with float64 cast to float32."""
    actions: Nest
    """The actions as the policy sampled them (indices from 0, or before clipping), so they match `log_probs`."""
    rewards: Array
    next_observations: Nest
    """The observation after each step. Where an episode ends, this is its true final observation."""
    terminated: Array
    truncated: Array
    log_probs: Array
    policy_versions: Array
    discounts: Array = None
    """The discount factor that the env gives for each step, to multiply with the algorithm's. The default is 1."""
    elapsed: Array = None
    """The time that each step took, for use as `discount ** elapsed`. It is 1 unless the `elapsed` setting is given."""
    info: Nest = field(default_factory=dict)
    """The values from each step's `info` that the `info_keys` setting names, by key, as float32. NaN means missing."""
    action_masks: Array
    """True for each legal choice, or None if the env has no masks."""
    next_action_masks: Array
    initial_state: Array
    """A recurrent policy's state before row 0, `[B, S]`, or None."""
    env_indices: Array
    """The index of each column's env, `[B]`. It is -1 for a column that holds the steps of several agents."""
    global_states: Array = None
    """The input of a central critic, if there is one: the env's `state()`, or else all the agents' observations."""
    next_global_states: Array = None

    def __tf_flatten__(self) -> tuple[_Layout, tuple[Nest, ...]]:
        """Returns the names and the arrays of the fields that are not empty, so that `tf.nest` can flatten a batch.

        A field with one value for each env is repeated for each step, so that all the arrays start with the same axes.
        """
        layout = []
        values = []
        repeated = vars(self).get("_repeated", {})
        for name in _FIELDS:
            value, rank = repeated.get(name) or _for_each_step(name, getattr(self, name), self.rewards)
            if name in repeated or not (value is None or (isinstance(value, dict) and not value)):
                layout.append((name, rank))
                values.append(value)
        return tuple(layout), tuple(values)

    @classmethod
    def __tf_unflatten__(cls, layout: _Layout, values: tuple[Nest, ...]) -> Experience:
        """Rebuilds an `Experience` from its flattened fields, which may now be tensors, for `tf.nest`."""
        batch = object.__new__(cls)
        held = vars(batch)
        held.update(dict.fromkeys(_FIELDS), info={}, _repeated={})
        for (name, rank), value in zip(layout, values, strict=True):
            held[name] = value
            if rank:
                held["_repeated"][name] = (held.pop(name), rank)
        return batch

    if not TYPE_CHECKING:

        def __len__(self) -> int:
            return len(_fields_for_tf_data(self))

        def __iter__(self) -> Iterator[Nest]:
            return iter(_fields_for_tf_data(self))

        def __bool__(self) -> bool:
            return True

        def __getattr__(self, name: str) -> Array:
            """Returns a field that TensorFlow holds once for each step, without any axis for time that it has."""
            if name not in vars(self).get("_repeated", ()):
                raise AttributeError(f"'Experience' object has no attribute {name!r}")
            value, rank = self._repeated[name]
            return value[0] if getattr(value, "ndim", None) == rank else value


_FIELDS = tuple(one.name for one in fields(Experience))


def _fields_for_tf_data(batch: Experience) -> tuple[Nest, ...]:
    """Returns a batch's fields if the caller is TensorFlow, whose `tf.data` calls `len` and `iter` on a batch.

    Any other caller gets a TypeError, since a user would expect `len(episode)` to be the number of steps.
    """
    if not sys._getframe(2).f_globals.get("__name__", "").startswith("tensorflow."):
        raise TypeError("an Experience is no sequence of steps; for their number, use its `rewards.size`")
    return batch.__tf_flatten__()[1]


def _for_each_step(name: str, value: Nest, rewards: Array) -> tuple[Nest, int | None]:
    """Repeats a field that has no time axis, such as `env_indices`, once for each step of `rewards`.

    Returns the result and its rank. A field that needs no repeating is returned unchanged, with None.
    """
    step_axes = getattr(rewards, "ndim", None)
    if name not in _PER_COLUMN or not step_axes or getattr(value, "ndim", None) != step_axes - 1 + _PER_COLUMN[name]:
        return value, None
    if isinstance(rewards, np.ndarray):
        return np.broadcast_to(value, (len(rewards), *value.shape)), value.ndim + 1
    tf = sys.modules["tensorflow"]
    return tf.broadcast_to(value, tf.concat([tf.shape(rewards)[:1], tf.shape(value)], 0)), value.ndim + 1


def as_dict(batch: Experience) -> dict[str, Nest]:
    """Returns each field of a batch, by its name."""
    return {name: getattr(batch, name) for name in _FIELDS}


def _map_columns(function: Callable[..., Array], *batches: Experience) -> Experience:
    """Applies `function(axis, *arrays)` to each field of the batches, where `axis` is the field's env (B) axis."""
    mapped = {}
    for name in _FIELDS:
        axis = 0 if name in _PER_COLUMN else 1
        parts = (getattr(batch, name) for batch in batches)
        mapped[name] = map_nested(lambda *arrays, axis=axis: function(axis, *arrays), *parts)
    return Experience(**mapped)


def map_rows(function: Callable[..., Array], *batches: Experience) -> Experience:
    """Returns an `Experience` made by applying `function` to each per-step array of `batches`."""
    return _map_columns(lambda axis, *arrays: function(*arrays) if axis else arrays[0], *batches)


def flatten(batch: Experience) -> list[Array]:
    """Returns all of a batch's arrays, in an order that depends on the spaces alone."""
    arrays: list[Array] = []
    map_nested(arrays.append, as_dict(batch))
    return arrays


def unflatten(template: Experience, arrays: Sequence[Array]) -> Experience:
    remaining = iter(arrays)
    return Experience(**map_nested(lambda _: next(remaining), as_dict(template)))


def weighted_mean(outputs: Sequence[Sequence[np.ndarray]], weights: Sequence[int]) -> list[np.ndarray]:
    """Returns the weighted mean of several lists of arrays, position by position."""
    shares = [weight / sum(weights) for weight in weights]
    return [
        np.asarray(sum(share * array for share, array in zip(shares, arrays, strict=True)), arrays[0].dtype)
        for arrays in zip(*outputs, strict=True)
    ]


def take_columns(batch: Experience, columns: int | Array, take: Callable[..., Array] = np.take) -> Experience:
    """Returns the given columns, which are indices on the B axis, of a `[T, B, ...]` batch.

    A single integer drops that axis. `take` is the function that gathers from each array, such as `np.take`.
    """
    return _map_columns(lambda axis, array: take(array, columns, axis=axis), batch)


def as_one_column(episode: Experience, expand_dims: Callable[..., Array]) -> Experience:
    return _map_columns(lambda axis, array: expand_dims(array, axis), episode)


def join_columns(batches: Sequence[Experience]) -> Experience:
    """Joins `[T, B, ...]` batches with the same T along the B axis, into one new batch."""
    return _map_columns(lambda axis, *arrays: np.concatenate(arrays, axis), *batches)


def join_rows(parts: Sequence[Experience]) -> Experience:
    """Joins pieces of experience from the same envs along the time axis, into one new piece."""
    return map_rows(lambda *arrays: np.concatenate(arrays), *parts)
