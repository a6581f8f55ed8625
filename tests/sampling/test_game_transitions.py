"""From a PettingZoo env to a batch, with no networks: every reward must reach the right decision, once."""

import copy
from collections import Counter
from functools import partial
from statistics import fmean

import games
import numpy as np
import pytest
from chunks import PLAIN, blank_programs, episode_request
from hypothesis import given
from hypothesis import strategies as st

import tfdist
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import BadReport
from tfdist.cluster.wire.reports import read_report, write_report
from tfdist.core.snapshot import Snapshot
from tfdist.envs.factories import EnvFactory
from tfdist.envs.lanes import open_pool
from tfdist.envs.watchdog import Watchdog
from tfdist.policy.engines import Decisions
from tfdist.policy.mapping import PolicyMapping
from tfdist.sampling.agent_sampler import AgentSampler
from tfdist.sampling.batches import BatchBuilder
from tfdist.sampling.factory import make_random_sampler
from tfdist.sampling.players import opponents_to_files
from tfdist.sampling.sampler import SamplingOptions, Share


class Counting:
    """A team and its player, which always takes the first choice. Its memory counts its agent's decisions."""

    version, noise_kind = 0, None

    def __init__(self, state_size=0):
        self.state_size, self.calls, self.players = state_size, [], {}

    def load(self, snapshot):
        pass

    def player_of(self, agent, spaces):
        return self.players.setdefault(str(spaces), copy.copy(self))

    def noise(self, generator, count, rank):
        return np.zeros(count)

    def act(self, frames, memory, noise, places):
        self.calls.append(len(noise))
        actions = [np.zeros(len(noise), np.int32)]
        return Decisions(actions, actions, np.zeros(len(noise), np.float32), None if memory is None else memory + 1)


class Rig:
    """Samples with `team`, and with `past` as the one past version. Its two opponents play at random."""

    def __init__(self, env, size=1, state_size=0, **settings):
        config = tfdist.Config(env=env, **settings)
        self.envs = range(size)
        self.warnings = []
        factory = EnvFactory.for_training(config).resolved()
        self.pool = open_pool(factory, self.envs, self.envs, Watchdog(), self.warnings.append)
        self.mapping = PolicyMapping.of(config, self.pool.spaces)
        self.programs = blank_programs(self.mapping, state_size)
        self.builder = BatchBuilder(self.mapping)
        self.team = Counting(state_size)
        self.past = Counting()
        teams = iter([self.team, self.past])
        self.sampler = AgentSampler(
            self.pool,
            self.mapping,
            new_team=lambda fixed_rows: next(teams),
            opponent_files=opponents_to_files({"a": None, "b": None}),
            generators=[np.random.default_rng(env) for env in self.envs],
            ranks=[0.0] * size,
            fixed_rows=False,
            on_step=lambda steps: None,
        )

    def message(self, steps, options=PLAIN):
        return write_report(self.sampler.sample(self.envs, steps, options))

    def read(self, message, steps):
        assignment = pb.Assignment(unroll_steps=steps, envs=self.envs)
        return read_report(message, assignment, self.programs, lane_envs=self.envs, newest_version=0)

    def report(self, steps, options=PLAIN):
        return self.read(self.message(steps, options), steps)

    def pack(self, chunks, length):
        """Returns each policy's experience, in columns of `length` steps."""
        return self.builder.build(chunks, length).experience


class Ledger:
    """What a plain loop sees: for each decision its reward, next observation and ending, and each episode's return."""

    def __init__(self):
        self.transitions, self.open, self.totals, self.returns = {}, {}, Counter(), []

    def note(self, agent, observation, reward, terminated, truncated):
        self.totals[agent] += reward
        if agent in self.open:
            self.transitions[self.open.pop(agent)] = (reward, tuple(observation), terminated, truncated)
        if not (terminated or truncated):
            self.open[agent] = tuple(observation)

    def end_episode(self):
        self.returns.append(dict(self.totals))
        self.totals.clear()


def plain_parallel_loop(env, steps):
    ledger = Ledger()
    while True:
        for agent, observation in env.reset()[0].items():
            ledger.note(agent, observation, 0, False, False)
        while env.agents:
            if (steps := steps - 1) < 0:
                return ledger
            results = env.step(dict.fromkeys(env.agents, 0))
            for agent in results[0]:
                ledger.note(agent, *(result[agent] for result in results[:4]))
        ledger.end_episode()


def plain_turn_loop(env, steps):
    ledger = Ledger()
    while True:
        env.reset()
        for agent in env.agent_iter():
            observation, reward, terminated, truncated, _ = env.last()
            ledger.note(agent, observation, reward, terminated, truncated)
            if not (terminated or truncated) and (steps := steps - 1) < 0:
                return ledger
            env.step(None if terminated or truncated else 0)
        ledger.end_episode()


def rows_of(batch):
    for column in range(batch.rewards.shape[1]):
        for t in range(len(batch.rewards)):
            fields = (batch.rewards, batch.next_observations, batch.terminated, batch.truncated)
            reward, following, terminated, truncated = (field[t, column] for field in fields)
            yield tuple(batch.observations[t, column]), (reward, tuple(following), terminated, truncated)


SCRIPTS = st.lists(
    st.tuples(
        st.integers(0, 2),
        st.dictionaries(st.integers(0, 4), st.booleans(), max_size=2),
        st.lists(st.integers(-9, 9), min_size=1, max_size=4),
    ),
    min_size=1,
    max_size=9,
)
KINDS = [(games.ScriptedParallel, plain_parallel_loop), (games.ScriptedTurns, plain_turn_loop)]
PIECES = st.lists(st.integers(1, 9), min_size=1, max_size=6)


@pytest.mark.parametrize(("kind", "plain_loop"), KINDS)
@given(SCRIPTS, st.booleans(), PIECES)
def test_every_reward_reaches_its_decision_once(kind, plain_loop, script, listed, pieces):
    rig, ledger = Rig(partial(kind, script, listed)), plain_loop(kind(script, listed), sum(pieces))
    reports = [rig.report(steps) for steps in pieces]
    batches = [track.experience(rig.mapping.recorded_spaces["policy"]) for one in reports for track in one.unrolls]
    found = [row for batch in batches for row in rows_of(batch)]
    assert len(found) == len(ledger.transitions)
    assert dict(found) == ledger.transitions
    if listed:
        returns = [episode.total_reward for report in reports for episode in report.episodes]
        assert returns == pytest.approx([fmean(totals.values()) for totals in ledger.returns])


@pytest.mark.parametrize(("kind", "plain_loop"), KINDS)
@given(SCRIPTS, PIECES, st.integers(1, 5), st.booleans())
def test_in_a_column_each_row_leads_to_the_next_or_is_marked(kind, plain_loop, script, pieces, length, recurrent):
    rig = Rig(partial(kind, script, True), state_size=int(recurrent))
    expected, seen = plain_loop(kind(script, True), sum(pieces)).transitions, []
    batches = [rig.pack([rig.report(steps)], length).get("policy") for steps in pieces]
    for batch in [*filter(None, batches), *iter(lambda: rig.pack([], length).get("policy"), None)]:
        goes_on = ~(batch.terminated | batch.truncated)[:-1]
        assert len(batch.rewards) == length
        np.testing.assert_array_equal(batch.next_observations[:-1][goes_on], batch.observations[1:][goes_on])
        for decision, transition in rows_of(batch):
            seen.append(decision)
            assert transition[: 3 + recurrent] == expected[decision][: 3 + recurrent]
        for memory, first in zip(batch.initial_state, batch.observations[0], strict=True) if recurrent else ():
            assert memory[0] == sum(other[:2] == tuple(first[:2]) and other[2] < first[2] for other in expected)
    assert len(set(seen)) == len(seen)
    lines = 2 + sum(step[0] for step in script) if recurrent else 1
    assert len(expected) - len(seen) <= lines * (length - 1)


def test_a_recurrent_column_never_spans_a_report_that_was_dropped():
    rig = Rig(partial(games.ScriptedParallel, [(0, {}, [1])] * 20, True), state_size=1)
    first, _, third = rig.report(3), rig.report(3), rig.report(4)
    batch = rig.pack([first, third], 4)["policy"]
    assert batch.observations[:, :, 2].T.tolist() == [[6, 7, 8, 9]] * 2


def test_a_policy_acts_once_a_step_for_all_its_agents_in_all_envs():
    rig = Rig(games.Guessing, size=4)
    rig.report(5)
    assert rig.team.calls == [8, 4] * 5


def test_a_split_report_keeps_each_track_with_its_env():
    rig = Rig(games.Guessing, size=3)
    report = rig.report(4)
    whole = rig.pack([report], 4)["cat"]
    parts = [rig.pack([part], 4)["cat"] for part in report.split(1)]
    assert [part.rewards.shape for part in parts] == [(4, 2), (4, 4)]
    np.testing.assert_array_equal(np.concatenate([part.observations for part in parts], 1), whole.observations)


@pytest.mark.parametrize("has_state", [False, True])
def test_a_central_critic_gets_the_state_of_each_decision(has_state):
    rig = Rig(partial(games.Guessing, has_state=has_state), algorithm={"central_critic": True})
    batches = rig.pack([rig.report(6)], 6)
    cats, dog = batches["cat"], batches["dog"]
    for field, states in (("observations", dog.global_states), ("next_observations", dog.next_global_states)):
        of_cats, of_dog = getattr(cats, field), getattr(dog, field)[:, 0]
        clock = np.arange(6)[:, None] + (field != "observations")
        parts = [clock, of_cats[..., 0], of_dog] if has_state else [of_cats[:, 0], of_cats[:, 1], of_dog]
        np.testing.assert_array_equal(states[:, 0], np.concatenate(parts, 1))


def test_against_a_past_version_only_our_side_is_recorded_in_each_seat_in_turn():
    rig = Rig(games.Nim, self_play=True)
    report = rig.report(400, SamplingOptions(opponents=[Snapshot.pack("", 7, [], [])], past_share=1.0))
    sides = [episode.match.side for episode in report.episodes]
    assert sides[:4] == ["first", "second", "first", "second"]
    assert {episode.match.opponent for episode in report.episodes} == {"7"}
    assert len(rig.team.calls) + len(rig.past.calls) == 400
    assert len(rig.team.calls) - sum(len(track.rewards) for track in report.unrolls) in (0, 1)
    for episode in report.episodes:  # both take one at a time, so the first wins if the heap is odd
        wins = (episode.length % 2 == 1) == (episode.match.side == "first")
        assert episode.match.outcome == episode.total_reward == (1 if wins else -1)


def test_an_evaluation_plays_each_seat_against_each_opponent_on_any_number_of_envs():
    def play(size):
        samples = Rig(games.Nim, size).sampler.play(episode_request(8), Share())
        return [(episode.match, episode.length) for sample in samples for episode in sample.episodes]

    assert play(1) == play(3)
    assert Counter(match[:2] for match, _ in play(1)) == {(s, o): 2 for s in ("first", "second") for o in "ab"}


def test_restart_on_cuts_the_tracks_of_an_env_that_breaks_down():
    rig = Rig(partial(games.Guessing, breaks_every=6), state_size=1, restart_on="ConnectionError")
    dog = rig.pack([rig.report(10)], 10)["dog"]
    assert dog.truncated[:, 0].tolist() == [t == 4 for t in range(10)]


def changed(method, change):
    def patched(self, *arguments, **keywords):
        return change(getattr(games.Guessing, method)(self, *arguments, **keywords))

    return type("Changed", (games.Guessing,), {method: patched})


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (
            changed("step", lambda r: (r[0], {**r[1], "dog_0": np.nan}, *r[2:])),
            "step 1 of .*dog_0, reward is not finite",
        ),
        (changed("step", lambda r: ({**r[0], "cat_1": np.zeros(5)}, *r[1:])), r"cat_1, observation should have shape"),
        (changed("step", lambda r: ({"cat_0": r[0]["cat_0"]}, *r[1:])), "cat_1 is in `agents`, but has no observation"),
        (changed("step", lambda r: r[:4]), "step must return dicts by agent"),
        (changed("reset", lambda r: r[0]), "reset must return dicts by agent"),
    ],
)
def test_a_bad_value_is_named_with_its_agent(env, message):
    with pytest.raises(tfdist.EnvError, match=message):
        Rig(env).report(2)


def test_a_finished_agent_that_is_never_removed_does_not_hang_the_worker():
    class Stuck(games.Nim):
        def _was_dead_step(self, action):
            pass

    with pytest.raises(tfdist.EnvError, match="has finished, but gets turn after turn"):
        Rig(Stuck).report(20)


def test_a_reward_for_an_agent_that_has_left_is_refused():
    class Late(games.ScriptedParallel):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, {"a0": 1} | rewards, *rest

    rig = Rig(partial(Late, [(0, {0: True}, [0]), (0, {}, [0])], True))
    with pytest.raises(tfdist.ConfigError, match="a0 got a reward of 1 after the step in which it finished"):
        rig.report(2)


@pytest.mark.parametrize(("field", "value"), [("policy", "other"), ("first_column", 1)])
def test_a_track_that_was_not_asked_for_is_refused(field, value):
    rig = Rig(games.Guessing)
    message = rig.message(3)
    setattr(message.unrolls[0], field, value)
    with pytest.raises(BadReport, match="not asked for"):
        rig.read(message, 3)


@pytest.mark.parametrize(
    "name",
    [
        *("env_v0:env", "env_action_mask_info_v0:env", "env_action_mask_obs_v0:env", "env_cust_agentid_v0:env"),
        *("parallel_v0:parallel_env", "parallel_cust_agentid_v0:parallel_env"),
    ],
)
def test_pettingzoos_generated_agents_are_padded_to_one_policy(name):
    rig = Rig(f"pettingzoo.test.example_envs.generated_agents_{name}")
    sampler = make_random_sampler(rig.pool, np.random.default_rng(0))
    (sample,) = sampler.play(episode_request(1, max_steps=300, deterministic=False), Share())
    assert sample.episodes[0].total_reward > 0
    assert list(rig.mapping.policies) == ["policy"]
    assert "are padded" in rig.warnings[0]


@pytest.mark.parametrize("env", [games.Guessing, "classic/tictactoe-v3"])
def test_a_game_is_refused_as_a_vector_env(env):
    with pytest.raises(tfdist.ConfigError, match="Set vector_env=false, as a PettingZoo env needs"):
        Rig(env, vector_env=True)
