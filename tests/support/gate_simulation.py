"""Runs traffic through the real router and gate, with no network: python tests/support/gate_simulation.py"""

import math
import random
import statistics
from collections import deque

from tfdist.config.data import DeploymentSettings
from tfdist.core.gate_state import FALLBACK, GateState
from tfdist.live.gate.gate import BlockMerger, Gate
from tfdist.live.gate.messages import LEARNER
from tfdist.live.gate.routing import Router


class Simulation:
    """`reward(who, generator)` is told fallback, promoted, candidate or learner, and may return None."""

    def __init__(self, seed, agents=1, **settings):
        self.generator, self.gate = random.Random(seed), Gate(DeploymentSettings(**settings), GateState())
        self.routers = [Router(self.gate.plan(True, seed), self.generator) for _ in range(agents)]
        self.merger, self.seed, self.decisions, self.verdicts, self.deciders = BlockMerger(), seed, 0, [], []

    def run(self, reward, until, most=10**6):
        """Ten decisions a second for each agent, which calls the trainer after every twenty."""
        state, stop = self.gate.state, self.decisions + most
        while not until(self) and self.decisions < stop:
            self.gate.nominate(f"version {state.candidates}")
            plan, first = self.gate.plan(True, self.seed), self.decisions / len(self.routers)
            roles = {state.incumbent: "promoted", FALLBACK: "fallback", LEARNER: "learner"}
            for router in self.routers:
                router.follow(plan)
            for tick in range(20):
                for router in self.routers:
                    name, streak = router.assign(None, (first + tick + 0.5) / 10)
                    self.deciders.append(roles.get(name, "candidate"))
                    streak.settle(reward(self.deciders[-1], self.generator))
            self.decisions += 20 * len(self.routers)
            now = (first + 20) / 10
            for number, router in enumerate(self.routers):
                whole = self.merger.add(str(number), *router.take(now, 100), now)
                self.verdicts += filter(None, map(self.gate.judge, whole))
        return self


def has_promoted(simulation):
    return "promoted" in simulation.verdicts


def drifting(memory):
    """Rewards that follow each other closely, whoever decides."""
    level = 0.0

    def reward(who, generator):
        nonlocal level
        level = memory * level + math.sqrt(1 - memory**2) * generator.gauss(0, 1)
        return level + generator.gauss(0, 0.1)

    return reward


def jumping_the_queue(reach, noise=0.0):
    """Each policy gains 1 over the fallback, but costs the next `reach` decisions 3 in all."""
    recent = deque([False] * reach, reach)
    jumps = 0

    def reward(who, generator):
        nonlocal jumps
        value = (who != "fallback") - 3 * jumps / reach + generator.gauss(0, noise)
        jumps += (who != "fallback") - recent[0]
        recent.append(who != "fallback")
        return value

    return reward


def losing(lost, reward):
    """`lost(who, reward, generator)` says whether it goes missing."""
    return lambda who, generator: None if lost(who, (value := reward(who, generator)), generator) else value


def normal(who, generator):
    return generator.gauss(0, 1)


def skewed_candidate(who, generator):
    """The candidate usually beats the incumbent's mean, but its own mean is the same."""
    return 1 - generator.expovariate(1) if who == "candidate" else generator.gauss(0, 1)


EQUALLY_GOOD = {
    "normal": lambda: (normal, {}),
    "clicks": lambda: (lambda who, generator: float(generator.random() < 0.1), {}),
    "heavy tails": lambda: (lambda who, generator: -generator.lognormvariate(0, 1.5), {}),
    "skewed": lambda: (skewed_candidate, {}),
    "correlated": lambda: (drifting(0.99), {}),
    "correlated, blocks of 3 agents": lambda: (drifting(0.99), {"block_seconds": 0.1, "agents": 3, "share": 0.5}),
    "missing at random": lambda: (losing(lambda who, value, generator: generator.random() < 0.3, drifting(0.9)), {}),
    "the candidate's worst go missing": lambda: (losing(lambda who, r, _: who == "candidate" and r < 0, normal), {}),
    "the incumbent's best go missing": lambda: (losing(lambda who, r, _: who == "fallback" and r > 0, normal), {}),
    "all the worst go missing": lambda: (losing(lambda who, value, _: value < -0.5, drifting(0.9)), {}),
}


def promotes_any_of_20(kind, seed):
    reward, settings = EQUALLY_GOOD[kind]()
    return has_promoted(Simulation(seed, **settings).run(reward, lambda s: has_promoted(s) or len(s.verdicts) == 20))


def decisions_to_promote(gain, seed):
    simulation = Simulation(seed).run(lambda who, g: g.gauss(gain * (who == "candidate"), 1), has_promoted)
    return simulation.decisions if has_promoted(simulation) else math.inf


if __name__ == "__main__":
    for kind in EQUALLY_GOOD:
        print(f"{kind}: {sum(promotes_any_of_20(kind, seed) for seed in range(100))} of 100 promote any", flush=True)
    for gain in (2, 1, 0.5, 0.2):
        counts = sorted(decisions_to_promote(gain, seed) for seed in range(21))
        print(f"better by {gain} deviations: median {statistics.median(counts):,} decisions, at most {counts[-1]:,}")
