"""A policy computes in `float32`, but a record keeps each number of a `float64` space as the service gave it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tfdist.core.experience import Nest
from tfdist.core.spaces import ArraySpec, Layout


def float64_leaves(layout: Layout) -> list[int]:
    return [position for position, leaf in enumerate(layout.leaves) if leaf.space.dtype == np.float64]


def exact_specs(specs: Sequence[ArraySpec], layout: Layout) -> list[ArraySpec]:
    """Returns the specs of a frame or an action, with `float64` for the leaves whose space has that."""
    wide = float64_leaves(layout)
    return [replace(spec, dtype=np.dtype(np.float64)) if i in wide else spec for i, spec in enumerate(specs)]


def with_exact_leaves(arrays: Sequence[np.ndarray], given: Nest, layout: Layout, wide: list[int]) -> list[np.ndarray]:
    """Returns `arrays`, a checked batch of one, with the leaves at the positions `wide` taken from `given` again."""
    exact = list(arrays)
    for position in wide:
        exact[position] = np.array(layout.leaves[position].pick(given), np.float64).reshape(arrays[position].shape)
    return exact
