"""The class `Experience`, which holds sampled steps as plain arrays, and functions that rearrange it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy array, or inside a traced function, a tensor."""
Nest: TypeAlias = Any
"""An array or a tensor, or dicts and tuples of them, nested as a space is."""

NOT_SAMPLED = -1
"""The policy version that marks a live agent's action as not sampled: it was greedy, or came from a fallback rule."""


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

    Observations and actions are nested like their spaces.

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
    """The env's own discount for each step, by which to multiply yours. It is 1 where the env gives none."""
    elapsed: Array = None
    """The time that each step took, to which to raise your discount. It is 1 unless the `elapsed` setting is given."""
    info: Nest = field(default_factory=dict)
    """A dict with each step's value for each of `info_keys`, as float32. It is NaN where a step gave none."""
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


_PER_COLUMN = ("initial_state", "env_indices")


def _map_columns(function: Callable[..., Array], *batches: Experience) -> Experience:
    """Applies `function(axis, *arrays)` to each field of the batches, where `axis` is the field's axis of columns."""
    fields = {}
    for name in vars(batches[0]):
        axis = 0 if name in _PER_COLUMN else 1
        parts = (getattr(batch, name) for batch in batches)
        fields[name] = map_nested(lambda *arrays, axis=axis: function(axis, *arrays), *parts)
    return Experience(**fields)


def map_rows(function: Callable[..., Array], *batches: Experience) -> Experience:
    """Returns an `Experience` made by applying `function` to each per-step array of `batches`."""
    return _map_columns(lambda axis, *arrays: function(*arrays) if axis else arrays[0], *batches)


def flatten(batch: Experience) -> list[Array]:
    """Returns all of a batch's arrays, in an order that depends on the spaces alone."""
    arrays: list[Array] = []
    map_nested(arrays.append, vars(batch))
    return arrays


def unflatten(template: Experience, arrays: Sequence[Array]) -> Experience:
    remaining = iter(arrays)
    return Experience(**map_nested(lambda _: next(remaining), vars(template)))


def weighted_mean(outputs: Sequence[Sequence[np.ndarray]], weights: Sequence[int]) -> list[np.ndarray]:
    """Returns the weighted mean of several lists of arrays, position by position."""
    shares = [weight / sum(weights) for weight in weights]
    return [
        np.asarray(sum(share * array for share, array in zip(shares, arrays, strict=True)), arrays[0].dtype)
        for arrays in zip(*outputs, strict=True)
    ]


def take_columns(batch: Experience, columns: int | Array, take: Callable[..., Array] = np.take) -> Experience:
    """Returns some columns of a batch. One integer drops that axis, which turns a column into an episode."""
    return _map_columns(lambda axis, array: take(array, columns, axis=axis), batch)


def as_one_column(episode: Experience, expand_dims: Callable[..., Array]) -> Experience:
    return _map_columns(lambda axis, array: expand_dims(array, axis), episode)


def join_columns(batches: Sequence[Experience]) -> Experience:
    """Copies batches of the same length, side by side, into one new batch."""
    return _map_columns(lambda axis, *arrays: np.concatenate(arrays, axis), *batches)


def join_rows(parts: Sequence[Experience]) -> Experience:
    """Copies pieces of experience with the same columns, one after another in time, into one new piece."""
    return map_rows(lambda *arrays: np.concatenate(arrays), *parts)
