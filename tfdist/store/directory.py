"""Makes and locks a run's directory, keeps its run.json and status.json, and blanks out secrets in its logs."""

import contextlib
import errno
import glob
import itertools
import json
import os
import re
import sys
import threading
import time
import uuid
from pathlib import Path
from typing import Any

import filelock

from tfdist.config.secrets import longest_known_secret, mask, spans_of_known_secrets
from tfdist.core.errors import ConfigError, Warn, one_line
from tfdist.core.formats import FORMAT, check_format
from tfdist.store.checkpoints import latest_about
from tfdist.store.files import PARTIAL, WriteError, explaining, group_access, make_folder, strict_json, write_json

if sys.platform != "win32":
    import fcntl

_RETRY_SECONDS = 0.1
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

OWN_LOOP = "a loop of your own"
"""The text that run.json holds as `algorithm` when the user writes the training loop, with a `Chief`."""

_RESERVED_NAMES = (
    *("config.yaml", "settings.json", "summary.json", "status.json", "checkpoints", "sweep.json"),
    *("metrics.jsonl", "evaluations.jsonl", "changes.jsonl"),
)


def fresh_directory(env_name: str) -> Path:
    """Makes a new directory under `runs`, named after the env and the time, and returns its path."""
    stem = re.sub(r"[^\w.]+", "-", env_name.rpartition(":")[2]).strip("-.")[:60] or "run"
    name = f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        path = Path("runs", name if attempt == 1 else f"{name}-{attempt}")
        with contextlib.suppress(FileExistsError):
            make_directory(path, exist_ok=False)
            break
    return path


def make_directory(path: Path, exist_ok: bool) -> None:
    """Makes the directory of a run or a sweep, for its owner alone. A folder that exists keeps its mode."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=exist_ok)
    except OSError as error:
        if isinstance(error, FileExistsError) and not exist_ok and path.exists():
            raise
        raise ConfigError(f"directory: cannot make {one_line(path)}: {error.strerror}; name another") from None


def runs_of_sweep(path: Path) -> list[Path]:
    """Returns the run directories that a sweep has made inside `path`."""
    found = [*path.glob("trial-[0-9]*/run.json"), *path.glob("seed-[0-9]*/run.json")]
    return sorted(file.parent for file in found)


def _is_same(stored: str, name: str) -> bool:
    """Returns whether two `module:name` texts name one class, which may have moved from a script into a module."""
    return stored == name or (stored.startswith("__main__:") and name.endswith(stored.removeprefix("__main__")))


def holds_own_loop(directory: Path) -> bool:
    """Checks whether a directory's run.json is that of a `Chief`, whose user wrote the training loop."""
    try:
        return bool(json.loads((directory / "run.json").read_bytes())["algorithm"] == OWN_LOOP)
    except (OSError, ValueError, KeyError, TypeError):
        return False


class RunDirectory:
    """A run's locked directory. Nothing that the directory holds is changed until `claim` is called."""

    def __init__(self, path: Path, identity: dict[str, str], wait_seconds: float, warn: Warn) -> None:
        """Makes and locks the directory, waiting up to `wait_seconds` for another chief to leave it.

        `identity` holds what a resume may not change, such as the names of the env and the algorithm.
        """
        self.shown = path
        self.path = path.absolute()
        self.identity = identity
        self.checkpoints = self.path / "checkpoints"
        self.logs = self.path / "logs"
        self._is_claimed = False
        self._writing_about = threading.Lock()
        self._gone = f"{one_line(path)} was deleted or moved while the run was going"
        make_directory(path, exist_ok=True)
        foreign = [name for name in _RESERVED_NAMES if (path / name).exists()]
        if foreign and not (path / "run.json").exists() and "run_id" not in latest_about(self.checkpoints):
            raise ConfigError(
                f"directory: {one_line(path)} is not a tfdist run, and its {foreign[0]} would be overwritten; name "
                "another"
            )
        self._scrubber = LogScrubber(self.logs)
        self._lock = DirectoryLock(path)
        self._lock.acquire(wait_seconds, warn)
        try:
            self._about = self._read_about(identity, warn)
            self.run_id: str = self._about["run_id"]
            self.starts: int = self._about["starts"]
            with explaining(self.logs):
                make_folder(self.logs)
            if not (self.path / "run.json").exists():
                write_json(self.path / "run.json", self._about)
        except BaseException:
            self.close()
            raise

    def _read_about(self, identity: dict[str, str], warn: Warn) -> dict[str, Any]:
        about = {"format": FORMAT, "run_id": uuid.uuid4().hex, "starts": 0, **identity}
        stored = self._read_run_json() or self._recover_run_json(warn)
        if not stored:
            return about
        about.update(run_id=stored["run_id"], starts=stored["starts"])
        if about["starts"] and self._holds_results():
            for key, value in identity.items():
                if not _is_same(str(stored.get(key, value)), value):
                    raise ConfigError(
                        f"directory: {one_line(self.shown)} holds a run whose {key} is {stored[key]}, not {value}. "
                        "Name another directory to start a new run; warm_start can give it these weights."
                    )
        return about

    def _read_run_json(self) -> dict[str, Any] | None:
        path = self.path / "run.json"
        try:
            stored = json.loads(path.read_bytes())
            check_format(stored["format"], path)
            return {**stored, "run_id": str(stored["run_id"]), "starts": int(stored["starts"])}
        except ConfigError:
            raise
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def _recover_run_json(self, warn: Warn) -> dict[str, Any] | None:
        path = self.path / "run.json"
        latest = latest_about(self.checkpoints)
        if "run_id" in latest:
            shown = one_line(self.shown / "run.json")
            warn(f"{shown} is missing or damaged, so the latest checkpoint stands in for it.")
            event_files = list(self.path.glob("tensorboard/events.*"))  # each start writes one
            starts = max(len(event_files), latest.get("starts", 1))
            return {**latest.get("identity", {}), "run_id": latest["run_id"], "starts": starts}
        if path.exists() and path.stat().st_size:
            raise ConfigError(f"directory: {one_line(path)} is not tfdist's, or is damaged; name another directory")
        return None

    def _holds_results(self) -> bool:
        metrics = self.path / "metrics.jsonl"
        return any(self.checkpoints.glob("*.zip")) or (metrics.exists() and metrics.stat().st_size > 0)

    def last_known_steps(self) -> int:
        """Returns the number of env steps that the run had reached before this launch, from its status.json, or 0."""
        try:
            return int(json.loads((self.path / "status.json").read_bytes())["steps"])
        except (OSError, ValueError, KeyError, TypeError):
            return 0

    def claim(self) -> None:
        """Takes the directory into use: counts this launch in run.json, and deletes partial files and summary.json."""
        self.write_about(self.path)
        with explaining(self.checkpoints):
            make_folder(self.checkpoints)
            for leftover in (*self.checkpoints.glob(f".*{PARTIAL}"), self.path / "summary.json"):
                leftover.unlink(missing_ok=True)
        self._is_claimed = True

    def write_status(self, status: dict[str, Any]) -> None:
        """Writes status.json, restores a deleted lock file, and masks secrets in logs.

        A run calls this each second, and status.json is written only once `claim` has been called. It never raises,
        since the next write of metrics or of a checkpoint will report a full disk.
        """
        self._scrubber.scrub()
        if not self._is_claimed:
            return
        path = self.path / "status.json"
        status = {**status, "reason": mask(status["reason"])} if status.get("reason") else status
        with contextlib.suppress(WriteError, ConfigError, OSError):
            self.check_is_there()
            self._lock.restore_file()
            with contextlib.suppress(OSError):
                make_folder(self.logs)
            try:
                write_json(path, status, durable=False)
            except WriteError:
                with path.open("r+b") as file:  # the old file's blocks are the only room that a full disk has
                    file.write(strict_json({**status, "tasks": []}).encode())
                    file.truncate()

    def write_about(self, folder: Path) -> None:
        """Writes run.json, which holds the run's id, algorithm, env and count of launches, into `folder`."""
        with self._writing_about:  # the status thread may find run.json missing at the same time
            write_json(folder / "run.json", {**self._about, "starts": self.starts + 1})

    def check_is_there(self) -> None:
        """Raises a `WriteError` if the run's directory has been deleted, or if another chief has taken it.

        If only run.json or the checkpoints folder is missing, it creates that again.
        """
        stored = self._read_run_json()
        if stored and stored["run_id"] != self.run_id:
            raise WriteError(f"{self._gone}, and now holds another run.")
        if stored and stored["starts"] > self.starts + 1:
            raise WriteError(f"another chief has resumed the run in {one_line(self.shown)}, so this one must stop.")
        if not stored and not (self.path / "run.json").exists():
            if not (self._lock.folder_is_there and self.checkpoints.is_dir()):
                raise WriteError(f"{self._gone}, checkpoints and all.")
            self.write_about(self.path)
        with explaining(self.checkpoints):
            make_folder(self.checkpoints)

    def make_again(self) -> bool:
        """Makes the directory anew if it has gone, and no other run has taken its name. Returns whether it did."""
        if (self.path / "run.json").exists():
            return False
        with explaining(self.path):
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self._lock.try_acquire():
                raise WriteError(f"{self._gone}, and is in use again.")
            make_folder(self.logs)
        self.write_about(self.path)
        return True

    def close(self) -> None:
        self._scrubber.scrub_all()
        self._lock.release()


class LogScrubber:
    """Overwrites each known secret in a folder of logs with asterisks.

    An env, a library written in C or a simulator's own process may print a secret straight into its task's log. The
    asterisks are written in place and have the secret's length, so the task can go on appending meanwhile.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._scrubbed: dict[Path, tuple[int, int]] = {}
        """The size and the modification time that each log file had when it was last scrubbed."""

    def scrub_all(self) -> None:
        """Blanks out the secrets in the whole of each log, which may have been emptied and refilled since `scrub`."""
        self._scrubbed.clear()
        self.scrub()

    def scrub(self) -> None:
        """Blanks out the secrets in the text that was added to each log since the last call."""
        if not (longest := longest_known_secret()):
            return
        for path in glob.glob("*.log*", root_dir=self._folder):
            with contextlib.suppress(OSError):
                self._scrub_file(self._folder / path, longest)

    def _scrub_file(self, path: Path, longest_secret: int) -> None:
        status = path.stat()
        size, changed_at = self._scrubbed.get(path, (0, 0))
        if (size, changed_at) == (status.st_size, status.st_mtime_ns):
            return
        # A secret may have been half written at the last reading.
        start = max(size - longest_secret, 0) if status.st_size > size else 0
        with path.open("r+b") as file:
            file.seek(start)
            for first, end in spans_of_known_secrets(file.read()):
                file.seek(start + first)
                file.write(b"*" * (end - first))
        self._scrubbed[path] = (status.st_size, status.st_mtime_ns)


class DirectoryLock:
    """Keeps a second chief out of a directory, by locking both the folder itself and the file `.lock` in it.

    The folder's lock cannot be deleted, but on a network file system it holds only on one machine. The file's lock also
    holds on other machines. On a file system without locks, the file's existence serves as the lock, so a killed chief
    leaves the directory locked.
    """

    def __init__(self, folder: Path) -> None:
        self._shown = one_line(folder)
        self._about_marker = (
            f"Its file system has no locks, so a chief that is killed leaves the marker {one_line(folder / '.lock')} "
            "behind. If no chief is running there, delete that file."
        )
        self._folder = folder.absolute()
        self._descriptor: int | None = None
        self._file_lock = contextlib.ExitStack()
        self._has_flock = True
        self._threads = threading.RLock()

    def acquire(self, wait_seconds: float, warn: Warn) -> None:
        """Locks the directory. Raises `ConfigError` if another chief still holds it after `wait_seconds`."""
        deadline = time.monotonic() + wait_seconds
        try:
            if self.try_acquire():
                return
            if wait_seconds:
                waiting = f"waiting up to {wait_seconds:g} s for the chief that holds {self._shown} to stop."
                warn(waiting if self._has_flock else f"{waiting} {self._about_marker}")
            while time.monotonic() < deadline:
                time.sleep(_RETRY_SECONDS)
                if self.try_acquire():
                    return
        except OSError as error:
            raise ConfigError(f"directory: cannot write in {self._shown}: {error.strerror}; name another") from None
        if not self._has_flock:
            raise ConfigError(f"directory: {self._shown} is marked as in use by another run. {self._about_marker}")
        raise ConfigError(
            f"directory: {self._shown} is in use by another run; stop that run, or name another directory"
        )

    def try_acquire(self) -> bool:
        """Tries once to lock the directory, after releasing any earlier hold, and returns whether it succeeded."""
        with self._threads, contextlib.ExitStack() as undoing:
            self.release()
            undoing.callback(self.release)
            if is_held := self._lock_folder() and self._lock_file():
                undoing.pop_all()
            return is_held

    def _lock_folder(self) -> bool:
        if sys.platform == "win32":  # there, a locked file cannot be deleted
            return True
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
            self._file_lock.enter_context(lock.acquire(timeout=0))
        except filelock.Timeout:
            return False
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
                self._file_lock.close()
                self._lock_file()

    def release(self) -> None:
        with self._threads:
            self._file_lock.close()
            if self._descriptor is not None:
                with contextlib.suppress(OSError):
                    fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # a fork of this process may have the descriptor too
                os.close(self._descriptor)
                self._descriptor = None
