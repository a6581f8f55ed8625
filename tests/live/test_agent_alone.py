"""An agent whose trainer is not there."""

import dataclasses

import numpy as np
import pytest
import toys
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from in_process import SMALL_ENGINE, Training
from processes import free_address, wait_until
from stored_policies import write_policy

import tfdist
from tfdist.cli import main
from tfdist.core.snapshot import Snapshot
from tfdist.live.agent.deciders import SwappablePolicy
from tfdist.training.setup import with_training_defaults

SPACES = {"observation_space": Box(-1, 1, (2,)), "action_space": Discrete(3, start=5)}
GOOD = np.zeros(2, np.float32)


@pytest.fixture(autouse=True)
def closing_at_once(monkeypatch):
    monkeypatch.setattr("tfdist.live.agent.exchange._CONNECT_SECONDS", 0)


def test_the_fallback_may_take_the_mask():
    with tfdist.Agent(free_address(), **SPACES, fallback=lambda observation, mask: 5 + mask.index(True)) as agent:
        decision = agent.act(GOOD, mask=[False, False, True])
        assert (decision.action, decision.policy_version) == (7, None)
        assert [agent.reward(decision.id, 1), agent.reward(decision.id, 2)] == [True, False]
        expected = {"connected": False, "fallback_decisions": 1, "backlog": 1, "ignored_rewards": 1, "open": 0}
        assert expected.items() <= agent.stats().items()
    assert agent.stats()["dropped"] == 1


def test_with_no_fallback_a_legal_action_is_drawn():
    with tfdist.Agent(free_address(), **SPACES) as agent:
        assert {agent.act(GOOD, mask=[1, 0, 1]).action for _ in range(60)} == {5, 7}


def test_bad_input_fails_that_call_alone():
    with tfdist.Agent(free_address(), **SPACES) as agent:
        first = agent.act(GOOD, stream="s")
        calls = [
            (r"shape \(2,\), but has shape \(3,\)", lambda: agent.act(np.zeros(3), stream="s")),
            ("not finite", lambda: agent.act(np.float32([0, np.nan]), stream="s")),
            ("not finite", lambda: agent.act(np.float64([0, 1e300]), stream="s")),
            ("should be numbers", lambda: agent.act(["a", "b"])),
            ("allows no action", lambda: agent.act(GOOD, mask=[0, 0, 0])),
            ("stream", lambda: agent.act(GOOD, stream=[])),
            ("not the id", lambda: agent.reward(first.id + 1, 0)),
            ("not the id", lambda: agent.reward(first.action, 0)),
            ("not the id", lambda: agent.reward(2**53, 0)),
            ("not the id", lambda: agent.reward("7", 0)),
            ("finite number", lambda: agent.reward(first.id, float("nan"))),
            ("final observation", lambda: agent.end_episode("s", truncated=True)),
        ]
        for said, call in calls:
            with pytest.raises(tfdist.ConfigError, match=said):
                call()
        assert agent.reward(first.id, 1)
        agent.end_episode("s")
        assert {"decisions": 1, "backlog": 1}.items() <= agent.stats().items()


@pytest.fixture(scope="module")
def trained():
    return Training(
        toys.Recall,
        algorithm={"batch_steps": 4, "unroll_steps": 4, "normalize_observations": False},
        model={"activation": "relu"},
        inference=SMALL_ENGINE,
    )


def test_a_cached_policy_serves_until_an_observation_overflows_it(trained, tmp_path):
    snapshot = trained.snapshot()
    # Only the last layer overflows: on some CPUs, TensorFlow's ReLU turns a NaN in a hidden one into 0.
    pairs = zip(snapshot.names, snapshot.weights, strict=True)
    large = Snapshot.pack("", 41, snapshot.names, [each * (1e12 if "head" in name else 1) for name, each in pairs])
    write_policy(tmp_path / "policy.zip", trained.program, large)
    spaces = {"observation_space": toys.Recall.observation_space, "action_space": toys.Recall.action_space}
    with tfdist.Agent(
        free_address(), **spaces, cache=tmp_path / "policy.zip", explore=False, fallback=lambda _: 1
    ) as agent:
        decision = agent.act([1, 0], mask=[1, 1, 0])
        expected = tfdist.load_policy(tmp_path / "policy.zip").act([1, 0], mask=[1, 1, 0])
        assert (decision.action, decision.policy_version) == (expected, 41)
        assert dataclasses.astuple(agent.act(np.float32([1e35, 0])))[1:] == (1, None, None)
    with pytest.raises(tfdist.ConfigError, match="holds a policy for"):
        tfdist.Agent(free_address(), **SPACES, cache=tmp_path / "policy.zip")


def test_a_policy_with_weights_that_are_not_finite_is_never_served(trained):
    serving, good = SwappablePolicy(trained.program.spaces, np.random.default_rng(0)), trained.snapshot()
    serving.swap(trained.program, good, "")
    with pytest.raises(tfdist.TfdistError, match="is not served"):
        serving.swap(trained.program, Snapshot.pack("", 1, good.names, [w * np.nan for w in good.weights]), "")
    assert serving.current.snapshot is good


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"algorithm": "sac"}, "These suit it: ppo, impala, dqn"),
        ({"algorithm": "a2c"}, "needs workers"),
        ({"reward_timout": 3}, "did you mean 'reward_timeout'"),
        ({"max_policy_lag": 0}, "live agents"),
        ({"workers": 0}, "workers=0 opens no port"),
        ({}, "directory: Agent.local needs one"),
    ],
)
def test_a_local_trainer_that_cannot_work_is_refused_at_once(settings, said):
    with pytest.raises(tfdist.ConfigError, match=said):
        tfdist.Agent.local(**SPACES, **settings)


def test_a_damaged_cache_does_not_stop_the_service(tmp_path):
    (tmp_path / "cache").write_text("torn")
    with tfdist.Agent(free_address(), **SPACES, cache=tmp_path / "cache", fallback=lambda _: 6) as agent:
        assert (agent.act(GOOD).action, "not a whole tfdist checkpoint" in agent.stats()["error"]) == (6, True)


def test_a_policy_that_takes_masks_can_be_scored_in_an_env_that_has_none(trained, tmp_path, capsys):
    write_policy(tmp_path / "policy.zip", trained.program, trained.snapshot())
    assert main(["evaluate", str(tmp_path / "policy.zip"), "--env", "toys:Unmasked"]) == 0
    assert "mean_return 4," in capsys.readouterr().out


def test_an_action_has_one_type_whether_the_fallback_or_the_policy_chose_it(trained, tmp_path):
    write_policy(tmp_path / "policy.zip", trained.program, trained.snapshot())
    spaces = {"observation_space": toys.Recall.observation_space, "action_space": toys.Recall.action_space}
    for options in ({"cache": tmp_path / "policy.zip"}, {"fallback": lambda _: np.uint8(1)}, {}):
        with tfdist.Agent(free_address(), **spaces, **options) as agent:
            assert type(agent.act(GOOD).action) is int


def test_an_agent_that_never_reaches_its_trainer_says_so(monkeypatch, caplog):
    monkeypatch.setattr("tfdist.live.agent.exchange._FIRST_CONTACT_SECONDS", 0.1)
    with tfdist.Agent(address := free_address(), **SPACES) as agent:
        assert f"{address} did not answer" in wait_until(lambda: agent.stats()["error"], "a complaint", 20)
    assert caplog.text.count("check its address") == 1


def test_live_dqn_explores_gently_unless_told():
    def first_epsilon(**settings):
        return with_training_defaults(tfdist.Config(**SPACES, algorithm={"name": "dqn", **settings})).algorithm.epsilon

    assert (first_epsilon().start, first_epsilon(epsilon=0.5).start) == (0.05, 0.5)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "dqn"),
        ({"deployment": "gated", "action_space": Box(-1, 1, (2,))}, "sac"),
        ({"deployment": "shadow"}, "dqn"),
        ({"deployment": "gated", "action_space": MultiDiscrete([2, 2])}, "dqn"),
        ({"deployment": "gated", "action_space": Box(0, np.inf, (2,))}, "ppo"),
        ({"deployment": "gated", "model": "toys:any_model"}, "ppo"),
        ({"deployment": "gated", "algorithm": {"epochs": 2}}, "ppo"),
        ({"deployment": "direct"}, "ppo"),
    ],
)
def test_a_trainer_that_may_be_gated_takes_a_replay_algorithm_where_one_fits(settings, expected):
    assert with_training_defaults(tfdist.Config(**SPACES | settings)).algorithm.name == expected


def test_a_shadow_trainer_that_no_replay_algorithm_fits_is_refused():
    with pytest.raises(tfdist.ConfigError, match="ppo learns only from its own actions"):
        with_training_defaults(tfdist.Config(**SPACES | {"action_space": Box(0, np.inf, (2,))}, deployment="shadow"))


@pytest.mark.parametrize(
    "options", [{"action_space": Discrete(10**7), "buffer_size": 10**6}, {"action_space": Discrete(2 * 10**9)}]
)
def test_a_buffer_of_wide_masks_that_cannot_fit_is_refused_first(options):
    with pytest.raises(tfdist.ConfigError, match="GiB"):
        tfdist.Agent(free_address(), **SPACES | options)


def test_a_policy_that_was_cached_with_no_gate_does_not_replace_a_fallback_that_is_added_later(trained, tmp_path):
    write_policy(tmp_path / "policy.zip", trained.program, trained.snapshot(), replaces_fallback=False)
    spaces = {"observation_space": toys.Recall.observation_space, "action_space": toys.Recall.action_space}
    for fallback in (None, lambda _: 1):
        with tfdist.Agent(free_address(), **spaces, cache=tmp_path / "policy.zip", fallback=fallback) as agent:
            assert (agent.act(GOOD).policy_version is None) == bool(fallback)


def test_closing_an_agent_warns_of_the_rewarded_decisions_that_no_trainer_took(caplog):
    with tfdist.Agent(free_address(), **SPACES) as agent:
        for stream in (None, "a", "a"):
            agent.reward(agent.act(GOOD, stream=stream).id, 1)
        agent.act(GOOD)
    assert "dropped 3 rewarded decisions" in caplog.text
