"""Each pod's command, environment and mounts, from the rendered manifests, on a test host with the pod's DNS name."""

import contextlib
import json
import sys
import time
from pathlib import Path

import psutil
import pytest
from keys import make_certificate
from network import Network
from pods import manifests, objects, pods, start_pod
from processes import rows, status_of

SETTINGS = ["env=toys:Gated", "algorithm={batch_steps: 64, unroll_steps: 16, epochs: 1}", "steps=640"]
SETTINGS += ["model.hidden=[4]", "xla=false", "inference=tensorflow"]
TFDIST = [sys.executable, "-m", "tfdist"]
FETCH = "import sys, urllib.request as u; print(u.build_opener(u.ProxyHandler({})).open(sys.argv[1]).read().decode())"
HEALTH = """
import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
tls = grpc.ssl_channel_credentials(*(open(f"tls/{name}", "rb").read() for name in ("ca.crt", "tls.key", "tls.crt")))
channel = grpc.secure_channel("run-chief-0:2222", tls, [("grpc.enable_http_proxy", 0)])
print(health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=60).status)
"""
KUBELET = """
import grpc, sys
from grpc_health.v1 import health_pb2, health_pb2_grpc
for address in sys.argv[1:]:
    channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
    print(health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=60).status)
"""
PROBE = """
import socket, sys
for port in sys.argv[2:]:
    with socket.socket() as probe:
        probe.settimeout(5)
        if probe.connect_ex((sys.argv[1], int(port))) == 0:
            print(port)
"""


def open_ports(network, host, command):
    """The ports that the command's processes listen on, and those of them that another host can reach."""
    inodes = set()
    for process in command.family():
        with contextlib.suppress(psutil.Error, OSError):
            inodes |= {path.readlink().name for path in Path(f"/proc/{process.pid}/fd").iterdir() if path.exists()}
    table = [
        line.split()
        for name in ("tcp", "tcp6")
        for line in Path(f"/proc/{command.pid}/net/{name}").read_text().splitlines()[1:]
    ]
    ports = {int(row[1].rpartition(":")[2], 16) for row in table if row[3] == "0A" and f"socket:[{row[9]}]" in inodes}
    probe = network.start("outsider", [sys.executable, "-c", PROBE, network.addresses[host], *ports])
    return ports, set(map(int, probe.succeeds().split()))


@contextlib.contextmanager
def running(folder, *words, secrets=None):
    """Workers start first and DNS comes late. Training waits until the block has run."""
    items = objects(manifests(*SETTINGS, f"env_kwargs.gate={folder}/gate", "--image=i", "--name=run", *words))
    with Network(folder) as network:
        network.add(*(pod[0] for pod in pods(items)), "outsider")
        commands = {pod[0]: start_pod(network, pod, items, folder, secrets) for pod in list(pods(items))[::-1]}
        *others, chief = commands.values()
        others[0].says("Waiting for the chief at run-chief-0")
        network.publish_names()
        chief.until(lambda: status_of(folder / "runs/run")["state"] == "running", "it was running")
        chief.says("ps-0 on run-ps-0 joined")
        probed = [
            f"{network.addresses[host]}:{container['livenessProbe']['grpc']['port']}"
            for host, spec, _, _ in pods(items)
            for container in spec["containers"]
            if "livenessProbe" in container
        ]
        answers = network.start("outsider", [sys.executable, "-c", KUBELET, *probed]).succeeds().split()
        assert (len(probed) >= 2, set(answers)) == (True, {"1"})
        yield network, commands
        (folder / "gate").touch()
        chief.succeeds()
        finished = time.monotonic()
        for command in commands.values():
            command.succeeds(finished + 30 - time.monotonic())
            command.leaves_nothing()
    assert json.loads((folder / "runs/run/summary.json").read_text())["steps"] == 640
    assert rows(folder / "runs/run/evaluations.jsonl")[-1]["steps"] == 640


def test_plain_jobs_train_to_the_end_on_separate_hosts(tmp_path):
    with running(tmp_path, "workers=1", "worker_processes=2", "metrics_port=9090") as (network, commands):
        assert open_ports(network, "run-ps-0.run", commands["run-ps-0.run"]) == ({2222, 2223}, {2222, 2223})
        commands["run-chief-0.run"].says("worker-0.1 on run-worker-0 joined")
        metrics = network.start(
            "outsider", [sys.executable, "-c", FETCH, "http://run-chief-0.run:9090/metrics"]
        ).succeeds()
        assert "tfdist_steps_total 0.0" in metrics
        assert 'role="chief"} 1.0' in metrics
    assert "Cannot read from" not in commands["run-worker-0.run"].output


def test_a_tfjob_with_mutual_tls_serves_only_callers_with_both_credentials(tmp_path):
    secrets = {"tls": make_certificate(tmp_path / "tls", "run-chief-0"), "token": tmp_path / "token"}
    secrets["token"].mkdir()
    (secrets["token"] / "token").write_text("open sesame\n")
    stranger = make_certificate(tmp_path / "stranger", "run-chief-0")
    words = ["workers=1", "--kind=tfjob", "--token-secret=token", "--tls-secret=tls"]
    with running(tmp_path, *words, secrets=secrets) as (network, commands):

        def status(token, keys):
            own = f"tls_certificate: {keys}/tls.crt, tls_key: {keys}/tls.key"
            tls = f"security={{mutual_tls: true, tls_ca: tls/ca.crt, {own}}}"
            env = {"TFDIST_TOKEN": token}
            return network.start("outsider", [*TFDIST, "status", "run-chief-0:2222", *[tls] * bool(keys)], env=env)

        asked = [status("guess", "tls"), status("open sesame", stranger.name), status("open sesame", "")]
        for command, said in zip(asked, ["token is wrong", "did not answer", "set security.tls_ca"], strict=True):
            assert (command.wait(), said in command.output) == (1, True), command.output
        assert "chief" in status("open sesame", "tls").succeeds()
        assert network.start("outsider", [sys.executable, "-c", HEALTH]).succeeds().strip() == "1"
        listening, reachable = open_ports(network, "run-chief-0", commands["run-chief-0"])
        assert (len(listening), reachable) == (3, {2222, 2223})
    assert "Cannot read from" not in commands["run-worker-0"].output
    written = [
        path.read_bytes() for path in (*tmp_path.glob("output-*"), *tmp_path.glob("runs/**/*.*")) if path.is_file()
    ]
    assert not [data for data in written if b"sesame" in data or b"PRIVATE KEY" in data]


@pytest.mark.slow
def test_a_tfjob_goes_on_when_one_of_two_ps_tasks_is_lost(tmp_path):
    with running(tmp_path, "--kind=tfjob", "cluster={ps: ['a:1', 'b:1'], evaluator: 'e:1'}") as (_, commands):
        commands["run-chief-0"].says("evaluator-0 on run-evaluator-0 joined")
        commands["run-chief-0"].says("ps-1 on run-ps-1 joined")
        commands["run-chief-0"].says("ps-0 on run-ps-0 joined")
        time.sleep(3)
        commands.pop("run-ps-0").kill()
    assert "lost ps-0" in commands["run-chief-0"].output
    assert not (tmp_path / "runs/run/logs/evaluator.log").exists()
