"""An absurd size is refused within seconds, under a cap on memory."""

import resource
import time

import pytest
from gymnasium.spaces import Box, Discrete, MultiBinary
from in_process import pool_of
from processes import tfdist_command
from toys import Match

import tfdist
from tfdist.cli import main
from tfdist.cluster import sizes
from tfdist.cluster.spec import place
from tfdist.config.limits import LIMITS
from tfdist.core.chunk import Chunk, Sums
from tfdist.core.env_spaces import EnvSpaces
from tfdist.core.spaces import Spaces
from tfdist.policy.mapping import PolicyMapping
from tfdist.reporting.statistics import RunStatistics
from tfdist.sampling.evaluation import Played


@pytest.mark.parametrize(
    ("command", "word"),
    [
        ("train", "workers=100000"),
        ("train", "algorithm.batch_steps=1e12"),
        ("check", "envs_per_worker=1e6"),
        ("check", "model.hidden=[1e9]"),
    ],
)
def test_a_command_refuses_it_at_once(command, word, tmp_path):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))

    start = time.monotonic()
    with tfdist_command(command, "env=CartPole-v1", word, folder=tmp_path, preexec_fn=cap) as refused:
        assert refused.wait() == 2
    assert f"{word.partition('=')[0]}: " in refused.output
    assert ("over the limit of" in refused.output, time.monotonic() - start < 20) == (True, True)


@pytest.mark.parametrize("key", LIMITS)
def test_each_limit_is_the_largest_value_that_is_taken(key):
    def config(value):
        section, _, name = key.rpartition(".")
        more = {"name": "dqn", "replay_steps": 2**30} if name in ("samples_per_insert", "unroll_steps") else {}
        return tfdist.Config(env="X", **({section: {**more, name: value}} if section else {name: value}))

    config(LIMITS[key])
    with pytest.raises(tfdist.ConfigError, match=f"{key}: .* over the limit"):
        config(LIMITS[key] + 1)


@pytest.mark.parametrize("own", [{"model": {"hidden": [10**9]}}, {"algorithm": {"epochs": 10**9}}])
def test_a_policys_own_settings_have_the_same_limits(own):
    with pytest.raises(tfdist.ConfigError, match=r"policies\.red\.\w+\.(hidden|epochs): .* over the limit"):
        tfdist.Config(env="X", policies={"red": own})


@pytest.mark.parametrize("hidden", [[50_000, 50_000], [1] * 1000])
def test_layers_that_are_too_much_together_are_refused(hidden):
    with pytest.raises(tfdist.ConfigError, match=r"model\.hidden: .* over the limit"):
        tfdist.Config(env="X", model={"hidden": hidden})


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"algorithm": {"batch_steps": 10**7}}, r"algorithm\.batch_steps: .* would fit"),
        ({"algorithm": {"name": "dqn", "minibatch_steps": 10**7}}, r"algorithm\.minibatch_steps: .* would fit"),
        ({"algorithm": {"batch_steps": 10**5, "unroll_steps": 10**5}}, "a report of 1 unrolls"),
        ({"algorithm": {"batch_steps": 60_000, "epochs": 10**4}}, r"algorithm\.epochs"),
        ({"workers": 2000}, "workers: 2,001 processes take at least"),
        ({"workers": 3, "envs_per_worker": 1000, "env_threads": True}, "counting each env thread"),
    ],
)
def test_what_does_not_fit_this_machine_or_a_message_is_refused(settings, said, monkeypatch):
    monkeypatch.setattr("tfdist.cluster.processes.resources.free_memory", lambda: 2**33)
    monkeypatch.setattr(sizes, "free_memory", lambda: 2**33)
    config, pictures = tfdist.Config(env="X", **settings), Spaces(Box(0, 255, (4, 84, 84), "uint8"), Discrete(2))

    def start():
        sizes.refuse_too_many_processes(config, place(config))
        sizes.refuse_oversized_training(config, place(config), PolicyMapping.default(EnvSpaces.of_one(pictures)))

    with pytest.raises(tfdist.ConfigError, match=said):
        start()


def test_a_worker_task_of_too_many_processes_is_refused(capsys):
    assert main(["worker", "localhost:1", "--processes", "100000"]) == 2
    assert "--processes: 100,000 is over the limit" in capsys.readouterr().err


def test_a_central_critics_states_count_in_the_size_of_a_batch(monkeypatch):
    monkeypatch.setattr(sizes, "memory_for_one_process", lambda: 4 * 2**30)
    spaces = Spaces(Box(0, 1, (500,)), Discrete(2))
    env = EnvSpaces.of_agents({f"agent_{n}": spaces for n in range(50)}, most_active=50)

    def start(**settings):
        config = tfdist.Config(env="X", workers=1, algorithm={"batch_steps": 4096, **settings})
        sizes.refuse_oversized_training(config, place(config), PolicyMapping.of(config, env))

    start()
    with pytest.raises(tfdist.ConfigError, match=r"lower unroll_steps|would fit"):
        start(central_critic=True)


@pytest.mark.parametrize(
    "space",
    [
        {"type": "MultiBinary", "n": 10**10},
        {"type": "Dict", "spaces": {"a": {"type": "MultiBinary", "n": [10**5, 10**5]}}},
        {"type": "Tuple", "spaces": [{"type": "MultiBinary", "n": 10**8}] * 100},
        MultiBinary(10**10),
    ],
)
def test_a_space_of_any_kind_that_is_too_large_is_refused(space):
    with pytest.raises(tfdist.ConfigError, match="observation_space: the space is too large"):
        tfdist.Config(observation_space=space, action_space=Discrete(2))


def test_an_env_whose_space_is_too_large_is_refused():
    class Wide(Match):
        action_space = MultiBinary(10**10)

    with pytest.raises(tfdist.ConfigError, match=r"action space of env 0 .* is too large"):
        pool_of(Wide)


def test_ever_new_info_keys_make_no_more_metrics_than_the_limit():
    names = set()
    statistics = RunStatistics()
    for number in range(200):
        episode = tfdist.Episode(0.0, 1, 0, {f"key_{number}": 1.0})
        statistics.count([Chunk(steps=1, columns=1, episodes=[episode], sums=Sums({f"info/key_{number}": (1.0, 1)}))])
        names |= statistics.row(now_or_never=True).keys()
        if number == 100:
            saved, statistics = statistics.state(), RunStatistics()
            statistics.resume(saved, 0)
    assert [sum(name.startswith(kind) for name in names) for kind in ("info/", "final/")] == [64, 64]


def test_an_evaluation_has_no_more_info_keys_than_the_limit():
    episodes = [tfdist.Episode(0.0, 1, 0, {f"a_{number}": 1.0, "is_success": 1.0}) for number in range(200)]
    found = Played(episodes).scores()
    assert (len(found["info"]), found["success_rate"]) == (64, 1)
