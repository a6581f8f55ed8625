"""Decides from the observation space how each of its leaves reaches the network."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box

from tfdist.core.spaces import Layout, Leaf

LARGE_IMAGE_SIDE = 36
"""The least that the Atari convolutions fit."""

EMBEDDING_SIZE = 16
_WIDEST_ONE_HOT = 1024


@dataclass(frozen=True)
class Input:
    leaf: Leaf
    height_axis: int | None
    """For an image. The width is the next axis, and all the others are its channels."""
    embedded: bool
    """Whether its choices are looked up in a table, because one-hot rows would be too wide."""
    normalized: bool
    """Whether the normaliser standardises it."""
    divisor: float
    """What the default network divides it by."""

    @property
    def is_image(self) -> bool:
        return self.height_axis is not None

    @property
    def is_large_image(self) -> bool:
        return _shorter_side(self.leaf, self.height_axis) >= LARGE_IMAGE_SIDE


def plan_inputs(layout: Layout, revision: int, normalize: bool, indices: Collection[str] = ()) -> tuple[Input, ...]:
    """`indices` names the integer leaves that must stay whole numbers."""
    if revision == 1:
        return tuple(_first_revision_input(leaf, normalize) for leaf in layout.leaves)
    return tuple(_input(leaf, normalize and leaf.name not in indices) for leaf in layout.leaves)


def _input(leaf: Leaf, normalize: bool) -> Input:
    if leaf.choices:
        return Input(leaf, None, sum(leaf.choices) > max(_WIDEST_ONE_HOT, 2 * EMBEDDING_SIZE * leaf.size), False, 1)
    axis, dtype = _height_axis(leaf), leaf.space.dtype
    is_pixels = dtype == np.uint8 and _shorter_side(leaf, axis) >= LARGE_IMAGE_SIDE
    is_flags = dtype.kind != "f" and _bound(leaf) <= 1
    if normalize and not is_pixels and not is_flags:
        return Input(leaf, axis, False, True, 1)
    scales = dtype == np.uint8 or (axis is not None and _bound(leaf) < 2**16)
    return Input(leaf, axis, False, False, max(_bound(leaf), 1) if scales else 1)


def _height_axis(leaf: Leaf) -> int | None:
    """The first of the two neighbouring axes that are largest and most alike, if the leaf is an image."""
    shape = leaf.shape
    if leaf.space.dtype == np.uint8:
        least = 5
    elif len(shape) > 2:
        least = 8  # a stack of smaller tables, such as 5 cars by 5 features, is no image
    elif _bound(leaf) in (1, 255):  # a large table of features has other bounds
        least = LARGE_IMAGE_SIDE
    else:
        return None
    sides = {axis: sorted(shape[axis : axis + 2]) for axis in range(len(shape) - 1)}
    scores = {axis: short * short / long for axis, (short, long) in sides.items() if short >= least}
    return max(scores, key=lambda axis: scores[axis], default=None)


def _shorter_side(leaf: Leaf, height_axis: int | None) -> int:
    return 0 if height_axis is None else min(leaf.shape[height_axis : height_axis + 2])


def _bound(leaf: Leaf) -> float:
    """The largest size that the space allows a value."""
    if not isinstance(leaf.space, Box):
        return 1
    return max(float(leaf.space.high.max(initial=0)), -float(leaf.space.low.min(initial=0)))


def _first_revision_input(leaf: Leaf, normalize: bool) -> Input:
    """Only floats are normalised, and only uint8 arrays of two or three axes are images."""
    shape, is_bytes = leaf.shape, isinstance(leaf.space, Box) and leaf.space.dtype == np.uint8
    axis = int(len(shape) == 3 and shape[0] < min(shape[1:]))
    is_image = is_bytes and len(shape) in (2, 3) and _shorter_side(leaf, axis) >= 5
    normalized = normalize and leaf.space.dtype.kind == "f"
    return Input(leaf, axis if is_image else None, False, normalized, max(_bound(leaf), 1) if is_bytes else 1)
