"""What a shadow or gated trainer lets its agents serve: a thin shell round the gate, with its lock, clock and files."""

from __future__ import annotations

import logging
import secrets
import threading
import time
from typing import Any

from tfdist.config.data import DeploymentSettings
from tfdist.errors import TfdistError
from tfdist.gate.blocks import BlockMerger
from tfdist.gate.gate import Gate, GateState, Verdict
from tfdist.gate.plan import FALLBACK, Plan
from tfdist.policy.snapshot import Snapshot
from tfdist.run.gate_files import GateFiles
from tfdist.run.pins import Pins
from tfdist.wire import chief_pb2 as pb
from tfdist.wire.gate import decode_comparison, encode_plan

_SAVING_SECONDS = 5.0


class Deployment:
    """Thread-safe."""

    def __init__(
        self, settings: DeploymentSettings, pins: Pins, on_policy: bool, files: GateFiles | None, log: logging.Logger
    ) -> None:
        self.mode, self._pins, self._on_policy, self._files, self._log = settings.mode, pins, on_policy, files, log
        state, self.pins_fallback, self._snapshots = files.read(log.warning) if files else (GateState(), False, {})
        self._gate, self._blocks, self._seed = Gate(settings, state), BlockMerger(), secrets.randbits(63)
        self._lock, self._saved_at, self._cannot_save = threading.Lock(), time.monotonic(), False
        self.is_trained = False
        """Until then there is no candidate, and a learner that can do without traffic of its own gets none."""

    def exchange(self, agent: str, request: pb.FeedRequest, is_repeat: bool) -> pb.Deployment:
        comparisons = [] if is_repeat else list(map(decode_comparison, request.comparisons))
        with self._lock:
            now, plan = time.monotonic(), self._held_plan()
            whole = self._blocks.add(agent, comparisons, request.reported_until, now)
            if plan is None:
                verdicts = [self._announce(self._gate.judge(comparison)) for comparison in whole]
                if self._nominate() or any(verdicts) or (whole and now - self._saved_at > _SAVING_SECONDS):
                    self._save()
                plan = self._gate.plan(self._on_policy or self.is_trained, self._seed)
            known = self._snapshots | ({pinned.name: pinned} if (pinned := self._pins.pinned) else {})
            wanted = {plan.incumbent, *plan.challengers} - {FALLBACK, *request.held}
            snapshots = {name: known[name].data for name in wanted}
            return pb.Deployment(plan=encode_plan(plan), snapshots=snapshots, promoted_version=self._promoted_version)

    def _held_plan(self) -> Plan | None:
        """The plan, unless it is up to the gate."""
        if pinned := self._pins.pinned:
            return Plan(incumbent=pinned.name)
        return Plan(incumbent=FALLBACK) if self.pins_fallback or self.mode == "shadow" else None

    def _nominate(self) -> bool:
        newest, state = self._pins.newest, self._gate.state
        if not (self.is_trained and self._gate.nominate(newest.name)):
            return False
        self._snapshots = {name: kept for name, kept in self._snapshots.items() if name == state.incumbent}
        self._snapshots[newest.name] = newest
        self._log.debug(f"The gate: version {newest.version} is candidate {state.candidates}.")
        return True

    def _announce(self, verdict: Verdict | None) -> Verdict | None:
        evidence = self._gate.state.for_candidate[0]
        if verdict == "promoted":
            self._log.info(
                f"The gate has promoted version {self._promoted_version}: over {evidence.count:,} comparisons, its "
                f"reward was {evidence.total / evidence.count:.3g} above the incumbent's."
            )
        elif verdict == "withdrawn":
            self._log.warning("the gate has withdrawn the promoted policy, which has turned worse than the fallback.")
        return verdict

    def _save(self) -> None:
        """Agents are served on, whatever the disk does."""
        self._saved_at = time.monotonic()
        try:
            if self._files:
                self._files.write(self._gate.state, self.pins_fallback, self._snapshots)
            self._cannot_save = False
        except TfdistError as error:
            if not self._cannot_save:
                self._log.warning(f"a restart would lose the gate's latest verdicts: {error}")
            self._cannot_save = True

    def _snapshot(self, name: str | None) -> Snapshot | None:
        return self._snapshots[name] if name and self.mode == "gated" else None

    @property
    def _promoted_version(self) -> int | None:
        promoted = self._snapshot(self._gate.state.incumbent)
        return promoted.version if promoted else None

    def pin(self, version: int | None) -> None:
        """With no `version`, whoever decides now."""
        with self._lock:
            promoted = self._snapshot(self._gate.state.incumbent)
            if version is not None:
                self._pins.pin(version, list(self._snapshots.values()))
            elif promoted and self._held_plan() is None:
                self._pins.pin(promoted.version, [promoted])
            self.pins_fallback = self._pins.pinned is None
            self._save()

    def release(self, pins_fallback: bool = False) -> None:
        with self._lock:
            self.pins_fallback = pins_fallback
            self._save()
            self._pins.release()

    def status(self) -> dict[str, Any]:
        with self._lock:
            state = self._gate.state
            candidate = self._snapshot(state.candidate)
            return {
                "deployment": self.mode,
                "pins_fallback": self.pins_fallback,
                "promoted_version": self._promoted_version,
                "candidate_version": candidate.version if candidate else None,
                "candidate_evidence": self._gate.progress if candidate else None,
                "candidates": state.candidates,
                "promotions": state.promotions,
                "withdrawals": state.withdrawals,
            }

    def close(self) -> None:
        with self._lock:
            self._save()
