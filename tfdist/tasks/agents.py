"""What a trainer tells its live agents about itself, and what it notices about their decisions."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

import numpy as np

from tfdist.experience import NOT_SAMPLED

_FILE = "trainer.json"
_UNSAMPLED_SECONDS = 10.0


@dataclass(frozen=True)
class TrainerFacts:
    """Sent as one more of the policy's files. The defaults are for release 0.1, which neither sends nor reads it."""

    network_revision: int = 1
    on_policy: bool = False

    def to_files(self) -> dict[str, bytes]:
        return {_FILE: json.dumps(asdict(self)).encode()}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> TrainerFacts:
        facts = json.loads(files.get(_FILE, b"{}"))
        return cls(**{name: facts[name] for name in asdict(cls()) if name in facts})


class UnsampledWatch:
    """Notices that an on-policy learner gets nothing that it can use. A plain state machine: time is passed in."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._has_warned = False

    def received(self, policy_versions: np.ndarray, now: float) -> str | None:
        """Returns a warning, once. It waits, since an agent that has just joined sends its fallback's backlog."""
        if (policy_versions != NOT_SAMPLED).any():
            self._since = None
        elif self._since is None:
            self._since = now
        elif now - self._since >= _UNSAMPLED_SECONDS and not self._has_warned:
            self._has_warned = True
            return (
                f"for {now - self._since:.0f} s no agent has sent an action that the policy sampled, and this "
                "algorithm learns from no other. Set explore=True on the agents, or use dqn or sac."
            )
        return None
