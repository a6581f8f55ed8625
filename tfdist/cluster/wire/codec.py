"""Converts arrays and unrolls to messages and back. Decoding checks each array against what was asked for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import BadReport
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
"""The largest value of each array that a message leaves out if all its numbers are 1."""


def encode_array(array: np.ndarray, message: pb.Array) -> None:
    message.dtype = dtype_name(array.dtype)
    message.shape.extend(array.shape)
    message.data = array.tobytes()


def decode_array(message: pb.Array, spec: ArraySpec, *leading: int) -> np.ndarray:
    """Returns the read-only array in `message`. Raises `BadReport` unless its shape is `[*leading, *spec.shape]`."""
    shape = (*leading, *spec.shape)
    dtype = spec.dtype
    if message.dtype != dtype_name(dtype) or tuple(message.shape[:]) != shape:  # iterating over it is much slower
        found = f"{message.dtype!r:.20} {tuple(message.shape[:8])}"
        raise BadReport(f"{spec.name} should be {spec.dtype} {shape}, but is {found}")
    data = message.data
    if len(data) != (size := math.prod(shape) * dtype.itemsize):
        raise BadReport(f"{spec.name} should hold {size} bytes, but holds {len(data)}")
    array: np.ndarray = np.ndarray(shape, dtype, data)
    if dtype.kind == "f" and not all_finite(array):
        raise BadReport(f"{spec.name} is not finite")
    if dtype.kind == "b" and data.translate(None, delete=b"\0\1"):
        raise BadReport(f"{spec.name} holds a byte that is neither true nor false")
    return array


def decode_arrays(
    messages: Sequence[pb.Array], specs: Sequence[ArraySpec], what: str, *leading: int
) -> list[np.ndarray]:
    if len(messages) != len(specs):
        raise BadReport(f"{what} should be {len(specs)} arrays, but is {len(messages)}")
    return [decode_array(message, spec, *leading) for message, spec in zip(messages, specs, strict=True)]


def encode_unrolls(unrolls: Unrolls, message: pb.Unrolls) -> None:
    for name in ("frames", "finals", "actions"):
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
    message: pb.Unrolls, spaces: Spaces, state_size: int, steps: int | None, env_indices: Sequence[int]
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
    frames = decode_arrays(message.frames, spaces.frame_specs, "frames", steps + 1, columns)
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
