"""A policy routes calls in the queueing simulator Ciw, against the rule of the shortest queue.

It needs `ciw`, in a folder on PYTHONPATH for this file alone: that package also installs a `tests`, which hides ours.
"""

import json
import re
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Sequence

import tfdist
from tfdist.cli import main

ciw = pytest.importorskip("ciw")

CALLS = 100
MOST_DESKS = 8
T_QUANTILE = 2.001  # for a 95% interval from 60 days


class Call(ciw.Individual):
    """A call's work is drawn when it arrives, so a seed gives the same calls under any rule."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.work = ciw.dists.Exponential(1).sample()


class AtSpeed(ciw.dists.Distribution):
    def __init__(self, speed):
        self.speed = speed

    def sample(self, t=None, ind=None):
        return ind.work / self.speed


class CallCentre(gymnasium.Env):
    """Each day has 3 to 6 desks of uneven speed. Each minute that a caller spends here costs 1.

    The switchboard is Ciw's node 1. It knows neither the day's load nor the work that a call will take.
    """

    number = Box(0, np.inf, ())
    observation_space = Dict(
        desks=Sequence(Dict(speed=number, calls=number)), hidden=Dict(load=number, work=number, backlog=number)
    )
    action_space = Discrete(MOST_DESKS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        ciw.seed(int(self.np_random.integers(2**31)))
        self.speeds = np.exp(self.np_random.uniform(-2, 1, self.np_random.integers(3, 7))).tolist()
        self.load = self.np_random.uniform(0.4, 0.8)
        self.router = ciw.routing.Direct(to=2)
        desks = len(self.speeds)
        network = ciw.create_network(
            arrival_distributions=[ciw.dists.Exponential(self.load * sum(self.speeds))] + [None] * desks,
            service_distributions=[ciw.dists.Deterministic(0), *map(AtSpeed, self.speeds)],
            number_of_servers=[float("inf")] + [1] * desks,
            routing=ciw.routing.NetworkRouting([self.router, *(ciw.routing.Leave() for _ in self.speeds)]),
        )
        self.simulation = ciw.Simulation(network, individual_class=Call)
        self.arrivals, self.switchboard, *self.desks, _ = self.simulation.nodes
        self.next_node = self.simulation.find_next_active_node()
        self.run_to_next_call()
        return self.observe(), {}

    def step(self, action):
        started = self.simulation.current_time
        self.router.to = self.desks[action].id_number
        closed = self.arrivals.number_of_individuals == CALLS
        if closed:
            self.arrivals.next_event_date = float("inf")
        cost = self.run_event() + self.run_to_next_call()
        return self.observe(), -cost, closed, False, {"minutes": self.simulation.current_time - started}

    def run_to_next_call(self):
        cost = 0.0
        while not self.switchboard.number_of_individuals and self.next_node.next_event_date < float("inf"):
            cost += self.run_event()
        return cost

    def run_event(self):
        minutes = self.next_node.next_event_date - self.simulation.current_time
        cost = minutes * sum(desk.number_of_individuals for desk in self.desks)
        self.simulation.current_time = self.next_node.next_event_date
        self.next_node = self.simulation.event_and_return_nextnode(self.next_node)
        return cost

    def observe(self):
        pairs = zip(self.speeds, self.desks, strict=True)
        desks = [{"speed": speed, "calls": desk.number_of_individuals} for speed, desk in pairs]
        work = sum(call.work for call in self.switchboard.all_individuals)
        backlog = sum(call.work for desk in self.desks for call in desk.all_individuals)
        return {"desks": desks, "hidden": {"load": self.load, "work": work, "backlog": backlog}}


def shortest_queue(observation):
    return np.argmin([desk["calls"] for desk in observation["desks"]])


def shortest_expected_delay(observation):
    return np.argmin([(desk["calls"] + 1) / desk["speed"] for desk in observation["desks"]])


def daily_minutes(decide, seeds):
    """The callers' minutes on each day, from Ciw's own records and not from the rewards."""
    centre, days = CallCentre(), []
    for seed in seeds:
        (observation, _), closed = centre.reset(seed=seed), False
        while not closed:
            observation, _, closed, _, _ = centre.step(decide(observation))
        days.append(sum(record.exit_date - record.arrival_date for record in centre.simulation.get_all_records()))
    return np.array(days)


def exported_rule(path):
    session = onnxruntime.InferenceSession(path)

    def decide(observation):
        desks = observation["desks"]
        inputs = {"observation_desks_mask": np.arange(MOST_DESKS)[None] < len(desks)}
        for field in ("speed", "calls"):
            padded = [desk[field] for desk in desks] + [0] * (MOST_DESKS - len(desks))
            inputs[f"observation_desks_items_{field}"] = np.float32([padded])
        return session.run(["action"], inputs)[0][0]

    return decide


def test_the_exported_policy_beats_the_shortest_queue(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    run = tmp_path / "run"
    tfdist.train(
        env="test_job_queue:CallCentre",
        choose="desks",
        elapsed="minutes",
        critic_only=["hidden"],
        baseline="test_job_queue:shortest_queue",
        steps=60_000,
        directory=run,
    )
    assert "its policy beats its baseline" in capsys.readouterr().err

    assert main(["evaluate", str(run), "--episodes", "60", "--json"]) == 0
    output, said = capsys.readouterr()
    scores = json.loads(output)
    tfdist.export(run, tmp_path / "policy.onnx")
    rules = (exported_rule(tmp_path / "policy.onnx"), shortest_queue, shortest_expected_delay)
    learned, usual, expert = (daily_minutes(rule, scores["seeds"]) for rule in rules)
    print(f"{said}Minutes a day: {learned.mean():.1f}, against {usual.mean():.1f} and {expert.mean():.1f}")

    assert scores["returns"] == pytest.approx(-learned, rel=1e-4)
    assert scores["baseline_return"] == pytest.approx(-usual.mean(), rel=1e-4)
    gains = usual - learned
    margin = T_QUANTILE * gains.std(ddof=1) / np.sqrt(len(gains))
    interval = re.search(r"95% interval (\S+) to (\S+)\)", said).groups()
    assert list(map(float, interval)) == pytest.approx([gains.mean() - margin, gains.mean() + margin], rel=0.01)
    assert learned.mean() < 0.8 * usual.mean()
    assert learned.mean() < 1.15 * expert.mean()
