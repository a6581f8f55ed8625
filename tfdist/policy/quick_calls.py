"""Runs TensorFlow graphs without the usual checks of arguments, which take longer than a small graph does."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tfdist.core.experience import Array, Nest

if TYPE_CHECKING:
    import tensorflow as tf


def call_quickly(function: tf.types.experimental.ConcreteFunction, tensors: Sequence[tf.Tensor] = ()) -> Nest:
    """Calls a concrete function with no checks. Each tensor must have the dtype and shape that was traced."""
    return function._call_flat(list(tensors), function.captured_inputs)


def as_tensors(values: Iterable[Array]) -> list[tf.Tensor]:
    """Converts arrays or numbers to eager tensors, as `tf.constant` does."""
    from tensorflow.python.eager.context import context
    from tensorflow.python.framework.constant_op import convert_to_eager_tensor

    eager = context()
    return [convert_to_eager_tensor(value, eager) for value in values]


def signature_of(tensors: Sequence[tf.Tensor]) -> Hashable:
    """Returns a key that is equal for lists of eager tensors that have the same dtypes and shapes."""
    return tuple((tensor._datatype_enum(), tensor._shape_tuple()) for tensor in tensors)


@dataclass
class SessionCall:
    """A quick `Session.run` for fixed feeds and fetches, which looks them up only at its first call."""

    session: tf.compat.v1.Session
    feeds: Sequence[str] = ()
    fetches: Sequence[str] = ()
    targets: Sequence[str] = ()
    _call: Callable[..., list[np.ndarray]] | None = None

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        """Runs the session, and returns the fetches. Each array must already have the dtype of its feed."""
        if self._call is None:
            from tensorflow.core.protobuf.config_pb2 import CallableOptions

            options = CallableOptions(feed=self.feeds, fetch=self.fetches, target=self.targets)
            self._call = self.session._make_callable_from_options(options)
        return self._call(*arrays)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._call and is_finalizing():  # TensorFlow's module may be gone, so that releasing it would print an error
            vars(self._call)["_handle"] = None
