"""The policies that an agent holds, and which of them may decide."""

from __future__ import annotations

import random
import threading

import numpy as np

from tfdist.core.snapshot import Snapshot
from tfdist.live.agent.serving import Served, Serving
from tfdist.live.gate.plan import FALLBACK, LEARNER, Plan
from tfdist.live.gate.routing import Router, Streak
from tfdist.policy.program import Program


class Deciders:
    """The agent's lock guards `router`. Only one thread calls `add_frozen` and `follow`."""

    def __init__(self, generator: np.random.Generator, lock: threading.Lock) -> None:
        self.learner = Serving(generator.spawn(1)[0])
        self.router = Router(Plan(incumbent=LEARNER), random.Random())
        self.frozen: dict[str, Served] = {}
        self.promoted_version: int | None = None
        self._generator = generator
        self._lock = lock

    def add_frozen(self, program: Program, snapshot: Snapshot) -> None:
        self.frozen = {**self.frozen, snapshot.name: Served.of(program, snapshot, self._generator.spawn(1)[0])}

    def follow(self, plan: Plan, promoted_version: int | None) -> None:
        """There are no trials until all of the plan's policies are held. The fallback stands in for its incumbent."""
        frozen = {name: self.frozen[name] for name in plan.frozen_policies if name in self.frozen}
        if lacking := [name for name in plan.frozen_policies if name not in frozen]:
            plan = Plan(incumbent=FALLBACK if plan.incumbent in lacking else plan.incumbent)
        with self._lock:
            self.frozen = frozen
            self.promoted_version = promoted_version
            self.router.follow(plan)

    def assign(self, earlier: Streak | None, now: float) -> tuple[Served | None, bool, Streak | None]:
        """Returns the policy, or None for the fallback; whether that is the learner; and the decision's streak."""
        name, streak = self.router.assign(earlier, now)
        return self._policy(name), name == LEARNER, streak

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
