"""The policies that an agent holds, and which of them may decide."""

from __future__ import annotations

import random
import threading

import numpy as np

from tfdist.gate.plan import LEARNER, Plan
from tfdist.gate.routing import Router, Unit
from tfdist.live.serving import Served, Serving
from tfdist.policy.program import Program
from tfdist.policy.snapshot import Snapshot

DIRECT = Plan(incumbent=LEARNER)


class Deciders:
    """The agent's lock guards `router` and `frozen`. Only one thread calls `follow`."""

    def __init__(self, generator: np.random.Generator, lock: threading.Lock) -> None:
        self._generator, self._lock = generator, lock
        self.learner = Serving(generator.spawn(1)[0])
        self.router = Router(DIRECT, random.Random())
        self.frozen: dict[str, Served] = {}
        self.promoted_version: int | None = None

    def follow(self, plan: Plan, program: Program, snapshots: list[Snapshot], promoted_version: int | None) -> None:
        """`snapshots` are those of the plan's policies that are not held yet."""
        frozen = {name: served for name, served in self.frozen.items() if name in (plan.incumbent, *plan.challengers)}
        for snapshot in snapshots:
            frozen[snapshot.name] = Served.of(program, snapshot, self._generator.spawn(1)[0])
        with self._lock:
            self.frozen, self.promoted_version = frozen, promoted_version
            self.router.follow(plan)

    def assign(self, earlier: Unit | None, now: float) -> tuple[Served | None, bool, Unit | None]:
        """With the lock held. The policy, or None for the fallback; whether that is the learner; and the unit."""
        name, unit = self.router.assign(earlier, now)
        return self._policy(name), name == LEARNER, unit

    def _policy(self, name: str) -> Served | None:
        return self.learner.current if name == LEARNER else self.frozen.get(name)

    @property
    def incumbent(self) -> Served | None:
        return self._policy(self.router.plan.incumbent)

    @property
    def is_direct(self) -> bool:
        return self.router.plan.incumbent == LEARNER

    @property
    def candidate(self) -> Served | None:
        return next(filter(None, map(self.frozen.get, self.router.plan.challengers)), None)
