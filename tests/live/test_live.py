import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
from gymnasium.spaces import Box
from processes import free_address, is_alive, rows, status_of, tfdist_command, wait_until
from traffic import SPACES, Traffic

import tfdist
from tfdist.cli import main
from tfdist.core.formats import NETWORK_REVISION
from tfdist.store.checkpoints import Checkpoint

CONFIG = """
observation_space: {type: Box, low: -1, high: 1, shape: [1]}
action_space: {type: Discrete, n: 3}
algorithm: {name: ppo, batch_steps: 128, unroll_steps: 16, epochs: 2, discount: 0.3, learning_rate: 0.01}
model: {hidden: [8]}
deployment: direct
xla: false
checkpoints: {every_steps: 512, keep: 5}
directory: run
"""
SMALL = {"model": {"hidden": [16]}, "xla": False}
REPLAY = {"batch_steps": 128, "learning_starts": 200, "samples_per_insert": 8, "discount": 0.3, "learning_rate": 0.01}


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    """An agent under load from 8 threads, which starts before its trainer does."""
    folder, address = tmp_path_factory.mktemp("live"), free_address()
    (folder / "live.yaml").write_text(CONFIG)
    live = SimpleNamespace(directory=folder / "run", address=address, chiefs=[])
    live.start = lambda: live.chiefs.append(
        tfdist_command("train", "live.yaml", f"cluster.chief={address}", folder=folder)
    )
    live.until = lambda *arguments: live.chiefs[-1].until(*arguments)
    with tfdist.Agent(address, **SPACES, fallback=lambda _: 0) as live.agent, Traffic(live.agent) as live.traffic:
        live.start()
        yield live
    for chief in live.chiefs:
        chief.kill()


def status_now(live, capsys):
    """From the chief itself, since status.json may be a second behind."""
    capsys.readouterr()
    assert main(["status", live.address, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture(scope="module")
def learned(live):
    live.until(lambda: live.traffic.score > 0.9 and live.agent.stats()["policy_version"] > 12, "it learned")


def test_ppo_learns_only_from_the_decisions_that_it_sampled(live, learned, capsys):
    live.until(lambda: live.agent.stats()["versions_behind"] == 0, "it served the newest version")
    stats, status = live.agent.stats(), status_now(live, capsys)
    assert stats["connected"]
    assert status["dropped_steps"] >= stats["fallback_decisions"] > 100, "they never enter a policy gradient"
    live.until(lambda: live.agent.stats()["dropped_by_trainer"] >= stats["fallback_decisions"], "the agent was told")
    assert status["episodes"] > 100, "each decision that stands alone is one"
    assert "agent" in [task["job"] for task in status["tasks"]]


def served_versions(live):
    return {version for _, version in list(live.traffic.recent)}


@pytest.fixture(scope="module")
def rolled_back(live, learned):
    """The agent has been pinned, and then rolled back to an earlier version."""
    assert main(["pin", live.address]) == 0
    live.until(lambda: len(served_versions(live)) == 1 and live.agent.stats()["pinned"], "the pin held")
    (pinned,) = served_versions(live)
    assert main(["pin", str(live.directory), "--rollback"]) == 0
    live.until(lambda: max(served_versions(live)) < pinned, "it rolled back")


@pytest.fixture
def unpinned(live, learned):
    if live.agent.stats()["pinned"]:
        assert main(["pin", live.address, "--release"]) == 0
        live.until(lambda: not live.agent.stats()["pinned"], "the pin was released")


def test_a_pin_pauses_on_policy_learning(live, rolled_back, capsys):
    assert Checkpoint.read(live.directory / "checkpoints/pinned.zip").about["env_timeout_seconds"] == 300
    steps = status_now(live, capsys)["steps"]
    decisions = live.agent.stats()["sent"]
    live.until(lambda: live.agent.stats()["sent"] > decisions + 4 * 128, "several batches were sent")
    assert status_now(live, capsys)["steps"] == steps
    live.until(lambda: status_now(live, capsys)["bottleneck"] == "agents", "it said that it waits for the agents")
    assert main(["pin", live.address, "--version", "999999"]) == 1
    assert "is not kept; these are" in capsys.readouterr().err


def test_a_restart_of_a_killed_chief_costs_the_service_nothing(live, rolled_back):
    (pinned,) = served_versions(live)
    live.chiefs[0].process.send_signal(signal.SIGKILL)
    live.chiefs[0].leaves_nothing()
    wait_until(lambda: live.agent.stats()["backlog"] > 300, "a backlog")
    assert served_versions(live) == {pinned}
    live.start()
    live.until(lambda: live.agent.stats()["connected"] and live.agent.stats()["backlog"] < 200, "the backlog was sent")
    assert (live.agent.stats()["pinned"], served_versions(live)) == (True, {pinned})
    assert main(["pin", live.address, "--release"]) == 0
    steps = status_of(live.directory)["steps"]
    live.until(lambda: status_of(live.directory)["steps"] > steps + 1000 and live.traffic.score > 0.9, "it learned on")
    live.until(lambda: min(served_versions(live)) > pinned, "every recent decision came from a newer version")
    assert live.traffic.failures == []
    assert (live.agent.stats()["dropped"], live.agent.stats()["expired"]) == (0, 0)


def test_an_agent_with_other_spaces_is_told_so_while_it_serves(live, learned):
    with tfdist.Agent(live.address, observation_space=Box(-1, 1, (2,)), action_space=SPACES["action_space"]) as agent:
        assert "but the policy is for" in wait_until(lambda: agent.stats()["error"], "the refusal")
        assert agent.act([0, 0]).policy_version is None


def test_an_agent_of_another_protocol_is_told_so_while_it_serves(live, learned, monkeypatch):
    monkeypatch.setattr("tfdist.cluster.wire.connection.PROTOCOL", 99)
    with tfdist.Agent(live.address, **SPACES, fallback=lambda _: 1) as agent:
        assert "speaks version 99 of tfdist's protocol" in wait_until(lambda: agent.stats()["error"], "the refusal")
        assert agent.act([0]).action == 1


def test_a_pin_on_a_stopped_run_leaves_alone_the_trainer_that_has_its_address(live, unpinned, tmp_path, capsys):
    (tmp_path / "status.json").write_text(json.dumps({**status_of(live.directory), "run_id": "an old run"}))
    assert main(["pin", str(tmp_path), "--rollback"]) == 1
    assert "another run's trainer" in capsys.readouterr().err
    assert status_now(live, capsys)["pinned_version"] is None


def test_an_agent_that_does_not_explore_is_told_that_ppo_learns_nothing_from_it(live, unpinned, tmp_path, caplog):
    options = {"explore": False, "reward_timeout": 0.5, "cache": tmp_path / "served.zip"}
    with tfdist.Agent(live.address, **SPACES, **options) as agent:
        wait_until(lambda: agent.stats()["policy_version"] is not None, "a policy")
        agent.reward(agent.act([0], stream="never ended").id, 1)
        wait_until(lambda: agent.stats()["sent"] == 1, "the idle stream's decision to be sent", 20)
    assert ("explore=False" in caplog.text, "Call end_episode" in caplog.text) == (True, True)
    assert Checkpoint.read(tmp_path / "served.zip").of_policy().network_revision == NETWORK_REVISION


def test_sigterm_saves_a_chief_that_has_no_end(live, unpinned):
    live.chiefs[-1].process.terminate()
    assert live.chiefs[-1].wait(30) == 143
    assert tfdist.load_policy(live.directory).version == rows(live.directory / "metrics.jsonl")[-1]["policy_version"]


def test_closing_an_agent_sends_its_backlog_to_a_trainer_that_pushes_back(tmp_path):
    class Slow(tfdist.Callback):
        def on_update(self, update):
            time.sleep(0.1)
            if update.steps == 3584:  # the trainer stays for the rest, which fits its queue
                wait_until(lambda: agents[0].stats()["sent"] == 4096, "the rest")

    def serve():
        with tfdist.Agent(address, **SPACES) as agent:
            agents.append(agent)
            wait_until(lambda: status_of(tmp_path)["state"] == "running" and agent.stats()["connected"], "the trainer")
            for number in range(4096):
                agent.reward(agent.act([0]).id, 1)
                if number == 300:  # the trainer traces its update first, which may outlast the time for closing
                    wait_until(lambda: agent.stats()["policy_version"], "the first update")
        return agent.stats()

    address, agents, algorithm = free_address(), [], {"name": "dqn", "learning_starts": 10_000}
    settings = {**SPACES, **SMALL, "inference": "tensorflow", "cluster": {"chief": address}, "algorithm": algorithm}
    with ThreadPoolExecutor(1) as thread:
        served = thread.submit(serve)
        tfdist.train(settings, steps=3584, directory=tmp_path, callbacks=[Slow()])
    assert (served.result()["sent"], served.result()["dropped"]) == (4096, 0)
    assert tfdist.train(tmp_path, steps=4096, progress=False).steps == 4096, "the rest waited in its checkpoint"


@pytest.mark.slow
def test_an_agent_keeps_its_lease_while_its_trainer_is_slow_to_start(tmp_path, tf):
    import keras

    def slow_model():
        time.sleep(12)
        return keras.layers.Dense(3)

    settings = {"cluster": {"chief": free_address()}, "timeouts": {"lease": 8}, "directory": tmp_path}
    with (
        tfdist.Agent(settings["cluster"]["chief"], **SPACES) as agent,
        tfdist.Chief(**SPACES, model=slow_model, **settings),
    ):
        wait_until(lambda: agent.stats()["connected"], "the trainer")
    assert "silent" not in (tmp_path / "logs/chief.log").read_text()


def learns_locally(directory, threshold, spaces=SPACES, **settings):
    before = set(psutil.Process().children(recursive=True))
    with tfdist.Agent.local(**spaces, **settings, directory=directory) as agent:
        with Traffic(agent, continuous=spaces is not SPACES) as traffic:
            wait_until(lambda: agent.stats()["policy_version"] is not None and traffic.score > threshold, agent.stats)
        started = set(psutil.Process().children(recursive=True)) - before
    assert (traffic.failures, len(started) >= 4) == ([], True)
    assert not [process for process in started if is_alive(process.pid)]
    stats = agent.stats()
    assert stats["sent"] + stats["expired"] + stats["dropped"] == stats["decisions"]
    return stats


def test_a_local_agent_serves_its_last_policy_at_once_next_time(tmp_path, monkeypatch):
    settings = {**SMALL, "inference": "tensorflow", "algorithm": {"name": "dqn", **REPLAY, "epsilon": 0.05}}
    stats = learns_locally(tmp_path, 0.9, **settings)
    assert tfdist.load_policy(tmp_path).version >= stats["policy_version"]
    monkeypatch.setattr("tfdist.live.agent.exchange._CONNECT_SECONDS", 0)
    with tfdist.Agent.local(**SPACES, **settings, directory=tmp_path, explore=False) as agent:
        decisions = [agent.act([cue], mask=[1, 1, 0]) for cue in (-1, 1)]
    assert [(one.action, one.policy_version) for one in decisions] == [(n, stats["policy_version"]) for n in (0, 1)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sac", "crossq"])
def test_continuous_actions_are_learned_from_a_live_agent(name, tmp_path):
    spaces = {**SPACES, "action_space": Box(-1, 1, (1,))}
    learns_locally(tmp_path, 0.8, spaces, **SMALL, algorithm={"name": name, **REPLAY, "initial_temperature": 0.03})


@pytest.mark.slow
def test_a_live_run_can_start_from_what_impala_learned_with_a_keras_file(tmp_path, tf):
    import keras

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(3, kernel_initializer="zeros")])
    model.save(tmp_path / "model.keras")
    settings = {"model": tmp_path / "model.keras", "xla": False}
    algorithm = {"name": "impala", "batch_steps": 128, "discount": 0.3, "learning_rate": 0.05}
    learns_locally(tmp_path / "first", 0.9, **settings, algorithm=algorithm)
    frozen = {**algorithm, "learning_rate": 0}
    learns_locally(tmp_path / "second", 0.85, **settings, algorithm=frozen, warm_start=tmp_path / "first")
