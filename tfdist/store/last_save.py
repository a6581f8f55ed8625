"""The last attempt to save a run whose directory has been deleted, or whose disk is full."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

from tfdist.store import checkpoints
from tfdist.store.checkpoints import Checkpoint
from tfdist.store.directory import RunDirectory
from tfdist.store.files import WriteError, explaining, make_folder
from tfdist.store.settings import StoredSettings


def save_anywhere(checkpoint: Checkpoint, directory: RunDirectory, settings: StoredSettings, keep: int) -> Path:
    """Saves in the run's directory if that can be mended, and otherwise in a new run directory.

    The new one is in the folder that TFDIST_RESCUE_DIRECTORY names, or else in the temporary folder.
    """
    with contextlib.suppress(WriteError):
        if directory.make_again():
            settings.write(directory.path)
        directory.check_is_there()
        with explaining(directory.checkpoints):
            for old in checkpoints.newest_first(directory.checkpoints)[max(keep - 1, 1) :]:
                old.unlink()  # this save would delete them anyway, and it may need their room
        return checkpoints.save(checkpoint, directory.checkpoints, keep)

    rescue = os.environ.get("TFDIST_RESCUE_DIRECTORY") or None
    with explaining(Path(rescue or "a temporary folder")):
        elsewhere = Path(tempfile.mkdtemp(prefix=f"tfdist-{directory.path.name[:60]}-", dir=rescue))
    try:
        directory.write_about(elsewhere)
        settings.write(elsewhere)
        with explaining(elsewhere):
            make_folder(elsewhere / "checkpoints")
        return checkpoints.save(checkpoint, elsewhere / "checkpoints", keep)
    except WriteError:
        shutil.rmtree(elsewhere, ignore_errors=True)
        raise
