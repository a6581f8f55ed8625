"""The gate's state, beside the checkpoints. It is written at each verdict, so a restart never undoes one."""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tfdist.core.formats import GATE_FORMAT, LaterFormat, check_format
from tfdist.core.snapshot import Snapshot
from tfdist.live.gate.gate import GateState
from tfdist.live.gate.plan import FALLBACK
from tfdist.policy.program import Program
from tfdist.store.checkpoints import PROMOTED, Checkpoint, Damaged, latest_about
from tfdist.store.files import explaining, make_folder, set_aside, write_json

_STATE = "gate.json"
_CANDIDATE = "candidate.zip"
_WITHDRAWN = "withdrawn.zip"


@dataclass
class StoredGate:
    """The contents of gate.json."""

    state: GateState = field(default_factory=GateState)
    pins_fallback: bool = False
    mode: str | None = None
    """The deployment of the run's last start. Format 1 does not say."""


def read_gate(folder: Path) -> StoredGate | None:
    """Returns None if the run has never had a gate. Raises `Damaged` if gate.json has changed, or has gone."""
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
    def __init__(self, folder: Path, program: Program, about: dict[str, Any], newest_version: int) -> None:
        """`about` is what `tfdist evaluate` needs of a checkpoint."""
        self._folder = folder
        self._program = program
        self._about = about
        self._newest_version = newest_version
        self._written: dict[str, str] = {}  # which policy each file holds

    def read(self, warn: Callable[[str], None]) -> tuple[StoredGate | None, dict[str, Snapshot]]:
        """Returns the gate, if the run has had one, and the policies that it names. No damage costs a whole file."""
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
            state, incumbent = stored.state, self._written.get(PROMOTED, FALLBACK)
            if incumbent != state.incumbent or state.candidate not in snapshots:  # a kill came between two files
                state.incumbent = incumbent
                state.candidate = None
        return stored, snapshots

    def _read_policy(self, name: str, warn: Callable[[str], None]) -> Checkpoint | None:
        path = self._folder / name
        try:
            return Checkpoint.read(path, policy_only=True) if path.exists() else None
        except Damaged as error:
            set_aside(path, "damaged")
            warn(f"{error}, so {'the fallback decides' if name == PROMOTED else 'another candidate is tried'}.")
            return None

    def _recover_counters(self, policies: list[Checkpoint]) -> GateState:
        """Each candidate uses up some of the gate's error, so their number must never be taken for less than it was."""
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
                Checkpoint(self._program, snapshots[name], about).write(self._folder / file)
                self._written[file] = name
        data = {
            "format": GATE_FORMAT,
            "mode": stored.mode,
            "pins_fallback": stored.pins_fallback,
            "gate": state.to_json(),
        }
        write_json(self._folder / _STATE, {**data, "checksum": _checksum(data)})
