"""The space that holds a Gymnasium `Sequence` in arrays of a fixed size, and the settings that decide that size."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Space, Tuple

from tfdist.core.errors import ConfigError

DEFAULT_MAX_ITEMS = 64
MOST_ITEMS = 10_000
WHOLE_OBSERVATION = "observation"
"""The key that stands for a Gymnasium `Sequence` that is the whole observation, as in `choose=observation`."""


class PaddedSet(Dict):
    """A Gymnasium `Sequence` space, padded to a fixed size: a Dict of the `items` and their `mask`.

    Each array of `items` has a first axis of `capacity` rows. `mask` is true for each row that holds an item.
    """

    def __init__(self, sequence: Sequence, capacity: int, is_chosen: bool) -> None:
        self.sequence = sequence
        self.capacity = capacity
        self.is_chosen = is_chosen
        """True if the action is the index of one of the set's items."""
        mask = Box(0, 1, (capacity,), np.bool_)  # type: ignore[arg-type]
        super().__init__([("items", _stacked(sequence.feature_space, capacity)), ("mask", mask)])

    def __repr__(self) -> str:
        return f"Sequence({'choose one of ' * self.is_chosen}at most {self.capacity}: {self.sequence.feature_space})"


def _stacked(item: Any, count: int) -> Space:
    """Returns the space of `count` items along a new first axis. Unlike `batch_space`, it keeps choices as choices."""
    if isinstance(item, Dict | Tuple):
        return _with_parts(item, lambda _, part: _stacked(part, count))
    shape = (count, *(item.shape or ()))
    if isinstance(item, Box):
        return Box(np.broadcast_to(item.low, shape), np.broadcast_to(item.high, shape), shape, item.dtype.type)
    if isinstance(item, Discrete | MultiDiscrete):
        counts = np.broadcast_to(item.n if isinstance(item, Discrete) else item.nvec, shape)
        return MultiDiscrete(counts, item.dtype, start=np.broadcast_to(item.start, shape))
    return MultiBinary(shape) if isinstance(item, MultiBinary) else item  # any other is refused when it is laid out


def _with_parts(space: Dict | Tuple, change: Callable[[Any, Space], Space]) -> Space:
    if isinstance(space, Dict):
        return Dict([(key, change(key, part)) for key, part in space.spaces.items()])
    return Tuple([change(index, part) for index, part in enumerate(space.spaces)])


def sets_in(space: Space, key: str = "") -> Iterator[tuple[str, Sequence | PaddedSet]]:
    """Yields `(dotted key, subspace)` for each Gymnasium `Sequence` inside a space, whether padded or not."""
    if isinstance(space, Sequence | PaddedSet):
        yield key or WHOLE_OBSERVATION, space
    elif isinstance(space, Dict | Tuple):
        for own, part in space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces):
            yield from sets_in(part, _joined(key, own))


def _joined(outer: str, inner: object) -> str:
    return f"{outer}.{inner}" if outer else str(inner)


def map_sets(space: Space, change: Callable[[str, Any], Space], key: str = "") -> Space:
    """Returns a space with `change(key, part)` in place of each `Sequence`. A space that has none is not copied."""
    if isinstance(space, Sequence | PaddedSet):
        return change(key or WHOLE_OBSERVATION, space)
    if not (isinstance(space, Dict | Tuple) and any(sets_in(space))):
        return space
    return _with_parts(space, lambda own, part: map_sets(part, change, _joined(key, own)))


def without_padding(space: Space) -> Space:
    """Returns an observation space as its env declares it, with each `Sequence` back in place."""
    return map_sets(space, lambda _, part: part.sequence if isinstance(part, PaddedSet) else part)


@dataclass(frozen=True)
class SetRules:
    """The settings that decide the padded size of each Gymnasium `Sequence` in an observation space.

    `choose` is the key of the `Sequence` from which the action picks an item, and which gets a row for each action. Any
    other gets `max_items` rows.
    """

    choose: str | None = None
    max_items: int | None = None

    @classmethod
    def of(cls, settings: Any) -> SetRules:
        """Returns the rules for padding each `Sequence`, from a config's settings `choose` and `max_items`."""
        return cls(settings.choose, settings.max_items)

    @classmethod
    def behind(cls, observation_spaces: Iterable[Space]) -> SetRules:
        """Works out the `choose` and `max_items` settings from observation spaces that were padded with them."""
        padded = _padded_sets(observation_spaces)
        choose = next((key for key, one in padded if one.is_chosen), None)
        return cls(choose, next((one.capacity for _, one in padded if not one.is_chosen), None))

    def pad(self, observation_space: Space, action_space: Space) -> Space:
        """Returns the observation space with a `PaddedSet` in place of each `Sequence`."""
        keys = [key for key, _ in sets_in(observation_space)]
        if keys and self.choose not in (None, *keys):
            raise self._unknown_key(keys)

        def padded(key: str, part: Sequence | PaddedSet) -> PaddedSet:
            if isinstance(part, PaddedSet):
                return part
            if key != self.choose:
                return PaddedSet(part, self.max_items or DEFAULT_MAX_ITEMS, is_chosen=False)
            if not isinstance(action_space, Discrete) or action_space.n > MOST_ITEMS:
                raise ConfigError(
                    f"choose: the action must be Discrete(n), where n is the most items and at most {MOST_ITEMS:,}, "
                    f"but it is {action_space!s:.100}. Change the action space, or unset choose."
                )
            return PaddedSet(part, int(action_space.n), is_chosen=True)

        return map_sets(observation_space, padded)

    def require_effect(self, observation_spaces: Iterable[Space]) -> None:
        """Raises ConfigError if the `choose` or `max_items` setting is given, but applies to no `Sequence` space."""
        padded = _padded_sets(observation_spaces)
        found = ", ".join(f"{key!r:.80} is {one!s:.100}" for key, one in padded) or "the observation has no Sequence"
        if self.choose is not None and not any(one.is_chosen for _, one in padded):
            raise ConfigError(f"choose: it names a gymnasium.spaces.Sequence to choose from, but {found}; unset it")
        if self.max_items is not None and all(one.capacity != self.max_items for _, one in padded):
            raise ConfigError(
                f"max_items: it has no effect, because {found}; unset it. The Sequence that `choose` names has at "
                "most the n items of the action's Discrete(n)."
            )

    def _unknown_key(self, keys: list[str]) -> ConfigError:
        known = " or ".join(f"{key!r:.80}" for key in keys)
        return ConfigError(f"choose: the observation has no Sequence named {self.choose!r:.80}; set it to {known}")


def _padded_sets(spaces: Iterable[Space]) -> list[tuple[str, PaddedSet]]:
    return [(key, one) for space in spaces for key, one in sets_in(space) if isinstance(one, PaddedSet)]
