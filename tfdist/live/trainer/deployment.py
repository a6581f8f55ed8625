"""Decides which policy each live agent serves, from A/B test results and the versions that an operator pins."""

import logging
import secrets
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from tfdist.config.data import DeploymentSettings
from tfdist.core.errors import TfdistError
from tfdist.core.gate_state import FALLBACK, Coverage
from tfdist.core.snapshot import Snapshot
from tfdist.live.gate.gate import BlockMerger, Gate, Verdict
from tfdist.live.gate.messages import LEARNER, Comparison, TrafficPlan
from tfdist.reporting.progress import amount
from tfdist.store.served import GateFiles, Pins, StoredGate

_SAVING_SECONDS = 5.0


class Serving(NamedTuple):
    """The plan for how one agent divides its traffic between policies, with the weights of those policies."""

    mode: str
    plan: TrafficPlan
    frozen: Sequence[Snapshot] = ()
    learner: Snapshot | None = None
    promoted_version: int | None = None


class Deployment:
    """Decides which policies each live agent serves, from A/B tests and pinned versions. It is thread-safe."""

    def __init__(
        self,
        settings: DeploymentSettings | None,
        pins: Pins,
        on_policy: bool,
        files: GateFiles | None,
        log: logging.Logger,
        has_warm_start: bool = False,
    ) -> None:
        """Loads the stored test state. With no `settings`, policies are tested only on agents with a fallback."""
        self.pins = pins
        self.is_trained = False
        """True once the policy has learned. Until then it is not tested, and gets traffic only if on-policy."""
        self._settings = settings
        self._on_policy = on_policy
        self._files = files
        self._log = log
        stored, self._snapshots = files.read(log.warning) if files else (None, {})
        self._has_gate = stored is not None
        self._stored = stored or StoredGate()
        self._gate = Gate(settings or DeploymentSettings(), self._stored.state, has_warm_start)
        self._blocks = BlockMerger()
        self._seed = secrets.randbits(63)
        self._lock = threading.Lock()
        self._saved_at = time.monotonic()
        self._cannot_save = False
        self.mode = settings.mode if settings else "gated" if stored else "direct"
        self._save()

    @property
    def pins_fallback(self) -> bool:
        return self.pins.is_damaged or (self._stored.pins_fallback and self.mode != "direct")

    @property
    def is_pinned(self) -> bool:
        return self.pins.pinned is not None or self.pins_fallback

    def exchange(self, agent: str, has_fallback: bool, comparisons: list[Comparison], reported_until: float) -> Serving:
        """Judges the A/B test results that an agent reports, and returns the policies that it should now serve."""
        with self._lock:
            if has_fallback and not self._settings and self.mode == "direct":
                self.mode = "gated"
                self._log.info("An agent has a fallback, so a policy must pass the gate before it takes over.")
                self._save()
            if self.mode == "direct" or not (self._settings or has_fallback):
                return self._directly(has_fallback)
            whole = self._blocks.add(agent, comparisons, reported_until, time.monotonic())
            plan = self._held_plan() or self._follow_gate(whole)
            known = self._snapshots | ({pinned.name: pinned} if (pinned := self.pins.pinned) else {})
            learner = self.pins.served if self.mode == "gated" and not self.pins.pinned else None
            frozen = [known[name] for name in plan.frozen_policies]
            return Serving(self.mode, plan, frozen, learner, self._promoted_version)

    def note_crossings(self, share: float, episode_seconds: float) -> None:
        """Tells the A/B tests how often streams pass between agents, and how long their episodes last."""
        with self._lock:
            self._gate.note_crossings(share, episode_seconds)

    def _directly(self, has_fallback: bool) -> Serving:
        if self.pins.is_damaged:  # an agent with no fallback keeps the policy that it holds
            return Serving("direct", TrafficPlan(incumbent=FALLBACK if has_fallback else LEARNER))
        return Serving("direct", TrafficPlan(incumbent=LEARNER), learner=self.pins.served)

    def _held_plan(self) -> TrafficPlan | None:
        """Returns the traffic plan that a pinned version or shadow mode forces, or None if A/B tests decide."""
        if pinned := self.pins.pinned:
            state = self._gate.state
            coverage = state.incumbent_coverage if pinned.name == state.incumbent else Coverage()
            return TrafficPlan(incumbent=pinned.name, coverage=coverage)
        return TrafficPlan(incumbent=FALLBACK) if self.pins_fallback or self.mode == "shadow" else None

    def _follow_gate(self, comparisons: list[Comparison]) -> TrafficPlan:
        was_checking = self._gate.is_checking
        verdicts = [self._announce(self._gate.judge(comparison)) for comparison in comparisons]
        if self._gate.is_checking and not was_checking:
            self._log.info(
                "The gate is checking the promoted policy, so the fallback gets half of the traffic for now."
            )
        elif was_checking and not (self._gate.is_checking or any(verdicts)):
            self._log.info("The promoted policy has passed its check.")
        is_due = comparisons and time.monotonic() - self._saved_at > _SAVING_SECONDS
        if self._nominate() or any(verdicts) or is_due:
            self._save()
        return self._gate.plan(self._on_policy or self.is_trained, self._seed)

    def _nominate(self) -> bool:
        newest = self.pins.newest
        state = self._gate.state
        if not (self.is_trained and self._gate.nominate(newest.name)):
            return False
        self._snapshots = {name: kept for name, kept in self._snapshots.items() if name == state.incumbent}
        self._snapshots[newest.name] = newest
        self._log.debug(f"The gate: version {newest.version} is candidate {state.candidates}.")
        return True

    def _announce(self, verdict: Verdict | None) -> Verdict | None:
        state = self._gate.state
        if verdict == "promoted":
            evidence = state.for_candidate[0]
            self._log.info(
                f"The gate has promoted version {self._promoted_version}: over {evidence.count:,} comparisons, its "
                f"reward was {amount(evidence.total / evidence.count)} above the incumbent's."
            )
        elif verdict == "rejected":
            assert state.last_candidate
            version = self._snapshots[state.last_candidate].version
            self._log.debug(f"The gate has dropped version {version}: {self._gate.describe_rejection()}.")
        elif verdict == "withdrawn":
            self._log.warning("the gate has withdrawn the promoted policy, which has turned worse than the fallback.")
        elif verdict == "withdrawn in long runs":
            is_fixed = self._settings and self._settings.block_seconds
            self._log.warning(
                f"the gate has withdrawn the promoted policy, which is worse than the fallback in runs of "
                f"{state.run_seconds:.3g} s. So decisions affect each other, and "
                + ("deployment.block_seconds is too short." if is_fixed else "later candidates are tried in such runs.")
            )
        return verdict

    def _save(self) -> None:
        """Saves the state and policies of the A/B tests, if the run has had any. A disk error gives only a warning."""
        self._saved_at = time.monotonic()
        self._has_gate |= self.mode != "direct"
        self._stored.mode = self.mode
        try:
            if self._files and self._has_gate:
                self._files.write(self._stored, self._snapshots)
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
        """Makes the agents keep serving one policy version or, with None, the policy or fallback that serves now."""
        with self._lock:
            promoted = self._snapshot(self._gate.state.incumbent)
            if version is not None:
                self.pins.pin(version, list(self._snapshots.values()))
            elif self.is_pinned:
                return
            elif self.mode == "direct":
                self.pins.pin()
            elif promoted:
                self.pins.pin(promoted.version, [promoted])
            self._stored.pins_fallback = self.pins.pinned is None
            self._save()

    def roll_back(self) -> None:
        """Pins the agents to an earlier checkpoint or, if policies must pass live tests first, to their fallback."""
        with self._lock:
            if self.mode == "direct":
                self.pins.roll_back()
            else:
                self._unpin(pins_fallback=True)

    def release(self) -> None:
        with self._lock:
            self._unpin(pins_fallback=False)

    def _unpin(self, pins_fallback: bool) -> None:
        self._stored.pins_fallback = pins_fallback
        self._save()
        self.pins.release()

    def counters(self) -> dict[str, int] | None:
        """Returns the counts of policies tested, promoted and withdrawn, or None if the run never had live tests."""
        with self._lock:
            return self._gate.state.counters if self._has_gate else None

    def status(self) -> dict[str, Any]:
        with self._lock:
            candidate = self._snapshot(self._gate.state.candidate)
            status: dict[str, Any] = {
                "deployment": self.mode,
                "pinned_version": self.pins.pinned.version if self.pins.pinned else None,
                "pins_fallback": self.pins_fallback,
            }
            if self.mode == "direct":
                return status
            return status | {
                "promoted_version": self._promoted_version,
                "candidate_version": candidate.version if candidate else None,
                "candidate_evidence": self._gate.progress if candidate else None,
                **self._gate.state.counters,
            }

    def close(self) -> None:
        with self._lock:
            self._save()
