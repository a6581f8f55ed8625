"""The trainer of `Agent.local`, which all the agents of one directory share, and which any of them may start."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle

from tfdist.cluster.processes.child import Child, ProcessState, Stopped, SupervisorLink
from tfdist.cluster.processes.supervisor import python_command, python_path
from tfdist.config.loading import Source, read_layers
from tfdist.config.merging import merge_layers
from tfdist.config.schema import Config
from tfdist.config.sections import ClusterSettings
from tfdist.config.writing import plain
from tfdist.core.errors import ConfigError, TfdistError
from tfdist.core.sets import SetRules
from tfdist.core.spaces import Spaces
from tfdist.live.agent import keeper
from tfdist.live.agent.forks import ForkBarrier, close_in_children
from tfdist.live.agent.keeper import (
    ADDRESS,
    AGENTS,
    KEEPER,
    PROBLEM,
    SAVING_SECONDS,
    STORED_ADDRESS,
    WANTED,
    KeeperPlan,
    MeetingPlace,
)
from tfdist.store.directory import make_directory
from tfdist.store.files import explaining, open_private
from tfdist.store.settings import StoredSettings, is_run
from tfdist.training.learner import check_algorithm
from tfdist.training.loop import run_training
from tfdist.training.setup import with_training_defaults
from tfdist.version import __version__

_WATCH_SECONDS = 0.5
_DEFERRING_TURNS = 6
"""The number of looks for which an agent leaves it to another, whose settings are newer, to start the trainer."""


def local_config(config: Config, has_fallback: bool) -> Config:
    """Validates and completes a local trainer's config."""
    if config.env is not None:
        raise ConfigError("an agent has no env; give observation_space and action_space instead")
    if config.cluster.learner and not config.cluster.chief:
        raise ConfigError("cluster.learner: the learners could not find the trainer; set cluster.chief=HOST:PORT too")
    if config.algorithm.is_offline:
        raise ConfigError(
            f"algorithm: {config.algorithm.name} learns from data alone. Train it first, with tfdist.train, and "
            "give the agent that run as warm_start."
        )
    update: dict[str, object] = {"progress": bool(config.progress)}
    if not (has_fallback or config.deployment or config.data):  # there will be no gate, so the usual default holds
        update["algorithm"] = config.algorithm
    config = with_training_defaults(config.model_copy(update=update))
    check_algorithm(config, Spaces.live(config.observation_space, config.action_space, SetRules.of(config)))
    if not config.directory:
        raise ConfigError(
            'directory: Agent.local needs one, such as directory="runs/my-service". Without it, each restart of the '
            "service would forget all that was learned."
        )
    return config.model_copy(update={"directory": config.directory.absolute()})


def identify_settings(source: Source, overrides: Sequence[str], keywords: Mapping[str, Any]) -> str:
    """Returns a hash of the settings that a caller gave, which leaves out those that the directory has stored."""
    given = merge_layers(read_layers(None if is_run(source) else source, overrides, keywords))
    given.pop("directory", None)
    return hashlib.sha256(json.dumps([__version__, plain(given), plain(_arguments_in(given))]).encode()).hexdigest()


def _arguments_in(value: Any) -> Any:
    """Returns the arguments of each Keras object and `partial` in nested settings, which `plain` gives only a name."""
    if isinstance(value, Mapping):
        return [_arguments_in(part) for part in value.values()]
    if isinstance(value, functools.partial):
        return [value.args, value.keywords]
    with contextlib.suppress(AttributeError, NotImplementedError, TypeError):
        return {**value.get_config(), "name": None}  # Keras numbers the names
    return None


class LocalTrainer:
    """One agent's share in the trainer of a directory. The trainer runs for as long as any share is open."""

    def __init__(self, config: Config, settings_id: str) -> None:
        """Takes a share, and agrees with the other agents on the trainer's address. Nothing is started yet."""
        directory = Path(str(config.directory))
        self.failure: str | None = None
        """The reason why the trainer has ended for good, if it has."""
        self._place = place = MeetingPlace(directory)
        self._settings_id = settings_id
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._keeper: subprocess.Popen[bytes] | None = None
        make_directory(directory, exist_ok=True)
        with explaining(directory):
            place.make()
            with place.turn():
                is_in_use = place.is_locked(AGENTS) or place.is_locked(KEEPER)
                agreed = place.read(ADDRESS) if is_in_use else None
                self.address: str = config.cluster.chief[0] if config.cluster.chief else agreed or _free_address()
                self._plan = _plan_for(config, self.address, settings_id)
                stored = _stored_address(directory)
                place.write(STORED_ADDRESS, stored if stored and place.has_local_trainer_at(stored) else None)
                place.write(ADDRESS, self.address)
                self._take_share()

    def _take_share(self) -> None:
        share = self._place.lock(AGENTS, shared=True)
        assert share
        self._share = close_in_children(share)

    def start(self, complain: Callable[[str], None]) -> None:
        """Starts the trainer, unless one runs with these settings. `complain` is told each time that it ends."""
        place = self._place
        with explaining(place.folder), place.turn():
            self._last_problem = place.read(PROBLEM)
            has_failed = self._last_problem and self._last_problem["is_final"]
            if has_failed and place.read(WANTED) == self._settings_id:  # a new start of the service may have mended it
                place.remove(WANTED)
            else:
                place.write(WANTED, self._settings_id)
            self._start_keeper()
        self._watch_in_background(complain)

    def start_after_fork(self, complain: Callable[[str], None]) -> None:
        """Gives a forked child a share of its own."""
        self._stopping = threading.Event()
        self._keeper = None
        with explaining(self._place.folder):
            self._take_share()
        self._watch_in_background(complain)

    def _watch_in_background(self, complain: Callable[[str], None]) -> None:
        self._thread = threading.Thread(target=self._watch, args=(complain,), name="tfdist-trainer", daemon=True)
        self._thread.start()

    def _watch(self, complain: Callable[[str], None]) -> None:
        """Passes on the trainer's output and problems, and starts another keeper whenever there is none."""
        place = self._place
        barrier = ForkBarrier()
        turns_without = 0
        while not self._stopping.wait(_WATCH_SECONDS):
            with contextlib.suppress(OSError, TfdistError), barrier:  # as on a full disk; it is tried again
                self._echo_output()
                if (problem := place.read(PROBLEM)) != self._last_problem:
                    self._last_problem = problem
                    self.failure = problem["text"] if problem and problem["is_final"] else None
                    if problem:
                        complain(problem["text"])
                with place.turn():
                    turns_without = 0 if place.is_locked(KEEPER) else turns_without + 1
                    is_wanted = place.read(WANTED) in (self._settings_id, None)
                    if turns_without > (0 if is_wanted else _DEFERRING_TURNS):
                        self._start_keeper()

    def _start_keeper(self) -> None:
        """Starts the process that runs the trainer, unless there is one. The caller must have the turn."""
        place = self._place
        if not (lock := place.lock(KEEPER)):
            return
        with close_in_children(lock), open_private(place.trainer_log, "ab") as log:
            place.remove(PROBLEM)
            place.write(WANTED, self._settings_id)
            self._echoed_bytes = log.tell()
            self._keeper = subprocess.Popen(
                python_command(keeper.__name__),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                env={**os.environ, **python_path()},
                start_new_session=True,
            )
        assert self._keeper.stdin
        with self._keeper.stdin as orders:
            orders.write(self._plan)

    def _echo_output(self) -> None:
        """Prints what the trainer has printed, if this agent has started it."""
        if not self._keeper:
            return
        self._keeper.poll()
        with contextlib.suppress(OSError, ValueError), self._place.trainer_log.open("rb") as log:
            log.seek(min(self._echoed_bytes, log.seek(0, os.SEEK_END)))  # a long log is emptied
            text = log.read().decode(errors="replace")
            self._echoed_bytes = log.tell()
            print(text, end="", file=sys.stderr)

    def close(self) -> None:
        """Gives up this share. If it was the last, waits for the trainer to save and stop."""
        self._stopping.set()
        if self._thread:
            self._thread.join()
        self._share.close()
        place = self._place
        deadline = time.monotonic() + 2 * SAVING_SECONDS
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            while place.is_locked(KEEPER) and time.monotonic() < deadline:
                with place.turn():
                    if place.is_locked(AGENTS):
                        return
                time.sleep(0.05)
            if self._keeper:
                self._keeper.wait(1)
        self._echo_output()


def _stored_address(directory: Path) -> str | None:
    """Returns the `cluster.chief` that a run has stored, or None if it has none that can be read."""
    with contextlib.suppress(ConfigError, LookupError, TypeError):
        if stored := StoredSettings.read(directory):
            return stored.values["cluster"]["chief"][0]
    return None


def _free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def _plan_for(config: Config, address: str, settings_id: str) -> bytes:
    """Returns the pickled plan for a keeper whose trainer listens at `address`."""
    cluster = config.cluster if config.cluster.chief else ClusterSettings(chief=(address,))
    try:
        pickled = cloudpickle.dumps(config.model_copy(update={"cluster": cluster}))
    except Exception as error:
        raise ConfigError(
            f"the model, optimizer or extra loss cannot be sent to the trainer ({error}); pass a factory that makes it"
        ) from error
    trainer = Child("trainer", f"{__name__}:main", pickled, closing_seconds=SAVING_SECONDS, learns=True)
    directory = Path(str(config.directory))
    return pickle.dumps(KeeperPlan(directory, settings_id, trainer, config.timeouts.lease, ProcessState.capture()))


def main(pickled: bytes, process: SupervisorLink, cleanup: contextlib.ExitStack) -> None:
    """Runs the trainer inside its child process."""
    if hasattr(os, "nice"):
        os.nice(10)  # the service comes first
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # so that the chief handles the signal, and saves
    try:
        run_training(cloudpickle.loads(pickled), replaces_chief=True)  # the service's last process may still be saving
    except SystemExit:
        raise Stopped from None
    raise ConfigError("it has reached `steps`; raise that to train on")
