"""The lock that lets one chief at a time use the directory of a run or of a sweep."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import filelock

from tfdist.core.errors import ConfigError, one_line
from tfdist.store.files import group_access

_RETRY_SECONDS = 0.1
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class DirectoryLock:
    """Locks both the folder itself and the file `.lock` in it.

    The folder's lock cannot be deleted, but on a network file system it holds only on one machine. The file's lock
    reaches other machines. Where the file system has no locks, the file is a marker, which a killed chief leaves.
    """

    def __init__(self, folder: Path) -> None:
        self._shown = one_line(folder)
        self._marker = one_line(folder / ".lock")
        self._folder = folder.absolute()
        self._descriptor: int | None = None
        self._file_lock: filelock.BaseFileLock | None = None
        self._has_flock = True
        self._threads = threading.RLock()

    def acquire(self, wait_seconds: float, warn: Callable[[str], None]) -> None:
        """Waits up to `wait_seconds` for another chief to leave, and then raises a `ConfigError`."""
        deadline = time.monotonic() + wait_seconds
        try:
            if self.try_acquire():
                return
            if wait_seconds:
                waiting = f"waiting up to {wait_seconds:g} s for the chief that holds {self._shown} to stop."
                warn(waiting if self._has_flock else f"{waiting} {self._about_marker()}")
            while time.monotonic() < deadline:
                time.sleep(_RETRY_SECONDS)
                if self.try_acquire():
                    return
        except OSError as error:
            raise ConfigError(f"directory: cannot write in {self._shown}: {error.strerror}; name another") from None
        if not self._has_flock:
            raise ConfigError(f"directory: {self._shown} is marked as in use by another run. {self._about_marker()}")
        raise ConfigError(
            f"directory: {self._shown} is in use by another run; stop that run, or name another directory"
        )

    def _about_marker(self) -> str:
        return (
            f"Its file system has no locks, so a chief that is killed leaves the marker {self._marker} "
            "behind. If no chief is running there, delete that file."
        )

    def try_acquire(self) -> bool:
        """Tries once to lock the directory, after releasing any earlier hold, and returns whether it succeeded."""
        with self._threads:
            self.release()
            is_held = False
            try:
                is_held = self._lock_folder() and self._lock_file()
            finally:
                if not is_held:
                    self.release()
            return is_held

    def _lock_folder(self) -> bool:
        if sys.platform == "win32":  # there, a locked file cannot be deleted
            return True
        import fcntl

        self._descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:  # some file systems lock only files
            self._has_flock = error.errno not in _NO_FLOCK
        return True

    def _lock_file(self) -> bool:
        kind = filelock.FileLock if self._has_flock else filelock.SoftFileLock
        lock = kind(self._folder / ".lock", mode=0o600 | group_access(self._folder) & 0o060, thread_local=False)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            return False
        self._file_lock = lock
        return True

    @property
    def folder_is_there(self) -> bool:
        """Returns whether the locked folder still exists at its path."""
        with self._threads, contextlib.suppress(OSError):
            return self._descriptor is not None and os.path.samestat(os.fstat(self._descriptor), self._folder.stat())
        return False

    def restore_file(self) -> None:
        """Makes and locks `.lock` again if it has been deleted, so that chiefs on other machines stay out."""
        with self._threads, contextlib.suppress(OSError):
            if self.folder_is_there and not (self._folder / ".lock").exists():
                self._release_file()
                self._lock_file()

    def _release_file(self) -> None:
        if self._file_lock:
            self._file_lock.release()
            self._file_lock = None

    def release(self) -> None:
        with self._threads:
            self._release_file()
            if self._descriptor is not None:
                import fcntl

                with contextlib.suppress(OSError):
                    fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # a fork of this process may have the descriptor too
                os.close(self._descriptor)
                self._descriptor = None
