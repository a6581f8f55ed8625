"""The file in which an agent's incumbent outlasts its process."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.core.errors import ConfigError, TfdistError
from tfdist.core.spaces import Spaces
from tfdist.live.agent.deciders import Deciders
from tfdist.live.agent.problems import Problems
from tfdist.live.gate.plan import Plan
from tfdist.store.checkpoints import Checkpoint, Damaged
from tfdist.store.files import explaining

_SECONDS = 10.0


class Cache:
    def __init__(self, path: Path | None, deciders: Deciders, problems: Problems) -> None:
        self._path = path
        self._deciders = deciders
        self._problems = problems
        self._held: tuple[str, bool] | None = None  # the policy's name, and whether it was deployed directly
        self._written_at = -_SECONDS

    def serve(self, spaces: Spaces, has_fallback: bool) -> None:
        """Gives the cached policy to the deciders."""
        if not (self._path and self._path.exists()):
            return
        try:
            checkpoint = Checkpoint.read(self._path, policy_only=True).of_policy(None)
        except Damaged as error:
            self._problems.report(f"cache: {error}, so it is neither served nor overwritten; delete it")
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
                self._deciders.add_frozen(program, snapshot)
                self._deciders.follow(Plan(incumbent=snapshot.name), about["promoted_version"])
            elif about.get("replaces_fallback", True) or not has_fallback:
                self._deciders.learner.swap(program, snapshot, session="")
        except TfdistError as error:
            self._problems.report(str(error))

    def update(self, trainer: pb.Trainer, at_once: bool) -> None:
        """Where the fallback is the incumbent, the file is renamed, or the next start would serve it."""
        deciders, now = self._deciders, time.monotonic()
        served, is_direct = deciders.incumbent, deciders.is_direct
        wanted = (served.snapshot.name, is_direct) if served else None
        if not self._path or wanted == self._held or (is_direct and not served):
            return
        if is_direct and not at_once and now - self._written_at < _SECONDS:
            return
        self._held = wanted
        self._written_at = now
        about = {
            "network_revision": trainer.network_revision,
            "gated": not is_direct,
            "replaces_fallback": trainer.is_direct or not is_direct,
            "promoted_version": deciders.promoted_version,
        }
        try:
            with explaining(self._path):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                if not served:
                    _withdraw(self._path)
                    return
            Checkpoint(served.program, served.snapshot, about).write(self._path)
        except TfdistError as error:
            self._problems.report(str(error))


def withdraw_unless_gated(path: Path, mode: str) -> None:
    """Withdraws a cache for an agent that knows that its trainer is not direct, before the trainer can say so."""
    with contextlib.suppress(ConfigError, OSError):
        if not Checkpoint.read(path, policy_only=True).about.get("gated") or mode == "shadow":
            _withdraw(path)


def _withdraw(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        path.replace(path.with_name(f"{path.name}.withdrawn"))
