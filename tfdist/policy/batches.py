"""Checks and casts the batches of observations, masks and actions that a user gives to a `Policy`."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from gymnasium.spaces import Box, Dict, Tuple

from tfdist.core.errors import ConfigError
from tfdist.core.experience import Nest, map_nested
from tfdist.core.padding import SetLayout
from tfdist.core.sets import PaddedSet
from tfdist.core.spaces import ArraySpec, Layout, Spaces
from tfdist.envs.info import find_mask


@contextlib.contextmanager
def as_config_error() -> Iterator[None]:
    """Turns a ValueError about a user's argument into a ConfigError, in a `with` block or a decorated function."""
    try:
        yield
    except ValueError as error:
        raise ConfigError(str(error)) from None


def missing_mask(argument: str) -> ConfigError:
    """Returns the error for calling a policy without the action mask that it needs. `argument` names the keyword."""
    return ConfigError(
        f"this policy was trained with action masks, so without one it would choose illegal actions. Pass {argument}=, "
        "as the env gives it in info['action_mask'] or from action_masks(). If every action is legal, pass all true."
    )


@as_config_error()
def read_observations(spaces: Spaces, observations: Nest) -> list[np.ndarray]:
    """Checks a user's batch, and returns an `[N, ...]` array for each part of the observation."""
    layout = spaces.observation
    if layout.sets and _is_list_of_members(layout, observations):
        observations = list(map(layout.padded, observations))
    else:
        observations = layout.padded(observations, is_batch=True)
    frames = _read_leaves(layout, spaces.frame_specs, observations)
    spaces.check_choices(frames)
    return frames


@as_config_error()
def read_frames(spaces: Spaces, observations: Nest, masks: Nest, requires_masks: bool = False) -> list[np.ndarray]:
    """Checks a user's batch, and returns an `[N, ...]` array for each part of the observation, and for any masks.

    A missing mask allows every action, or raises ConfigError if `requires_masks` is true.
    """
    if masks is not None and not spaces.masked:
        raise ConfigError("this policy was trained without action masks, so it cannot take any")
    frames = read_observations(spaces, observations)
    if not spaces.masked:
        return frames
    if masks is None and _is_list_of_members(spaces.observation, observations):
        masks = [find_mask(observation, None, None) for observation in observations]
    elif masks is None:
        masks = find_mask(observations, None, None)
    if requires_masks and (masks is None or (isinstance(masks, list) and any(mask is None for mask in masks))):
        raise missing_mask("masks")
    if chosen := spaces.observation.chosen_set:
        return [*frames, _read_item_masks(chosen, frames[chosen.mask_position], masks)]
    return [*frames, _read_masks(spaces, masks, len(frames[0]))]


@as_config_error()
def read_actions(spaces: Spaces, actions: Nest, rows: int) -> list[np.ndarray]:
    """Checks a user's batch of `rows` actions. Returns an array for each part, with discrete values counted from 0."""
    leaves = spaces.action.leaves
    dtypes = [np.dtype("float64" if isinstance(leaf.space, Box) else "int64") for leaf in leaves]
    specs = [ArraySpec(leaf.name, leaf.shape, dtype) for leaf, dtype in zip(leaves, dtypes, strict=True)]
    flat = []
    for leaf, array in zip(leaves, _read_leaves(spaces.action, specs, actions), strict=True):
        if len(array) != rows:
            raise ValueError(f"there are {rows} observations, but {len(array)} actions; give one for each")
        start = getattr(leaf.space, "start", 0)
        if not isinstance(leaf.space, Box):
            leaf.check_indices(array, start)
        flat.append((array - start).reshape(rows, leaf.size))
    return flat


def _is_list_of_members(layout: Layout, batch: Nest) -> bool:
    """Returns True if a batch for a Dict or Tuple space is a list of single values, and not a nest of arrays."""
    if isinstance(layout.space, PaddedSet):
        return False
    if isinstance(layout.space, Dict):
        return isinstance(batch, list) and bool(batch) and isinstance(batch[0], Mapping)
    if not isinstance(layout.space, Tuple):
        return False
    if isinstance(batch, np.ndarray):
        return batch.ndim > 1
    if isinstance(batch, list) and batch and not isinstance(batch[0], tuple):
        raise ValueError(
            f"for {layout.space!s:.100}, a list could hold its rows or its parts. Give a list of tuples, one for "
            "each row, or a tuple of arrays, one for each part."
        )
    return isinstance(batch, list) and bool(batch)


def _read_leaves(layout: Layout, specs: Sequence[ArraySpec], batch: Nest) -> list[np.ndarray]:
    is_list = _is_list_of_members(layout, batch)
    arrays: list[np.ndarray] = []
    for leaf, spec in zip(layout.leaves, specs, strict=False):
        array = _read_array(spec, [leaf.pick(member) for member in batch] if is_list else leaf.pick(batch))
        if arrays and len(array) != len(arrays[0]):
            rows = len(arrays[0])
            raise ValueError(f"{leaf.name} has {len(array)} rows, but {specs[0].name} has {rows}; give each as many")
        arrays.append(array)
    return arrays


def _read_array(spec: ArraySpec, value: Nest) -> np.ndarray:
    wanted = f"a batch of {spec.name} should have shape ({', '.join(map(str, ('N', *spec.shape)))}), with N at least 1"
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"{wanted}, but its rows differ in shape") from None
    if array.ndim == 0 or array.shape[1:] != spec.shape or len(array) == 0:
        hint = ". For a single one, put it in a list." if array.shape == spec.shape else ""
        raise ValueError(f"{wanted}, but has shape {array.shape}{hint}")
    return replace(spec, shape=array.shape).cast(array)


def _read_item_masks(chosen: SetLayout, present: np.ndarray, masks: Nest) -> np.ndarray:
    """Returns action masks for a batch in which each action picks one item of a padded `Sequence`.

    `present` flags the items that are not padding. `masks` is None, or holds the user's own mask for each observation.
    """
    if masks is None:
        chosen.require_items(present)
        return present
    if not hasattr(masks, "__len__") or len(masks) != len(present):
        raise ValueError(f"there are {len(present)} observations, but the masks are {masks!r:.100}; give one for each")
    return np.array([chosen.action_mask(*pair, final=False) for pair in zip(present, masks, strict=True)])


def _read_masks(spaces: Spaces, masks: Nest, rows: int) -> np.ndarray:
    if masks is None:
        return np.ones((rows, spaces.mask_size), bool)
    if isinstance(masks, dict | tuple):  # nested as the action space is
        lengths: set[int] = set()
        map_nested(lambda part: lengths.add(len(np.atleast_1d(part))), masks)
        if lengths != {rows}:
            raise ValueError(f"there are {rows} observations, but the masks' parts have {sorted(lengths)} rows")
        masks = [_row_of(masks, row) for row in range(rows)]
    if isinstance(masks, list) and not any(map(np.isscalar, masks)):
        masks = [spaces.mask(mask, final=False) for mask in masks]
    flat = _read_array(spaces.frame_specs[-1], masks)
    if len(flat) != rows:
        raise ValueError(f"there are {rows} observations, but {len(flat)} masks; give one for each")
    spaces.check_masks(flat)
    return flat


def _row_of(batch: Nest, row: int) -> Nest:
    return map_nested(lambda part: np.atleast_1d(part)[row], batch)
