"""The last attempt to save a run whose directory has been deleted, or whose disk is full."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from pathlib import Path

from tfdist.run import checkpoints
from tfdist.run.checkpoints import Checkpoint
from tfdist.run.directory import RunDirectory
from tfdist.run.files import WriteError, explaining
from tfdist.run.settings import StoredSettings


def save_anywhere(checkpoint: Checkpoint, directory: RunDirectory, settings: StoredSettings, keep: int) -> Path:
    """Saves in the run's directory if that can be mended, and otherwise in a new one under the temporary folder."""
    with contextlib.suppress(WriteError):
        if directory.make_again():
            settings.write(directory.path)
        directory.check_is_there()
        with explaining(directory.checkpoints):
            directory.checkpoints.mkdir(exist_ok=True)
            for old in checkpoints.newest_first(directory.checkpoints)[max(keep - 1, 1) :]:
                old.unlink()  # this save would delete them anyway, and it may need their room
        return checkpoints.save(checkpoint, directory.checkpoints, keep)

    with explaining(Path("a temporary folder")):
        elsewhere = Path(tempfile.mkdtemp(prefix=f"tfdist-{directory.path.name[:60]}-"))
    try:
        directory.write_about(elsewhere)
        settings.write(elsewhere)
        with explaining(elsewhere):
            (elsewhere / "checkpoints").mkdir()
        return checkpoints.save(checkpoint, elsewhere / "checkpoints", keep)
    except WriteError:
        shutil.rmtree(elsewhere, ignore_errors=True)
        raise
