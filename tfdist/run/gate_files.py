"""The gate's state, beside the checkpoints. It is written at each verdict, so a restart never undoes one."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tfdist.formats import GATE_FORMAT, LaterFormat, check_format
from tfdist.gate.gate import GateState
from tfdist.gate.plan import FALLBACK
from tfdist.policy.program import Program
from tfdist.policy.snapshot import Snapshot
from tfdist.run.checkpoints import PROMOTED, Checkpoint, Damaged
from tfdist.run.files import explaining, write_json

_STATE, _CANDIDATE = "gate.json", "candidate.zip"


class GateFiles:
    def __init__(self, folder: Path, program: Program, about: dict[str, Any]) -> None:
        """`about` is what `tfdist evaluate` needs of a checkpoint."""
        self._folder, self._program, self._about = folder, program, about
        self._written: dict[str, str | None] = {}  # which policy each file holds

    def read(self, warn: Callable[[str], None]) -> tuple[GateState, bool, dict[str, Snapshot]]:
        """The state, whether agents are pinned to the fallback, and the policies that the state names."""
        state, pins_fallback, snapshots = GateState(), False, {}
        try:
            if (self._folder / _STATE).exists():
                stored = json.loads((self._folder / _STATE).read_bytes())
                check_format(stored["format"], self._folder / _STATE, GATE_FORMAT)
                state, pins_fallback = GateState.from_json(stored["gate"]), stored["pins_fallback"]
            for name in (PROMOTED, _CANDIDATE):
                if (self._folder / name).exists():
                    snapshot = Checkpoint.read(self._folder / name, policy_only=True).snapshot
                    snapshots[snapshot.name], self._written[name] = snapshot, snapshot.name
        except LaterFormat:
            raise
        except (Damaged, OSError, ValueError, KeyError, TypeError) as error:
            warn(f"the gate's files in {self._folder} are damaged ({error}), so what they lack goes to the fallback.")
        if (incumbent := self._written.get(PROMOTED) or FALLBACK) != state.incumbent:  # it was killed while writing
            state.incumbent, state.candidate = incumbent, None
        if state.candidate not in snapshots:
            state.candidate = None
        return state, pins_fallback, snapshots

    def write(self, state: GateState, pins_fallback: bool, snapshots: Mapping[str, Snapshot]) -> None:
        with explaining(self._folder):
            self._folder.mkdir(exist_ok=True)
        for file, name in ((PROMOTED, state.incumbent), (_CANDIDATE, state.candidate)):
            if file in self._written and self._written[file] == name:
                continue
            if name:
                Checkpoint(self._program, snapshots[name], self._about).write(self._folder / file)
            else:
                with explaining(self._folder / file):
                    (self._folder / file).unlink(missing_ok=True)
            self._written[file] = name
        write_json(
            self._folder / _STATE, {"format": GATE_FORMAT, "gate": state.to_json(), "pins_fallback": pins_fallback}
        )
