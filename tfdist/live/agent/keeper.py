"""The process that keeps a local trainer running for as long as any agent of its directory is open.

It belongs to no agent, so it outlives each. They and it meet in a few small files, in the run's `.trainer` folder.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import pickle
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from tfdist.cluster.processes.child import Child, Exit, ProcessState
from tfdist.cluster.processes.supervised_tasks import SupervisedTasks
from tfdist.core.errors import ConfigError, TfdistError, one_line
from tfdist.store.files import make_folder, open_private, write_json

SAVING_SECONDS = 60
POLL_SECONDS = 0.2

AGENTS = "agents.lock"
"""The file on which each open agent holds a shared lock."""
KEEPER = "keeper.lock"
"""The file that the keeper locks for as long as it runs."""
ADDRESS = "address.json"
STORED_ADDRESS = "stored-address.json"
"""The file that names the run's stored `cluster.chief`, if that is an earlier local trainer's.

A restarted trainer has a new port at once, but the run stores that port only at its first update.
"""
WANTED = "settings.json"
"""The file that names the settings with which the trainer should run. A keeper that has others stops."""
PROBLEM = "problem.json"


class MeetingPlace:
    """The folder through which the agents of one directory, and their trainer's keeper, know of each other."""

    def __init__(self, directory: Path) -> None:
        self.folder = directory / ".trainer"
        self.logs = directory / "logs"
        self.trainer_log = self.logs / "trainer.log"
        self.cache = directory / "served.zip"

    def make(self) -> None:
        make_folder(self.folder)
        make_folder(self.logs)

    def has_local_trainer_at(self, address: str) -> bool:
        """Checks whether the `cluster.chief` that the run has stored is that of a trainer which its agents started."""
        if agreed := self.read(ADDRESS):
            return address in (agreed, self.read(STORED_ADDRESS))
        return self.trainer_log.exists() or self.cache.exists()  # a run of 0.2, or a copy without its hidden files

    def running_address(self) -> str | None:
        """Returns the address of the local trainer that is running now, or None if there is none."""
        agreed = self.read(ADDRESS)
        return agreed if agreed and self.is_locked(KEEPER) else None

    def lock(self, name: str, shared: bool = False) -> IO[bytes] | None:
        """Returns a locked file, which stays locked until it is closed, or None if another process has locked it."""
        file = open_private(self.folder / name, "a+b")
        try:
            fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return None
        except OSError as error:
            file.close()
            raise ConfigError(
                f"directory: Agent.local cannot lock a file in {one_line(self.folder)} ({error.strerror}). Name a "
                "directory on a local disk, or run the trainer with `tfdist train`."
            ) from None
        return file

    def is_locked(self, name: str) -> bool:
        if not (file := self.lock(name)):
            return True
        _unlock(file)
        return False

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Lets one agent at a time read and change the files."""
        deadline = time.monotonic() + SAVING_SECONDS
        while not (file := self.lock("turn.lock")):
            if time.monotonic() > deadline:
                raise ConfigError(f"directory: a frozen process holds {one_line(self.folder / 'turn.lock')}; end it")
            time.sleep(0.01)
        try:
            yield
        finally:
            _unlock(file)

    def read(self, name: str) -> Any:
        with contextlib.suppress(OSError, ValueError):
            return json.loads((self.folder / name).read_bytes())
        return None

    def write(self, name: str, value: Any) -> None:
        write_json(self.folder / name, value, durable=False)

    def remove(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)


def _unlock(file: IO[bytes]) -> None:
    fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if the process has forked meanwhile
    file.close()


@dataclass(frozen=True)
class KeeperPlan:
    """What an agent sends the keeper that it starts."""

    directory: Path
    settings_id: str
    trainer: Child
    frozen_seconds: float
    state: ProcessState


def main() -> None:
    """Runs the trainer until no agent is left, or one asks for other settings. The agent has passed on the lock."""
    plan: KeeperPlan = pickle.load(sys.stdin.buffer)
    plan.state.apply()
    place = MeetingPlace(plan.directory)

    def note_exit(exit: Exit) -> None:
        is_final = exit.kind != "crashed"
        fate = "the agent serves on without learning" if is_final else "it is being started again"
        text = f"the trainer has ended, and {fate}: {exit.reason}"
        with contextlib.suppress(TfdistError):
            place.write(PROBLEM, {"text": text, "is_final": is_final, "time": time.time()})

    tasks = SupervisedTasks(
        [plan.trainer], note_exit, start_method="exec", logs=place.logs, frozen_seconds=plan.frozen_seconds
    )
    with contextlib.closing(tasks), contextlib.suppress(OSError):  # the directory may be deleted
        while place.is_locked(AGENTS) and place.read(WANTED) == plan.settings_id:
            time.sleep(POLL_SECONDS)
    os._exit(0)
