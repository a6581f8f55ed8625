"""Scans a table's observation and action columns once, to infer their spaces and how to encode their values."""

from __future__ import annotations

import contextlib
import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Space

from tfdist.core import cells
from tfdist.core.cells import DAY_SECONDS, GAP_WORDS, YEAR_SECONDS
from tfdist.core.encoding import (
    Feature,
    NamedChoices,
    NumberFeature,
    TableRow,
    TextFeature,
    TimeFeature,
    are_serial_dates,
    seconds_since_1970,
)
from tfdist.core.errors import ConfigError
from tfdist.offline.chunks import TableChunk

MISSING_LABELS = frozenset({"", "NULL", "null", "\\N", "NaN", "nan", "<NA>"})
"""The texts that count as missing in an action or stream id column. "None" and "NA" do not, as they may be names."""

_MOST_COUNTED = 20_000
_MOST_CATEGORIES = 1000
_FEW_CATEGORIES = 32
_LEAST_ROWS_OF_A_CATEGORY = 5
_MOST_NUMBERED_CHOICES = 1000
_MOST_NAMED_CHOICES = 10_000
_YEAR_1980 = 10 * YEAR_SECONDS
_YEAR_2100 = 130 * YEAR_SECONDS
_NAME_OF_A_DATE = re.compile(r"(?<![a-z])(?<!to_)(date|datetime|timestamp)(?![a-z])")
_NAME_OF_A_TIME = re.compile(r"date|time|epoch|(^|_)ts(_|$)|ed_?(at|on)$|created|modified")


class ColumnSurvey:
    """Gathers statistics of one table column in bounded memory, to infer its type and its encoding."""

    def __init__(self, name: str, is_category: bool = False, day_first: bool | None = None) -> None:
        self.name = name
        self.is_empty = True
        self._column = name
        self._is_category = is_category
        self._day_first = day_first
        self._kinds: Counter[str] = Counter()
        """Counts the column's cells by kind: "gap", "flag", "number", "money", "unit" (5 kg), "time" or "text"."""
        self._faults: dict[str, ConfigError] = {}
        """For "number" and "time", the error for the first cell that cannot be read as one."""
        self._labels: Counter[str] = Counter()
        self._has_all_labels = True
        self.numbers = Moments()
        self._times = {day_first: Moments() for day_first in (True, False)}
        self._hours: set[int] = set()
        self._day_orders: set[bool] = set()
        self._ambiguous_date: ConfigError | None = None
        self._numbers_are_times = True
        self._currency = ""
        self._decimal_mark = "."

    def add(self, chunk: TableChunk, column: str) -> None:
        """Updates the column's statistics with a chunk of rows. `column` is the column's name in that chunk."""
        self._column = column
        self.is_empty = False
        plain = None if self._is_category else chunk.plain_numbers(self._column)
        if plain is not None:
            self._add_plain_numbers(chunk, plain)
        elif not self._is_category and (seconds := chunk.plain_times(column)) is not None:
            gaps = int(np.isnan(seconds).sum())
            self._kinds.update(gap=gaps, time=len(chunk) - gaps)
            self._note_fault("number", chunk, int(np.argmin(np.isnan(seconds))), "expected a number, but got a time")
            self._add_seconds(np.stack([seconds, seconds], 1))
            if len(self._labels) <= _MOST_CATEGORIES:
                self._count(*chunk.distinct(column))
        else:
            self._add_text(chunk)

    def _add_plain_numbers(self, chunk: TableChunk, plain: np.ndarray) -> None:
        gaps = int(np.isnan(plain).all(1).sum())
        self._kinds.update(gap=gaps, number=len(chunk) - gaps)
        self._add_numbers(chunk, plain)
        if gaps < len(chunk) and "time" not in self._faults:
            self._note_fault("time", chunk, int(np.argmin(np.isnan(plain).all(1))), "expected a date or a time")
        # A column that has had only a few whole numbers may yet turn out to be categories or ids.
        self._has_all_labels &= plain.shape[1] == 1 and self.numbers.are_whole
        self._has_all_labels &= len(self._labels) <= _MOST_NUMBERED_CHOICES
        if self._has_all_labels:
            self._count(*chunk.distinct(self._column))

    def _add_text(self, chunk: TableChunk) -> None:
        texts, positions = chunk.distinct(self._column)
        self._count(texts, positions)
        if self._is_category:
            return
        kinds = np.array([_kind_of(text) for text in texts])[positions]
        self._kinds.update(dict(zip(*np.unique(kinds, return_counts=True), strict=True)))
        if "number" not in self._faults:
            try:
                self._add_numbers(chunk, chunk.numbers(self._column))
            except ConfigError as error:
                self._faults["number"] = error
        self._currency = self._currency or chunk.currencies.get(self._column, "")
        is_one_number = "number" not in self._faults and self.numbers.width == 1
        if is_one_number and (self._currency or re.search("[.,]", "".join(texts))):
            self._decimal_mark = chunk.decimal_mark(self._column)
        if (is_other := ~np.isin(kinds, ("gap", "time"))).any():
            row = int(np.argmax(is_other))
            self._note_fault("time", chunk, row, f"expected a date or a time, but got {texts[positions[row]]!r:.80}")
        elif "time" not in self._faults:
            self._add_times(chunk, texts, positions)

    def _note_fault(self, kind: str, chunk: TableChunk, row: int, problem: str) -> None:
        self._faults.setdefault(kind, chunk.fault(row, self._column, f"{problem}; mend the cell, or leave it empty"))

    def _count(self, texts: Sequence[str], positions: np.ndarray) -> None:
        for text, count in zip(texts, np.bincount(positions).tolist(), strict=True):
            self._labels[cells.read_label(text)] += count
        if len(self._labels) > _MOST_COUNTED:
            self._labels = Counter(dict(self._labels.most_common(_MOST_COUNTED // 2)))
            self._has_all_labels = False

    def _add_numbers(self, chunk: TableChunk, numbers: np.ndarray) -> None:
        if np.isnan(numbers).all():
            self.numbers.has_gaps = True
        elif self.numbers.width not in (0, numbers.shape[1]):
            problem = f"it has {numbers.shape[1]} numbers, but others have {self.numbers.width}"
            raise chunk.fault(int(np.argmin(np.isnan(numbers).all(1))), self._column, problem)
        else:
            if np.isinf(numbers).any():
                self._note_fault("number", chunk, int(np.argmax(np.isinf(numbers).any(1))), "expected a finite number")
            self.numbers.add(np.where(np.isinf(numbers), np.nan, numbers))
            self._numbers_are_times = self._numbers_are_times and _are_times(self.name, numbers)
            if self._numbers_are_times:
                self._add_seconds(seconds_since_1970(numbers[:, 0])[:, None].repeat(2, 1))

    def _add_times(self, chunk: TableChunk, texts: Sequence[str], positions: np.ndarray) -> None:
        # A later file may show the order of day and month, so the range is kept under both orders.
        self._day_orders.update(order for text in texts if (order := cells.day_first_of(text)) is not None)
        seconds = np.full((len(texts), 2), np.nan)
        for position, text in enumerate(texts):
            try:
                seconds[position] = cells.read_time(text, None)
            except cells.AmbiguousCell as error:
                seconds[position] = [cells.read_time(text, day_first) for day_first in self._times]
                row = int(np.argmax(positions == position))
                self._ambiguous_date = self._ambiguous_date or chunk.fault(row, self._column, str(error))
        self._add_seconds(seconds)

    def _add_seconds(self, seconds: np.ndarray) -> None:
        """Updates the column's range of times, and the hours of the day that occur in it.

        `seconds` is `[N, 2]`: each cell as seconds since 1970, once read with the day first and once with the month
        first.
        """
        for moments, column in zip(self._times.values(), seconds.T, strict=True):
            moments.add(column[:, None])
        self._hours.update((seconds[~np.isnan(seconds)] % DAY_SECONDS // 3600).astype(int).tolist())

    def kind(self) -> str:
        """Returns the type of most of the column's cells: "number", "time" or "text".

        It raises ConfigError if a column of numbers or times has a cell that is not one.
        """
        kinds = self._kinds
        filled = kinds.total() - kinds["gap"]
        if self._is_category or not filled:
            return "text"
        numbers = kinds["number"] + kinds["money"] + kinds["unit"]
        kind = "time" if 2 * kinds["time"] >= filled else "text"
        if 2 * numbers >= filled or numbers + kinds["flag"] == filled:
            kind = "number"
        if kind in self._faults:
            has_text = kinds["text"] or (kinds["unit"] and len(self._labels) <= _FEW_CATEGORIES)
            hint = f". If the column holds categories, set data.categories=[{self.name}]" if has_text else ""
            raise ConfigError(f"{self._faults[kind]}{hint}")
        return kind

    def feature(self) -> Feature:
        """Returns the encoder that turns this column into network inputs, as numbers, times or categories."""
        kind = self.kind()
        if kind == "number":
            means = tuple(self.numbers.means.tolist())
            return NumberFeature(self.name, means, self.numbers.has_gaps, self._currency, self._decimal_mark)
        if kind == "time":
            return self._time_feature()
        return self._text_feature()

    def raw_feature(self) -> Feature:
        """Returns the column's encoder for a policy whose inputs are raw cell values.

        Unlike `feature`, it treats a yes/no column as text, and a column of numeric timestamps as times.
        """
        feature = self.feature()
        if not isinstance(feature, NumberFeature):
            return feature
        # Every tool reads "yes" as text, so an export must take it as text.
        if not self._kinds["number"] and any(label.lower() in ("yes", "no") for label in self._labels):
            return self._text_feature()
        return self._time_feature() if self._numbers_are_times and not self._currency else feature

    def _text_feature(self) -> TextFeature:
        groups = self._spellings(GAP_WORDS)
        counts = {label: sum(self._labels[spelling] for spelling in group) for label, group in groups.items()}
        least = 1 if len(counts) <= _FEW_CATEGORIES else _LEAST_ROWS_OF_A_CATEGORY
        commonest = sorted(counts, key=lambda label: (-counts[label], label))[:_MOST_CATEGORIES]
        categories = sorted(label for label in commonest if counts[label] >= least)
        return TextFeature(self.name, tuple(categories), tuple(x for label in categories for x in groups[label][1:]))

    def _spellings(self, missing: frozenset[str]) -> dict[str, list[str]]:
        """Returns all spellings of each category in the column, keyed by the commonest.

        Texts in `missing` are skipped.
        """
        groups: dict[str, list[str]] = {}
        for label in sorted(self._labels.keys() - missing, key=lambda label: (-self._labels[label], label)):
            groups.setdefault(cells.label_key(label), []).append(label)
        return {group[0]: group for group in groups.values()}

    def _time_feature(self) -> TimeFeature:
        day_first = self._day_first
        if day_first is None and len(self._day_orders) == 1:
            (day_first,) = self._day_orders
        if self._ambiguous_date and day_first is None:
            raise self._ambiguous_date
        times = self._times[day_first is not False]
        first, last = int(times.low[0]), int(times.high[0])
        # A cycle that the data does not cover would be a constant in training, and a surprise afterwards.
        periods = [DAY_SECONDS, DAY_SECONDS // 2] * (len(self._hours) >= 4)
        periods += [YEAR_SECONDS] * (last - first >= 0.95 * YEAR_SECONDS)
        has_weekdays = last - first >= 6 * DAY_SECONDS
        return TimeFeature(self.name, first, last, tuple(periods), has_weekdays, bool(self._kinds["gap"]), day_first)

    @property
    def is_numeric_action(self) -> bool:
        """True if the column's actions are numbers, and False if they are names, even such as "5 mg" or "007"."""
        names = self._labels.keys() - MISSING_LABELS
        words = sum(self._kinds[kind] for kind in ("text", "money", "unit"))
        words += sum(self._labels[name] for name in names if cells.is_gap(name))
        has_words = 20 * words > self._kinds.total() and len(names) <= _MOST_NUMBERED_CHOICES and self._has_all_labels
        return not has_words and not any(re.fullmatch(r"0[0-9]+", name) for name in names) and self.kind() == "number"

    def action_space(self) -> Space:
        """Infers an action space from the column: discrete for names and whole numbers, and otherwise a Box."""
        names = sorted(self._spellings(MISSING_LABELS))
        if not self.is_numeric_action:
            if not names:
                raise ConfigError(
                    f"data: the action's column {self.name} is empty; name another in data.columns.action"
                )
            if len(names) > _MOST_NAMED_CHOICES or not self._has_all_labels:
                raise ConfigError(f"data: {self.name} has over {_MOST_NAMED_CHOICES:,} actions; keep the commonest")
            are_ids = all(re.fullmatch(r"0|[1-9][0-9]*", name) for name in names)
            return NamedChoices(sorted(map(int, names)) if are_ids else names)
        numbers = self.numbers
        if not numbers.are_whole:
            return Box(numbers.low.astype(np.float32), numbers.high.astype(np.float32))
        counts = numbers.high - numbers.low + 1
        is_small = max(-numbers.low.min(), numbers.high.max()) < 2**31 and counts.max() <= _MOST_NUMBERED_CHOICES
        if numbers.width > 1 and is_small:
            return MultiDiscrete(counts.astype(np.int64), start=numbers.low.astype(np.int64))
        if numbers.width > 1 or len(names) > _MOST_NUMBERED_CHOICES or not self._has_all_labels:
            raise ConfigError(
                f"data: the actions in {self.name} could be choices or amounts. For amounts, set action_space. For "
                f"choices, set data.categories=[{self.name}]."
            )
        ids = sorted({whole_number(name) for name in names if not cells.is_gap(name)})
        # Choices that are numbered from 0 stay so, as an env has them, even if the log lacks a few.
        is_numbered = len(ids) == counts[0] or (ids[0] == 0 and 2 * len(ids) > counts[0])
        return Discrete(int(counts[0]), start=ids[0]) if is_small and is_numbered else NamedChoices(ids)


def whole_number(label: str) -> int:
    """Parses a cell as an integer, keeping every digit of a 64-bit id. Raises ValueError if it is not one."""
    if re.fullmatch(r"[-+]?\d+", label):
        return int(label)
    number = cells.read_number(label, "," if "." in label else ".")
    if not number.is_integer():
        raise ValueError(f"expected a whole number, but got {label!r:.80}")
    return int(number)


def could_be_times(name: str, numbers: np.ndarray) -> bool:
    """Checks whether a column's `[N, width]` numbers, read as timestamps, would all lie between 1980 and 2100.

    Spreadsheet dates (counts of days) look like many other numbers, so they count only if `name` suggests a date.
    """
    if numbers.shape[1] != 1 or (are_serial_dates(numbers[:, 0]) and not _NAME_OF_A_DATE.search(name)):
        return False
    seconds = seconds_since_1970(numbers[:, 0])
    return bool(_YEAR_1980 <= np.fmin.reduce(seconds) <= np.fmax.reduce(seconds) <= _YEAR_2100)


def _are_times(name: str, numbers: np.ndarray) -> bool:
    """Checks whether a column's numbers are timestamps: in a likely range, and named as times or all at midnight."""
    if _NAME_OF_A_TIME.search(name) and could_be_times(name, numbers):
        return True
    if numbers.shape[1] != 1 or not could_be_times("", np.fmax.reduce(numbers, keepdims=True)):
        return False
    return not np.nansum(seconds_since_1970(numbers[:, 0]) % DAY_SECONDS)


def _kind_of(text: str) -> str:
    if cells.is_gap(text):
        return "gap"
    if cells.is_flag(text):
        return "flag"
    with contextlib.suppress(ValueError):
        cells.read_numbers(text, ".")
        return "number"
    if cells.split_currency(text)[0]:
        return "money"
    try:
        cells.read_time(text, None)
    except cells.AmbiguousCell:
        pass
    except ValueError:
        return "unit" if cells.resembles_numbers(text) else "text"
    return "time"


class Moments:
    """Tracks the mean and the range of each column of `[rows, width]` arrays that arrive in chunks, ignoring NaN."""

    def __init__(self) -> None:
        self.width = 0
        self.has_gaps = False
        self.are_whole = True
        self.low = np.array([math.inf])
        self.high = np.array([-math.inf])
        self._sums = np.zeros(1)
        self._counts = np.zeros(1)

    @property
    def means(self) -> np.ndarray:
        return self._sums / np.maximum(self._counts, 1)

    def add(self, numbers: np.ndarray) -> None:
        is_gap = np.isnan(numbers)
        self.width = numbers.shape[1]
        self.has_gaps |= bool(is_gap.any())
        self.are_whole = self.are_whole and bool((is_gap | (numbers == numbers.round())).all())
        self.low = np.fmin(self.low, np.fmin.reduce(numbers))
        self.high = np.fmax(self.high, np.fmax.reduce(numbers))
        self._sums = self._sums + np.nansum(numbers, 0)
        self._counts = self._counts + (~is_gap).sum(0)


def observation_space(surveys: Sequence[ColumnSurvey]) -> Space:
    """Infers the observation space: a flat Box if every cell is a number, or else a `TableRow` of raw values."""
    features = [survey.feature() for survey in surveys]
    if all(isinstance(feature, NumberFeature) and not feature.has_gaps for feature in features):
        return Box(-np.inf, np.inf, (sum(feature.width for feature in features),))
    return TableRow([survey.raw_feature() for survey in surveys])


def action_space(surveys: Sequence[ColumnSurvey]) -> Space:
    """Infers the action space from the action's columns. If several columns hold names or ids, it is a Dict."""
    if len(surveys) == 1:
        return surveys[0].action_space()
    if all(survey.is_numeric_action for survey in surveys):
        moments = [survey.numbers for survey in surveys]
        low, high = np.concatenate([one.low for one in moments]), np.concatenate([one.high for one in moments])
        if not all(one.are_whole for one in moments):
            return Box(low.astype(np.float32), high.astype(np.float32))
        named = [space for survey in surveys if isinstance(space := survey.action_space(), NamedChoices)]
        has_ids = any(2 * space.n < np.ptp(space.array) or np.abs(space.array).max() >= 2**31 for space in named)
        if not has_ids:
            return MultiDiscrete((high - low + 1).astype(np.int64), start=low.astype(np.int64))
    return Dict([(survey.name, survey.action_space()) for survey in surveys])
