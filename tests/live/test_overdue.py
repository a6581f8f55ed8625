"""A policy whose rewards are overdue loses its traffic, in an agent's real router and buffer."""

import random
from collections import Counter

import pytest

from tfdist.config.data import DeploymentSettings
from tfdist.core.gate_state import FALLBACK, GateState
from tfdist.live.agent.open_decisions import LATE_TIMEOUTS, OpenDecision, OpenDecisions
from tfdist.live.gate.gate import Gate
from tfdist.live.gate.messages import LEARNER
from tfdist.live.gate.routing import Router

TIMEOUT = 5
PER_SECOND = 100
PROMOTED = "an earlier version"


class Service:
    """`delay(who, generator)` gives the seconds that a reward takes, or None if it never comes."""

    def __init__(self, delay, reward=lambda who, generator: generator.gauss(0, 1), missing=None, streams=0, seed=0):
        self.delay = delay
        self.reward = reward
        self.streams = streams
        self.generator = random.Random(seed)
        self.gate = Gate(DeploymentSettings(), GateState())
        self.router = Router(self.gate.plan(True, 0), self.generator)
        self.decisions = OpenDecisions(100_000, TIMEOUT, missing)
        self.due = {}
        self.verdicts = []
        self.now = 0

    def run(self, seconds):
        """Returns how many decisions each of "fallback", "promoted", "learner" and "candidate" made."""
        shares = Counter()
        for _ in range(seconds):
            self.now += 1
            self.gate.nominate(f"version {self.gate.state.candidates}")
            self.router.follow(self.gate.plan(True, 0))
            shares.update(self.decide(number) for number in range(PER_SECOND))
            for number, reward in self.due.pop(self.now, ()):
                self.decisions.reward(number, reward, self.now)
            self.decisions.expire(self.now)
            self.decisions.take(10**6)
            self.router.paused = self.decisions.hanging_policies(self.router.plan.incumbent, self.now)
            self.verdicts += filter(None, map(self.gate.judge, self.router.take(self.now, 10**6)[0]))
        return shares

    def decide(self, number):
        stream = number % self.streams if self.streams else None
        earlier = self.decisions.latest.get(stream)
        name, streak = self.router.assign(earlier and earlier.streak, self.now)
        who = {FALLBACK: "fallback", PROMOTED: "promoted", LEARNER: "learner"}.get(name, "candidate")
        number = self.decisions.open(OpenDecision([], [], 0.0, None, stream, self.now, streak=streak, decider=name))
        if (delay := self.delay(who, self.generator)) is not None:
            self.due.setdefault(self.now + delay, []).append((number, self.reward(who, self.generator)))
        return who


def hanging(culprit, chance=1.0, delay=None):
    return lambda who, generator: delay if who == culprit and generator.random() < chance else 0


@pytest.mark.parametrize("streams", [0, 100])
@pytest.mark.parametrize(("culprit", "other"), [("candidate", "learner"), ("learner", "candidate")])
def test_a_policy_that_hangs_gets_no_traffic_after_two_timeouts(culprit, other, streams):
    service = Service(hanging(culprit, chance=0.5), streams=streams)
    assert service.run(2 * TIMEOUT)[culprit] <= 50
    later = service.run((LATE_TIMEOUTS - 2) * TIMEOUT)
    assert (later[culprit], later[other]) == (0, 200)


def test_a_paused_candidate_is_rejected_once_its_rewards_are_given_up():
    service = Service(hanging("candidate"))
    service.run(LATE_TIMEOUTS * TIMEOUT + 4)
    assert service.verdicts == ["rejected"]


def test_a_better_candidate_whose_rewards_are_only_late_is_promoted():
    service = Service(hanging("candidate", delay=2 * TIMEOUT), lambda who, g: g.gauss(2 * (who == "candidate"), 1))
    service.run(6 * TIMEOUT)
    assert service.verdicts[0] == "promoted"


@pytest.mark.parametrize(
    ("delay", "missing"),
    [
        (lambda who, generator: None if generator.random() < 0.3 else 0, None),
        (lambda who, generator: 3 * TIMEOUT, None),
        (hanging("candidate", delay=TIMEOUT - 1), None),
        (hanging("candidate"), 1.0),
    ],
    ids=["all lose rewards", "all are late", "slow but in time", "no reward is good"],
)
def test_a_candidate_whose_rewards_give_no_cause_keeps_its_share(delay, missing):
    assert Service(delay, missing=missing).run(40)["candidate"] == 200


@pytest.mark.parametrize("seed", range(3))
def test_pauses_promote_no_candidate_whose_worst_rewards_are_late(seed):
    rewards = []

    def delay(who, generator):
        rewards.append(generator.gauss(0, 1))
        return 3 * TIMEOUT if who == "candidate" and rewards[-1] < 0 else 0

    service = Service(delay, lambda *_: rewards[-1], seed=seed)
    assert service.run(150)["candidate"] < 500
    assert set(service.verdicts) == {"rejected"}


def promoted_service(delay, reward=lambda who, generator: generator.gauss(5 + (who == "promoted"), 1), **options):
    service = Service(delay, reward, **options)
    service.gate.state.incumbent = PROMOTED
    return service


@pytest.mark.parametrize(("chance", "streams"), [(1, 0), (0.7, 0), (1, 100)])
def test_a_promoted_policy_that_starts_to_hang_gives_way_to_the_fallback(chance, streams):
    service = promoted_service(hanging("nobody"), streams=streams)
    assert service.run(3 * TIMEOUT)["promoted"] > 1200
    service.delay = hanging("promoted", chance)
    service.run(3 * TIMEOUT)
    assert service.run(6 * TIMEOUT) == {"fallback": 6 * TIMEOUT * PER_SECOND}


def test_a_paused_promoted_policy_is_withdrawn_once_its_rewards_are_given_up():
    service = promoted_service(hanging("promoted"))
    assert service.run(2 * LATE_TIMEOUTS * TIMEOUT + 3 * TIMEOUT)["promoted"] < 4 * TIMEOUT * PER_SECOND
    assert service.gate.state.incumbent == FALLBACK


def test_a_paused_promoted_policy_gets_its_traffic_back_once_its_rewards_come():
    service = promoted_service(hanging("promoted", delay=4 * TIMEOUT))
    service.run(2 * TIMEOUT)
    service.delay = hanging("nobody")
    assert service.run(TIMEOUT)["promoted"] == 0
    service.run(3 * TIMEOUT)
    assert service.run(1)["promoted"] > 0
    assert set(service.verdicts) <= {"rejected"}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("promoted", "others"),
    [((0.3, 10), (0.9, 1)), ((0.05, 1.2), (0.05, 1)), ((0, 1), (0, 1))],
    ids=["fewer sales at a better price", "all rewards are rare", "all hang"],
)
def test_a_promoted_policy_whose_rewards_give_no_cause_is_never_paused(promoted, others, seed):
    def chance_and_reward(who):
        return promoted if who == "promoted" else others

    service = promoted_service(
        lambda who, generator: 0 if generator.random() < chance_and_reward(who)[0] else None,
        lambda who, generator: chance_and_reward(who)[1],
        seed=seed,
    )
    for _ in range(LATE_TIMEOUTS * TIMEOUT):
        assert service.run(1)["promoted"] > 80
