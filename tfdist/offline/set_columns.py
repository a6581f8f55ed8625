"""Reads the columns of a table whose cells list the items of a set, and infers the space of such an observation."""

from __future__ import annotations

import ast
import contextlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from tfdist.core import cells
from tfdist.core.errors import ConfigError
from tfdist.core.experience import Nest
from tfdist.core.padding import SetLayout
from tfdist.core.sets import WHOLE_OBSERVATION, SetRules
from tfdist.core.spaces import ArraySpec, Layout, tensor_names
from tfdist.offline.chunks import TableChunk
from tfdist.offline.roles import Roles

_STEMS = ("observation_", "obs_")


def _lists_in(chunk: TableChunk, column: str) -> list[Any]:
    """Returns each cell of a column as Python lists, dicts and numbers, or as None if the cell is empty."""
    if not chunk.is_text(column):
        return chunk.values(column)
    parsed, positions = chunk.read_each(column, _parse)
    return [parsed[position] for position in positions]


def _parse(text: str) -> Any:
    if cells.is_gap(text):
        return None
    for parse in (json.loads, ast.literal_eval):  # pandas writes a list into a CSV file as Python prints it
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return parse(text.strip())
    raise ValueError(f"expected a list in JSON, but got {text!r:.80}")


class SetColumns:
    """Finds and reads the table columns of one set of items (a `Sequence` space) in the observation or the next one.

    Either one column's cells list whole items, or each field of the items has a column whose cells list its values.
    """

    def __init__(self, layout: SetLayout, stem: str, roles: Roles) -> None:
        self._layout = layout
        whole = layout.whole
        role = tensor_names(stem, [whole])[0]
        self.found = {role: _find(roles, role, stem)}
        """The table's columns for each name, such as `observation_jobs`, under which the set is looked for."""
        if layout.fields[0].path and not (len(self.found[role]) == 1 and whole.path):
            by_field = {name: _find(roles, name, stem) for name in tensor_names(role, layout.fields)}
            self.found = by_field if any(by_field.values()) else self.found
        self._has_whole_items = role in self.found

    def read(self, chunk: TableChunk, may_be_empty: np.ndarray | None) -> list[np.ndarray]:
        """Returns the set's padded arrays for a chunk. Only the rows that `may_be_empty` marks may have empty cells."""
        layout = self._layout
        columns = [columns[0] for columns in self.found.values()]
        sets = []
        for row, values in enumerate(zip(*(_lists_in(chunk, column) for column in columns), strict=True)):
            try:
                if None in values and (may_be_empty is None or not may_be_empty[row]):
                    raise ValueError("expected a list of items, but it is empty; write [] for a set that has none")
                given: list[Nest] = [[] if value is None else value for value in values]
                sets.append(
                    _checked(layout, layout.pad(given[0]) if self._has_whole_items else layout.pad_fields(given))
                )
            except ValueError as error:
                raise chunk.fault(row, ", ".join(columns), str(error)) from None
        return [np.stack(arrays) for arrays in zip(*sets, strict=True)]


def _checked(layout: SetLayout, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Casts one padded set's arrays to the dtypes of their spaces. Raises ValueError for a value that is wrong."""
    cast = []
    for field, leaf, array in zip(layout.fields, layout.items, arrays, strict=False):
        dtype = np.dtype("float32" if leaf.space.dtype.kind == "f" else leaf.space.dtype)
        cast.append(ArraySpec(field.name, leaf.shape, dtype).cast(array))
        if leaf.choices:
            leaf.check_indices(cast[-1], leaf.space.start)
    return [*cast, arrays[-1]]


def _find(roles: Roles, role: str, stem: str) -> list[str]:
    """Returns the table's columns for one part of the observation: `observation_jobs`, or else `obs_jobs` or `jobs`."""
    if found := roles.find(role):
        return found
    key = role.removeprefix(f"{stem}_")
    prefix = stem.removesuffix("observation")
    return next(([name] for name in (f"{prefix}obs_{key}", prefix + key) if name in roles.columns), [])


class ObservationColumns:
    """Finds the columns of an observation whose sets a table gives as lists of items, and reads those sets."""

    def __init__(self, layout: Layout, stem: str, roles: Roles) -> None:
        self.sets = {one: SetColumns(one, stem, roles) for one in layout.sets}
        names = zip(tensor_names(stem, layout.leaves), layout.leaves, strict=True)
        self.found = {role: _find(roles, role, stem) for role, leaf in names if layout.set_of(leaf) is None}
        """The table's columns, or [], for each name under which a part of the observation is looked for."""
        for columns in self.sets.values():
            self.found |= columns.found

    def read_sets(self, chunk: TableChunk, may_be_empty: np.ndarray | None) -> dict[str, np.ndarray]:
        """Returns the padded arrays of every set for a chunk, by the name of each array."""
        arrays: dict[str, np.ndarray] = {}
        for one, columns in self.sets.items():
            arrays |= dict(zip(one.names, columns.read(chunk, may_be_empty), strict=True))
        return arrays


def lists_items(layout: Layout, roles: Roles) -> bool:
    """Checks whether an observation has sets that a table gives as lists of items, and not as padded arrays."""
    names = tensor_names("observation", layout.leaves)
    return any(names[one.mask_position] not in roles.columns for one in layout.sets)


def read_item_masks(chunk: TableChunk, column: str, chosen: SetLayout, present: np.ndarray) -> np.ndarray:
    """Reads a column of action masks, and returns which items of the observed set each row's action may choose.

    A cell holds a flag for each item of the set, or for each action.
    """
    masks = []
    for row, own_mask in enumerate(_lists_in(chunk, column)):
        try:
            masks.append(chosen.action_mask(present[row], own_mask if present[row].any() else None, final=True))
        except ValueError as error:
            raise chunk.fault(row, column, str(error)) from None
    return np.array(masks)


def infer_space_with_sets(chunk: TableChunk, columns: Sequence[str], rules: SetRules) -> spaces.Space | None:
    """Infers an observation space from a table's first rows, or returns None if none of `columns` holds a set of items.

    A column holds a set if it lists objects or a varying number of lists, or if the `choose` setting names it as the
    set that actions pick from. That set may instead have a column for each field, such as `jobs_size` and `jobs_due`.
    """
    parts: dict[str, spaces.Space] = {}
    chosen_fields: dict[str, spaces.Space] = {}
    plain_columns = {}
    chosen_prefix = "" if rules.choose == WHOLE_OBSERVATION else f"{cells.column_key(rules.choose)}_"
    for column in columns:
        key = _key_of(column, rules)
        values = _lists_in(chunk, column) if key == rules.choose else _lists_if_any(chunk, column)
        items = [item for value in values if isinstance(value, list | tuple) for item in value]
        if key == rules.choose or _look_like_sets(values):
            parts[key] = spaces.Sequence(_item_space(items, column))
        elif rules.choose and items and key.startswith(chosen_prefix):
            chosen_fields[key.removeprefix(chosen_prefix)] = _item_space(items, column)
        else:
            plain_columns[key] = column
    if rules.choose and chosen_fields and rules.choose not in parts:
        parts[rules.choose] = spaces.Sequence(spaces.Dict(chosen_fields), stack=True)
    elif chosen_fields:
        plain_columns = {key: column for column in columns if (key := _key_of(column, rules)) not in parts}
    if not parts:
        return None
    parts |= {key: _box(_plain_shape(chunk, column)) for key, column in plain_columns.items()}
    return parts[WHOLE_OBSERVATION] if list(parts) == [WHOLE_OBSERVATION] else spaces.Dict(parts)


def _lists_if_any(chunk: TableChunk, column: str) -> list[Any]:
    """Returns a column's cells as Python values if they hold lists, or else []. The column may hold anything."""
    if chunk.is_text(column) and not any(
        text and text.lstrip().startswith(("[", "(")) for text in chunk.values(column)
    ):
        return []
    try:
        return _lists_in(chunk, column)
    except ConfigError:
        return []


def _key_of(column: str, rules: SetRules) -> str:
    """Returns the observation key that a column holds, such as `jobs` for `observation_jobs`.

    If the key is the one that the `choose` setting names, the setting's spelling is returned.
    """
    key = next((column.removeprefix(stem) for stem in _STEMS if column.startswith(stem)), column)
    key = WHOLE_OBSERVATION if key in ("obs", "observations") else key
    return rules.choose if rules.choose and cells.column_key(rules.choose) == key else key


def _look_like_sets(values: Iterable[Any]) -> bool:
    lists = [value for value in values if isinstance(value, list | tuple)]
    firsts = [value[0] for value in lists if value]
    is_uneven = len(set(map(len, lists))) > 1
    return any(isinstance(first, Mapping) or (is_uneven and isinstance(first, list | tuple)) for first in firsts)


def _item_space(items: Sequence[Nest], name: str) -> spaces.Space:
    """Infers the space of a set's items from examples. Each number, and each list of numbers, becomes a Box."""
    first: Nest = next((item for item in items if item is not None), None)
    if isinstance(first, Mapping):
        fields = {key: [item.get(key) for item in items if isinstance(item, Mapping)] for key in first}
        return spaces.Dict({key: _item_space(values, f"{name}.{key}") for key, values in fields.items()})
    with contextlib.suppress(ValueError):
        if np.asarray(first).dtype.kind in "biuf":
            return _box(np.shape(first))
    found = "has no item in the first rows" if first is None else f"holds {first!r:.80}, and not numbers"
    raise ConfigError(
        f"data: the set {name!r:.200} {found}. Set observation_space to a Sequence of the fields to read; any other "
        "field of an item is left out."
    )


def _plain_shape(chunk: TableChunk, column: str) -> tuple[int, ...]:
    try:
        width = chunk.numbers(column).shape[1]
    except ConfigError as error:
        raise ConfigError(
            f"{error}. Beside a set, each column must hold numbers; list those in data.columns.observation."
        ) from None
    return (width,) if width > 1 else ()


def _box(shape: tuple[int, ...]) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, shape)
