"""The gate's router, its tests and its verdicts, on simulated traffic."""

import json
import math
import random
import re

import numpy as np
import pytest
from gate_simulation import (
    EQUALLY_GOOD,
    Simulation,
    decisions_to_promote,
    has_promoted,
    jumping_the_queue,
    promotes_any_of_20,
)
from hypothesis import given
from hypothesis import strategies as st

from tfdist.cluster.wire.calls import BadReport
from tfdist.config.data import DeploymentSettings
from tfdist.core.gate_state import FALLBACK, Evidence, GateState
from tfdist.live.gate.gate import BlockMerger, Gate
from tfdist.live.gate.messages import (
    LEARNER,
    TrafficPlan,
    decode_comparison,
    decode_plan,
    encode_comparison,
    encode_plan,
)
from tfdist.live.gate.routing import LONGEST_STREAK, Router

PLAN = TrafficPlan(incumbent=FALLBACK, challengers=("new",), has_learner=True, group_size=4)
BLOCKS = TrafficPlan(**{**vars(PLAN), "block_seconds": 1.0, "keeps_episodes": False, "seed": 7})


def router(plan=PLAN, seed=0):
    return Router(plan, random.Random(seed))


def test_each_policy_on_trial_gets_one_unit_of_a_group_at_any_position():
    routing = router()
    groups = np.array([routing.assign(None, 0)[0] for _ in range(4000)]).reshape(-1, 4)
    assert ((groups == LEARNER).sum(1) == 1).all()
    assert ((groups == "new").sum(1) == 1).all()
    np.testing.assert_allclose((groups == "new").mean(0), 0.25, atol=0.05)


def test_a_stream_stays_with_its_policy_until_it_is_too_long_or_its_candidate_is_rejected():
    routing = router()
    name, unit = next(found for found in (routing.assign(None, 0) for _ in range(4)) if found[0] == "new")
    assert {routing.assign(unit, 0) for _ in range(LONGEST_STREAK - 2)} == {(name, unit)}
    routing.follow(TrafficPlan(**{**vars(PLAN), "challengers": ("newer",)}))
    assert routing.assign(unit, 0) == (FALLBACK, unit)
    assert routing.assign(unit, 0)[1] is not unit


def test_agents_give_a_block_of_time_to_the_same_policy():
    one, other = router(BLOCKS, 1), router(BLOCKS, 2)
    names = [one.assign(None, block + 0.1)[0] for block in range(40)]
    assert names == [other.assign(None, block + 0.9)[0] for block in range(40)]
    assert names.count("new") == 10


@given(
    st.lists(st.none() | st.integers(-9, 9), min_size=12, max_size=12), st.permutations(range(12)), st.integers(0, 9)
)
def test_whole_groups_are_reported_in_order_however_their_rewards_arrive(rewards, order, seed):
    routing, reported = router(seed=seed), []
    assigned = [routing.assign(None, 0) for _ in rewards]
    for position in order:
        assigned[position][1].settle(rewards[position])
        reported += routing.take(0, 10)[0]
    assert len(reported) == 3
    for number, comparison in enumerate(map(decode_comparison, map(encode_comparison, reported))):
        own = [(assigned[i][0], rewards[i]) for i in range(4 * number, 4 * number + 4)]
        expected = [reward for wanted in ("new", FALLBACK) for name, reward in own if name == wanted]
        assert comparison.totals.tolist() == [reward or 0 for reward in expected]
        assert comparison.missing.tolist() == [reward is None for reward in expected]


def test_a_block_counts_once_when_each_agent_has_reported_it():
    merger, reports = BlockMerger(), []
    for seed in range(2):
        routing = router(BLOCKS, seed)
        for block in range(4):
            routing.assign(None, block + 0.5)[1].settle(1.0)
        assert routing.take(3.9, 10) == ([], 0.0)
        reports.append(routing.take(4, 10))
    assert merger.add("slow", [], 0, now=0) == merger.add("quick", *reports[0], now=1) == []
    (joined,) = merger.add("slow", *reports[1], now=2)
    assert joined.counts.tolist() == [2, 2, 2]
    assert merger.add("late", *reports[0], now=3) == []


@given(st.lists(st.floats(-100, 100), min_size=2, max_size=6))
def test_a_bet_is_fair_if_the_challengers_unit_is_drawn_at_random(outcomes):
    wealths = []
    for position, own in enumerate(outcomes):
        evidence = Evidence()
        evidence.add(own - np.delete(outcomes, position).mean(), max(np.ptp(outcomes), 1e-3))
        wealths.append(math.exp(evidence.log_wealth))
    assert np.mean(wealths) == pytest.approx(1)


@pytest.mark.parametrize("kind", EQUALLY_GOOD)
def test_candidates_that_are_only_as_good_are_not_promoted(kind):
    assert not promotes_any_of_20(kind, seed=1)


def test_a_better_candidate_is_promoted_even_with_rewards_missing():
    def reward(who, generator):
        return None if generator.random() < 0.2 else generator.gauss(2 * (who == "candidate"), 1)

    assert decisions_to_promote(1, seed=0) < 2000
    assert has_promoted(Simulation(0).run(reward, has_promoted, 20_000))


def warm_started(seed):
    simulation = Simulation(seed)
    simulation.gate = Gate(DeploymentSettings(), GateState(), has_warm_start=True)
    return simulation


def test_a_warm_start_that_is_a_little_better_gets_the_time_to_show_it():
    def reward(who, generator):
        return generator.gauss(0.3 * (who == "candidate"), 1)

    first_verdicts = [warm_started(seed).run(reward, lambda s: s.verdicts).verdicts[0] for seed in range(10)]
    assert first_verdicts.count("promoted") >= 8


@pytest.mark.parametrize(("candidates_reward", "decisions"), [(0.0, [100, 200]), (1.0, [4000, 4240])])
def test_a_warm_start_that_is_no_better_makes_way(candidates_reward, decisions):
    def reward(who, _):
        return candidates_reward if who == "candidate" else 1.0

    simulation = warm_started(0)
    assert simulation.run(reward, lambda s: s.verdicts).decisions == decisions[0]
    assert simulation.run(reward, lambda s: len(s.verdicts) == 2).decisions == decisions[1]


def test_the_same_reward_for_all_promotes_nothing():
    assert set(Simulation(0).run(lambda *_: 0.1, has_promoted, 4000).verdicts) == {"rejected"}


def test_a_promoted_policy_stays_only_until_it_turns_worse():
    def worth(policies):
        return lambda who, generator: generator.gauss(0 if who == "fallback" else policies, 1)

    simulation = Simulation(0).run(worth(2), has_promoted).run(worth(2), lambda _: False, 10_000)
    assert simulation.gate.state.withdrawals == 0
    assert simulation.deciders[-6000:].count("fallback") == pytest.approx(150, abs=50)
    turned = simulation.decisions
    simulation.run(worth(-3), lambda simulation: simulation.gate.state.withdrawals, 5000)
    assert simulation.gate.state.incumbent == FALLBACK
    assert simulation.decisions - turned <= 200


def test_a_false_alarm_leaves_the_gate_as_it_was():
    def worth(policies, everyones=0):
        return lambda who, generator: generator.gauss(everyones + policies * (who != "fallback"), 1)

    simulation = Simulation(0).run(worth(2), has_promoted).run(worth(2), lambda _: False, 1000)
    simulation.run(worth(2, everyones=-2), lambda _: False, 20)
    assert simulation.gate.plan(True, 0).group_size == 2
    simulation.run(worth(2), lambda _: False, 40)
    assert simulation.gate.plan(True, 0).group_size == 20
    assert simulation.run(worth(-2), lambda _: False, 60).gate.state.withdrawals == 1


@pytest.mark.parametrize(("reach", "noise", "agents"), [(20, 0, 1), (20, 1, 4), (300, 0.5, 1)])
def test_a_policy_that_gains_by_costing_later_decisions_is_withdrawn_for_good(reach, noise, agents):
    reward = jumping_the_queue(reach, noise)
    simulation = Simulation(0, agents).run(reward, lambda simulation: simulation.gate.state.withdrawals, 15_000)
    assert simulation.verdicts[-1] == "withdrawn in long runs"
    promotions = simulation.gate.state.promotions
    assert simulation.run(reward, lambda _: False, 60_000).gate.state.promotions == promotions


def test_harm_that_a_rising_tide_hides_is_found_by_the_first_scheduled_check():
    harm = jumping_the_queue(20)
    simulation = Simulation(0).run(harm, has_promoted)
    simulation.run(lambda *told: harm(*told) + 5, lambda simulation: simulation.gate.state.withdrawals, 5000)
    assert simulation.verdicts[-1] == "withdrawn in long runs"


def test_a_policy_that_is_truly_better_is_promoted_after_the_gate_has_moved_to_long_runs():
    simulation = Simulation(0).run(jumping_the_queue(20), lambda simulation: simulation.gate.state.withdrawals)
    simulation.run(
        lambda who, generator: generator.gauss(who == "candidate", 1), lambda s: s.gate.state.incumbent, 60_000
    )
    assert simulation.gate.state.incumbent != FALLBACK


def test_the_checks_in_long_runs_take_little_from_a_good_policy():
    def reward(who, generator):
        return generator.gauss(0.5 * (who != "fallback"), 1)

    simulation = Simulation(0).run(reward, has_promoted).run(reward, lambda _: False, 120_000)
    assert simulation.gate.state.withdrawals == 0
    assert simulation.deciders[-120_000:].count("fallback") < 0.08 * 120_000


def test_a_policy_that_simply_turns_worse_leaves_the_trials_short():
    def worth(policies):
        return lambda who, generator: generator.gauss(policies * (who != "fallback"), 1)

    simulation = Simulation(0).run(worth(1), has_promoted).run(worth(-0.7), lambda s: s.gate.state.withdrawals, 5000)
    assert (simulation.verdicts[-1], simulation.gate.plan(True, 0).block_seconds) == ("withdrawn", 0)


def test_an_episode_stays_with_the_long_run_in_which_it_began():
    routing = router(TrafficPlan(incumbent="new", challengers=(FALLBACK,), group_size=2, block_seconds=1.0))
    name, streak = routing.assign(None, 0.5)
    assert routing.assign(streak, 1.5) == (name, streak)
    assert routing.assign(None, 1.5)[0] != name


def test_a_candidate_whose_answers_go_missing_is_not_promoted_for_those_that_come():
    def reward(who, generator):
        return 1.0 if who != "candidate" else 1.1 if generator.random() < 0.5 else None

    assert not has_promoted(Simulation(0).run(reward, has_promoted, 20_000))


@pytest.mark.parametrize(
    ("candidates_reward", "reason"),
    [
        (-1.0, r"over 5 comparisons, its reward was 2 below the incumbent's$"),
        (-2409.0, r"its reward was 2,410 below the incumbent's$"),
        (1.0, r"over 11 comparisons, its reward was 0 above the incumbent's, which could be chance$"),
        (None, r"1 below the incumbent's, with each missing reward taken as the worst; 5 of its rewards never came$"),
    ],
)
def test_a_rejection_says_why(candidates_reward, reason):
    simulation = Simulation(0).run(
        lambda who, _: candidates_reward if who == "candidate" else 1.0, lambda s: s.verdicts
    )
    assert re.search(reason, simulation.gate.describe_rejection())


def test_the_stored_state_gives_the_same_gate():
    gate = Simulation(0).run(lambda who, generator: generator.gauss(who == "candidate", 1), has_promoted, 300).gate
    state = GateState.from_json(json.loads(json.dumps(gate.state.to_json())))
    assert Gate(DeploymentSettings(), state).progress == gate.progress > 0
    assert decode_plan(encode_plan(gate.plan(True, 3))) == gate.plan(True, 3)


def test_a_comparison_that_is_not_finite_is_refused():
    routing = router()
    for _ in range(4):
        routing.assign(None, 0)[1].settle(math.nan)
    with pytest.raises(BadReport, match="not finite"):
        decode_comparison(encode_comparison(routing.take(0, 1)[0][0]))


def shared_episodes(seed, reward, streams, seconds):
    """Episodes of 5 decisions, each made by one of 3 agents. Returns the verdicts, and each episode's deciders."""
    generator, gate, merger = random.Random(seed), Gate(DeploymentSettings(), GateState()), BlockMerger()
    gate.note_crossings(share=0.7, episode_seconds=0.5)
    routers, verdicts, episodes = [router(seed=seed + number) for number in range(3)], [], {}
    for tick in range(10 * seconds):
        gate.nominate(f"version {gate.state.candidates}")
        for routing in routers:
            routing.follow(gate.plan(True, seed))
        for stream in range(streams):
            episode, step = divmod(tick + stream, 5)
            name, streak = generator.choice(routers).assign(None, tick / 10 + 0.05, stream)
            episodes.setdefault((stream, episode), set()).add(name)
            streak.settle(reward(name, step, generator), math.inf if step == 4 else tick / 10 + 0.15)
        for number, routing in enumerate(routers):
            verdicts += filter(None, map(gate.judge, merger.add(str(number), *routing.take(tick / 10, 9), tick / 10)))
    return verdicts, list(episodes.values())


def test_agents_give_an_episode_that_passes_between_them_to_one_policy():
    _, episodes = shared_episodes(0, lambda *_: 0.0, streams=40, seconds=30)
    on_trial = [deciders for deciders in episodes if deciders != {FALLBACK}]
    assert 0.05 < len(on_trial) / len(episodes) < 0.2
    assert np.mean([len(deciders) == 1 for deciders in on_trial]) > 0.6


@pytest.mark.parametrize(("streams", "seconds"), [(1, 3000), (30, 200)])
def test_a_better_candidate_is_promoted_on_streams_that_pass_between_agents(streams, seconds):
    def reward(name, step, generator):
        return generator.gauss(name.startswith("version") * (-1 if step == 0 else 2), 0.1)

    assert "promoted" in shared_episodes(0, reward, streams, seconds)[0]


def test_candidates_that_are_only_as_good_are_not_promoted_on_streams_that_pass_between_agents():
    assert set(shared_episodes(0, lambda name, step, generator: generator.gauss(1, 1), 8, 600)[0]) == {"rejected"}
