"""What a trainer tells its live agents about itself."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

_FILE = "trainer.json"


@dataclass(frozen=True)
class TrainerFacts:
    """Sent as one more of the policy's files. The defaults are for release 0.1, which neither sends nor reads it."""

    network_revision: int = 1
    on_policy: bool = False
    deployment: str | None = None
    """The mode, if the trainer's settings name one."""

    def to_files(self) -> dict[str, bytes]:
        return {_FILE: json.dumps(asdict(self)).encode()}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> TrainerFacts:
        facts = json.loads(files.get(_FILE, b"{}"))
        return cls(**{name: facts[name] for name in asdict(cls()) if name in facts})
