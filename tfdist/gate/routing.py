"""An agent's side of the gate: it assigns each decision, and gathers the rewards of each group."""

from __future__ import annotations

import math
import random
from collections import deque
from dataclasses import dataclass

import numpy as np

from tfdist.gate.plan import LEARNER, Comparison, Plan

LONGEST_UNIT = 1000
"""A stream that goes on for more decisions than this is assigned anew."""


@dataclass(slots=True, eq=False)
class Unit:
    group: _Group
    decider: str
    decisions: int = 0
    total: float = 0.0
    missing: int = 0


class _Group:
    def __init__(self, plan: Plan, number: int, generator: random.Random) -> None:
        self.plan, self.number = plan, number
        self.units = [Unit(self, plan.incumbent) for _ in range(plan.group_size)]
        self.challenger, self.learner = generator.sample(self.units, 2)
        if plan.challengers:
            self.challenger.decider = plan.challengers[number % len(plan.challengers)]
        if plan.has_learner:
            self.learner.decider = LEARNER
        self.given = self.unsettled = 0  # units, and decisions
        self.lowest, self.highest = math.inf, -math.inf
        seconds = plan.block_seconds * plan.group_size
        self.span = (number * seconds, (number + 1) * seconds) if seconds else None

    def comparison(self) -> Comparison:
        others = [unit for unit in self.units if unit is not self.challenger and unit.decider != LEARNER]
        units = [self.challenger, *others]
        return Comparison(
            incumbent=self.plan.incumbent,
            challenger=self.challenger.decider,
            totals=np.array([unit.total for unit in units]),
            decisions=np.array([unit.decisions for unit in units]),
            missing=np.array([unit.missing for unit in units]),
            lowest=self.lowest,
            highest=self.highest,
            span=self.span,
        )


class Router:
    """Groups are reported in the order in which they began. In the order of their rewards, a quick one would lead."""

    def __init__(self, plan: Plan, generator: random.Random) -> None:
        self.plan, self._generator = plan, generator
        self._open: _Group | None = None
        self._waiting: deque[_Group] = deque()
        self._groups = 0

    def follow(self, plan: Plan) -> None:
        if plan != self.plan:
            self.plan, self._open = plan, None

    def stop_trials(self) -> None:
        """For when no trainer is there to judge them."""
        self.follow(Plan(incumbent=self.plan.incumbent))
        self._waiting.clear()

    def assign(self, earlier: Unit | None, now: float) -> tuple[str, Unit | None]:
        """Who decides. `earlier` is the unit of the stream's last decision. A unit then needs a `settle`."""
        plan = self.plan
        if not plan.group_size:
            return plan.incumbent, None
        if plan.block_seconds:
            number, position = divmod(int(now / plan.block_seconds), plan.group_size)
            if not (self._open and self._open.number == number):
                self._open = self._begin(number, random.Random(f"{plan.seed} {number}"))
            unit = self._open.units[position]
        elif earlier and earlier.decisions < LONGEST_UNIT:
            unit = earlier
        else:
            group = self._open or self._begin(self._groups, self._generator)
            unit, group.given = group.units[group.given], group.given + 1
            self._open = group if group.given < plan.group_size else None
        unit.decisions += 1
        unit.group.unsettled += 1
        is_current = unit.decider == LEARNER or unit.decider in plan.challengers
        return unit.decider if is_current else plan.incumbent, unit

    def _begin(self, number: int, generator: random.Random) -> _Group:
        group, self._groups = _Group(self.plan, number, generator), self._groups + 1
        if self.plan.challengers:
            self._waiting.append(group)
        return group

    @staticmethod
    def settle(unit: Unit, reward: float | None) -> None:
        """Once a decision has its reward or never will, and what follows it in its stream has been assigned."""
        group = unit.group
        group.unsettled -= 1
        if reward is None:
            unit.missing += 1
        else:
            unit.total += reward
            group.lowest, group.highest = min(group.lowest, reward), max(group.highest, reward)

    def take(self, now: float, most: int) -> tuple[list[Comparison], float]:
        """The groups that are whole, and the time before which no block is left to report."""
        if self._open and self._open.span and self._open.span[1] <= now:
            self._open = None
        waiting, whole = self._waiting, list[Comparison]()
        while waiting and waiting[0] is not self._open and not waiting[0].unsettled and len(whole) < most:
            whole.append(waiting.popleft().comparison())
        return whole, waiting[0].span[0] if waiting and waiting[0].span else now
