"""Reads what an env gives beside its observation: the numbers in `info`, which become metrics, and action masks."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from tfdist.config.limits import MAX_INFO_KEYS
from tfdist.config.values import suggestion
from tfdist.core.errors import BadValue, ConfigError, EnvError, Warn
from tfdist.core.experience import Nest
from tfdist.core.spaces import ArraySpec, Spaces
from tfdist.envs.wrappers import layers

Info = Mapping[Any, Any]
"""The `info` of an env's step or reset, whose keys and values may be of any type."""

InfoValues = Mapping[str, np.ndarray]
"""The values in one step's `info` that the `info_keys` setting names, by key, as float32 arrays."""

DISCOUNT_KEY = "timestep.discount"
"""The key of `info` that holds the env's own discount for a step. Shimmy's dm_env adapters use the same key."""

_NUMBERS = (float, int, np.floating, np.integer, np.bool_)
_NOT_METRICS = ("action_mask", "final_obs", "final_info")
_MOST_LEVELS = 4
_ELAPSED = ArraySpec("elapsed", (), np.dtype(np.float32))


def as_mapping(info: Any) -> Info:
    """Returns an env's `info` as a mapping.

    An `info` may also be None, a dataclass, a named tuple or a pandas Series. Any other type raises ValueError.
    """
    if isinstance(info, Mapping):
        return info
    if info is None:
        return {}
    if dataclasses.is_dataclass(info):
        return {field.name: getattr(info, field.name) for field in dataclasses.fields(info)}
    if hasattr(info, "_asdict"):
        return dict(info._asdict())
    if hasattr(info, "items"):
        return dict(info.items())
    raise ValueError(f"info should be a dict, but is {info!r:.200}")


def numbers_in(info: Info, prefix: str = "", level: int = 1) -> dict[str, float]:
    """Returns the finite numbers in an env's `info`, by key. Nested keys are joined by a slash."""
    numbers = {}
    for key, value in info.items():
        if isinstance(value, _NUMBERS):
            if math.isfinite(value):
                numbers[_metric_name(prefix, key)] = float(value)
        elif key in _NOT_METRICS:
            pass
        elif isinstance(value, np.ndarray):
            if value.size == 1 and value.dtype.kind in "biuf" and math.isfinite(value.item()):
                numbers[_metric_name(prefix, key)] = float(value.item())
        elif isinstance(value, dict) and level < _MOST_LEVELS:
            numbers |= numbers_in(value, f"{prefix}{key}/", level + 1)
    return numbers


def _metric_name(prefix: str, key: object) -> str:
    """Returns the metric name for a key of an env's `info`, with characters that are invalid in UTF-8 escaped."""
    name = f"{prefix}{key}"
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()


def elapsed_in(info: Info, key: str, terminated: bool) -> float:
    """Returns the time that a step took, which its `info` holds under `key`. Raises `BadValue` if it is no time.

    A step that terminates need not give a time, since nothing follows it that could be discounted.
    """
    value = look_up(info, key)
    if value is None and terminated:
        return 1.0
    if value is None:
        hint = suggestion(key, known) if (known := numbers_in(info)) else "it holds no number"
        raise BadValue(f"elapsed={key}, but info has no {key!r}; {hint}")
    with contextlib.suppress(ValueError):
        if (time := float(_ELAPSED.cast(value))) >= 0:
            return time
    raise BadValue(f"elapsed={key}, so info[{key!r}] should be a finite number, 0 or more, but is {value!r:.200}")


def look_up(info: Info, key: str, env: int | None = None) -> Any:
    """Returns the value of `key` in an env's `info`, or None. A slash in the key leads into a nested dict.

    With `env`, the `info` is a vector env's, and the value is that of the env with this index.
    """
    if key in info:
        return info[key] if env is None else part_of({k: info[k] for k in (key, f"_{key}") if k in info}, env).get(key)
    outer, _, inner = key.partition("/")
    return look_up(info[outer], inner, env) if isinstance(info.get(outer), Mapping) else None


def columns_in(info: Info, size: int, prefix: str = "", level: int = 1) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each numeric key of a vector env's `info`, with one number for each env, or NaN where an env has none."""
    for key, values in _own_items(info):
        if key in _NOT_METRICS:
            continue
        if isinstance(values, Mapping) and level < _MOST_LEVELS:
            yield from columns_in(values, size, f"{prefix}{key}/", level + 1)
        elif isinstance(values, np.ndarray) and values.shape[:1] == (size,) and values.size == size:
            if values.dtype == object:
                values = np.array([value if isinstance(value, _NUMBERS) else np.nan for value in values.flat], float)
            if values.dtype.kind in "biuf":
                yield _metric_name(prefix, key), np.where(info.get(f"_{key}", True), values.ravel(), np.nan)


def part_of(batched: Nest, env: int) -> Any:
    """Returns one env's part of an observation or an `info` that a vector env has batched."""
    if isinstance(batched, Mapping):
        held = [
            (key, value) for key, value in _own_items(batched) if f"_{key}" not in batched or batched[f"_{key}"][env]
        ]
        return {key: part_of(value, env) for key, value in held}
    if isinstance(batched, tuple):
        return tuple(part_of(value, env) for value in batched)
    return None if batched is None else batched[env]


def _own_items(info: Info) -> Iterator[tuple[Any, Any]]:
    """Returns the items of a vector env's `info`, without each `_KEY` flag that says which envs have `KEY`."""
    flags = {f"_{key}" for key in info}
    return ((key, value) for key, value in info.items() if key not in flags)


class InfoSums:
    """Keeps the sum and the count of each number in envs' `info` dicts, from which a mean over steps is computed."""

    def __init__(self) -> None:
        self._sums: dict[str, list[float]] = {}

    def add(self, key: str, total: float, count: int) -> None:
        if key in self._sums or len(self._sums) < MAX_INFO_KEYS:
            sums = self._sums.setdefault(key, [0.0, 0])
            sums[0] += total
            sums[1] += count

    def drain(self) -> dict[str, tuple[float, int]]:
        """Returns the sum and count for each key, and starts again from nothing."""
        sums = self._sums
        self._sums = {}
        return {key: (total, int(count)) for key, (total, count) in sums.items()}


class InfoReader:
    """Copies the values that the `info_keys` setting names out of each step's `info`, and stacks them for a batch."""

    def __init__(self, keys: Sequence[str], warn: Warn) -> None:
        self.keys = sorted(set(keys))
        self._warn = warn
        self._unseen = set(keys)
        self._other_keys: list[str] = []
        self._shapes: dict[tuple[str, str], tuple[int, ...]] = {}  # by policy and key

    def read(self, info: Info, env: int | None = None) -> InfoValues:
        """Returns copies of the values in `info` that the `info_keys` setting names, by key.

        For the `info` of a vector env, `env` is the index of the env whose values to read.
        """
        values = {}
        for key in self.keys:
            if (value := look_up(info, key, env)) is not None:
                values[key] = self._as_floats(key, value)
                self._unseen.discard(key)
        if self._unseen and not self._other_keys:
            self._other_keys = [str(key) for key, _ in _own_items(info)]
        return values

    def _as_floats(self, key: str, value: object) -> np.ndarray:
        with contextlib.suppress(ValueError):  # rows of different lengths
            if (array := np.asarray(value)).dtype.kind in "biuf":
                floats = array.astype(np.float32)
                if array.dtype.kind in "iu" and (floats != array).any():
                    self._warn(f"info_keys: info[{key!r}] holds whole numbers over 2**24, which float32 rounds.")
                return floats
        raise BadValue(f"info_keys lists {key!r}, which should be a number or an array of them, but is {value!r:.200}")

    def stack(self, steps: Sequence[InfoValues], shape: tuple[int, int], policy: str = "") -> dict[str, np.ndarray]:
        """Returns a `[T, B, ...]` array for each key, from the values of T x B steps. A missing value becomes NaN."""
        arrays = {}
        for key in self.keys:
            given = {step[key].shape for step in steps if key in step}
            own = self._shapes.setdefault((policy, key), min(given, default=()))
            if others := given - {own}:
                raise unlike_info(key, own, min(others))
            missing = np.full(own, np.nan, np.float32)
            arrays[key] = np.array([step.get(key, missing) for step in steps]).reshape(*shape, *own)
        while self._unseen:
            key = self._unseen.pop()
            hint = f"{suggestion(key, self._other_keys):.300}" if self._other_keys else "its info is empty"
            self._warn(f"info_keys: the env has not given {key!r} yet, so the batch holds NaN for it; {hint}")
        return arrays


def unlike_info(key: str, shape: tuple[int, ...], other: tuple[int, ...]) -> EnvError:
    """Returns the error for a value in an env's `info` that must be stacked, but whose shape differs between steps."""
    first, second = (f"has shape {one}" if one else "is one number, or is missing," for one in (shape, other))
    return EnvError(
        f"info_keys: info[{key!r}] {first} at some steps, but {second} at others. Give it one shape at every step."
    )


def means_by_key(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Returns the mean of each key's numbers, over the rows that have that key."""
    keys = sorted({key for row in rows for key in row})
    return {key: fmean(row[key] for row in rows if key in row) for key in keys}


def first_few(numbers: dict[str, float]) -> dict[str, float]:
    """Cuts the numbers from an env's `info` down to `MAX_INFO_KEYS` entries, and always keeps `is_success`."""
    if len(numbers) <= MAX_INFO_KEYS:
        return numbers
    keys = sorted(numbers, key=lambda key: key != "is_success")
    return {key: numbers[key] for key in keys[:MAX_INFO_KEYS]}


def find_mask(observation: Nest, info: Info | None, method: Callable[[], Nest] | None) -> Nest:
    """Returns the action mask from `info`, from the observation or from the env's `action_masks`, or else None."""
    for holder in (info, observation):
        if isinstance(holder, Mapping) and "action_mask" in holder:
            return holder["action_mask"]
    return method() if callable(method) else method


def unusable_mask(giver: str, spaces: Spaces) -> ConfigError:
    """Returns the error for an env that gives an action mask, though its action space cannot be masked."""
    return ConfigError(
        f"{giver} gives an action mask, but its actions are {spaces.action.space!s:.100}, and only Discrete and "
        "MultiDiscrete can be masked. For MultiBinary(n), use MultiDiscrete([2] * n). If it is not a mask that the "
        "policy must obey, give it another name."
    )


def mask_method(env: object) -> Callable[[], Nest] | None:
    """Returns a function that reads the env's `action_masks` method or property, or None if the env has neither.

    The env must have been reset, since a property may not work before that.
    """
    holder = next((layer for layer in layers(env) if hasattr(layer, "action_masks")), None)
    return None if holder is None else lambda: find_mask(None, None, holder.action_masks)
