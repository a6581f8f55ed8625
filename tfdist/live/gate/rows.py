"""Gives a live decision's observation, action and stream a form that means the same to every agent of a run."""

import hashlib
import itertools
import os
import socket
from collections.abc import Hashable, Sequence

import numpy as np

from tfdist.core.key_order import Reordering, sorted_spaces
from tfdist.core.spaces import ArraySpec, Spaces, all_finite


def stream_key(stream: Hashable) -> int:
    """Returns a 64-bit hash of a stream's name, which is the same in every process.

    An object that is known only by its address, such as a socket, names a stream of this process alone.
    """
    text = repr(stream.item() if isinstance(stream, np.generic) else stream)
    if not isinstance(stream, str) and " at 0x" in text:
        text += f" {socket.gethostname()} {os.getpid()}"
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


class RowCodec:
    """Converts one decision's arrays to bytes and back. The bytes do not depend on the order of a Dict's keys."""

    def __init__(self, spaces: Spaces) -> None:
        self._sorted = sorted_spaces(spaces)
        self._to_sorted = Reordering.between(spaces, self._sorted)
        self._from_sorted = Reordering.between(self._sorted, spaces)

    def encode_frame(self, frame: Sequence[np.ndarray]) -> bytes:
        """Returns the bytes of one observation and its action mask."""
        return encode_arrays(self._to_sorted.frame(frame) if self._to_sorted else frame, self._sorted.frame_specs)

    def encode_action(self, action: Sequence[np.ndarray]) -> bytes:
        return encode_arrays(self._to_sorted.action(action) if self._to_sorted else action, self._sorted.action_specs)

    def decode_frames(self, rows: Sequence[bytes]) -> list[np.ndarray]:
        """Returns a batch of observations and their action masks. Raises ValueError if a row does not fit."""
        frames = _decode(rows, self._sorted.frame_specs)
        self._sorted.check_choices(frames)
        return self._from_sorted.frame(frames) if self._from_sorted else frames

    def decode_actions(self, rows: Sequence[bytes]) -> list[np.ndarray]:
        """Returns a batch of actions. Raises ValueError if a row does not fit."""
        actions = _decode(rows, self._sorted.action_specs)
        self._sorted.check_actions(actions)
        return self._from_sorted.action(actions) if self._from_sorted else actions


def encode_arrays(arrays: Sequence[np.ndarray], specs: Sequence[ArraySpec]) -> bytes:
    """Returns the bytes of one array after another, each in the type of its spec."""
    pairs = zip(arrays, specs, strict=True)
    return b"".join([array.astype(spec.dtype, copy=False).tobytes() for array, spec in pairs])


def _decode(rows: Sequence[bytes], specs: Sequence[ArraySpec]) -> list[np.ndarray]:
    bounds = [0, *itertools.accumulate(spec.nbytes for spec in specs)]
    if any(len(row) != bounds[-1] for row in rows):
        raise ValueError(f"{specs[0].name} should hold {bounds[-1]} bytes")
    arrays = []
    for spec, (start, end) in zip(specs, itertools.pairwise(bounds), strict=True):
        data = bytearray().join([row[start:end] for row in rows])
        arrays.append(np.frombuffer(data, spec.dtype).reshape(len(rows), *spec.shape))
        if spec.dtype.kind == "f" and not all_finite(arrays[-1]):
            raise ValueError(f"{spec.name} is not finite")
    return arrays
