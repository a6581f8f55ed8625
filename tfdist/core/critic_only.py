"""Separates the parts of a Dict observation that only critics see (`critic_only`) from those that the policy takes."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from gymnasium.spaces import Dict, Space

from tfdist.core.encoding import TableRow
from tfdist.core.sets import PaddedSet
from tfdist.core.spaces import Spaces


def _has_named_parts(space: Space) -> bool:
    """Checks whether a space is a Dict whose keys the user chose, and not one in which tfdist encodes something."""
    return isinstance(space, Dict) and not isinstance(space, TableRow | PaddedSet)


def part_keys(space: Space, prefix: str = "") -> Iterator[str]:
    """Yields the key of each part of a Dict space. The key of a part of a nested Dict is `outer.inner`."""
    for key, part in space.items() if isinstance(space, Dict) and _has_named_parts(space) else ():
        yield prefix + key
        yield from part_keys(part, f"{prefix}{key}.")


def keys_within(spaces: Spaces, keys: Collection[str]) -> tuple[str, ...]:
    """Returns those of `keys` that name a part of the Dict observation space in `spaces`."""
    return tuple(key for key in part_keys(spaces.observation.space) if key in keys)


def space_without(space: Space, keys: Collection[str], prefix: str = "") -> Space | None:
    """Returns a space without the parts that `keys` name, or None if nothing is left of it."""
    if not (isinstance(space, Dict) and _has_named_parts(space)):
        return space
    kept = (key for key in space.spaces if prefix + key not in keys)
    parts = [(key, part) for key in kept if (part := space_without(space[key], keys, f"{prefix}{key}.")) is not None]
    return Dict(parts) if parts else None


def without_parts(spaces: Spaces, keys: Collection[str]) -> Spaces:
    """Returns the spaces that a policy has if it does not take the parts of the observation that `keys` name."""
    kept = space_without(spaces.observation.space, keys) if keys else None
    if kept is None:
        return spaces
    return Spaces(kept, spaces.action.space, spaces.has_own_masks, optional_masks=not spaces.requires_masks)


def frame_positions(policy: Spaces, env: Spaces) -> tuple[int, ...]:
    """Returns the indices of the arrays that a policy takes, in the list of an env's observation arrays and mask."""
    names = [spec.name for spec in env.frame_specs]
    return tuple(names.index(spec.name) for spec in policy.frame_specs if spec.name in names)
