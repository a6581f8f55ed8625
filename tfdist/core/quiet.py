"""Imports TensorFlow quickly, and keeps its start-up messages off the terminal."""

import contextlib
import gc
import os
import platform
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from typing import Any

_USED_BY_KERAS_EXTRAS = ("IPython", "matplotlib", "scipy", "sklearn")
"""Packages that Keras imports if it can, for its audio files, picture galleries and scikit-learn wrappers."""

_hidden_from_tensorflow: list[str] = []


@contextlib.contextmanager
def silenced(replay: bool = True) -> Iterator[None]:
    """Hides what a block writes to standard error (descriptor 2). With `replay`, it is shown if the block raises.

    Some of TensorFlow's and LiteRT's C++ messages ignore every log setting, so this is the only way.
    Off the main thread, as in a live agent, it does nothing, since the program's own messages would be lost too.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    with tempfile.TemporaryFile() as held:
        if sys.stderr:
            sys.stderr.flush()
        original = os.dup(2)
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception:
            if replay:
                held.seek(0)
                os.write(original, held.read())
            raise
        finally:
            if sys.stderr:
                sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pauses the garbage collector for a large import, whose many new objects it would scan again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # this pair moves them to the oldest generation, unscanned
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def prefer_onednn() -> None:
    """Turns on oneDNN on x86 Linux. TensorFlow leaves it off on older CPUs, though it speeds up convolutions there."""
    if (sys.platform, platform.machine()) == ("linux", "x86_64"):
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


def prefer_quiet_logs() -> None:
    """Turns off TensorFlow's C++ log, unless a level has been chosen. Importing JAX, as an env may, chooses one."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


def hide_from_tensorflow(*more_modules: str) -> None:
    """Makes a later import of TensorFlow skip optional modules, which saves seconds. They stay importable.

    Keras then lacks the features that need them, so this is only for processes that do not run the user's script.
    """
    _hidden_from_tensorflow[:] = [*_USED_BY_KERAS_EXTRAS, *more_modules]


@contextlib.contextmanager
def _hiding(modules: Iterable[str]) -> Iterator[None]:
    """Makes an import of any of `modules` fail inside the block, unless that module has been imported already."""
    hidden = [name for name in modules if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


def import_tensorflow() -> Any:
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # or the first op would take all the GPUs' memory
    if "tensorflow" not in sys.modules:
        prefer_onednn()  # here too, so that a run's weights do not depend on which call came first
        prefer_quiet_logs()
        with silenced(), _without_garbage_collection(), _hiding(_hidden_from_tensorflow):
            import tensorflow
    import tensorflow

    return tensorflow
