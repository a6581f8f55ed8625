"""The file in which an agent's incumbent outlasts its process."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from tfdist.envs.spaces import Spaces
from tfdist.errors import ConfigError, TfdistError
from tfdist.gate.plan import Plan
from tfdist.live.deciders import Deciders
from tfdist.run.checkpoints import Checkpoint, Damaged
from tfdist.run.files import explaining

_SECONDS = 10.0


class Cache:
    def __init__(self, path: Path | None, deciders: Deciders, complain: Callable[[str], None]) -> None:
        self._path, self._deciders, self._complain = path, deciders, complain
        self._held: tuple[str, bool] | None = None  # the policy's name, and whether it was deployed directly
        self._written_at = -_SECONDS

    def serve(self, spaces: Spaces) -> None:
        if not (self._path and self._path.exists()):
            return
        try:
            checkpoint = Checkpoint.read(self._path, policy_only=True).of_policy(None)
        except Damaged as error:
            self._complain(f"cache: {error}, so it is neither served nor overwritten; delete it")
            self._path = None
            return
        program, snapshot, about = checkpoint.program, checkpoint.snapshot, checkpoint.about
        if not program.spaces.fits(spaces):
            raise ConfigError(
                f"cache: {self._path} holds a policy for {program.spaces}, not for {spaces}; "
                "name another file, or for Agent.local another directory"
            )
        self._held = (snapshot.name, not about.get("gated"))
        try:
            if about.get("gated"):
                self._deciders.follow(Plan(incumbent=snapshot.name), program, [snapshot], about["promoted_version"])
            else:
                self._deciders.learner.swap(program, snapshot, session="")
        except TfdistError as error:
            self._complain(str(error))

    def update(self, network_revision: int, at_once: bool) -> None:
        """Where the fallback is the incumbent, the file is removed, or the next start would serve it."""
        deciders, now = self._deciders, time.monotonic()
        served, is_direct = deciders.incumbent, deciders.is_direct
        wanted = (served.snapshot.name, is_direct) if served else None
        if not self._path or wanted == self._held or (is_direct and not served):
            return
        if is_direct and not at_once and now - self._written_at < _SECONDS:
            return
        self._held, self._written_at = wanted, now
        about = {"network_revision": network_revision, "gated": not is_direct}
        try:
            with explaining(self._path):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                if not served:
                    self._path.unlink(missing_ok=True)
                    return
            Checkpoint(served.program, served.snapshot, about | {"promoted_version": deciders.promoted_version}).write(
                self._path
            )
        except TfdistError as error:
            self._complain(str(error))


def drop_unless_gated(path: Path, mode: str) -> None:
    """For an agent that knows that its trainer is not direct, before the trainer can say so."""
    with contextlib.suppress(ConfigError, OSError):
        if mode == "shadow" or not Checkpoint.read(path, policy_only=True).about.get("gated"):
            path.unlink()
