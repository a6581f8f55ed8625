"""Finds the rows of a CSV file that sum up other rows, such as a spreadsheet's totals and subtotals."""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from tfdist.core.errors import ConfigError
from tfdist.offline.chunks import TableChunk, TableReader

_COMPOUND_TOTAL = r"(grand|sub|.*\S[ -]+)totals?"
_TOTAL_LABEL = rf"{_COMPOUND_TOTAL}|totals?( .*)?|sum|summe|gesamt|average|mean|合計|合计"
_STATISTIC = "total|sum|result|count|average|mean|median|max|min|product|stdd?evp?|varp?"
_SUBTOTAL_LABEL = re.compile(rf"(.*\S) +(?:{_STATISTIC}):?", re.IGNORECASE)
_MOST_CLOSING_TOTALS = 3
_LEAST_ROWS_OF_AN_UNLABELLED_TOTAL = 10


class TotalsFilter:
    """Removes a CSV file's summary rows, such as a spreadsheet's totals and subtotals.

    A label such as "Total" is not enough, since it may be a category or an action. A labelled row is removed if it has
    no action, if its reward is the sum of the rewards above it, or if such labels occur only in the last few rows. A
    last row whose reward is that sum needs no label. A compound label, such as "email Total" or "Subtotal", is never
    an action, so a row with one in the action's column is always removed.
    """

    def __init__(self, reader: TableReader, action: str, reward: str | None) -> None:
        self.left_out = 0
        self._leftmost = reader.leftmost
        self._subtotals = _Subtotals(reader)
        self._action = action
        self._reward = reward
        self._sums = np.zeros(2)  # of the rewards since the start, and since the last total
        self._paid_rows = 0
        self._largest = 0.0
        self._label_is_a_category = False

    def __call__(self, chunk: TableChunk) -> TableChunk:
        is_total = chunk.has_label(self._action, _COMPOUND_TOTAL) | self._find_subtotals(chunk)
        is_labelled = np.any([is_total, *(chunk.has_label(column, _TOTAL_LABEL) for column in self._leftmost)], 0)
        for row in np.flatnonzero(is_labelled).tolist():
            is_total[row] |= chunk.is_blank(row, self._action)
        rewards = np.zeros(len(chunk))
        if self._reward and not is_total.all():
            with contextlib.suppress(ConfigError):  # the reader of the rows reports a bad reward
                rewards[~is_total] = np.nan_to_num(chunk.filtered(~is_total).numbers(self._reward)[:, 0])
        start = 0
        for row in np.union1d(np.flatnonzero(is_labelled), np.arange(len(chunk))[-1:][: chunk.is_last]).tolist():
            self._add(rewards[start:row])
            is_sum = bool(rewards[row]) and bool(np.isclose(rewards[row], self._sums, rtol=1e-4).any())
            if is_labelled[row]:
                closes = chunk.is_last and len(chunk) - row <= _MOST_CLOSING_TOTALS and is_labelled[row:].all()
                is_total[row] |= not self._label_is_a_category and (closes or (is_sum and self._paid_rows > 1))
                self._label_is_a_category |= not is_total[row]
            elif is_sum and self._paid_rows >= _LEAST_ROWS_OF_AN_UNLABELLED_TOTAL:
                is_total[row] = abs(rewards[row]) > 2 * self._largest
            self._sums[1] *= not is_total[row]
            start = row + is_total[row]
        self._add(rewards[start:])
        self.left_out += int(is_total.sum())
        return chunk.filtered(~is_total) if is_total.any() else chunk

    def _find_subtotals(self, chunk: TableChunk) -> np.ndarray:
        """Returns, for each row, whether it holds a statistic of a group, under a label such as "email Count"."""
        is_subtotal = np.zeros(len(chunk), bool)
        for column in {*self._leftmost, self._action}:
            rows = np.flatnonzero(chunk.has_label(column, _SUBTOTAL_LABEL.pattern)).tolist()
            if rows:
                is_subtotal |= self._subtotals.rows_in(chunk, column)
                is_subtotal[rows] |= [chunk.is_blank(row, self._action) for row in rows]
        return is_subtotal

    def _add(self, rewards: np.ndarray) -> None:
        self._sums += rewards.sum()
        self._paid_rows += int(np.count_nonzero(rewards))
        self._largest = max(self._largest, np.abs(rewards).max(initial=0))


class _Subtotals:
    """Tells a subtotal's label, such as "email Count", from a name that only looks like one, such as "Pro Max".

    A subtotal always stands beside the rows of its group, here "email". Its label occurs once, unless the groups are
    nested, and then the file also has a row such as "Grand Count". So the whole file is read if it has such a label.
    """

    def __init__(self, reader: TableReader) -> None:
        self._reader = reader
        self._labels: dict[str, set[str]] = {}

    def rows_in(self, chunk: TableChunk, column: str) -> np.ndarray:
        """Returns, for each row, whether its cell in `column` is the label of a subtotal."""
        if column not in self._labels:
            cells = (cell for other in self._reader.chunks() for cell in other.labels(column))
            counts = _labels_beside_their_groups(cells)
            self._labels[column] = {label for label, count in counts.items() if count == 1 or self._has_grand_total}
        return np.array([cell in self._labels[column] for cell in chunk.labels(column)])

    @cached_property
    def _has_grand_total(self) -> bool:
        return any(
            chunk.has_label(column, f"grand ({_STATISTIC})").any()
            for chunk in self._reader.chunks()
            for column in self._reader.leftmost
        )


def _labels_beside_their_groups(cells: Iterable[str]) -> dict[str, int]:
    """Counts each label such as "email Count" that is always next to "email", or to another subtotal of that group."""
    counts = Counter[str]()
    strays = set()
    for (before, cell), (_, after) in itertools.pairwise(itertools.pairwise(itertools.chain([""], cells, [""]))):
        if group := _group_of(cell):
            counts[cell] += 1
            is_beside = any(group in (other, _group_of(other)) for other in (before, after) if other != cell)
            if not is_beside and group.lower() != "grand":
                strays.add(cell)
    return {label: count for label, count in counts.items() if label not in strays}


def _group_of(label: str) -> str | None:
    """Returns the group that a label such as "email Count" would sum up, or None for any other text."""
    found = _SUBTOTAL_LABEL.fullmatch(label)
    return found[1] if found else None
