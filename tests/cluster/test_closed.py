"""With nothing set, no socket serves a stranger and no traffic can be read. Each run has test hosts of its own."""

import json
import shutil
import stat
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from network import Network
from processes import status_of
from strangers import HEALTH, OBSERVATION

from tfdist.cluster.wire.credentials import keys_of

TFDIST = [sys.executable, "-m", "tfdist"]
STRANGERS = [sys.executable, "-m", "strangers"]
SMALL = ["model.hidden=[4]", "xla=false", "inference=tensorflow"]
QUICK = ["algorithm={batch_steps: 64, unroll_steps: 16, epochs: 1}", *SMALL, "steps=1e9"]
RUN = ["env=strangers:Marked", *QUICK, "evaluation=false", "directory=run"]
SPACES = ["observation_space={type: Box, low: 0, high: 1, shape: [2]}", "action_space={type: Discrete, n: 2}"]


def without_token(home):
    """The start of a command that has no token but the one in `home`."""
    home.mkdir(exist_ok=True)
    return ["env", "-u", "TFDIST_TOKEN", f"HOME={home}"]


def token_in(home):
    return (home / ".tfdist/token").read_text().strip()


def trains(command, directory):
    """Waits until the run has trained on several more batches."""
    steps = status_of(directory)["steps"]
    command.until(lambda: status_of(directory)["steps"] > steps + 256, "it trained")


def closed_sockets(network, host, folder, metrics=()):
    """Checks that only the token opens the host's sockets, and returns them."""
    env = {"TFDIST_TOKEN": token_in(folder / "home")}
    network.start(host, [*STRANGERS, "try_every_socket", "sockets.json"], env=env).succeeds()
    found = json.loads((folder / "sockets.json").read_text())
    for target, result in found.items():
        assert result["stranger"] in ([], [HEALTH]), target
        assert (result["http"], result["owner"]) == (target in metrics, target not in metrics), target
        if target.startswith("unix:"):
            assert stat.S_IMODE(Path(target.removeprefix("unix:")).parent.stat().st_mode) == 0o700
    return sorted("unix" if target.startswith("unix:") else target.rpartition(":")[0] for target in found)


@pytest.fixture(scope="class")
def default_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("default")
    temporary = folder / ("a long name " * 10)
    temporary.mkdir()
    with Network(folder) as network:
        network.add("laptop")
        words = [*without_token(folder / "home"), *TFDIST, "train", *RUN, "workers=1"]
        command = network.start("laptop", words, env={"TMPDIR": str(temporary)})
        trains(command, folder / "run")
        yield SimpleNamespace(network=network, folder=folder, command=command)
        command.process.terminate()
        command.wait()


def process_of(run, job):
    return psutil.Process(next(task["pid"] for task in status_of(run.folder / "run")["tasks"] if task["job"] == job))


def scratch_of(run):
    lines = Path(f"/proc/{process_of(run, 'chief').pid}/net/unix").read_text().splitlines()
    return next(Path(line.split()[-1]).parent for line in lines if line.endswith("/chief"))


class TestADefaultRun:
    def test_no_socket_serves_a_stranger(self, default_run):
        sockets = closed_sockets(default_run.network, "laptop", default_run.folder)
        assert sockets == ["127.0.0.1", "127.0.0.1", "unix", "unix"]

    def test_its_processes_do_without_tls_despite_a_long_tmpdir(self, default_run):
        tables = (Path(f"/proc/{default_run.command.pid}/net/{name}").read_text() for name in ("tcp", "tcp6"))
        established = [line for table in tables for line in table.splitlines() if line.split()[3] == "01"]
        assert established == []

    def test_the_users_own_command_needs_no_setting(self, default_run):
        address = status_of(default_run.folder / "run")["address"]
        words = [*without_token(default_run.folder / "home"), *TFDIST, "status", address]
        assert "worker-0" in default_run.network.start("laptop", words).succeeds()

    @pytest.mark.parametrize("job", ["worker", "ps"])
    def test_a_crash_after_the_temporary_folder_was_cleaned_is_survived(self, default_run, job):
        shutil.rmtree(scratch_of(default_run))
        process_of(default_run, job).kill()
        default_run.command.says(f"{job}-0 was killed by SIGKILL")
        log = default_run.folder / "run/logs/chief.log"
        default_run.command.until(lambda: log.read_text().count(f"{job}-0 joined") == 2, "its replacement joined")
        trains(default_run.command, default_run.folder / "run")


def start_capture(network, host, folder):
    network.start(host, [*STRANGERS, "capture", "packets"]).says("capturing")
    return (folder / "packets").read_bytes


@pytest.fixture(scope="class")
def cluster(tmp_path_factory):
    """Its hosts share a home."""
    folder = tmp_path_factory.mktemp("cluster")
    with Network(folder) as network:
        network.add("chief", "ps", "worker", "outsider")
        network.publish_names()
        packets = start_capture(network, "worker", folder)
        listed = "cluster={chief: 'chief:2222', ps: 'ps:2222', worker: 'worker:2222'}"
        words = [*without_token(folder / "home"), *TFDIST, "task", *RUN, listed, "metrics_port=9090", "--job"]
        tasks = {job: network.start(job, [*words, job]) for job in ("chief", "ps", "worker")}
        trains(tasks["chief"], folder / "run")
        yield SimpleNamespace(network=network, folder=folder, tasks=tasks, packets=packets)


class TestACluster:
    def test_no_socket_serves_a_stranger_but_for_the_metrics(self, cluster):
        network, folder = cluster.network, cluster.folder
        chief, ps = network.addresses["chief"], network.addresses["ps"]
        assert closed_sockets(network, "chief", folder, metrics=[f"{chief}:9090"]) == [chief, chief]
        assert closed_sockets(network, "ps", folder) == [ps, "unix"]
        assert closed_sockets(network, "worker", folder) == []

    def test_the_worker_reads_from_the_ps(self, cluster):
        to_ps = bytes(map(int, f"{cluster.network.addresses['worker']}.{cluster.network.addresses['ps']}".split(".")))
        assert cluster.packets().count(to_ps) > 4
        assert "Cannot read from" not in cluster.tasks["worker"].output

    def test_a_capture_holds_no_secret(self, cluster):
        token = token_in(cluster.folder / "home")
        secrets = [OBSERVATION.tobytes(), token.encode(), keys_of(token).caller_proof.encode(), b"strangers:Marked"]
        packets = cluster.packets()
        assert len(packets) > 256 * OBSERVATION.nbytes
        assert [secret for secret in secrets if secret in packets] == []

    def test_a_host_with_another_token_is_told_what_to_copy_where(self, cluster):
        home = cluster.folder / "another home"
        command = cluster.network.start("outsider", [*without_token(home), *TFDIST, "worker", "chief:2222"])
        assert command.wait(60) == 1
        assert f"Copy ~/.tfdist/token from the chief's host to '{home}/.tfdist/token' on outsider" in command.output
        assert len(command.output.splitlines()) == 1
        assert "andshake" not in cluster.tasks["chief"].output
        command.leaves_nothing()


def test_a_capture_of_an_open_cluster_does_hold_observations(tmp_path):
    with Network(tmp_path) as network:
        network.add("chief", "worker")
        network.publish_names()
        packets = start_capture(network, "worker", tmp_path)
        listed = ["cluster={chief: 'chief:2222', worker: []}", "security.open=true"]
        chief = network.start("chief", [*TFDIST, "train", *RUN, *listed])
        worker = network.start("worker", [*TFDIST, "worker", "chief:2222", "security.open=true"])
        trains(chief, tmp_path / "run")
        assert (OBSERVATION.tobytes() in packets(), b"strangers:Marked" in packets()) == (True, True)
        assert "Cannot read from" not in worker.output


def test_no_socket_of_a_live_trainer_serves_a_stranger(tmp_path):
    with Network(tmp_path) as network:
        network.add("trainer")
        address = network.addresses["trainer"]
        words = [*TFDIST, "train", *SPACES, f"cluster.chief={address}:2222", *SMALL, "directory=run"]
        command = network.start("trainer", [*without_token(tmp_path / "home"), *words])
        command.until(lambda: "ps" in [task["job"] for task in status_of(tmp_path / "run")["tasks"]], "the ps joined")
        assert closed_sockets(network, "trainer", tmp_path) == [address, "127.0.0.1", "unix", "unix"]


def test_no_socket_of_a_sweep_serves_a_stranger(tmp_path):
    with Network(tmp_path) as network:
        network.add("laptop")
        sweep = [
            "env=strangers:Marked",
            *QUICK,
            "workers=1",
            "directory=sweep",
            "sweep.space.algorithm.clip=[0.1, 0.2]",
        ]
        command = network.start("laptop", [*without_token(tmp_path / "home"), *TFDIST, "sweep", *sweep])
        trains(command, tmp_path / "sweep/trial-000")
        assert closed_sockets(network, "laptop", tmp_path) == ["127.0.0.1", "127.0.0.1", "unix", "unix"]
