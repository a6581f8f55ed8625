"""Stored transitions as the rows of a structured array, which can be sorted, joined and written whole."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from gymnasium.spaces import Box

from tfdist.core.experience import NOT_SAMPLED, Experience
from tfdist.core.spaces import Spaces

Rows: TypeAlias = np.ndarray
"""Of `row_type`. A reward or a probability that is not known is NaN.

`interrupted` marks a reward that a restart has lost, and `is_guessed` one that stands in for a missing one.
"""

NO_STREAM = 0
"""The stream of a decision that stands alone."""

_CHUNK_ROWS, _CHUNK_BYTES = 8192, 2**22


def row_type(spaces: Spaces) -> np.dtype:
    arrays = {"frame": spaces.frame_specs, "next": spaces.frame_specs, "action": spaces.action_specs}
    fields = [(f"{stem}{i}", spec.dtype, spec.shape) for stem, specs in arrays.items() for i, spec in enumerate(specs)]
    scalars = {"reward": "f8", "probability": "f8", "stream": "u8", "terminated": "?", "truncated": "?"}
    scalars |= {"interrupted": "?", "is_guessed": "?"}
    return np.dtype([*fields, *scalars.items()])


def chunk_rows(spaces: Spaces) -> int:
    """How many to hold at a time."""
    return max(min(_CHUNK_ROWS, _CHUNK_BYTES // spaces.frame_bytes), 1)


def parts(rows: Rows, stem: str) -> list[np.ndarray]:
    """Views of the arrays of `frame`, `next` or `action`. Actions are as a policy samples them."""
    return [rows[name] for name in rows.dtype.names or () if name.startswith(stem)]


def set_parts(rows: Rows, stem: str, arrays: Sequence[np.ndarray]) -> None:
    for view, array in zip(parts(rows, stem), arrays, strict=True):
        view[...] = array


def env_actions(rows: Rows, spaces: Spaces) -> list[np.ndarray]:
    pairs = zip(spaces.action.leaves, parts(rows, "action"), strict=True)
    return [array if isinstance(leaf.space, Box) else array + getattr(leaf.space, "start", 0) for leaf, array in pairs]


def as_experience(rows: Rows, spaces: Spaces) -> Experience:
    """`rows` is `[T, B]`. One that the next does not follow from is truncated, so it bootstraps from its own future."""
    frames, following, actions = ([part.copy() for part in parts(rows, stem)] for stem in ("frame", "next", "action"))
    goes_on = np.zeros(rows.shape, bool)
    goes_on[:-1] = rows["stream"][:-1] == rows["stream"][1:]
    for frame, after in zip(frames, following, strict=True):
        goes_on[:-1] &= (after[:-1] == frame[1:]).all(tuple(range(2, frame.ndim)))
    (observations, masks), (next_observations, next_masks) = spaces.split(frames), spaces.split(following)
    batch = Experience(
        observations=observations,
        actions=spaces.action.nest(actions),
        rewards=np.nan_to_num(rows["reward"]).astype(np.float32),
        next_observations=next_observations,
        terminated=rows["terminated"].copy(),
        truncated=rows["truncated"].copy(),
        log_probs=np.log(rows["probability"]).astype(np.float32),
        policy_versions=np.full(rows.shape, NOT_SAMPLED, np.int64),
        discounts=np.ones(rows.shape, np.float32),
        action_masks=masks,
        next_action_masks=next_masks,
        initial_state=None,
        env_indices=np.zeros(rows.shape[1], np.int64),
    )
    truncated = (batch.truncated | ~goes_on) & ~batch.terminated
    return replace(batch, truncated=truncated, log_probs=np.nan_to_num(batch.log_probs))
