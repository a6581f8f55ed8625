"""Validates a table's cells against observation and action spaces, and converts them to arrays of transitions."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from gymnasium.spaces import Box

from tfdist.config.values import suggestion
from tfdist.core.cells import column_key, read_label
from tfdist.core.encoding import OTHER, Feature, NamedChoices, TableRow, TextFeature, TimeFeature
from tfdist.core.errors import ConfigError
from tfdist.core.key_order import mask_columns
from tfdist.core.padding import SetLayout
from tfdist.core.spaces import LARGEST_FLOAT32, Leaf, Spaces, tensor_names
from tfdist.offline.chunks import TableChunk
from tfdist.offline.roles import MASK_ROLES, SCALAR_ROLES, Roles
from tfdist.offline.rows import NO_STREAM, Rows, row_type, set_parts
from tfdist.offline.seal import ACTION_PART_NAMED_MASK
from tfdist.offline.set_columns import ObservationColumns, lists_items, read_item_masks
from tfdist.offline.survey import MISSING_LABELS, whole_number

_OWN_SPACES = ". A run takes text and gaps only if it learns its spaces from them, with no env, masks or spaces given"


@dataclass
class Tally:
    """Counts the cells and rows of a dataset that were replaced or left out in reading, to report them to the user."""

    unseen: Counter[str] = field(default_factory=Counter)
    """For each column, the number of cells with an unknown category, which were read as "other"."""
    totals: int = 0
    rows_with_gaps: int = 0
    """The number of rows left out of an evaluation, because they have missing values that the policy cannot take."""
    lost_rewards: int = 0
    guessed_rewards: int = 0


class RowDecoder:
    """Converts chunks of one table into validated transitions: a structured array with a row for each decision."""

    def __init__(
        self,
        roles: Roles,
        spaces: Spaces,
        tally: Tally,
        *,
        needs_rewards: bool,
        is_scoring: bool,
        recorded: Spaces | None,
        elapsed: str | None = None,
    ) -> None:
        """Finds the table's columns. If a live agent wrote the table, `recorded` are the spaces that it names."""
        self._spaces = spaces
        self._tally = tally
        self._table_name = roles.table_name
        self._is_scoring = is_scoring  # a table for evaluation may hold unknown actions and missing values
        self._is_record = recorded is not None
        self._mask_columns = mask_columns((recorded or spaces).action, spaces.action)
        self._read_stream = str.strip if roles.settings.as_release_0_2 else _stream_label
        # A record holds observations and actions that are already encoded.
        observation = spaces.observation.space
        self._table_row = observation if isinstance(observation, TableRow) and not self._is_record else None
        self._observation = _by_role("observation", spaces.observation.leaves)
        self._next = _by_role("next_observation", spaces.observation.leaves)
        self._action = _by_role("action", spaces.action.leaves)
        if ACTION_PART_NAMED_MASK in roles.columns:
            self._action = {
                ACTION_PART_NAMED_MASK if x == "action_mask" else x: leaf for x, leaf in self._action.items()
            }
        self._with_sets: dict[str, ObservationColumns] = {}
        if lists_items(spaces.observation, roles):
            stems = ("observation", "next_observation")
            self._with_sets = {stem: ObservationColumns(spaces.observation, stem, roles) for stem in stems}
        self.found = self._find_columns(roles, needs_rewards)
        """The table's column names for each part of a decision that it holds, such as "observation" or "reward"."""
        if elapsed:
            self.found["elapsed"] = [column := column_key(elapsed)]
            if column not in roles.columns:
                raise ConfigError(
                    f"elapsed: {roles.table_name} has no {column}; {suggestion(column, roles.columns):.500}"
                )
        self.has_next = any(role.startswith("next_observation") for role in self.found)

    def _find_columns(self, roles: Roles, needs_rewards: bool) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        if self._table_row:
            observed = ["observation"]
            following = ["next_observation"]
            found["observation"] = self._feature_columns(roles, self._table_row)
        elif self._with_sets:
            observed, following = (list(columns.found) for columns in self._with_sets.values())
            found = {role: names for own in self._with_sets.values() for role, names in own.found.items() if names}
        else:
            observed = list(self._observation)
            following = list(self._next)
        for role, leaf in self._action.items():
            if len(leaf.path) == 1 and leaf.path[0] in roles.columns and not roles.find(role):
                found[role] = [str(leaf.path[0])]  # the parts of a Dict that was learned from several columns
        known = [*observed, *self._action, *SCALAR_ROLES, *MASK_ROLES, *following]
        roles.refuse_unknown_roles(
            known + ["action"] * any(role in found for role in self._action) + [*self._with_sets]
        )
        found |= {role: columns for role in known if role not in found and (columns := roles.find(role))}
        required = [*observed, *self._action, *["reward"] * (needs_rewards and "cost" not in found)]
        for role in required + following * any(role in found for role in following):
            found[role] = found.get(role) or roles.require(role)
        if self._is_record and "policy_version" in roles.columns:
            found["policy_version"] = ["policy_version"]
        if not roles.settings.as_release_0_2:
            if "observation" in found and not (self._table_row or self._with_sets):
                roles.refuse_other_features()
            wholes = {"observation": observed, "action": self._action}
            joined = {name: [column for role in parts for column in found[role]] for name, parts in wholes.items()}
            roles.refuse_shared_columns(found | joined)
        return found

    def _feature_columns(self, roles: Roles, space: TableRow) -> list[str]:
        """Returns the table's column for each input of the policy, matched by name or by order in `data.columns`."""
        names = roles.features = [feature.name for feature in space.features]
        columns = roles.find("observation") if "observation" in roles.renames else names
        if missing := [column for column in columns if column not in roles.columns]:
            raise ConfigError(
                f"data: {roles.table_name} has no {', '.join(missing):.500}, which the policy takes. Add what is "
                f"missing, or list the table's own names for {', '.join(names):.500} in data.columns.observation."
            )
        if len(columns) != len(names):
            raise roles.other_features(columns)
        return columns

    def read(self, chunk: TableChunk) -> Rows:
        """Converts table rows to transitions.

        If the table has no next observations, each row repeats its observation.
        """
        if self._is_scoring and not (self._table_row or self._with_sets):
            chunk = self._without_gaps(chunk)
        spaces = self._spaces
        rows = np.zeros(len(chunk), row_type(spaces))
        if not len(chunk):
            return rows
        frame = self._frame(chunk, "observation", self._observation)
        rows["stream"] = self._streams(chunk)
        rows["terminated"] = (self._flags(chunk, "terminated") == 1) | (rows["stream"] == NO_STREAM)
        rows["truncated"] = self._flags(chunk, "truncated") == 1
        rows["interrupted"] = self._flags(chunk, "interrupted") == 1
        following = frame
        if self.has_next:
            following = self._frame(chunk, "next_observation", self._next, rows["terminated"], frame)
        actions = [self._actions(chunk, role, leaf, rows["is_foreign"]) for role, leaf in self._action.items()]
        if spaces.masked:
            masks = self._masks(chunk, "action_mask", frame)
            self._refuse_masked_actions(chunk, masks | rows["is_foreign"][:, None], actions)
            next_masks = self._masks(chunk, "next_action_mask", following) if self.has_next else masks
            frame = [*frame, masks]
            following = [*following, next_masks]
        elif spaces.mask_size and "action_mask" in self.found and not self._masks(chunk, "action_mask", frame).all():
            raise ConfigError(f"data: {self._table_name} masks some actions, but the env or the policy has no masks")
        for stem, arrays in (("frame", frame), ("next", following), ("action", actions)):
            set_parts(rows, stem, arrays)
        role, sign = ("cost", -1) if "cost" in self.found else ("reward", 1)
        rows["reward"] = 0 + sign * self._optional(chunk, role, -LARGEST_FLOAT32, LARGEST_FLOAT32, "a finite number")
        rows["elapsed"] = self._times(chunk, rows["terminated"]) if "elapsed" in self.found else 1
        # A decision that was not explored tells nothing of the other actions, so its probability is left out.
        is_greedy = self._flags(chunk, "explored") == 0
        rows["probability"] = np.where(is_greedy, np.nan, self._probabilities(chunk))
        rows["version"] = np.where(is_greedy, self._optional(chunk, "policy_version", 0, np.inf, "a version"), np.nan)
        return rows

    def _without_gaps(self, chunk: TableChunk) -> TableChunk:
        columns = [column for role in self._observation for column in self.found[role]]
        has_gaps = np.any([np.isnan(chunk.numbers(column)).any(1) for column in columns], 0)
        self._tally.rows_with_gaps += int(has_gaps.sum())
        return chunk.filtered(~has_gaps)

    def _refuse(self, chunk: TableChunk, role: str, numbers: np.ndarray, is_bad: np.ndarray, expected: str) -> None:
        """Raises a ConfigError that points at the table cell of the first number for which `is_bad` is true."""
        if is_bad.any():
            row, position = np.argwhere(is_bad)[0]
            column = self.found[role][position * len(self.found[role]) // numbers.shape[1]]
            found = "it is empty" if np.isnan(numbers[row, position]) else f"got {numbers[row, position]:.10g}"
            if role in self._observation and found == "it is empty":
                found += _OWN_SPACES
            elif role in SCALAR_ROLES and column != role:
                found += f". If this column is not the {role}, set data.columns.{role}=[]"
            raise chunk.fault(row, column, f"expected {expected}, but {found}")

    def _numbers(self, chunk: TableChunk, role: str, width: int, columns: Sequence[str] = ()) -> np.ndarray:
        columns = columns or self.found[role]
        try:
            numbers = np.concatenate([chunk.numbers(column) for column in columns], 1)
        except ConfigError as error:
            is_text = "expected a plain number" in str(error) and (role in self._observation or role in self._action)
            raise ConfigError(f"{error}{_OWN_SPACES * is_text}") from None
        if np.isnan(numbers).all():
            return np.full((len(chunk), width), np.nan)
        if numbers.shape[1] != width:
            problem = f"{role} should have {width} numbers, but has {numbers.shape[1]}; check the spaces"
            raise chunk.fault(0, ", ".join(columns)[:200], problem)
        return numbers

    def _frame(
        self,
        chunk: TableChunk,
        stem: str,
        leaves: Mapping[str, Leaf],
        may_be_empty: np.ndarray | None = None,
        stand_ins: Sequence[np.ndarray] = (),
    ) -> list[np.ndarray]:
        """Reads a chunk's observations or next observations (as `stem` says), and returns an array for each part.

        In the rows that `may_be_empty` marks, a missing value is taken from the matching array of `stand_ins`.
        """
        if self._table_row:
            if len(self.found[stem]) != len(self._table_row.features):
                raise ConfigError(f"data: {self._table_name} needs a column of {stem} for each one of observation")
            pairs = zip(self._table_row.features, self.found[stem], strict=True)
            encoded = self._table_row.encode([self._feature(chunk, stem, *pair) for pair in pairs])
            return self._spaces.observation.flatten(encoded)
        frame = []
        of_sets = self._with_sets[stem].read_sets(chunk, may_be_empty) if self._with_sets else {}
        for position, (role, leaf) in enumerate(leaves.items()):
            if leaf.name in of_sets:
                frame.append(of_sets[leaf.name])
                continue
            numbers = self._numbers(chunk, role, leaf.size)
            if may_be_empty is not None:
                stand_in = stand_ins[position].reshape(numbers.shape)
                numbers = np.where(may_be_empty[:, None] & np.isnan(numbers), stand_in, numbers)
            frame.append(self._checked(chunk, role, leaf, numbers))
        return frame

    def _feature(self, chunk: TableChunk, stem: str, feature: Feature, column: str) -> np.ndarray:
        if isinstance(feature, TimeFeature):
            return chunk.times(column, feature)
        if isinstance(feature, TextFeature):
            texts, positions = chunk.distinct(column)
            codes = feature.read(texts)[positions]
            if stem == "observation" and (unseen := int((codes == OTHER).sum())):
                self._tally.unseen[feature.name] += unseen
            return codes
        if feature.currency:
            chunk.currencies[column] = feature.currency
        numbers = self._numbers(chunk, column, feature.width, [column])
        if (is_huge := (np.abs(numbers) > LARGEST_FLOAT32).any(1)).any():
            raise chunk.fault(int(np.argmax(is_huge)), column, "expected a finite number; mend it, or leave it empty")
        return numbers

    def _checked(self, chunk: TableChunk, role: str, leaf: Leaf, numbers: np.ndarray) -> np.ndarray:
        space = leaf.space
        if isinstance(space, Box) and np.dtype(space.dtype).kind == "f":
            self._refuse(chunk, role, numbers, ~(np.abs(numbers) <= LARGEST_FLOAT32), "a finite number")
            return numbers.reshape(-1, *leaf.shape)
        if leaf.choices:
            low, high = np.ravel(space.start), np.ravel(space.start) + leaf.choices - 1
        else:
            low, high = np.ravel(getattr(space, "low", 0)), np.ravel(getattr(space, "high", 1))  # or it is flags
        fits = (numbers >= low) & (numbers <= high) & (numbers == np.round(numbers))
        self._refuse(chunk, role, numbers, ~fits, f"a whole number in {space!s:.100}")
        return numbers.reshape(-1, *leaf.shape)

    def _actions(self, chunk: TableChunk, role: str, leaf: Leaf, is_foreign: np.ndarray) -> np.ndarray:
        """Reads the actions, or one part of composite actions, with discrete choices counted from 0.

        It sets `is_foreign` to True for each row whose logged action is not in the action space.
        """
        space = leaf.space
        if isinstance(space, NamedChoices) and not self._is_record:
            known, positions = chunk.read_each(self.found[role][0], lambda text: self._position(space, text))
            chosen = np.array(known)[positions]
            is_foreign |= chosen < 0
            return np.maximum(chosen, 0)
        numbers = self._numbers(chunk, role, leaf.size)
        if self._is_scoring and leaf.choices:
            start = np.ravel(space.start)
            is_outside = ((numbers < start) | (numbers >= start + leaf.choices)) & (numbers == np.round(numbers))
            is_foreign |= is_outside.any(1)
            numbers = np.where(is_outside, start, numbers)
        actions = self._checked(chunk, role, leaf, numbers)
        if not isinstance(space, Box):
            return actions - getattr(space, "start", 0)
        clipped = np.clip(actions, space.low, space.high)
        is_outside = ~np.isclose(actions, clipped, rtol=1e-4).reshape(len(chunk), -1)
        self._refuse(chunk, role, numbers, is_outside, f"an action in {space!s:.100}")
        return clipped

    def _position(self, space: NamedChoices, text: str) -> int:
        label = read_label(text)
        if label in MISSING_LABELS:
            raise ValueError("expected an action, but it is empty; fill it in, or delete the row")
        if isinstance(space.names[0], int):
            label = str(whole_number(label))
        return -1 if self._is_scoring and space.find(label) is None else space.position_of(label)

    def _masks(self, chunk: TableChunk, role: str, frame: Sequence[np.ndarray]) -> np.ndarray:
        """Reads the action masks from their column, or from the observation. With neither, every action is legal."""
        if chosen := self._spaces.observation.chosen_set:
            return self._item_masks(chunk, role, chosen, frame)
        return self._own_masks(chunk, role, frame)

    def _item_masks(self, chunk: TableChunk, role: str, chosen: SetLayout, frame: Sequence[np.ndarray]) -> np.ndarray:
        """Returns which items of the observed set each row's action may choose.

        It raises ConfigError if the set is empty, unless the set belongs to a next observation.
        """
        present = frame[chosen.mask_position] != 0
        if role == "action_mask" and not present.any(1).all():
            problem = f"{chosen.whole.name} is empty, so the action cannot be one of its items; delete the row"
            raise chunk.fault(int(np.argmin(present.any(1))), self.found["action"][0], problem)
        if self._with_sets and len(self.found.get(role, ())) == 1:
            return read_item_masks(chunk, self.found[role][0], chosen, present)
        return present & self._own_masks(chunk, role, frame)

    def _own_masks(self, chunk: TableChunk, role: str, frame: Sequence[np.ndarray]) -> np.ndarray:
        if role in self.found and role not in self._action:
            return self._flags(chunk, role, self._spaces.mask_size)[:, self._mask_columns] != 0
        leaves = self._spaces.observation.leaves
        inside = [array for array, leaf in zip(frame, leaves, strict=True) if leaf.path == ("action_mask",)]
        return inside[0] != 0 if inside else np.ones((len(chunk), self._spaces.mask_size), bool)

    def _refuse_masked_actions(self, chunk: TableChunk, masks: np.ndarray, actions: Sequence[np.ndarray]) -> None:
        start = 0
        allowed = (
            "the index of a legal item" if self._spaces.observation.chosen_set else "an action that the mask allows"
        )
        for (role, leaf), chosen in zip(self._action.items(), actions, strict=True):
            if leaf.choices:
                chosen = chosen.reshape(len(chunk), -1)
                is_legal = np.take_along_axis(masks, chosen.astype(int) + start + np.cumsum([0, *leaf.choices[:-1]]), 1)
                self._refuse(chunk, role, chosen + leaf.space.start, ~is_legal, allowed)
                start += sum(leaf.choices)

    def _optional(self, chunk: TableChunk, role: str, low: float, high: float, expected: str) -> np.ndarray:
        if role not in self.found:
            return np.full(len(chunk), np.nan)
        numbers = self._numbers(chunk, role, 1)
        self._refuse(chunk, role, numbers, (numbers < low) | (numbers > high), expected)
        return numbers[:, 0]

    def _times(self, chunk: TableChunk, terminated: np.ndarray) -> np.ndarray:
        """Reads the time that each decision took. The cell may be empty for a decision that terminates its episode."""
        times = self._numbers(chunk, "elapsed", 1)
        times = np.where(terminated[:, None] & np.isnan(times), 1.0, times)
        self._refuse(chunk, "elapsed", times, ~((times >= 0) & (times <= LARGEST_FLOAT32)), "a time of 0 or more")
        return times[:, 0]

    def _probabilities(self, chunk: TableChunk) -> np.ndarray:
        if self._spaces.action.has_box:
            return self._optional(chunk, "probability", 1e-300, 1e300, "a density above 0")
        return self._optional(chunk, "probability", 1e-300, 1.001, "a probability above 0, up to 1")

    def _flags(self, chunk: TableChunk, role: str, width: int | None = None) -> np.ndarray:
        if role not in self.found:
            return np.full(len(chunk), np.nan)
        try:
            numbers = self._numbers(chunk, role, width or 1)
        except ConfigError as error:
            is_synonym = role in SCALAR_ROLES and self.found[role] != [role]
            raise ConfigError(
                f"{error}" + f". If it is not `{role}`, set data.columns.{role}=[]" * is_synonym
            ) from None
        self._refuse(chunk, role, numbers, ~(np.isin(numbers, (0, 1)) | np.isnan(numbers)), "true or false")
        return numbers if width else numbers[:, 0]

    def _streams(self, chunk: TableChunk) -> np.ndarray | int:
        """Returns the id of each row's sequence of decisions, hashed from its `stream` cells or the table's name."""
        if "stream" not in self.found:
            has_episodes = self.has_next or "terminated" in self.found or "truncated" in self.found
            return _stream_number(self._table_name) if has_episodes else NO_STREAM
        columns = []
        for column in self.found["stream"]:
            texts, positions = chunk.distinct(column)
            columns.append(np.array(list(map(self._read_stream, texts)), object)[positions].tolist())
        streams = list(zip(*columns, strict=True))
        numbers = {labels: _stream_number("\n".join(labels)) if any(labels) else NO_STREAM for labels in set(streams)}
        return np.array([numbers[labels] for labels in streams], np.uint64)


def _by_role(stem: str, leaves: Sequence[Leaf]) -> dict[str, Leaf]:
    return dict(zip(tensor_names(stem, leaves), leaves, strict=True))


def _stream_label(text: str) -> str:
    label = read_label(text)
    return "" if label in MISSING_LABELS else label


def _stream_number(label: str) -> int:
    return int.from_bytes(hashlib.sha256(label.encode(errors="surrogateescape")).digest()[:8], "big")
