"""Which version live agents are served: the newest, or one that an operator has pinned."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tfdist.core.errors import ConfigError
from tfdist.core.snapshot import Snapshot
from tfdist.policy.program import Program
from tfdist.store.checkpoints import PINNED, Checkpoint, Damaged, newest_first
from tfdist.store.files import explaining

_RECENT, _RECENT_BYTES = 32, 2**26


class Pins:
    """Thread-safe. A pin is kept beside the checkpoints, so it outlasts a restart of the chief."""

    def __init__(
        self,
        program: Program,
        newest: Snapshot,
        checkpoints: Path | None,
        about: dict[str, Any],
        warn: Callable[[str], None],
    ) -> None:
        """`about` is what `tfdist evaluate` needs of a checkpoint."""
        self.pinned: Snapshot | None = None
        self.is_damaged = False
        """Whether a pin holds, but its policy cannot be read. That lasts until the next pin or release."""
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
        """With no `version`, the one that is being served. `others` are kept elsewhere."""
        with self._lock:
            known = {} if version is None else {**self._saved(), **{s.version: s for s in list(self._recent)}}
            known |= {snapshot.version: snapshot for snapshot in (self.served, *others)}
            if version is not None and version not in known:
                raise ConfigError(f"version {version} is not kept; these are: {', '.join(map(str, sorted(known)))}")
            self._set(self.served if version is None else known[version])

    def roll_back(self) -> None:
        """Pins the newest checkpoint before the served version or, with none, the oldest version in memory."""
        with self._lock:
            now, saved, oldest = self.served.version, self._saved(), self._recent[0]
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
            Checkpoint(self._program, snapshot, self._about).write(self._folder / PINNED)
        self.pinned = snapshot
        self.is_damaged = False

    def _saved(self) -> dict[int, Snapshot]:
        found = {}
        for path in newest_first(self._folder) if self._folder else ():
            with contextlib.suppress(Damaged):  # or pruned just now
                snapshot = Checkpoint.read(path, policy_only=True).snapshot
                found[snapshot.version] = snapshot
        return found
