"""Imports Keras, checks that it runs on TensorFlow, and makes it choose the ops that run on any machine."""

import contextlib
import os
import sys
from collections.abc import Iterator

from tensorflow.python.eager import context

from tfdist.core.errors import ConfigError

_FIX = "Set KERAS_BACKEND=tensorflow before Keras is imported; it overrides ~/.keras/keras.json."

try:
    import keras
except (ImportError, ValueError) as error:
    # A backend that keras.json names shows only as the missing module.
    _missing = getattr(error, "name", None)
    _backend = os.environ.get("KERAS_BACKEND") or (_missing if _missing in ("jax", "torch", "openvino") else None)
    if _backend in (None, "tensorflow"):
        raise
    raise ConfigError(f"Keras's backend is {_backend}, but tfdist needs tensorflow ({error}). {_FIX}") from error

__all__ = ["as_without_gpu", "keras", "require_tensorflow_backend", "without_cudnn_rnn"]


def require_tensorflow_backend() -> None:
    if (backend := keras.config.backend()) != "tensorflow":
        raise ConfigError(f"Keras's backend is {backend}, but tfdist needs tensorflow. {_FIX}")


@contextlib.contextmanager
def as_without_gpu() -> Iterator[None]:
    """Hides the GPUs from Keras inside the block, so that a graph that is traced there runs on any machine.

    Keras picks cuDNN and other GPU-only ops if it sees a GPU while it traces, whatever `tf.device` says.
    """
    runtime = context.context()
    cpus = runtime.list_logical_devices("CPU")
    replacements: list[tuple[object, str, object]] = [
        (runtime, "list_logical_devices", lambda device_type=None: cpus if device_type in (None, "CPU") else []),
        (sys.modules.get("keras.src.backend.tensorflow.ops.nn"), "_cpu_only", lambda: True),  # it caches its answer
        (sys.modules.get("keras.src.backend.tensorflow.nn"), "_cpu_only", lambda: True),
    ]
    with without_cudnn_rnn(), _replacing(replacements):
        yield


def without_cudnn_rnn() -> contextlib.AbstractContextManager[None]:
    """Keeps Keras's recurrent layers off cuDNN inside the block, since that refuses a mask that pads on the left."""
    return _replacing([(sys.modules.get("keras.src.backend.tensorflow.rnn"), "_is_gpu_available", lambda: False)])


@contextlib.contextmanager
def _replacing(replacements: list[tuple[object, str, object]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in replacements:
            if hasattr(owner, name):
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, replacement)
        yield
