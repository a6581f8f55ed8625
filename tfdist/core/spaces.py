"""Gymnasium spaces as flat lists of arrays, which is how tfdist stores and sends their values."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple

from tfdist.core.encoding import features_of
from tfdist.core.errors import ConfigError
from tfdist.core.experience import Array, Nest
from tfdist.core.padding import SetLayout
from tfdist.core.sets import PaddedSet, SetRules, without_padding
from tfdist.core.space_data import space_from_json, space_to_json

LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def all_finite(array: np.ndarray) -> bool:
    """Returns whether an array has no NaN or infinity. For a small one, a finite sum of squares shows that quickly."""
    return (array.size < 10_000 and math.isfinite(np.vdot(array, array))) or bool(np.isfinite(array).all())


@cache
def dtype_name(dtype: np.dtype) -> str:
    """Returns a dtype's name from a cache, since NumPy takes several microseconds to build it."""
    return dtype.name


@dataclass(frozen=True)
class ArraySpec:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def zeros(self, *leading: int) -> np.ndarray:
        return np.zeros((*leading, *self.shape), self.dtype)

    def cast(self, value: Any) -> np.ndarray:
        """Returns a copy of `value` as an array of this spec, or raises a ValueError that says how it differs."""
        fits = type(value) is np.ndarray and value.dtype == self.dtype and value.shape == self.shape
        if fits and (self.dtype.kind != "f" or all_finite(value)):
            return value.copy()
        try:
            given = np.asarray(value)
            if given.dtype.kind not in "biuf":
                given = given.astype(np.float64)
        except (TypeError, ValueError):
            raise ValueError(f"{self.name} should be numbers of shape {self.shape}, but is {value!r:.200}") from None
        if given.shape != self.shape and not (given.size == 1 and np.prod(self.shape) == 1):
            raise ValueError(f"{self.name} should have shape {self.shape}, but has shape {given.shape}")
        with np.errstate(over="ignore", invalid="ignore"):
            array = given.astype(self.dtype).reshape(self.shape)
        for checked in (given, array):
            if checked.dtype.kind == "f" and not all_finite(checked):
                raise ValueError(f"{self.name} is not finite as {self.dtype}: {value!r:.200}")
        if self.dtype.kind in "iu" and given.dtype != self.dtype and (array != given.reshape(self.shape)).any():
            raise ValueError(f"{self.name} should be whole numbers that fit {self.dtype}, but is {value!r:.200}")
        return array


@dataclass(frozen=True)
class Leaf:
    """One array of a possibly nested space."""

    name: str
    path: tuple[str | int, ...]
    space: Any

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(int(size) for size in self.space.shape)

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @cached_property
    def choices(self) -> tuple[int, ...]:
        """The number of values that each element of a Discrete or MultiDiscrete takes. It is empty for other spaces."""
        if isinstance(self.space, Discrete):
            return (int(self.space.n),)
        return tuple(map(int, self.space.nvec.flat)) if isinstance(self.space, MultiDiscrete) else ()

    @cached_property
    def _counts(self) -> np.ndarray:
        return np.array(np.reshape(self.choices, self.shape) if self.choices else 2, np.uint64)

    def check_indices(self, array: np.ndarray, start: int | np.ndarray) -> None:
        indices = np.asarray(array.astype(np.int64) - start)
        outside = indices.view(np.uint64) >= self._counts  # unsigned, a negative index is very large
        if np.count_nonzero(outside):
            raise ValueError(f"{self.name} holds {array[outside].flat[0]}, which is outside {self.space!s:.100}")

    def pick(self, value: Nest) -> Nest:
        for key in self.path:
            try:
                value = value[key]
            except (KeyError, IndexError, TypeError):
                if key in getattr(value, "__dataclass_fields__", getattr(value, "_fields", ())):
                    value = getattr(value, str(key))  # a dataclass or a named tuple in place of a dict
                    continue
                found = list(value) if isinstance(value, dict) else type(value).__name__
                raise ValueError(f"{self.name} is missing: found {found}") from None
        return value


def centre_and_radius(leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
    """Returns the middle and the half-width of each dimension of a Box, as flat arrays.

    For an unbounded dimension, they are the allowed value nearest 0, and 1.
    """
    low, high = (np.ravel(bound).astype(np.float64) for bound in (leaf.space.low, leaf.space.high))
    bounded = is_bounded(leaf)
    low_end, high_end = np.where(bounded, low, -1), np.where(bounded, high, 1)
    centre = np.where(bounded, (low_end + high_end) / 2, np.clip(0, low, high))
    radius = np.where(high_end > low_end, (high_end - low_end) / 2, 1)
    return centre.astype(np.float32), radius.astype(np.float32)


def is_bounded(leaf: Leaf) -> np.ndarray:
    """Returns a flat array that is True for each dimension of a Box that has both bounds.

    Envs often write "unbounded" as the largest float, so a huge bound counts as none.
    """
    return np.ravel((leaf.space.low > -1e9) & (leaf.space.high < 1e9))


class Layout:
    """Holds a possibly nested space, and converts its values between nested form and a flat list of arrays."""

    def __init__(self, space: Space, name: str) -> None:
        self.space = space
        self.leaves = tuple(_leaves(space, name, ()))
        parts = _leaves(space, name, (), whole_sets=True)
        self.sets = tuple(self._set_layout(part) for part in parts if isinstance(part.space, PaddedSet))
        self.chosen_set = next((one for one in self.sets if one.space.is_chosen), None)
        """The set of which the action chooses an item, or None if `choose` is not set."""

    def _set_layout(self, whole: Leaf) -> SetLayout:
        positions = [i for i, leaf in enumerate(self.leaves) if leaf.path[: len(whole.path)] == whole.path]
        *items, mask = (self.leaves[i] for i in positions)
        fields = _leaves(whole.space.sequence.feature_space, f"{whole.name}[i]", ())
        return SetLayout(whole, tuple(fields), tuple(items), mask, positions[-1])

    def set_of(self, leaf: Leaf) -> SetLayout | None:
        """Returns the layout of the padded `Sequence` that the array `leaf` is a part of, or None if it is in none."""
        return next((one for one in self.sets if leaf.path[: len(one.whole.path)] == one.whole.path), None)

    def padded(self, value: Nest, *, is_batch: bool = False) -> Nest:
        """Returns an env's observation, or a batch, with each `Sequence` padded. Raises ValueError for a bad one."""
        if not self.sets:
            return value
        arrays: dict[str, np.ndarray] = {}
        for one in self.sets:
            pad = one.pad_batch if is_batch else one.pad
            arrays |= dict(zip(one.names, pad(one.whole.pick(value)), strict=True))
        return self.nest([arrays[leaf.name] if leaf.name in arrays else leaf.pick(value) for leaf in self.leaves])

    def unpadded(self, value: Nest) -> Nest:
        """Returns one padded observation as its env gave it, with only the real items in each `Sequence`."""
        sets = {one.whole.path: one.unpad(one.whole.pick(value)) for one in self.sets}
        parts = _leaves(self.space, "", (), whole_sets=True)
        values = (sets[part.path] if part.path in sets else part.pick(value) for part in parts)
        return _nest(without_padding(self.space), values)

    @property
    def has_box(self) -> bool:
        return any(isinstance(leaf.space, Box) for leaf in self.leaves)

    def flatten(self, value: Nest) -> list[Array]:
        return [leaf.pick(value) for leaf in self.leaves]

    def nest(self, arrays: Sequence[Array]) -> Nest:
        return _nest(self.space, iter(arrays))


def _leaves(space: Space, name: str, path: tuple[str | int, ...], whole_sets: bool = False) -> Iterator[Leaf]:
    """Yields each array of a nested space. With `whole_sets`, a padded `Sequence` is yielded as a single part."""
    if isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary) or (whole_sets and isinstance(space, PaddedSet)):
        yield Leaf(name, path, space)
    elif isinstance(space, Dict) and space.spaces and all(isinstance(key, str) for key in space.spaces):
        for key, part in space.spaces.items():
            yield from _leaves(part, f"{name}[{key!r}]", (*path, key), whole_sets)
    elif isinstance(space, Tuple) and space.spaces:
        for index, part in enumerate(space.spaces):
            yield from _leaves(part, f"{name}[{index}]", (*path, index), whole_sets)
    else:
        raise ConfigError(
            f"the space of {name} is {type(space).__name__} ({space!r:.100}), which is not supported. Wrap the env "
            "so that it uses Box, Discrete, MultiDiscrete, MultiBinary, or a Tuple or string-keyed Dict of them. An "
            "observation may also hold a Sequence of those, but not inside another Sequence."
        )


def _nest(space: Space, arrays: Iterator[Array]) -> Nest:
    if isinstance(space, Dict):
        return {key: _nest(part, arrays) for key, part in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(_nest(part, arrays) for part in space.spaces)
    return next(arrays)


class Spaces:
    """The observation and action spaces of one agent, with the checks and conversions for their values.

    A *frame* is all that the policy sees at one step: the observation's arrays, then the action mask if there is one.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        masked: bool = False,
        optional_masks: bool = False,
        sets: SetRules | None = None,
    ) -> None:
        """Takes an agent's two spaces. `sets` holds the settings by which each observed `Sequence` is padded.

        `masked` says that actions come with masks, and `optional_masks` that a caller may leave a mask out.
        """
        self.observation = Layout((sets or SetRules()).pad(observation_space, action_space), "observation")
        self.action = Layout(action_space, "action")
        for leaf in self.action.leaves:
            if leaf.choices and np.abs(np.float64(leaf.space.start)).max() + max(leaf.choices) > 2**31:
                raise ConfigError(
                    f"the space of {leaf.name} is {leaf.space!s:.100}, whose choices do not fit 32 bits. Number them "
                    "from 0, and look each id up in a list."
                )
        self.mask_size = sum(sum(leaf.choices) for leaf in self.action.leaves)
        self.has_own_masks = masked and self.mask_size > 0
        """True if the env, or whoever calls the policy, gives action masks."""
        self.masked = self.has_own_masks or self.observation.chosen_set is not None
        """True if a frame ends with an action mask. To choose an item, it has one that rules out the padding."""
        self.requires_masks = self.has_own_masks and not optional_masks
        """True if a policy must be given a mask, because it has never learned to avoid the illegal actions."""

    @classmethod
    def live(cls, observation_space: Space | None, action_space: Space | None, sets: SetRules | None = None) -> Spaces:
        """Returns the spaces of a run that learns from live agents, where each decision's action mask is optional."""
        assert observation_space is not None
        assert action_space is not None
        return cls(observation_space, action_space, masked=True, optional_masks=True, sets=sets)

    @cached_property
    def frame_specs(self) -> list[ArraySpec]:
        specs = [
            ArraySpec(leaf.name, leaf.shape, np.dtype("float32" if leaf.space.dtype.kind == "f" else leaf.space.dtype))
            for leaf in self.observation.leaves
        ]
        return [*specs, ArraySpec("action mask", (self.mask_size,), np.dtype(bool))] if self.masked else specs

    @property
    def frame_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.frame_specs)

    @property
    def action_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.action_specs)

    def with_masks(self, masked: bool) -> Spaces:
        return Spaces(self.observation.space, self.action.space, masked)

    def with_room_of(self, other: Spaces) -> Spaces:
        """Returns a copy of these spaces in which each `Sequence` is padded to the size that it has in `other`."""
        chooses = self.observation.chosen_set is not None
        if not self.observation.sets or chooses != (other.observation.chosen_set is not None):
            return self
        rules = SetRules(
            SetRules.behind([self.observation.space]).choose, SetRules.behind([other.observation.space]).max_items
        )
        action_space = (other if chooses else self).action.space
        return Spaces(without_padding(self.observation.space), action_space, self.has_own_masks, sets=rules)

    @cached_property
    def action_specs(self) -> list[ArraySpec]:
        """The shape and dtype of each array of an action, in the form that the policy samples."""
        return [
            ArraySpec(leaf.name, leaf.shape, np.dtype("float32" if isinstance(leaf.space, Box) else "int32"))
            for leaf in self.action.leaves
        ]

    def split(self, frame: Sequence[Array]) -> tuple[Nest, Array]:
        """Splits a flat list of the policy's input arrays into the nested observation, and the action mask or None."""
        return self.observation.nest(frame), frame[-1] if self.masked else None

    def join(self, observations: Nest, masks: Nest) -> list[Array]:
        """Flattens nested observations into a list of arrays, followed by the action masks if the spaces have masks."""
        return self.observation.flatten(observations) + [masks] * self.masked

    def frame(self, observation: Nest, mask: Nest, final: bool = False) -> list[np.ndarray]:
        """Checks an observation and its action mask, and returns them as one flat list of arrays.

        A mask that allows no action raises ValueError, unless the observation is the `final` one of its episode.
        """
        leaves = self.observation.leaves
        observation = self.observation.padded(observation)
        frame = [spec.cast(leaf.pick(observation)) for leaf, spec in zip(leaves, self.frame_specs, strict=False)]
        self.check_choices(frame)
        if chosen := self.observation.chosen_set:
            return [*frame, chosen.action_mask(frame[chosen.mask_position], mask, final)]
        return [*frame, self.mask(mask, final)] if self.masked else frame

    def forbids_actions(self, observations: Nest, masks: np.ndarray | None) -> bool:
        """Checks whether a batch's masks rule out any action. Masking the padding of a `Sequence` does not count."""
        chosen = self.observation.chosen_set
        return masks is not None and not (masks == (chosen.mask.pick(observations) if chosen else True)).all()

    def check_choices(self, frames: Sequence[np.ndarray]) -> None:
        """Raises ValueError if a Discrete or MultiDiscrete observation lies outside its space."""
        for leaf, array in zip(self.observation.leaves, frames, strict=False):
            if leaf.choices:
                leaf.check_indices(array, leaf.space.start)

    def check_actions(self, actions: Sequence[np.ndarray]) -> None:
        """Raises ValueError if a discrete action, given as indices from 0, is outside its space."""
        for leaf, array in zip(self.action.leaves, actions, strict=True):
            if not isinstance(leaf.space, Box):
                leaf.check_indices(array, 0)

    def mask(self, mask: Nest, final: bool) -> np.ndarray:
        """Returns one env's action mask as a flat array, in which a `mask` of None allows every action.

        A mask that allows no action raises ValueError, unless it is for the `final` observation of an episode.
        """
        if mask is None:
            return np.ones(self.mask_size, bool)
        flat = self.frame_specs[-1].cast(np.concatenate(list(_mask_parts(mask, self.action.space))))
        if not final:
            self.check_masks(flat)
        return flat

    def check_masks(self, flat: np.ndarray) -> None:
        if not self.allows_some_action(flat):
            raise ValueError("action mask allows no action; allow at least one, or end the episode")

    def allows_some_action(self, flat: np.ndarray) -> bool:
        """Checks that each of some flat action masks leaves an option for every choice."""
        return bool(np.logical_or.reduceat(flat, self._mask_starts, axis=-1).all())

    @cached_property
    def _mask_starts(self) -> np.ndarray:
        return np.cumsum([0, *(count for leaf in self.action.leaves for count in leaf.choices)])[:-1]

    def env_actions(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Casts the action arrays that the policy's graph gives for the env to the dtypes of the action space."""
        cast = list(arrays)
        for position, dtype, bounds in self._env_casts:
            array = np.clip(cast[position].astype(np.float64), *bounds) if bounds else cast[position]
            cast[position] = array.astype(dtype)
        return cast

    @cached_property
    def _env_casts(self) -> list[tuple[int, np.dtype, tuple[np.ndarray, np.ndarray] | None]]:
        """The position, dtype and any Box bounds of each action array that must be cast before the env gets it."""
        spaces = enumerate(leaf.space for leaf in self.action.leaves)
        return [
            (position, space.dtype, (space.low, space.high) if isinstance(space, Box) else None)
            for position, space in spaces
            if not (isinstance(space, Box) and space.dtype == np.float32)
        ]

    def both_forms(self, sampled: Iterable[np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Returns a batch of sampled actions, with each Box's held to its bounds, and the same as the env takes it."""
        actions = []
        env_actions = []
        for leaf, array in zip(self.action.leaves, sampled, strict=True):
            space = leaf.space
            if isinstance(space, Box):
                array = np.clip(array if np.dtype(space.dtype).kind == "f" else np.round(array), space.low, space.high)
            actions.append(array)
            env_actions.append((array + getattr(space, "start", 0)).astype(space.dtype))
        return actions, env_actions

    def allows(self, mask: np.ndarray, sampled: Sequence[np.ndarray]) -> bool:
        """Checks whether a flat action mask allows one action, which is in the form that the policy samples."""
        chosen = [np.ravel(array) for leaf, array in zip(self.action.leaves, sampled, strict=True) if leaf.choices]
        return bool(mask[self._mask_starts + np.concatenate(chosen)].all())

    def as_sampled(self, action: Nest) -> list[np.ndarray]:
        """Converts one env action to flat arrays, with choices counted from 0. Raises ValueError if it does not fit."""
        arrays = []
        for leaf, spec in zip(self.action.leaves, self.action_specs, strict=True):
            arrays.append(np.asarray(spec.cast(leaf.pick(action)) - getattr(leaf.space, "start", 0), spec.dtype))
        self.check_actions(arrays)
        return arrays

    def random_action(self, mask: np.ndarray | None, generator: np.random.Generator) -> list[np.ndarray]:
        """Returns a random env action that the mask allows, as one array for each part of the action space."""
        actions = []
        column = 0
        for leaf in self.action.leaves:
            action = np.array(leaf.space.sample())
            for position, count in enumerate(leaf.choices if mask is not None else ()):
                legal = np.flatnonzero(np.asarray(mask)[column : column + count])
                if len(legal):  # a vector env may take a filler step from a final frame, where nothing is
                    action.flat[position] = generator.choice(legal) + np.ravel(leaf.space.start)[position]
                column += count
            actions.append(action)
        return actions

    def to_json(self) -> dict[str, Any]:
        return {
            "observation": space_to_json(self.observation.space),
            "action": space_to_json(self.action.space),
            "masked": self.has_own_masks,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Spaces:
        return cls(space_from_json(data["observation"]), space_from_json(data["action"]), data["masked"])

    def fits(self, other: object) -> bool:
        """Returns whether one policy can serve these spaces and `other`. The bounds of observations may differ."""
        return (
            isinstance(other, Spaces)
            and self.frame_specs == other.frame_specs
            and [leaf.choices for leaf in self.observation.leaves]
            == [leaf.choices for leaf in other.observation.leaves]
            and [one.space.is_chosen for one in self.observation.sets]
            == [one.space.is_chosen for one in other.observation.sets]
            and features_of(self.observation.space) == features_of(other.observation.space)
            and space_to_json(self.action.space) == space_to_json(other.action.space)
        )

    def how_to_fit(self, other: object) -> str:
        """Returns advice on how to make the spaces `other` fit these, such as to reorder the keys of a Dict."""
        ours = [spec.name for spec in (*self.frame_specs, *self.action_specs)]
        theirs = [spec.name for spec in (*other.frame_specs, *other.action_specs)] if isinstance(other, Spaces) else []
        if ours == theirs and self.observation.sets:
            return "make them equal, with the same `choose` and with room for the most items that either will have"
        if ours == theirs or sorted(ours) != sorted(theirs):
            return "make them equal"
        return (
            "the keys of a Dict are in another order. A config file sorts them, and so does Dict({...}), but "
            "Dict(key=...) does not. To set the order in a config, write its `spaces` as a list of [key, space] pairs"
        )

    def can_play(self, env: object) -> bool:
        """Returns whether a policy for these spaces can act in an env with the spaces `env`, which may lack masks."""
        return isinstance(env, Spaces) and self.fits(env.with_masks(env.masked or self.masked))

    def __str__(self) -> str:
        masks = " with masks" if self.has_own_masks else ""
        seen, done = (
            textwrap.shorten(str(side.space), 300, placeholder=" ...") for side in (self.observation, self.action)
        )
        return f"observations {seen} and actions {done}{masks}"


def _mask_parts(mask: Nest, space: Any) -> Iterator[np.ndarray]:
    """Yields the flat parts of a mask, which may be flat or nested as `space.sample(mask=...)` takes it."""
    if isinstance(mask, dict) and isinstance(space, Dict):
        for key, part in space.spaces.items():
            yield from _mask_parts(mask.get(key), part)
    elif mask is None:
        yield np.ones(sum(sum(leaf.choices) for leaf in _leaves(space, "action", ())), bool)
    elif isinstance(mask, tuple | list) and any(part is None or not np.isscalar(part) for part in mask):
        for index, part in enumerate(mask):
            yield from _mask_parts(part, space[index] if isinstance(space, Tuple) else space)
    else:
        yield np.ravel(mask)


def tensor_names(stem: str, leaves: Sequence[Leaf]) -> list[str]:
    """Returns a distinct lower-case name for each array of a space, such as `observation_price` or `action_0`."""
    names = [re.sub(r"[^a-z0-9_]", "_", "_".join(map(str, (stem, *leaf.path))).lower()) for leaf in leaves]
    return [name if names.count(name) == 1 else f"{name}_{i}" for i, name in enumerate(names)]
