"""The agent's side of live A/B tests, which assigns decisions to policies, and adds up their rewards."""

from __future__ import annotations

import math
import random
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from tfdist.core.gate_state import FALLBACK, Coverage
from tfdist.live.gate.messages import LEARNER, Comparison, TrafficPlan
from tfdist.live.gate.rows import stream_key

LONGEST_STREAK = 1000
"""The most decisions in a row of one episode that go to one policy, before a policy is drawn for it again."""


@dataclass(slots=True, eq=False)
class _Unit:
    group: _TrialGroup
    decider: str
    streaks: int = 0
    total: float = 0.0
    missing: int = 0


@dataclass(slots=True, eq=False)
class Streak:
    """Consecutive decisions of one episode, or a one-off decision, that an A/B test gives to one policy."""

    unit: _Unit
    decisions: int = 0
    block_end: float | None = None
    """The end of the block of time, if the streak may span agents. It then counts where its last decision was made."""

    @property
    def is_on_trial(self) -> bool:
        """True if the streak's rewards count for the policy under test."""
        return self.unit is self.unit.group.challenger

    def note_offer(self, offered: Coverage) -> None:
        """Records the choices that the policy under test was offered in one decision."""
        self.unit.group.coverage |= offered

    def settle(self, reward: float | None, successor_clock: float = math.inf) -> None:
        """Adds one decision's reward to its policy's total in an A/B comparison, or with None counts it as missing.

        `successor_clock` is the time of the episode's next decision, and is infinite if there is none.
        """
        group = self.unit.group
        group.unsettled -= 1
        if self.block_end is not None and successor_clock >= self.block_end:
            self.unit.streaks += 1
        if reward is None:
            self.unit.missing += 1
        else:
            self.unit.total += reward
            group.lowest = min(group.lowest, reward)
            group.highest = max(group.highest, reward)


class _TrialGroup:
    def __init__(self, plan: TrafficPlan, number: int, generator: random.Random, now: float) -> None:
        self.plan = plan
        self.number = number
        self.units = [_Unit(self, plan.incumbent) for _ in range(plan.group_size)]
        self.challenger, learner = generator.sample(self.units, 2)
        if plan.challengers:
            self.challenger.decider = plan.challengers[number % len(plan.challengers)]
        if plan.has_learner:
            learner.decider = LEARNER
        self.coverage = Coverage()
        self.given_units = 0
        self.unsettled = 0
        self.lowest = math.inf
        self.highest = -math.inf
        seconds = plan.block_seconds * plan.blocks_per_group
        self.began, self.ended = (number * seconds, (number + 1) * seconds) if seconds else (now, now)

    def comparison(self) -> Comparison:
        others = [unit for unit in self.units if unit is not self.challenger and unit.decider != LEARNER]
        units = [self.challenger, *others]
        return Comparison(
            incumbent=self.plan.incumbent,
            challenger=self.challenger.decider,
            totals=np.array([unit.total for unit in units]),
            counts=np.array([unit.streaks for unit in units]),
            missing=np.array([unit.missing for unit in units]),
            lowest=self.lowest,
            highest=self.highest,
            began=self.began,
            ended=self.ended,
            block_seconds=self.plan.block_seconds,
            coverage=self.coverage,
        )


class Router:
    """Divides an agent's decisions between policies, and reports each A/B comparison once its rewards are all in.

    Comparisons are reported in the order in which they began, so that one with quick rewards has no advantage.
    """

    def __init__(self, plan: TrafficPlan, generator: random.Random) -> None:
        self.plan = plan
        self.paused: frozenset[str] = frozenset()
        """The policies that get no traffic for now. If the incumbent is among them, the fallback decides everything."""
        self._generator = generator
        self._open: _TrialGroup | None = None
        self._waiting: deque[_TrialGroup] = deque()
        self._groups = 0

    def follow(self, plan: TrafficPlan) -> None:
        if plan != self.plan:
            self.plan = plan
            self._open = None

    def stop_trials(self) -> None:
        """Stops A/B tests and gives all traffic to the serving policy, for use while no trainer can judge a test."""
        self.follow(self.plan.without_trials())
        self._waiting.clear()

    def assign(self, earlier: Streak | None, now: float, stream: Hashable = None) -> tuple[str, Streak | None]:
        """Picks the policy for a new decision. Returns the policy's name, and the `Streak` that the decision joins.

        A streak is a run of one episode's decisions that go to the same policy; it is None if no A/B test is running.
        `earlier` is the streak of the episode's previous decision, if there was one.
        """
        plan = self.plan
        if not plan.group_size:
            return plan.incumbent, None
        if plan.shares_streams:
            streak = Streak(self._block_at(now, stream), block_end=(now // plan.block_seconds + 1) * plan.block_seconds)
        elif earlier and earlier.block_end is None and plan.keeps_episodes and earlier.decisions < LONGEST_STREAK:
            streak = earlier
        else:
            streak = Streak(self._block_at(now, stream) if plan.block_seconds else self._next_unit(now))
            streak.unit.streaks += 1
        streak.decisions += 1
        streak.unit.group.unsettled += 1
        if plan.incumbent in self.paused:
            return FALLBACK, streak
        decider = streak.unit.decider
        is_on_trial = (decider == LEARNER or decider in plan.challengers) and decider not in self.paused
        return decider if is_on_trial else plan.incumbent, streak

    def _block_at(self, now: float, stream: Hashable) -> _Unit:
        plan = self.plan
        block = int(now / plan.block_seconds)
        number, position = divmod(block, plan.blocks_per_group)
        if not (self._open and self._open.number == number):
            self._open = self._begin(number, random.Random(f"{plan.seed} {number}"), now)
        if plan.divides_by_stream:
            key = self._generator.getrandbits(64) if stream is None else stream_key((stream_key(stream), block))
            position = key % plan.group_size
        unit = self._open.units[position]
        is_settling = now % self.plan.block_seconds < self.plan.settling_seconds
        return _Unit(self._open, unit.decider) if is_settling else unit  # a unit that is in no comparison

    def _next_unit(self, now: float) -> _Unit:
        group = self._open or self._begin(self._groups, self._generator, now)
        group.given_units += 1
        self._open = group if group.given_units < self.plan.group_size else None
        return group.units[group.given_units - 1]

    def _begin(self, number: int, generator: random.Random, now: float) -> _TrialGroup:
        group = _TrialGroup(self.plan, number, generator, now)
        self._groups += 1
        # Leaving a group out is fair only here, before any of its rewards is known.
        if self.plan.challengers and self.paused.isdisjoint((self.plan.incumbent, group.challenger.decider)):
            self._waiting.append(group)
        return group

    def take(self, now: float, most: int) -> tuple[list[Comparison], float]:
        """Removes and returns up to `most` finished A/B comparisons, and a time before which all have been returned."""
        if self._open and self.plan.block_seconds and self._open.ended <= now:
            self._open = None
        waiting = self._waiting
        whole: list[Comparison] = []
        while waiting and waiting[0] is not self._open and not waiting[0].unsettled and len(whole) < most:
            whole.append(waiting.popleft().comparison())
        return whole, waiting[0].began if waiting else now
