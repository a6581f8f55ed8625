"""One chief with a 100 MB model and image unrolls, which workers and misbehaving clients join and leave."""

import contextlib
import json
import os
import queue
import re
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import grpc
import numpy as np
import psutil
import pytest
from keys import channel_with_token, own_keys
from processes import free_address, is_alive, status_of, tfdist_command, wait_until

import tfdist
from tfdist.cluster.task_start import WorkerSetup
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import MAX_MESSAGE_BYTES, PROOF_KEY, Refused
from tfdist.cluster.wire.client import Client
from tfdist.cluster.wire.connection import host_message
from tfdist.cluster.wire.credentials import Credentials
from tfdist.cluster.wire.framing import frame_report
from tfdist.cluster.wire.reports import write_report
from tfdist.config.sections import SecuritySettings
from tfdist.core.chunk import Chunk, Unrolls

SIMULATOR = """
import gymnasium, numpy as np, os, pathlib, signal

FREEZE = pathlib.Path(__file__).with_name("freeze")

class Camera(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (256, 256, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.full((256, 256, 3), 7, np.uint8), {}

    spoiled_steps = 0

    def step(self, action):
        if FREEZE.exists():  # it shows another picture for some steps, and then stops in the middle of an unroll
            self.spoiled_steps += 1
            if self.spoiled_steps == 8:
                FREEZE.unlink()
                os.kill(os.getpid(), signal.SIGSTOP)
            return np.full((256, 256, 3), 3, np.uint8), 0, False, False, {}
        return self.reset()[0], os.getpid(), False, False, {}
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory, tf):
    class Large(tf.Module):
        def __init__(self):
            self.table = tf.Variable(tf.fill([12_500_000, 2], 0.0))

        def __call__(self, images):
            return tf.gather(self.table, tf.cast(images[:, 0, 0, 0], tf.int32) + 12_499_992)

    folder = tmp_path_factory.mktemp("elastic")
    (folder / "camera.py").write_text(SIMULATOR)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        settings = {"workers": 1, "envs_per_worker": 2, "directory": folder / "run", "timeouts": {"lease": 9}}
        with tfdist.Chief(env="camera:Camera", model=Large(), **settings) as chief, ThreadPoolExecutor(1) as thread:
            run = SimpleNamespace(chief=chief, folder=folder, log=(folder / "run/logs/chief.log").read_text)
            run.ask = lambda: thread.submit(lambda: next(chief.batches(batch_steps=64, unroll_steps=16)))
            chief.model.table[-1].assign([0.0, 50.0])
            chief.publish()
            run.first_batch = run.ask().result()  # so the chief's own worker is ready before any other joins
            wait_until(lambda: status_of(folder / "run")["state"] == "running", "the status to catch up")
            yield run


@pytest.fixture
def new_log(run):
    """What the chief has logged since this test began."""
    start = len(run.log())
    return lambda: run.log()[start:]


def test_a_100_mb_model_samples_large_unrolls(run):
    batch = run.first_batch
    assert (batch.actions == 1).all()
    assert (batch.observations.nbytes > 12e6, (batch.observations == 7).all()) == (True, True)


def test_unrolls_over_the_limit_of_a_message_are_refused_at_once(run):
    with pytest.raises(tfdist.ConfigError, match="over the limit of 1,024 MiB; lower unroll_steps"):
        next(run.chief.batches(batch_steps=10_000, unroll_steps=5000))


def test_batches_keep_their_size_whichever_workers_can_join(run, new_log, tmp_path):
    def samplers():
        rewards = run.ask().result().rewards
        assert rewards.shape == (16, 4)
        return len(set(rewards.flat))

    with (
        tfdist_command("worker", run.chief.address, "--processes", 2, folder=run.folder) as able,
        tfdist_command("worker", run.chief.address, folder=tmp_path) as unable,
    ):
        assert unable.wait() == 2
        assert (
            f"on {host_message('', '').name}: env: cannot import camera:Camera: No module named 'camera'" in new_log()
        )
        able.says("has reached the chief")
        able.until(lambda: run.log().count("joined") >= 5 and samplers() == 3, "three workers sampled")
        able.process.terminate()
        assert able.wait(10) == 143
        able.leaves_nothing()
    assert (samplers(), new_log().count("left; 0 steps were lost")) == (1, 2)


def local_worker(run):
    def find():
        tasks = status_of(run.folder / "run")["tasks"]
        return [task["pid"] for task in tasks if task["name"] == "worker-0" and is_alive(task["pid"])]

    return psutil.Process(*wait_until(find, "the status to list the worker"))


def shared_files(process):
    descriptors = Path(f"/proc/{process.pid}/fd").iterdir()
    return [path for path in descriptors if re.search(r"tfdist\w* \(deleted\)$", os.readlink(path))]


def test_a_worker_that_is_killed_while_it_writes_its_shared_buffer_corrupts_no_batch(run, new_log):
    worker = local_worker(run)
    (run.folder / "freeze").touch()
    batch = run.ask()
    wait_until(lambda: worker.status() == psutil.STATUS_STOPPED, "the worker to stop")
    assert any(bytes([3]) * 256 * 256 * 3 in path.read_bytes() for path in shared_files(worker))
    worker.send_signal(signal.SIGKILL)
    for whole in (run.first_batch, batch.result()):
        assert (np.unique([whole.observations, whole.next_observations]).tolist(), whole.rewards.shape) == (
            [7],
            (16, 4),
        )
    assert "worker-0 was killed by SIGKILL" in new_log()


def test_a_relay_that_is_killed_is_replaced(run, new_log):
    supervisor = local_worker(run).parent()
    tasks = {task["pid"] for task in status_of(run.folder / "run")["tasks"]}
    (relay,) = [process for process in supervisor.children() if process.pid not in tasks]
    relay.kill()
    assert (run.ask().result().observations == 7).all()
    assert "relay was killed by SIGKILL" in new_log()


class Impostor:
    """Speaks the real protocol by hand."""

    def __init__(self, run, **host):
        self.client = Client(run.chief.address, Credentials.of(SecuritySettings()))
        self.spaces = run.chief.policy._program.spaces
        request = pb.JoinRequest(host=host_message(uuid.uuid4().hex, ""), name=f"impostor-{uuid.uuid4()}", job="worker")
        request.host.MergeFrom(pb.Host(**host))
        welcome = self.client.call("Join", request)
        self.member = welcome.member
        self.envs = WorkerSetup.model_validate_json(welcome.setup).env_indices
        self.client.call("Prepare", pb.PrepareRequest(member=self.member, spaces=json.dumps(self.spaces.to_json())))

    def send(self, report):
        """Sends a report in a call of its own, and returns the first reply that says anything."""
        requests = queue.Queue()
        requests.put(b"".join(frame_report(report)))
        with contextlib.closing(self.client.stream("Report", iter(requests.get, None))) as replies:
            reply = next(
                one for one in replies if one.dismissals or {work.id for work in one.assignments} - {report.assignment}
            )
        requests.put(None)
        return reply

    def send_only(self, report):
        list(self.client.stream("Report", iter([b"".join(frame_report(report))])))

    def report_for_next_assignment(self):
        (work,) = self.send(pb.ReportRequest(member=self.member)).assignments
        unrolls = Unrolls.blank(self.spaces, 0, work.unroll_steps, self.envs, work.policy_version)
        report = write_report(Chunk(version=work.policy_version, unrolls=[unrolls]))
        report.member, report.assignment = self.member, work.id
        return report


@pytest.mark.parametrize(
    ("host", "said"),
    [({"run_id": "yesterday"}, r"an earlier run \(yesterday\)"), ({"tfdist_version": "0.0.1"}, "tfdist 0.0.1")],
)
def test_a_stray_from_an_earlier_run_or_another_version_is_refused_by_name(run, new_log, host, said):
    with pytest.raises(Refused, match=f"impostor-.* on .*{said}"):
        Impostor(run, **host)
    assert "refused impostor-" in new_log()


def truncate(unrolls):
    unrolls.frames[0].data = unrolls.frames[0].data[:-1]


def reshape(unrolls):
    unrolls.rewards.shape.reverse()


def poison(unrolls):
    unrolls.rewards.data = np.float32(np.inf).tobytes() + unrolls.rewards.data[4:]


def pad(unrolls):
    unrolls.frames[0].data += bytes(10**7)


@pytest.mark.parametrize("spoil", [truncate, reshape, poison, pad])
def test_the_work_of_a_refused_report_moves_to_the_others(run, spoil):
    impostor = Impostor(run)
    batch = run.ask()
    report = impostor.report_for_next_assignment()
    spoil(report.unrolls[0])
    for call in (report, pb.ReportRequest(member=report.member)):  # the second as from another lane
        assert re.search(r"should hold|should be|not finite", impostor.send(call).dismissals[0].refusal)
    assert (batch.result().observations == 7).all()


def test_a_report_that_is_sent_again_counts_once(run, new_log):
    impostor, steps = Impostor(run), run.chief.steps
    batch = run.ask()
    report = impostor.report_for_next_assignment()
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda _: impostor.send_only(report), range(3)))
    assert (batch.result().rewards[0] == 0).sum() == 2
    assert run.chief.steps == steps + 64
    again = run.ask()
    assert impostor.send(report).assignments[0].id != report.assignment
    assert (again.result().rewards > 0).all(), "it fell silent, so its lease ran out"
    assert "has been silent for 9 s (timeouts.lease), so its work moves to the others; at most 32 steps" in new_log()


@pytest.mark.parametrize("size", [1000, pytest.param(MAX_MESSAGE_BYTES + 1, marks=pytest.mark.slow)])
def test_bytes_that_are_no_message_or_too_many_are_refused_while_training_goes_on(run, size):
    channel = channel_with_token(run.chief.address)
    proof = [(PROOF_KEY, own_keys().caller_proof)]
    with contextlib.closing(channel), pytest.raises(grpc.RpcError) as raised:
        channel.unary_unary("/tfdist.v1.Chief/Report")(b"\xff" * size, timeout=100, metadata=proof)
    assert raised.value.code().name == ("INVALID_ARGUMENT" if size == 1000 else "RESOURCE_EXHAUSTED")
    assert run.ask().result().rewards.shape == (16, 4)
    assert status_of(run.folder / "run")["state"] == "running"


def test_a_worker_whose_chief_never_comes_gives_up_at_its_deadline(tmp_path):
    with tfdist_command("worker", address := free_address(), "timeouts.join=2", folder=tmp_path) as command:
        assert command.wait() == 1
        assert f"gives up after 2 s: the chief at {address} did not answer" in command.output
        command.leaves_nothing()
