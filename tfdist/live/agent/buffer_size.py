"""Works out how many decisions an agent may keep in memory."""

from __future__ import annotations

from tfdist.cluster.processes.resources import free_memory
from tfdist.core.errors import ConfigError
from tfdist.core.spaces import Spaces

_USUAL_SIZE = 100_000
_LEAST_SIZE = 100
_SHARE_OF_MEMORY = 0.25
_BOOKKEEPING_BYTES = 1000


def _decision_bytes(spaces: Spaces) -> int:
    """One frame and action wait for a reward, and a packet that waits for a checkpoint holds two frames more."""
    return 3 * spaces.frame_bytes + 2 * spaces.action_bytes + _BOOKKEEPING_BYTES


def default_buffer_size(spaces: Spaces) -> int:
    """Returns the usual size, or what fits in a quarter of the free memory if that is less."""
    free = free_memory()
    fitting = _USUAL_SIZE if free is None else int(_SHARE_OF_MEMORY * free / _decision_bytes(spaces))
    return max(min(_USUAL_SIZE, fitting), _LEAST_SIZE)


def refuse_oversized_buffer(spaces: Spaces, size: int) -> None:
    free, each = free_memory(), _decision_bytes(spaces)
    if free is not None and size * each > free:
        raise ConfigError(
            f"buffer_size: {size:,} decisions take {size * each / 2**30:,.1f} GiB with their observations and masks, "
            f"but {free / 2**30:,.1f} GiB of memory is free. At most {free // each:,} would fit; lower it, or make "
            "the spaces smaller."
        )
