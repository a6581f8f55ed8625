"""Converts arrays and unrolls to messages and back. Decoding checks each array against what was asked for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import BadReport
from tfdist.cluster.wire.framing import NOTHING, Attachment
from tfdist.cluster.wire.stacks import Stacks, as_stacks, count_pictures, may_be_stacks
from tfdist.core.chunk import Unrolls
from tfdist.core.spaces import ArraySpec, Spaces, all_finite, dtype_name

_STEP_DTYPES = {
    "rewards": "float32",
    "terminated": "bool",
    "truncated": "bool",
    "log_probs": "float32",
    "policy_versions": "int64",
}
_STEP_SPECS = [ArraySpec(name, (), np.dtype(dtype)) for name, dtype in _STEP_DTYPES.items()]
_LARGEST_OPTIONAL = {"discounts": 1.0, "elapsed": math.inf}
"""The upper bound of the values in each optional array of a report. Such an array is left out if it is all 1."""


def encode_array(array: np.ndarray, message: pb.Array, attachment: Attachment | None = None) -> None:
    """Describes `array` in `message`. Its data goes into `attachment`, or with None, is copied into the message."""
    message.dtype = dtype_name(array.dtype)
    message.shape.extend(array.shape)
    if attachment is None:
        message.data = array.tobytes()
    else:
        message.attached_at = attachment.add(array)
        message.attached_bytes = array.nbytes


def decode_array(message: pb.Array, spec: ArraySpec, *leading: int, attached: memoryview = NOTHING) -> np.ndarray:
    """Returns the read-only array in `message`. Raises `BadReport` unless its shape is `[*leading, *spec.shape]`."""
    shape = (*leading, *spec.shape)
    dtype = spec.dtype
    if message.dtype != dtype_name(dtype) or tuple(message.shape[:]) != shape:  # iterating over it is much slower
        found = f"{message.dtype!r:.20} {tuple(message.shape[:8])}"
        raise BadReport(f"{spec.name} should be {spec.dtype} {shape}, but is {found}")
    data = message.data or attached[message.attached_at :][: message.attached_bytes]
    if len(data) != (size := math.prod(shape) * dtype.itemsize):
        raise BadReport(f"{spec.name} should hold {size} bytes, but holds {len(data)}")
    array: np.ndarray = np.ndarray(shape, dtype, data)
    if dtype.kind == "f" and not all_finite(array):
        raise BadReport(f"{spec.name} is not finite")
    if dtype.kind == "b" and bytes(data).translate(None, delete=b"\0\1"):
        raise BadReport(f"{spec.name} holds a byte that is neither true nor false")
    return array


def decode_arrays(
    messages: Sequence[pb.Array], specs: Sequence[ArraySpec], what: str, *leading: int
) -> list[np.ndarray]:
    _expect_arrays(messages, specs, what)
    return [decode_array(messages[i], spec, *leading) for i, spec in enumerate(specs)]


def _expect_arrays(messages: Sequence[pb.Array], specs: Sequence[ArraySpec], what: str) -> None:
    if len(messages) != len(specs):
        raise BadReport(f"{what} should be {len(specs)} arrays, but is {len(messages)}")


def _encode_frames(array: np.ndarray, message: pb.Array, attachment: Attachment | None) -> None:
    if stacks := as_stacks(array):
        encode_array(stacks.is_shifted, message.is_shifted)
    encode_array(stacks.pictures if stacks else array, message, attachment)


def _decode_frames(message: pb.Array, spec: ArraySpec, rows: int, columns: int, attached: memoryview) -> np.ndarray:
    if not message.HasField("is_shifted"):
        return decode_array(message, spec, rows, columns, attached=attached)
    is_shifted = decode_array(message.is_shifted, ArraySpec("is_shifted", (), np.dtype(bool)), columns, rows)
    if is_shifted[:, 0].any() or not may_be_stacks((rows, columns, *spec.shape), spec.dtype):
        raise BadReport(f"{spec.name} should be whole observations, but repeats pictures that it does not hold")
    depth = spec.shape[0]
    picture = ArraySpec(spec.name, spec.shape[1:], spec.dtype)
    pictures = decode_array(message, picture, count_pictures(is_shifted, depth), attached=attached)
    return Stacks(pictures, is_shifted).observations(depth)


def encode_unrolls(unrolls: Unrolls, message: pb.Unrolls, attachment: Attachment | None = None) -> None:
    """Writes `unrolls` into `message`. The frames, which are most of the bytes, go into `attachment` if it is given."""
    for array in unrolls.frames:
        _encode_frames(array, message.frames.add(), attachment)
    for name in ("finals", "actions"):
        for array in getattr(unrolls, name):
            encode_array(array, getattr(message, name).add())
    for name in _STEP_DTYPES:
        encode_array(getattr(unrolls, name), getattr(message, name))
    for name in _LARGEST_OPTIONAL:
        if ((array := getattr(unrolls, name)) != 1).any():
            encode_array(array, getattr(message, name))
    for key, array in unrolls.info.items():
        encode_array(array, message.info[key])
    if unrolls.initial_state is not None:
        encode_array(unrolls.initial_state, message.initial_state)


def decode_unrolls(
    message: pb.Unrolls,
    spaces: Spaces,
    state_size: int,
    steps: int | None,
    env_indices: Sequence[int],
    attached: memoryview = NOTHING,
) -> Unrolls:
    """Decodes and checks a message's trajectories, or raises `BadReport`. With no `steps`, any length is valid."""
    columns = len(env_indices)
    if steps is None:
        steps = max([*message.rewards.shape[:1], 1])
    rows: dict[str, Any] = {
        spec.name: decode_array(getattr(message, spec.name), spec, steps, columns) for spec in _STEP_SPECS
    }
    rows |= {name: _decode_optional(message, name, steps, columns) for name in _LARGEST_OPTIONAL}
    if message.info:
        rows["info"] = {key: _decode_info(array, steps, columns) for key, array in sorted(message.info.items())}
    ends = int(np.count_nonzero(rows["terminated"] | rows["truncated"]))
    _expect_arrays(message.frames, spaces.frame_specs, "frames")
    frames = [
        _decode_frames(message.frames[i], spec, steps + 1, columns, attached)
        for i, spec in enumerate(spaces.frame_specs)
    ]
    finals = decode_arrays(message.finals, spaces.frame_specs, "finals", ends)
    actions = decode_arrays(message.actions, spaces.action_specs, "actions", steps, columns)
    try:
        spaces.check_choices(frames)
        spaces.check_choices(finals)
        spaces.check_actions(actions)
    except ValueError as error:
        raise BadReport(str(error)) from None
    state = None
    if state_size:
        spec = ArraySpec("initial_state", (state_size,), np.dtype("float32"))
        state = decode_array(message.initial_state, spec, columns)
    return Unrolls(frames, finals, actions, initial_state=state, env_indices=np.array(env_indices, np.int64), **rows)


def _decode_optional(message: pb.Unrolls, name: Any, steps: int, columns: int) -> np.ndarray:
    if not message.HasField(name):
        return np.ones((steps, columns), np.float32)
    array = decode_array(getattr(message, name), ArraySpec(name, (), np.dtype("float32")), steps, columns)
    if ((array < 0) | (array > _LARGEST_OPTIONAL[name])).any():
        raise BadReport(f"{name} should be from 0 to {_LARGEST_OPTIONAL[name]:g}")
    return array


def _decode_info(message: pb.Array, steps: int, columns: int) -> np.ndarray:
    """Returns the values of one of `info_keys`. The env chooses their shape, and they may be NaN."""
    shape = (steps, columns, *message.shape[2:])
    try:
        if message.dtype == "float32" and tuple(message.shape) == shape:
            return np.frombuffer(message.data, np.float32).reshape(shape)
    except ValueError:
        pass
    raise BadReport(f"info should be float32 arrays of {steps} steps in {columns} envs")
