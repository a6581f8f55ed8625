"""Encodes a table's raw values as a network's inputs, and turns the network's action indices back into names.

The encoding is part of the observation and action spaces, so checkpoints, records and live agents all carry it.
"""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Any, ClassVar, TypeAlias

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Space

from tfdist.core import cells
from tfdist.core.cells import DAY_SECONDS, GAP_WORDS, YEAR_SECONDS, column_key, label_key, read_label

Encoded: TypeAlias = tuple[list[np.ndarray], list[np.ndarray]]
"""One table column as network inputs: arrays of numbers, each `[N, width]`, and of category codes, each `[N]`."""

OTHER, GAP, FIRST_CATEGORY = 0, 1, 2
"""The codes of a category that the encoding does not know, of a missing one, and of the first known one."""

UNLIKELY_TIME = (
    "a time that is a number must be a spreadsheet's serial date, or seconds, milliseconds, microseconds or "
    "nanoseconds since 1970, with one unit for all; or write it as 2024-12-31 23:59:00"
)


@dataclass(frozen=True)
class NumberFeature:
    """Encodes a table column of numbers, or of lists of numbers. A missing value becomes the column's mean."""

    kind: ClassVar[str] = "number"
    name: str
    means: tuple[float, ...]
    has_gaps: bool
    """True if the column had missing values in training. The network then gets an input that flags them."""
    currency: str = ""
    """The sign, such as "$", with which the training data wrote the column's amounts of money, if it had one."""
    currency_decimal_mark: str = "."
    """The decimal mark with which the training data wrote the column's numbers, with or without a currency sign."""

    @property
    def width(self) -> int:
        return len(self.means)

    @property
    def choices(self) -> list[int]:
        return [2] * self.has_gaps

    def read(self, values: Sequence[Any]) -> np.ndarray:
        """Parses a column's raw values as `[N, width]` numbers, with NaN for a missing value."""
        numbers = np.full((len(values), self.width), np.nan)
        for row, value in enumerate(values):
            found = np.ravel(self._numbers_in(value))
            if len(found) not in (0, self.width):
                raise ValueError(f"expected {self.width} numbers, but got {len(found)}")
            numbers[row, : len(found)] = found
        if (np.abs(numbers) > np.finfo(np.float32).max).any():
            raise ValueError("expected a finite number, or None for a gap")
        return numbers

    def _numbers_in(self, value: Any) -> Any:
        """Returns the number or the list of numbers in one raw value. A duration counts in seconds."""
        if isinstance(value, timedelta | np.timedelta64):
            return np.timedelta64(value) / np.timedelta64(1, "s")
        if isinstance(value, Decimal):
            return float(value)
        if isinstance(value, _NUMERIC):
            return value
        text = str(value)
        if self.currency and cells.split_currency(text)[0]:
            text = cells.without_currency(text, self.currency)
        return cells.read_numbers(text, self.currency_decimal_mark)

    def encode(self, numbers: np.ndarray) -> Encoded:
        gaps = np.isnan(numbers)
        return [np.where(gaps, self.means, numbers)], [gaps.any(1)] * self.has_gaps


@dataclass(frozen=True)
class TextFeature:
    """Encodes a table column of categories as integer codes. All unknown categories share one code, `OTHER`."""

    kind: ClassVar[str] = "text"
    width: ClassVar[int] = 0
    name: str
    categories: tuple[str, ...]
    other_spellings: tuple[str, ...] = ()
    """The rarer spellings of the categories in the training data, kept because exported models match exact text."""

    @property
    def choices(self) -> list[int]:
        return [FIRST_CATEGORY + len(self.categories)]

    @cached_property
    def _codes(self) -> dict[str, int]:
        return {label_key(category): code for code, category in enumerate(self.categories, FIRST_CATEGORY)}

    def read(self, values: Sequence[Any]) -> np.ndarray:
        """Returns the integer code of each raw value's category. Missing and unknown values have special codes."""
        labels = map(read_label, values)
        return np.array([GAP if x in GAP_WORDS else self._codes.get(label_key(x), OTHER) for x in labels], np.int32)

    def encode(self, codes: np.ndarray) -> Encoded:
        return [], [codes]


@dataclass(frozen=True)
class TimeFeature:
    """Encodes a column of times as their place in the training data's time range, and in the day, week and year."""

    kind: ClassVar[str] = "time"
    name: str
    first: int
    last: int
    """The latest time of the training data, in seconds since 1970. A later time counts as no later than this."""
    periods: tuple[int, ...]
    """The length in seconds of each cycle that the training data covered, such as a day."""
    has_weekdays: bool
    has_gaps: bool
    day_first: bool | None
    """True if the training data wrote dates as day/month/year, False for month/day/year, and None if unknown."""

    @property
    def width(self) -> int:
        return 1 + 2 * len(self.periods)

    @property
    def choices(self) -> list[int]:
        return [7] * self.has_weekdays + [2] * self.has_gaps

    @property
    def middle(self) -> int:
        """The midpoint of the training data's time range, which is used in place of a missing time."""
        return (self.first + self.last) // 2

    def read(self, values: Sequence[Any]) -> np.ndarray:
        """Parses raw values, which may be text, datetimes or numbers, as seconds since 1970. A missing one is NaN."""
        seconds = np.full(len(values), np.nan)
        numbers = seconds.copy()
        for row, value in enumerate(values):
            if isinstance(value, _REAL):
                numbers[row] = value
            elif cells.is_number(text := read_label(value)):
                numbers[row] = cells.read_number(text, ".")
            else:
                seconds[row] = cells.read_time(text, self.day_first)
        seconds = np.fmin(seconds, self.seconds_of(numbers))
        if np.isinf(seconds).any():
            raise ValueError(UNLIKELY_TIME)
        return seconds

    def seconds_of(self, numbers: np.ndarray) -> np.ndarray:
        """Converts times that are numbers to seconds since 1970. A number that is no likely time gives infinity."""
        is_time_of_day = max(-self.first, self.last) < YEAR_SECONDS
        seconds = np.floor(numbers) if is_time_of_day else seconds_since_1970(numbers)
        is_unlikely = np.abs(seconds) >= _LATEST_SECONDS
        if not self.first - YEAR_SECONDS <= 0 <= self.last + YEAR_SECONDS:
            # Numbers of other kinds, such as 2024 or 20241231, would be times in 1970.
            is_unlikely |= (seconds != 0) & (np.abs(seconds) < YEAR_SECONDS)
        return np.where(is_unlikely, np.inf, seconds)

    def encode(self, seconds: np.ndarray) -> Encoded:
        gaps = np.isnan(seconds)
        seconds = np.where(gaps, self.middle, seconds)
        numbers = [np.clip((seconds - self.first) / max(self.last - self.first, 1), 0, 1)]
        for period in self.periods:
            angles = seconds % period * (2 * math.pi / period)
            numbers += [np.sin(angles), np.cos(angles)]
        return [np.stack(numbers, 1)], [seconds // DAY_SECONDS % 7] * self.has_weekdays + [gaps] * self.has_gaps


Feature: TypeAlias = NumberFeature | TextFeature | TimeFeature

_FEATURE_KINDS: dict[str, Any] = {kind.kind: kind for kind in (NumberFeature, TextFeature, TimeFeature)}
_REAL = (int, float, np.integer, np.floating)
_NUMERIC = (*_REAL, np.bool_, np.ndarray, list, tuple)
_LATEST_SECONDS = 1e10  # the year 2286
_SERIAL_DATE_OF_1970 = 25_569


def are_serial_dates(numbers: np.ndarray) -> bool:
    """Checks whether times that are numbers have the size of a spreadsheet's serial dates, from 1908 to 2173."""
    return bool(3000 <= np.fmax.reduce(numbers, initial=0) < 100_000 and not (numbers < 0).any())


def seconds_since_1970(numbers: np.ndarray) -> np.ndarray:
    """Converts spreadsheet serial dates, or Unix times, to whole seconds since 1970.

    The unit of Unix times, from seconds to nanoseconds, is guessed from the largest number.
    """
    if are_serial_dates(numbers):
        return np.round((numbers - _SERIAL_DATE_OF_1970) * DAY_SECONDS)
    largest = np.fmax.reduce(np.abs(numbers), initial=0)
    per_second = next((unit for unit in (1, 1e3, 1e6, 1e9) if largest / unit < _LATEST_SECONDS), 1)
    return np.floor(numbers / per_second)


class TableRow(Dict):
    """The observation space of a policy that takes a table's raw values, as a mapping by column name.

    Its parts are what the network sees: `numbers`, `categories` or both.
    """

    def __init__(self, features: Sequence[Feature]) -> None:
        self.features = tuple(features)
        self.unseen: Counter[str] = Counter()
        """For each column, how many values had an unknown category, and so were encoded as `OTHER`."""
        parts: dict[str, Space] = {}
        if choices := [count for feature in features for count in feature.choices]:
            parts["categories"] = MultiDiscrete(choices, np.int32)
        if width := sum(feature.width for feature in features):
            parts["numbers"] = Box(-np.inf, np.inf, (width,))
        super().__init__(parts)

    def __repr__(self) -> str:
        return f"TableRow({', '.join(f'{feature.name}: {feature.kind}' for feature in self.features)})"

    def to_text(self) -> str:
        return _to_text([asdict(feature) | {"kind": feature.kind} for feature in self.features])

    @classmethod
    def from_text(cls, text: str) -> TableRow:
        features = json.loads(text, object_hook=lambda fields: {key: _frozen(item) for key, item in fields.items()})
        return cls([_FEATURE_KINDS[fields.pop("kind")](**fields) for fields in features])

    def encode(self, columns: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """Encodes parsed columns, one array for each feature, as a batch of the network's inputs."""
        numbers, categories = [], []
        for feature, column in zip(self.features, columns, strict=True):
            own_numbers, own_categories = feature.encode(column)
            numbers += own_numbers
            categories += own_categories
        batch = {}
        if categories:
            batch["categories"] = np.stack(categories, 1).astype(np.int32)
        if numbers:
            batch["numbers"] = np.concatenate(numbers, 1, dtype=np.float32)
        return batch

    def encode_one(self, row: Any) -> dict[str, np.ndarray]:
        """Encodes one row, a mapping of raw values by column, as the network's inputs. A bad row raises ValueError."""
        return {key: array[0] for key, array in self.encode_batch([row]).items()}

    def encode_batch(self, table: Any) -> dict[str, np.ndarray]:
        """Encodes a list of rows, a mapping of columns, or a pandas or Arrow table as a batch of network inputs."""
        if isinstance(table, dict) and table.keys() == self.spaces.keys() != {f.name for f in self.features}:
            return table  # a `Chief` yields batches that are encoded already
        if isinstance(table, list | tuple):
            rows = [self._pick(row) for row in table]
            columns: list[Any] = [[row[position] for row in rows] for position in range(len(self.features))]
        else:
            columns = self._pick(table.to_pydict() if hasattr(table, "to_pydict") else table)
        if any(isinstance(column, str) or not hasattr(column, "__len__") for column in columns):
            raise ValueError("a batch needs a list of values for each column. For a single row, put it in a list.")
        if len(lengths := {len(column) for column in columns}) > 1 or 0 in lengths:
            raise ValueError(f"the columns of a batch need one length above 0, but have {sorted(lengths)}")
        return self.encode(
            [self._read(feature, list(column)) for feature, column in zip(self.features, columns, strict=True)]
        )

    def _read(self, feature: Feature, values: Sequence[Any]) -> np.ndarray:
        try:
            found = feature.read(values)
        except (TypeError, ValueError) as error:
            raise ValueError(f"observation[{feature.name!r}]: {error}") from None
        if isinstance(feature, TextFeature) and (unseen := int((found == OTHER).sum())):
            self.unseen[feature.name] += unseen
        return found

    def _pick(self, named: Any) -> list[Any]:
        """Returns each column's value from a mapping by name. A name may omit its prefix: `cpu` for `context_cpu`."""
        names = [feature.name for feature in self.features]
        if not hasattr(named, "items"):
            raise ValueError(
                f"this policy learned from a table with text, times or gaps, so an observation is a mapping with the "
                f"keys {', '.join(names):.300}, but got {named!r:.100}"
            )
        given = _flattened(named)
        picked = []
        for name in names:
            key = name if name in given else name.partition("_")[2]
            if key != name and (key not in given or key in names):
                raise ValueError(f"the observation has no {name!r}, only {list(given)!r:.300}; for a gap, pass None")
            picked.append(given[key])
        return picked


def _to_text(data: Any) -> str:
    """Returns data as JSON with each $ escaped, so that a config never expands a ${env:NAME} inside it."""
    return json.dumps(data).replace("$", "\\u0024")


def _frozen(item: Any) -> Any:
    return tuple(item) if isinstance(item, list) else item


_cached_key = lru_cache(4096)(column_key)


def _flattened(named: Any, prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in named.items():
        key = prefix + _cached_key(name)
        flat.update(_flattened(value, f"{key}_") if isinstance(value, Mapping) else {key: value})
    return flat


class NamedChoices(Discrete):
    """A Discrete action space whose actions have names or ids. The network works with their indices."""

    def __init__(self, names: Sequence[str] | Sequence[int]) -> None:
        super().__init__(len(names))
        self.names = tuple(names)
        self._positions = {label_key(str(name)): position for position, name in enumerate(names)}
        fits_int64 = all(isinstance(name, int) and -(2**63) <= name < 2**63 for name in names)
        self.array = np.array(names, np.int64 if fits_int64 else object)
        """The actions' names as a NumPy array, for looking up a batch of action indices."""

    def __repr__(self) -> str:
        return f"NamedChoices({', '.join(map(repr, self.names))})"

    def to_text(self) -> str:
        return _to_text(self.names)

    @classmethod
    def from_text(cls, text: str) -> NamedChoices:
        return cls(json.loads(text))

    def find(self, name: object) -> int | None:
        """Returns the position of a name, or None if the name is not one of the choices."""
        return self._positions.get(label_key(read_label(name)))

    def position_of(self, name: object) -> int:
        """Returns the position of a name. Raises ValueError if the name is not one of the choices."""
        if (position := self.find(name)) is None:
            raise ValueError(f"the action {name!r:.100} is not one of {list(self.names)!r:.300}")
        return position


def features_of(space: Space) -> tuple[Feature, ...]:
    """Returns the encoder of each table column in a `TableRow` observation space, or () for any other space."""
    return space.features if isinstance(space, TableRow) else ()


def without_encoding(space: Space) -> Space:
    """Returns a plain Gymnasium space that holds the network's numbers in place of raw table values and names."""
    if isinstance(space, Dict):
        return Dict([(key, without_encoding(part)) for key, part in space.spaces.items()])
    return Discrete(space.n) if isinstance(space, NamedChoices) else space


def has_encoding(space: Space) -> bool:
    """Checks whether a space takes a table's raw values, or has choices with names."""
    parts = space.spaces.values() if isinstance(space, Dict) else ()
    return isinstance(space, TableRow | NamedChoices) or any(isinstance(part, NamedChoices) for part in parts)


def with_names(space: Space, actions: Any) -> Any:
    """Replaces each action index with that action's name, in one action or a batch, where `space` gives names."""
    if isinstance(space, NamedChoices):
        return space.array[actions] if np.ndim(actions) else space.names[actions]
    if isinstance(space, Dict) and has_encoding(space):
        return {key: with_names(part, actions[key]) for key, part in space.spaces.items()}
    return actions


def with_positions(space: Space, actions: Any) -> Any:
    """Replaces each action's name with its index, in one action or a batch. Raises ValueError for an unknown name."""
    if isinstance(space, NamedChoices):
        return np.array(list(map(space.position_of, actions))) if np.ndim(actions) else space.position_of(actions)
    if not (isinstance(space, Dict) and has_encoding(space)):
        return actions
    if isinstance(actions, list):
        return [with_positions(space, action) for action in actions]
    if not hasattr(actions, "keys") or any(key not in actions for key in space.spaces):
        raise ValueError(f"an action is a mapping with the keys {', '.join(space.spaces)}, but got {actions!r:.100}")
    return {key: with_positions(part, actions[key]) for key, part in space.spaces.items()}
