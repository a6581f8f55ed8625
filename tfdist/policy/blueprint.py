"""Describes a policy's networks without TensorFlow: their settings, and how each observation array is encoded."""

from __future__ import annotations

import logging
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Box

from tfdist.config.schema import Config
from tfdist.config.sections import ModelSettings
from tfdist.core.critic_only import keys_within
from tfdist.core.errors import Warn
from tfdist.core.formats import LAST_RAW_CRITICS_REVISION, NETWORK_REVISION
from tfdist.core.padding import SetLayout
from tfdist.core.spaces import Layout, Leaf, Spaces

if TYPE_CHECKING:
    from tfdist.policy.sharding import Learners

LARGE_IMAGE_SIDE = 36
"""The shortest image side, in pixels, that is large enough for the Atari convolutions."""

EMBEDDING_SIZE = 16
_WIDEST_ONE_HOT = 1024


@dataclass(frozen=True)
class Blueprint:
    """Holds the spaces and the settings from which an algorithm builds its networks."""

    spaces: Spaces
    model: Any = field(default_factory=ModelSettings)
    seed: int = 0
    normalize_observations: bool = False
    xla: bool | None = None
    steps: int | None = None
    """The number of steps in the whole run, over which schedules move, or None if the run has no end."""
    free_bytes: int | None = None
    """The bytes of memory that a replay buffer may take, or None if that is not known."""
    revision: int = NETWORK_REVISION
    """The version of tfdist's rules for building a network. Restored weights need the version that made them."""
    reads_extra_outputs: bool = False
    """True if `algorithm.extra_loss` is set, so that a model's outputs with unknown names get no warning."""
    state_space: Box | None = None
    """The space of the game's global state if the policy has a central critic, and otherwise None."""
    is_timed: bool = False
    """True if steps take uneven time, because the `elapsed` setting is given."""
    info_keys: tuple[str, ...] = ()
    critic_only: tuple[str, ...] = ()
    """The keys of the parts of a Dict observation that critics see and the policy does not."""
    learners: Learners | None = None
    """The devices or processes that share each update, or None if the chief learns alone."""
    warn: Warn = logging.getLogger("tfdist").warning

    @classmethod
    def of(cls, config: Config, spaces: Spaces) -> Blueprint:
        extra = getattr(config.algorithm, "extra_loss", None) is not None
        return cls(
            spaces,
            config.model,
            config.seed,
            xla=config.xla,
            steps=config.steps,
            reads_extra_outputs=extra,
            is_timed=bool(config.elapsed),
            info_keys=config.info_keys,
            critic_only=keys_within(spaces, config.critic_only),
        )

    @property
    def model_settings(self) -> ModelSettings:
        return self.model if isinstance(self.model, ModelSettings) else ModelSettings()

    @property
    def normalizes_for_critics(self) -> bool:
        """True if the critics that tfdist builds get standardised observations, as those of a user's model do."""
        is_users = not isinstance(self.model, ModelSettings)
        return self.normalize_observations or (is_users and self.revision > LAST_RAW_CRITICS_REVISION)


@dataclass(frozen=True)
class InputPlan:
    """Says how one array of a possibly nested observation is scaled and encoded for the network."""

    leaf: Leaf
    height_axis: int | None = None
    """The axis of an image's height, or None if this observation array is no image. The next axis is the width."""
    embedded: bool = False
    """True if this discrete observation goes through an embedding, because one-hot rows would be too wide."""
    normalized: bool = False
    """True if the observation normaliser standardises this array of the observation."""
    divisor: float = 1
    """The number by which the default network divides this array of the observation."""
    item_of: SetLayout | None = None
    """The padded `Sequence` that this array is a field of, or None. If set, `leaf` describes just one item."""

    @property
    def is_image(self) -> bool:
        return self.height_axis is not None

    @property
    def is_large_image(self) -> bool:
        return _shorter_side(self.leaf, self.height_axis) >= LARGE_IMAGE_SIDE


def plan_inputs(layout: Layout, revision: int, normalize: bool, indices: Collection[str] = ()) -> tuple[InputPlan, ...]:
    """Returns how to scale and encode each array of the observation, by version `revision` of tfdist's rules.

    `indices` names the arrays that a model uses as integer indices, which are therefore never normalised.
    """
    if revision == 1:
        return tuple(_plan_as_in_revision_1(leaf, normalize) for leaf in layout.leaves)
    plain = [leaf for leaf in layout.leaves if not layout.set_of(leaf)]
    if layout.chosen_set:  # a mask has a flag for each position, and the network must not depend on positions
        plain = [leaf for leaf in plain if leaf.path[:1] != ("action_mask",)]
    plans = [_plan(leaf, normalize and leaf.name not in indices) for leaf in plain]
    for one in layout.sets:
        for padded, own in zip(one.items, one.fields, strict=True):
            plan = _plan(replace(padded, space=own.space), normalize and padded.name not in indices)
            plans.append(replace(plan, item_of=one))
    return tuple(plans)


def _plan(leaf: Leaf, normalize: bool) -> InputPlan:
    if leaf.choices:
        return InputPlan(leaf, embedded=sum(leaf.choices) > max(_WIDEST_ONE_HOT, 2 * EMBEDDING_SIZE * leaf.size))
    axis = _height_axis(leaf)
    dtype = leaf.space.dtype
    is_pixels = dtype == np.uint8 and _shorter_side(leaf, axis) >= LARGE_IMAGE_SIDE
    is_flags = dtype.kind != "f" and _bound(leaf) <= 1
    if normalize and not is_pixels and not is_flags:
        return InputPlan(leaf, axis, normalized=True)
    scales = dtype == np.uint8 or (axis is not None and _bound(leaf) < 2**16)
    return InputPlan(leaf, axis, divisor=max(_bound(leaf), 1) if scales else 1)


def _height_axis(leaf: Leaf) -> int | None:
    """Returns the axis of an image's height, or None if this array of the observation is no image.

    The height and the width are taken to be the two neighbouring axes that are largest and most alike.
    """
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
    """Returns the largest absolute value that one array of the observation may hold, or 1 if it is not a Box."""
    if not isinstance(leaf.space, Box):
        return 1
    return max(float(leaf.space.high.max(initial=0)), -float(leaf.space.low.min(initial=0)))


def _plan_as_in_revision_1(leaf: Leaf, normalize: bool) -> InputPlan:
    """Returns how release 0.1 encoded an observation array: floats are normalised, and 2-D or 3-D uint8 are images."""
    shape = leaf.shape
    is_bytes = isinstance(leaf.space, Box) and leaf.space.dtype == np.uint8
    axis = int(len(shape) == 3 and shape[0] < min(shape[1:]))
    is_image = is_bytes and len(shape) in (2, 3) and _shorter_side(leaf, axis) >= 5
    normalized = normalize and leaf.space.dtype.kind == "f"
    divisor = max(_bound(leaf), 1) if is_bytes else 1
    return InputPlan(leaf, axis if is_image else None, normalized=normalized, divisor=divisor)
