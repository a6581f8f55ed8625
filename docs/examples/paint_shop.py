"""Learns to schedule a SimPy paint shop, and compares the policy with three dispatch rules. See docs/sets.md."""

import math
from dataclasses import dataclass

import gymnasium
import numpy as np
import simpy
from gymnasium.spaces import Box, Dict, Discrete, Sequence

import tfdist

JOBS = 30
OVERNIGHT_JOBS = 8
RACKS = 20
# The minutes to clean the booth, from the row's colour to the column's. Going to a lighter colour takes longer.
CLEANING = [
    [0, 4, 4, 4],  # white
    [12, 0, 4, 4],  # yellow
    [18, 12, 0, 4],  # red
    [24, 18, 12, 0],  # black
]


@dataclass(eq=False)
class Job:
    colour: int
    minutes: float
    weight: int
    arrives: float
    due: float
    finished: float = math.inf


class PaintShop(gymnasium.Env):
    """One booth paints jobs that arrive at random. A change of colour takes time, and each late minute has a cost."""

    number = Box(-np.inf, np.inf, ())
    job = Dict(colour=Discrete(len(CLEANING)), minutes=number, cleaning=number, slack=number, weight=number)
    observation_space = Dict(jobs=Sequence(job), to_come=number)
    action_space = Discrete(RACKS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        random = self.np_random
        self.jobs = []
        for arrives in [0] * OVERNIGHT_JOBS + list(random.exponential(12, JOBS - OVERNIGHT_JOBS).cumsum()):
            minutes = random.uniform(2, 14)
            due = arrives + minutes + random.uniform(10, 90)
            self.jobs.append(Job(random.integers(len(CLEANING)), minutes, random.integers(1, 6), arrives, due))
        self.clock = simpy.Environment()
        self.waiting = []
        self.colour = 0
        self.cost = 0.0
        self.clock.process(self.deliver())
        self.run_to_next_decision()
        return self.observe(), {}

    def step(self, action):
        started = self.clock.now
        cost_before = self.cost
        self.clock.run(self.clock.process(self.paint(self.waiting.pop(action))))
        self.run_to_next_decision()
        self.cost = sum(job.weight * max(min(job.finished, self.clock.now) - job.due, 0) for job in self.jobs)
        return self.observe(), cost_before - self.cost, not self.waiting, False, {"minutes": self.clock.now - started}

    def deliver(self):
        for job in self.jobs:
            yield self.clock.timeout(max(job.arrives - self.clock.now, 0))
            self.waiting.append(job)

    def paint(self, job):
        yield self.clock.timeout(self.cleaning(job) + job.minutes)
        self.colour = job.colour
        job.finished = self.clock.now

    def cleaning(self, job):
        return CLEANING[self.colour][job.colour]

    def run_to_next_decision(self):
        while self.clock.peek() <= self.clock.now or (not self.waiting and self.clock.peek() < math.inf):
            self.clock.step()

    def observe(self):
        jobs = tuple(map(self.describe, self.waiting[:RACKS]))  # any others wait in the yard
        return {"jobs": jobs, "to_come": sum(job.arrives > self.clock.now for job in self.jobs)}

    def describe(self, job):
        return {
            "colour": job.colour,
            "minutes": job.minutes,
            "cleaning": self.cleaning(job),
            "slack": job.due - job.minutes - self.clock.now,
            "weight": job.weight,
        }


def weighted_shortest(job):
    """WSPT, with the cleaning counted as part of the job."""
    return job["weight"] / (job["minutes"] + job["cleaning"])


def apparent_tardiness_cost(job, slack_minutes=24, cleaning_minutes=0.8):
    """ATCS, with the two scales that were best in a grid search on other days."""
    urgency = math.exp(-max(job["slack"], 0) / slack_minutes - job["cleaning"] / cleaning_minutes)
    return job["weight"] / job["minutes"] * urgency


def colour_wheel(job, slack_minutes=12):
    """Finishes each colour in turn, from light to dark and then round again. Within a colour, it follows ATCS."""
    must_wait_a_round = job["cleaning"] > 4
    return -must_wait_a_round, -job["colour"], apparent_tardiness_cost(job, slack_minutes)


def by_priority(priority):
    return lambda observation: max(range(len(observation["jobs"])), key=lambda i: priority(observation["jobs"][i]))


def daily_costs(decide, days=range(300)):
    """Returns the cost of each day. A day's seed fixes its jobs, so every rule gets the same ones."""
    shop = PaintShop()
    costs = []
    for day in days:
        observation, _ = shop.reset(seed=day)
        while observation["jobs"]:
            observation = shop.step(decide(observation))[0]
        costs.append(shop.cost)
    return np.array(costs)


if __name__ == "__main__":
    result = tfdist.train(
        env=PaintShop, choose="jobs", elapsed="minutes", algorithm={"discount": 0.999}, directory="runs/paint-shop"
    )

    learned = daily_costs(result.policy.act)
    print(f"The policy costs {learned.mean():.0f} a day.")
    for rule in (weighted_shortest, apparent_tardiness_cost, colour_wheel):
        extra = daily_costs(by_priority(rule)) - learned
        error = extra.std(ddof=1) / math.sqrt(len(extra))
        print(f"{rule.__name__} costs {extra.mean():.0f} more, with a standard error of {error:.0f}.")
