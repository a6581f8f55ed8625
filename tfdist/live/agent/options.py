"""Checks the options of a live `Agent`, and the rewards that it is given."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tfdist.cluster.processes.resources import free_memory
from tfdist.core.errors import ConfigError
from tfdist.core.spaces import LARGEST_FLOAT32, Spaces

_USUAL_BUFFER_SIZE = 100_000
_LEAST_BUFFER_SIZE = 100
_SHARE_OF_MEMORY = 0.25
_BOOKKEEPING_BYTES = 1000


@dataclass(frozen=True, kw_only=True)
class Buffering:
    """How long, how many and where an agent keeps its decisions."""

    reward_timeout: float
    missing_reward: float | None
    buffer_size: int
    most_unwritten_rows: int
    record: Path | None
    record_bytes: int | None


def read_buffering(
    spaces: Spaces, reward_timeout: Any, missing_reward: Any, buffer_size: Any, record: Any, record_bytes: Any
) -> Buffering:
    """Checks the `Agent`'s options of these names, and fills in their defaults."""
    if record_bytes is not None and record is None:
        raise ConfigError("record_bytes limits a record, and there is none; set `record` to a folder, or unset it")
    usual_size = _default_buffer_size(spaces)
    buffer_size = usual_size if buffer_size is None else _read_count("buffer_size", buffer_size)
    _refuse_oversized_buffer(spaces, buffer_size)
    return Buffering(
        reward_timeout=_read_positive("reward_timeout", reward_timeout),
        missing_reward=None if missing_reward is None else read_reward("missing_reward", missing_reward),
        buffer_size=buffer_size,
        most_unwritten_rows=max(buffer_size, usual_size),
        record=read_path("record", "folder", record),
        record_bytes=None if record_bytes is None else _read_count("record_bytes", record_bytes),
    )


def read_path(name: str, kind: str, value: Any) -> Path | None:
    if value is None:
        return None
    if not (isinstance(value, str | os.PathLike) and os.fspath(value)):
        raise ConfigError(f"{name}: expected the path of a {kind}, but got {value!r:.100}")
    return Path(value).expanduser().absolute()


def read_switch(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise ConfigError(f"{name}: expected true or false, but got {value!r:.100}")
    return bool(value)


def read_reward(name: str, value: Any) -> float:
    try:
        if not isinstance(value, str | bytes) and abs(number := float(value)) < LARGEST_FLOAT32:
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise ConfigError(f"{name}: expected a finite number, but got {value!r:.100}")


def _read_positive(name: str, value: Any) -> float:
    if not (isinstance(value, int | float) and value > 0):
        raise ConfigError(f"{name}: expected a number above 0, but got {value!r:.100}")
    return value


def _read_count(name: str, value: Any) -> int:
    return math.ceil(min(_read_positive(name, value), 2**62))


def _decision_bytes(spaces: Spaces) -> int:
    """Estimates the bytes of one buffered decision: its observation, mask and action, and their copies to send."""
    return 3 * spaces.frame_bytes + 2 * spaces.action_bytes + _BOOKKEEPING_BYTES


def _default_buffer_size(spaces: Spaces) -> int:
    """Returns 100,000 decisions, or as many as fit in a quarter of the free memory if that is fewer."""
    free = free_memory()
    fitting = _USUAL_BUFFER_SIZE if free is None else int(_SHARE_OF_MEMORY * free / _decision_bytes(spaces))
    return max(min(_USUAL_BUFFER_SIZE, fitting), _LEAST_BUFFER_SIZE)


def _refuse_oversized_buffer(spaces: Spaces, size: int) -> None:
    free = free_memory()
    each = _decision_bytes(spaces)
    if free is not None and size * each > free:
        raise ConfigError(
            f"buffer_size: {size:,} decisions take {size * each / 2**30:,.1f} GiB with their observations and masks, "
            f"but {free / 2**30:,.1f} GiB of memory is free. At most {free // each:,} would fit; lower it, or make "
            "the spaces smaller."
        )
