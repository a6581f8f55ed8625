"""The private temporary folder of a supervisor, which holds its tasks' event files and Unix sockets."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

_LONGEST_PARENT = 70  # the whole path of a Unix socket must fit in about 100 bytes
_SHORT_PARENT = "/tmp"


def make_scratch() -> Path:
    parent = tempfile.gettempdir()
    if len(os.fsencode(parent)) > _LONGEST_PARENT and os.access(_SHORT_PARENT, os.W_OK):
        parent = _SHORT_PARENT
    os.makedirs(parent, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix="tfdist-", dir=parent))


def restore_scratch(path: Path) -> None:
    """Makes the folder again if it is gone. Many systems clean their temporary folder while a long run goes on."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if os.name == "posix" and path.lstat().st_uid != os.getuid():
        raise PermissionError(f"another user has taken the name of the temporary folder {path}")
