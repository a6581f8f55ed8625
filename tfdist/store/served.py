"""Reads and writes the files that say which policy live agents get: one that won a trial, or an operator's choice.

The files lie beside the checkpoints. They are written at each change, so that a restart never undoes a change.
"""

import contextlib
import json
import threading
import zlib
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tfdist.core.errors import ConfigError, Warn
from tfdist.core.formats import GATE_FORMAT, LaterFormat, check_format
from tfdist.core.gate_state import FALLBACK, Coverage, GateState
from tfdist.core.snapshot import Snapshot
from tfdist.policy.program import Program, Programs
from tfdist.store.checkpoints import PINNED, PROMOTED, Checkpoint, latest_about, newest_first
from tfdist.store.files import Damaged, explaining, make_folder, set_aside, write_json

_STATE = "gate.json"
_CANDIDATE = "candidate.zip"
_WITHDRAWN = "withdrawn.zip"

_RECENT = 32
_RECENT_BYTES = 2**26


@dataclass
class StoredGate:
    """The contents of gate.json, which stores the state of the trials that decide which policy live agents get."""

    state: GateState = field(default_factory=GateState)
    pins_fallback: bool = False
    mode: str | None = None
    """The `deployment.mode` with which the run was last launched, or None if the file is too old to store it."""


def read_gate(folder: Path) -> StoredGate | None:
    """Reads the state of a live run's policy trials from gate.json, or returns None if the run never had that file.

    It raises `Damaged` if the file is corrupt or has been lost.
    """
    path = folder / _STATE
    if not path.exists() and not (folder / PROMOTED).exists() and not _checkpointed_counters(folder):
        return None
    try:
        data = json.loads(path.read_bytes())
        check_format(data["format"], path, GATE_FORMAT)
        if data.pop("checksum", None) != (_checksum(data) if data["format"] > 1 else None):
            raise ValueError("its checksum does not match")
        return StoredGate(GateState.from_json(data["gate"]), data["pins_fallback"], data.get("mode"))
    except LaterFormat:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{path} is missing or damaged ({error})") from None


def _checksum(data: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(data).encode())


def _checkpointed_counters(folder: Path) -> dict[str, int] | None:
    return latest_about(folder).get("source", {}).get("gate")


class GateFiles:
    """Stores a live run's policy trials: their state in gate.json, the promoted policy, and the policy on trial."""

    def __init__(self, folder: Path, program: Program, about: dict[str, Any], newest_version: int) -> None:
        """Prepares to keep the policy trials' files in `folder`. `about` is the metadata that each policy file gets."""
        self._folder = folder
        self._program = program
        self._about = about
        self._newest_version = newest_version
        self._written: dict[str, str] = {}  # which policy each file holds

    def read(self, warn: Warn) -> tuple[StoredGate | None, dict[str, Snapshot]]:
        """Returns the contents of gate.json, or None, and the weights of the promoted policy and the one on trial.

        A damaged file is renamed, and reported through `warn`.
        """
        policies = {name: found for name in (PROMOTED, _CANDIDATE) if (found := self._read_policy(name, warn))}
        self._written = {name: policy.snapshot.name for name, policy in policies.items()}
        snapshots = {policy.snapshot.name: policy.snapshot for policy in policies.values()}
        try:
            stored = read_gate(self._folder)
        except Damaged as error:
            if (self._folder / _STATE).exists():
                set_aside(self._folder / _STATE, "damaged")
            warn(f"{error}. It may have held a rollback, so the fallback decides until `tfdist pin --release`.")
            stored = StoredGate(self._recover_counters(list(policies.values())), pins_fallback=True)
        if stored:
            state = stored.state
            incumbent = self._written.get(PROMOTED, FALLBACK)
            if incumbent != state.incumbent or state.candidate not in snapshots:  # a kill came between two files
                state.incumbent = incumbent
                state.candidate = None
                about = policies[PROMOTED].about if incumbent else {}
                state.incumbent_coverage = Coverage.from_json(about.get("coverage", {}))
        return stored, snapshots

    def _read_policy(self, name: str, warn: Warn) -> Checkpoint | None:
        path = self._folder / name
        try:
            return Checkpoint.read(path, policy_only=True) if path.exists() else None
        except Damaged as error:
            set_aside(path, "damaged")
            warn(f"{error}, so {'the fallback decides' if name == PROMOTED else 'another candidate is tried'}.")
            return None

    def _recover_counters(self, policies: list[Checkpoint]) -> GateState:
        """Rebuilds a lost gate.json's counts of tried, promoted and withdrawn policies, from copies in checkpoints."""
        # Never too few candidates: each one that was tried has used up some of the allowed chance of a false promotion.
        found = [policy.about.get("gate") for policy in policies] + [_checkpointed_counters(self._folder)]
        if known := [counters for counters in found if counters]:
            return GateState(**{key: max(counters[key] for counters in known) for key in known[0]})
        # Release 0.2 kept no second copy. It tried each version at most once.
        return GateState(candidates=1 + max([self._newest_version, *(one.snapshot.version for one in policies)]))

    def write(self, stored: StoredGate, snapshots: Mapping[str, Snapshot]) -> None:
        state = stored.state
        with explaining(self._folder):
            make_folder(self._folder)
            if state.incumbent == FALLBACK and (self._folder / PROMOTED).exists():
                (self._folder / PROMOTED).replace(self._folder / _WITHDRAWN)
                self._written.pop(PROMOTED, None)
        for file, name in ((PROMOTED, state.incumbent), (_CANDIDATE, state.candidate)):
            if name and name != self._written.get(file):
                about = {**self._about, "gate": state.counters}
                if file == PROMOTED:
                    about["coverage"] = vars(state.incumbent_coverage)
                Checkpoint(Programs.of_one(self._program), snapshots[name], about).write(self._folder / file)
                self._written[file] = name
        data = {
            "format": GATE_FORMAT,
            "mode": stored.mode,
            "pins_fallback": stored.pins_fallback,
            "gate": state.to_json(),
        }
        write_json(self._folder / _STATE, {**data, "checksum": _checksum(data)})


class Pins:
    """Lets an operator hold (pin) live agents at one policy version, and keeps the recent versions. Thread-safe."""

    def __init__(
        self, program: Program, newest: Snapshot, checkpoints: Path | None, about: dict[str, Any], warn: Warn
    ) -> None:
        """Loads the version at which an operator holds (pins) live agents, if the folder `checkpoints` has one.

        `about` is the metadata to write into the file of any version that is pinned later.
        """
        self.pinned: Snapshot | None = None
        self.is_damaged = False
        """True while the file of the policy version that an operator has chosen (pinned) is unreadable."""
        self._program = program
        self._folder = checkpoints
        self._about = about
        self._recent = deque([newest], max(min(_RECENT, _RECENT_BYTES // len(newest.data)), 1))
        self._lock = threading.Lock()
        try:
            if checkpoints and (checkpoints / PINNED).exists():
                self.pinned = Checkpoint.read(checkpoints / PINNED, policy_only=True).snapshot
        except Damaged as error:
            self.is_damaged = True
            warn(f"{error}, so the agents' fallback decides. Pin a version again, or use `tfdist pin --release`.")

    def published(self, snapshot: Snapshot) -> None:
        self._recent.append(snapshot)

    @property
    def newest(self) -> Snapshot:
        return self._recent[-1]

    @property
    def served(self) -> Snapshot:
        return self.pinned or self.newest

    def pin(self, version: int | None = None, others: Sequence[Snapshot] = ()) -> None:
        """Makes live agents keep using policy `version`, or the version that they use now if `version` is None.

        The version is looked for among recent versions, checkpoints and the snapshots in `others`.
        """
        with self._lock:
            known = {} if version is None else {**self._saved(), **{s.version: s for s in list(self._recent)}}
            known |= {snapshot.version: snapshot for snapshot in (self.served, *others)}
            if version is not None and version not in known:
                raise ConfigError(f"version {version} is not kept; these are: {', '.join(map(str, sorted(known)))}")
            self._set(self.served if version is None else known[version])

    def roll_back(self) -> None:
        """Makes live agents go back to an earlier policy version, and keep using it.

        That is the newest checkpoint before their current version or, if there is none, the oldest version in memory.
        """
        with self._lock:
            now = self.served.version
            saved = self._saved()
            oldest = self._recent[0]
            older = [version for version in saved if version < now]
            if not older and oldest.version >= now:
                raise ConfigError(f"no version before {now} is kept; raise checkpoints.keep to reach further back")
            self._set(saved[max(older)] if older else oldest)

    def release(self) -> None:
        with self._lock:
            if self._folder:
                with explaining(self._folder):
                    (self._folder / PINNED).unlink(missing_ok=True)
            self.pinned = None
            self.is_damaged = False

    def _set(self, snapshot: Snapshot) -> None:
        if self._folder:
            Checkpoint(Programs.of_one(self._program), snapshot, self._about).write(self._folder / PINNED)
        self.pinned = snapshot
        self.is_damaged = False

    def _saved(self) -> dict[int, Snapshot]:
        found = {}
        for path in newest_first(self._folder) if self._folder else ():
            with contextlib.suppress(Damaged):  # or pruned just now
                snapshot = Checkpoint.read(path, policy_only=True).snapshot
                found[snapshot.version] = snapshot
        return found
