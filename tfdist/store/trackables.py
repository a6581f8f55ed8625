"""Finds the objects with state inside a user's `tf.train.Checkpoint`, so that a run's checkpoints can hold them."""

import sys
import tempfile
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from tfdist.core.errors import ConfigError
from tfdist.core.quiet import import_tensorflow


def is_object_graph(value: object) -> bool:
    """Returns True for a TensorFlow object whose `variables` attribute does not give its whole state.

    Such objects are a `tf.train.Checkpoint`, a `CheckpointManager`, and a `tf.Module` that contains Keras 3 objects.
    """
    if not (tf := sys.modules.get("tensorflow")):
        return False
    if isinstance(value, tf.Module) and not hasattr(value, "get_config"):
        return any(type(part).__module__.startswith("keras.") for part in tf.train.TrackableView(value).descendants())
    return isinstance(value, tf.train.Checkpoint | tf.train.CheckpointManager)


def parts_with_state(root: Any) -> dict[str, Any]:
    """Returns each variable, optimizer and other object with state that `root` holds, by its path of attributes."""
    from tfdist.policy.module import PolicyModule

    tf = import_tensorflow()
    root = root.checkpoint if isinstance(root, tf.train.CheckpointManager) else root
    getattr(root, "save_counter", None)  # TensorFlow makes it at first use
    resources = (tf.data.Iterator, tf.train.experimental.PythonState, tf.lookup.experimental.MutableHashTable)
    parts = {}
    seen = {id(root): root}
    waiting = deque([("", root)])
    while waiting:
        path, holder = waiting.popleft()
        for name, part in sorted(tf.train.TrackableView.children(holder).items()):
            if id(part) in seen or isinstance(part, PolicyModule):  # the run saves its policies anyway
                continue
            seen[id(part)] = part
            own_path = path + quote(name, safe="").replace(".", "%2E")
            if hasattr(part, "assign") or hasattr(part, "apply_gradients"):
                parts[own_path] = part
            elif isinstance(part, (*resources, tf.lookup.experimental.DenseHashTable)):
                parts[own_path] = _SavedByTensorFlow(own_path, part)
            else:
                waiting.append((f"{own_path}.", part))
    return parts


class _SavedByTensorFlow:
    """Gives the state of an object with no variables, such as a dataset's iterator, as the bytes of its checkpoint."""

    def __init__(self, path: str, part: object) -> None:
        self._tf = import_tensorflow()
        self._path = path
        self._checkpoint = self._tf.train.Checkpoint(part=part)

    def state(self) -> dict[str, np.ndarray]:
        with tempfile.TemporaryDirectory() as folder:
            try:
                self._checkpoint.write(f"{folder}/part")
            except self._tf.errors.OpError as error:
                raise ConfigError(f"track: TensorFlow cannot save {self._path}: {error.message:.300}") from None
            return {file.suffix: np.fromfile(file, np.uint8) for file in Path(folder).iterdir()}

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for suffix, data in state.items():
                data.tofile(Path(folder, "part").with_suffix(suffix))
            self._checkpoint.read(f"{folder}/part").assert_consumed()
