"""Random inputs for a program, to check that another engine or a rebuilt model gives the same results."""

from __future__ import annotations

import numpy as np
from gymnasium.spaces import Space

from tfdist.core.spaces import Spaces


def random_observations(spaces: Spaces, rows: int, generator: np.random.Generator) -> list[np.ndarray]:
    """`[rows, ...]` for each leaf of the observation space."""
    pairs = zip(spaces.observation.leaves, spaces.frame_specs, strict=False)
    return [_random_members(leaf.space, spec.dtype, rows, generator) for leaf, spec in pairs]


def _random_members(space: Space, dtype: np.dtype, rows: int, generator: np.random.Generator) -> np.ndarray:
    shape = (rows, *(space.shape or ()))
    if hasattr(space, "low") and hasattr(space, "high"):
        return np.clip(generator.normal(size=shape), space.low, space.high).astype(dtype)
    counts = getattr(space, "nvec", getattr(space, "n", 2) if hasattr(space, "start") else 2)
    return (generator.integers(0, counts, shape) + getattr(space, "start", 0)).astype(dtype)
