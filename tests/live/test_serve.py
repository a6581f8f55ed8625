"""`tfdist serve`, as a real process."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from processes import ROOT, Command, free_address, program, status_of, tfdist_command
from traffic import answers, request

import tfdist
from tfdist.cli import main
from tfdist.live.agent.keeper import ADDRESS, KEEPER, MeetingPlace

KEY = "a key"
BACKEND = {"type": "Dict", "spaces": {"load": {"type": "Box", "low": 0, "high": 1, "shape": []}}}
HOUR = {"type": "Tuple", "spaces": [{"type": "Discrete", "n": 24}, {"type": "MultiBinary", "n": 2}]}
CONFIG = {
    "observation_space": {"type": "Dict", "spaces": {"backends": {"type": "Sequence", "space": BACKEND}, "hour": HOUR}},
    "action_space": {"type": "Discrete", "n": 3},
    "choose": "backends",
}
OBSERVATION = {"backends": [{"load": 0.5}, {"load": 0.25}], "hour": [3, [0, 1]]}
RULES = """
def least_loaded(observation):
    assert observation["hour"][1].shape == (2,)
    assert range(24)[observation["hour"][0]] >= 0
    loads = [backend["load"] for backend in observation["backends"]]
    return loads.index(min(loads))
"""


def serving(folder, *words):
    address = free_address().replace("localhost", "127.0.0.1")
    command = tfdist_command("serve", *words, "--address", address, folder=folder, env={"TFDIST_SERVE_KEY": KEY})
    command.address = address
    return command


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its trainer is this process, and sends it no policy."""
    folder = tmp_path_factory.mktemp("served")
    (folder / "rules.py").write_text(RULES)
    config = CONFIG | {"cluster": {"chief": free_address().replace("localhost", "127.0.0.1")}}
    (folder / "live.json").write_text(json.dumps(config))
    with (
        serving(folder, "live.json", "--fallback", "rules:least_loaded", "reward_timeout=600") as command,
        tfdist.Chief(config, deployment="shadow", inference="tensorflow", directory=folder / "run") as chief,
    ):
        command.until(lambda: answers(command.address), "it listened")
        call = lambda path, body=None: request(command.address, path, body, KEY)  # noqa: E731
        yield SimpleNamespace(address=command.address, call=call, chief=chief, folder=folder)


def test_an_episode_reaches_the_trainer(server):
    status, decision = server.call("/act", {"observation": OBSERVATION, "stream": "s", "mask": [True, True]})
    assert (status, decision["action"], decision["policy_version"]) == (200, 1, None)
    rewards = [server.call("/reward", {"id": float(decision["id"]), "reward": 7}) for _ in range(2)]
    assert rewards == [(200, {"accepted": True}), (200, {"accepted": False})]
    assert server.call("/end_episode", {"stream": "s"}) == (200, {})
    batch = next(iter(server.chief.batches(batch_steps=1, unroll_steps=1)))
    assert (batch.actions.item(), batch.rewards.item(), batch.terminated.item()) == (1, 7, True)


def test_the_fallback_gets_each_value_in_its_spaces_shape_and_type(server):
    observation = {"backends": [{"load": [0.5]}, {"load": 0}], "hour": [3.0, [0, 1]]}
    status, decision = server.call("/act", {"observation": observation})
    assert (status, decision["action"]) == (200, 1)


@pytest.mark.parametrize("path", ["/act", "/stats", "/openapi.json"])
def test_only_the_health_check_answers_without_the_key(server, path):
    assert request(server.address, path, {} if path == "/act" else None, "another")[0] == 401
    assert request(server.address, "/healthz") == (200, {})


@pytest.mark.parametrize(
    ("path", "body", "status", "said"),
    [
        ("/act", b"{", 400, "not JSON"),
        ("/act", b"[" * 50_000, 400, "not JSON"),
        ("/act", b" " * 100_000, 413, "at most"),
        ("/act", {}, 422, "observation is missing"),
        ("/act", {"observation": OBSERVATION, "steam": 1}, 422, "'steam' is not a key"),
        ("/act", {"observation": OBSERVATION | {"backends": [{"load": "1"}]}}, 422, "backends[0].load: expected num"),
        ("/act", {"observation": OBSERVATION | {"backends": [{"load": 1}] * 4}}, 422, "at most 3 fit"),
        ("/act", {"observation": OBSERVATION, "stream": [1]}, 422, "stream: expected"),
        ("/act", {"observation": OBSERVATION, "mask": [0, 0]}, 422, "allow"),
        ("/reward", {"id": "1", "reward": 1}, 422, "not the id"),
        ("/reward", {"id": 2**40, "reward": float("nan")}, 422, "finite"),
        ("/end_episode", {"stream": "s", "truncated": True}, 422, "final observation"),
        ("/act", None, 405, "Not Allowed"),
        ("/nowhere", None, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_gets_its_cause_as_json(server, path, body, status, said):
    found, reply = server.call(path, body)
    assert (found, said in reply["error"]) == (status, True), reply


def test_schemathesis_finds_no_server_error_or_undescribed_reply(server):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    words = [Path(sys.executable).with_name("schemathesis"), "run", f"http://{server.address}/openapi.json"]
    words += ["-H", f"Authorization: Bearer {KEY}", "--checks", checks, "--seed", 1, "--max-examples", 40]
    with Command(words, server.folder, {"NO_PROXY": "127.0.0.1"}) as fuzzing:
        assert "Tested: 5" in fuzzing.succeeds()


@pytest.fixture(scope="module")
def two_processes(server):
    """A server that was given the directory of the running trainer, in which a local trainer has once run too."""
    run = server.folder / "run"
    place = MeetingPlace(run)
    place.make()
    place.write(ADDRESS, "127.0.0.1:1")
    with serving(server.folder, run, "--processes", 2) as command:
        command.until(lambda: answers(command.address), "it listened")
        yield command


def agents_of(command, server):
    family = {process.pid for process in command.family()}
    return {task["pid"] for task in status_of(server.folder / "run")["tasks"] if task["job"] == "agent"} & family


def test_a_run_directory_leads_to_the_trainer_that_it_has_stored(two_processes, server):
    two_processes.until(lambda: request(two_processes.address, "/stats", key=KEY)[1]["connected"], "it connected")
    assert not MeetingPlace(server.folder / "run").is_locked(KEEPER)
    assert f"trainer at {server.chief.address}" in two_processes.output


def test_the_parent_of_several_processes_is_not_an_agent(two_processes, server):
    two_processes.until(lambda: len(agents_of(two_processes, server) - {two_processes.pid}) == 2, "both had joined")
    assert two_processes.pid not in agents_of(two_processes, server)


def test_a_finished_run_only_acts(tmp_path):
    run = shutil.copytree(ROOT / "tests/released/format-1/dqn", tmp_path / "run")
    policy = tfdist.load_policy(run)
    observation = policy.observation_space.sample()
    with serving(tmp_path, run) as command:
        command.until(lambda: answers(command.address), "it listened")
        _, decision = request(command.address, "/act", {"observation": observation.tolist()}, KEY)
        assert (decision["action"], decision["policy_version"]) == (policy.act(observation), policy.version)
        assert request(command.address, "/reward", {"id": 1, "reward": 1}, KEY)[0] == 409


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["env=CartPole-v1"], "in place of an env"),
        ([ROOT / "configs/serve-cartpole.yaml", "--fallback", "nowhere:rule"], "--fallback: cannot import"),
        ([ROOT / "configs/serve-cartpole.yaml", "wait=maybe"], "wait: expected true or false"),
        ([ROOT / "configs/serve-cartpole.yaml", "record=/dev/null/here", "--processes", 2], "record: cannot write"),
        ([ROOT / "tests/released/format-1/dqn", "record=here"], "only acts"),
    ],
)
def test_what_cannot_be_served_is_refused_at_the_start(words, said, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["serve", *map(str, words), "--address", free_address()]) == 2
    assert said in capsys.readouterr().err


def test_the_clusters_token_is_refused_as_the_key(tmp_path, monkeypatch, capsys):
    for name in ("TFDIST_TOKEN", "TFDIST_SERVE_KEY"):
        monkeypatch.setenv(name, "0123456789abcdef")
    assert main(["serve", str(ROOT / "configs/serve-cartpole.yaml"), "--address", free_address()]) == 2
    assert "is the cluster's token" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_simulator_in_perl_solves_cartpole_with_nothing_dropped(tmp_path):
    with serving(tmp_path, ROOT / "configs/serve-cartpole.yaml", "wait=true") as command:
        command.until(lambda: answers(command.address), "it listened")
        words = [program("perl"), ROOT / "docs/examples/cartpole.pl", f"http://{command.address}"]
        with Command(words, tmp_path, {"TFDIST_SERVE_KEY": KEY}) as simulator:
            print(simulator.succeeds(1000))
        stats = request(command.address, "/stats", key=KEY)[1]
    assert (stats["dropped"], stats["dropped_by_trainer"], stats["expired"]) == (0, 0, 0)
    assert status_of(tmp_path / "runs/serve-cartpole")["dropped_steps"] == 0


CURL = """
n=0
until curl -s -H "Authorization: Bearer $KEY" "$URL/stats" | grep -q '"promoted_version":[0-9]'; do
  for _ in $(seq 50); do
    cue=$((RANDOM % 2))
    reply=$(curl -sf -H "Authorization: Bearer $KEY" -d "{\\"observation\\": [$cue, 0, 0, 0]}" "$URL/act") || exit 1
    [[ $reply =~ \\"id\\":([0-9]+),\\"action\\":([01]) ]] || exit 1
    body="{\\"id\\": ${BASH_REMATCH[1]}, \\"reward\\": $((BASH_REMATCH[2] == cue))}"
    curl -sf -H "Authorization: Bearer $KEY" -d "$body" "$URL/reward" >/dev/null || exit 1
  done
  n=$((n + 50))
done
echo "promoted after $n decisions"
"""


@pytest.mark.slow
def test_a_shell_script_gets_a_policy_promoted(tmp_path):
    (tmp_path / "rules.py").write_text("def always(observation):\n    return 0\n")
    with serving(tmp_path, ROOT / "configs/serve-cartpole.yaml", "--fallback", "rules:always") as command:
        command.until(lambda: answers(command.address), "it listened")
        variables = {"KEY": KEY, "URL": f"http://{command.address}", "no_proxy": "127.0.0.1"}
        with Command(["bash", "-c", CURL], tmp_path, variables) as client:
            print(client.succeeds(380))
