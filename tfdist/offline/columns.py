"""Which of a table's columns hold each part of a decision, and their cells as checked arrays."""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
from gymnasium.spaces import Box

from tfdist.config.values import suggestion
from tfdist.core.errors import ConfigError
from tfdist.core.spaces import LARGEST_FLOAT32, Leaf, Spaces, tensor_names
from tfdist.offline.rows import NO_STREAM, Rows, row_type, set_parts
from tfdist.offline.tables import Chunk, Table, column_key

Renames = Mapping[str, Sequence[str]]

_OPTIONAL = ("reward", "probability", "explored", "stream", "terminated", "truncated", "interrupted")
_MASKS = ("action_mask", "next_action_mask")


def find_columns(table: Table, renames: Renames, name: str) -> list[str]:
    """The one of that name, or those numbered after it, such as `observation_0`. Empty if there is none."""
    found = []
    for wanted in map(column_key, renames.get(name, [name])):
        numbered = {int(m[1]): m[0] for c in table.columns if (m := re.fullmatch(rf"{re.escape(wanted)}_?(\d+)", c))}
        if wanted in table.columns:
            found.append(wanted)
        elif numbered and name not in _OPTIONAL:
            for number in itertools.islice(itertools.count(min(*numbered, 1)), len(numbered)):
                if number not in numbered:
                    raise ConfigError(f"data: {table.path} has {numbered[max(numbered)]}, but no {wanted}_{number}")
                found.append(numbered[number])
        elif name in renames:
            raise ConfigError(f"data.columns.{name}: {table.path} has no {wanted}; {suggestion(wanted, table.columns)}")
    return found


def require_columns(table: Table, renames: Renames, name: str) -> list[str]:
    if not (found := find_columns(table, renames, name)):
        raise ConfigError(
            f"data: {table.path} has no column {name}, only {', '.join(table.columns):.500}. Name its own, as in "
            f"data.columns.{name}=NAME, or with several, data.columns.{name}=[A,B]."
        )
    return found


def read_numbers(chunk: Chunk, columns: Sequence[str]) -> np.ndarray:
    return np.concatenate([chunk.numbers(column) for column in columns], 1)


def refuse(chunk: Chunk, columns: Sequence[str], numbers: np.ndarray, is_bad: np.ndarray, expected: str) -> None:
    """Raises for the first of `numbers`, `[rows, width]`, that is bad."""
    if is_bad.any():
        row, position = np.argwhere(is_bad)[0]
        found = "it is empty" if np.isnan(numbers[row, position]) else f"got {numbers[row, position]:.10g}"
        raise chunk.fault(
            row, columns[position * len(columns) // numbers.shape[1]], f"expected {expected}, but {found}"
        )


class Columns:
    """Of one table."""

    def __init__(self, table: Table, renames: Renames, spaces: Spaces, needs_rewards: bool) -> None:
        self._spaces, self._path = spaces, table.path
        self._observation, self._next, self._action = (
            dict(zip(tensor_names(stem, layout.leaves), layout.leaves, strict=True))
            for stem, layout in (
                ("observation", spaces.observation),
                ("next_observation", spaces.observation),
                ("action", spaces.action),
            )
        )
        known = [*self._observation, *self._action, *_OPTIONAL, *_MASKS, *self._next]
        for name in renames.keys() - known:
            raise ConfigError(f"data.columns.{name}: tfdist reads no such column; {suggestion(name, known)}")
        found = {name: columns for name in known if (columns := find_columns(table, renames, name))}
        self.has_next = not found.keys().isdisjoint(self._next)
        for name in [*self._observation, *self._action, *["reward"] * needs_rewards, *list(self._next) * self.has_next]:
            require_columns(table, renames, name)
        self._found = found

    @property
    def used(self) -> list[str]:
        return list(dict.fromkeys(column for columns in self._found.values() for column in columns))

    def read(self, chunk: Chunk) -> Rows:
        """Without `has_next`, what follows each row is left as its own frame."""
        rows, spaces = np.zeros(len(chunk), row_type(self._spaces)), self._spaces
        frame = [self._leaf(chunk, name, leaf) for name, leaf in self._observation.items()]
        rows["stream"] = self._streams(chunk)
        rows["terminated"] = (self._flags(chunk, "terminated") == 1) | (rows["stream"] == NO_STREAM)
        rows["truncated"] = self._flags(chunk, "truncated") == 1
        rows["interrupted"] = self._flags(chunk, "interrupted") == 1
        following = frame
        if self.has_next:
            pairs = zip(self._next.items(), frame, strict=True)
            following = [self._leaf(chunk, *named, (rows["terminated"], own)) for named, own in pairs]
        actions = [self._actions(chunk, name, leaf) for name, leaf in self._action.items()]
        if spaces.masked:
            masks = self._masks(chunk, "action_mask", frame, self._observation)
            self._refuse_masked_actions(chunk, masks, actions)
            next_masks = self._masks(chunk, "next_action_mask", following, self._next) if self.has_next else masks
            frame, following = [*frame, masks], [*following, next_masks]
        elif spaces.mask_size and not (self._flags(chunk, "action_mask", spaces.mask_size) != 0).all():
            raise ConfigError(f"data: {self._path} masks some actions, but the env or the policy has no masks")
        for stem, arrays in (("frame", frame), ("next", following), ("action", actions)):
            set_parts(rows, stem, arrays)
        rows["reward"] = self._optional(chunk, "reward", -LARGEST_FLOAT32, LARGEST_FLOAT32, "a finite number")
        rows["probability"] = self._probabilities(chunk)
        return rows

    def _numbers(self, chunk: Chunk, name: str, width: int) -> np.ndarray:
        numbers = read_numbers(chunk, self._found[name])
        if np.isnan(numbers).all():
            return np.full((len(chunk), width), np.nan)
        if numbers.shape[1] != width:
            problem = f"{name} should have {width} numbers, but has {numbers.shape[1]}; check the spaces"
            raise chunk.fault(0, ", ".join(self._found[name])[:200], problem)
        return numbers

    def _leaf(
        self, chunk: Chunk, name: str, leaf: Leaf, stand_in: tuple[np.ndarray, np.ndarray] | None = None
    ) -> np.ndarray:
        """`stand_in` holds which rows may be empty, and what each row then gets."""
        numbers, space = self._numbers(chunk, name, leaf.size), leaf.space
        if stand_in:
            numbers = np.where(stand_in[0][:, None] & np.isnan(numbers), stand_in[1].reshape(numbers.shape), numbers)
        if isinstance(space, Box) and np.dtype(space.dtype).kind == "f":
            refuse(chunk, self._found[name], numbers, ~(np.abs(numbers) <= LARGEST_FLOAT32), "a finite number")
            return numbers.reshape(-1, *leaf.shape)
        if leaf.choices:
            low, high = np.ravel(space.start), np.ravel(space.start) + leaf.choices - 1
        else:
            low, high = np.ravel(getattr(space, "low", 0)), np.ravel(getattr(space, "high", 1))  # or it is flags
        fits = (numbers >= low) & (numbers <= high) & (numbers == np.round(numbers))
        refuse(chunk, self._found[name], numbers, ~fits, f"a whole number in {space!s:.100}")
        return numbers.reshape(-1, *leaf.shape)

    def _actions(self, chunk: Chunk, name: str, leaf: Leaf) -> np.ndarray:
        actions, space = self._leaf(chunk, name, leaf), leaf.space
        if not isinstance(space, Box):
            return actions - getattr(space, "start", 0)
        clipped = np.clip(actions, space.low, space.high)
        is_outside = ~np.isclose(actions, clipped, rtol=1e-4).reshape(len(chunk), -1)
        refuse(chunk, self._found[name], actions.reshape(len(chunk), -1), is_outside, f"an action in {space!s:.100}")
        return clipped

    def _masks(self, chunk: Chunk, name: str, frame: Sequence[np.ndarray], leaves: Mapping[str, Leaf]) -> np.ndarray:
        """Where there is none, every action is legal."""
        if name in self._found:
            return self._flags(chunk, name, self._spaces.mask_size) != 0
        inside = [array for array, leaf in zip(frame, leaves.values(), strict=True) if leaf.path == ("action_mask",)]
        return inside[0] != 0 if inside else np.ones((len(chunk), self._spaces.mask_size), bool)

    def _refuse_masked_actions(self, chunk: Chunk, masks: np.ndarray, actions: Sequence[np.ndarray]) -> None:
        start = 0
        for (name, leaf), chosen in zip(self._action.items(), actions, strict=True):
            if leaf.choices:
                chosen, starts = chosen.reshape(len(chunk), -1), start + np.cumsum([0, *leaf.choices[:-1]])
                is_legal = np.take_along_axis(masks, chosen.astype(int) + starts, 1)
                refuse(chunk, self._found[name], chosen + leaf.space.start, ~is_legal, "an action that the mask allows")
                start += sum(leaf.choices)

    def _optional(self, chunk: Chunk, name: str, low: float, high: float, expected: str) -> np.ndarray:
        if name not in self._found:
            return np.full(len(chunk), np.nan)
        numbers = self._numbers(chunk, name, 1)
        refuse(chunk, self._found[name], numbers, (numbers < low) | (numbers > high), expected)
        return numbers[:, 0]

    def _probabilities(self, chunk: Chunk) -> np.ndarray:
        """A decision that was not explored tells nothing of the other actions, so its probability is left out."""
        is_density = self._spaces.action.has_box
        high, expected = (1e300, "a density above 0") if is_density else (1.001, "a probability above 0, up to 1")
        probabilities = self._optional(chunk, "probability", 1e-300, high, expected)
        return np.where(self._flags(chunk, "explored") == 0, np.nan, probabilities)

    def _flags(self, chunk: Chunk, name: str, width: int | None = None) -> np.ndarray:
        if name not in self._found:
            return np.full(len(chunk), np.nan)
        numbers = self._numbers(chunk, name, width or 1)
        refuse(chunk, self._found[name], numbers, ~(np.isin(numbers, (0, 1)) | np.isnan(numbers)), "true or false")
        return numbers if width else numbers[:, 0]

    def _streams(self, chunk: Chunk) -> np.ndarray | int:
        """A table that has episodes, and names no streams, is one stream."""
        has_episodes = self.has_next or "terminated" in self._found or "truncated" in self._found
        if "stream" not in self._found:
            return _stream_number(str(self._path)) if has_episodes else NO_STREAM
        labels = zip(*map(chunk.labels, self._found["stream"]), strict=True)
        return np.array([_stream_number("\n".join(parts)) if any(parts) else NO_STREAM for parts in labels], np.uint64)


@lru_cache(4096)
def _stream_number(label: str) -> int:
    return int.from_bytes(hashlib.sha256(label.encode(errors="surrogateescape")).digest()[:8], "big")
