"""Many workers on a few hosts, in one process. They speak the real protocol, and step no env."""

import functools
import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np

from tfdist.cluster.processes.resources import allow_open_files
from tfdist.cluster.ps.variables import ServiceVariables
from tfdist.cluster.task_start import WorkerSetup
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import PS
from tfdist.cluster.wire.client import Client
from tfdist.cluster.wire.connection import Connection, host_message
from tfdist.cluster.wire.credentials import Credentials
from tfdist.cluster.wire.framing import Attachment, frame_report
from tfdist.cluster.wire.reports import write_report
from tfdist.config.sections import SecuritySettings
from tfdist.core.chunk import Chunk, Unrolls
from tfdist.core.env_spaces import EnvSpaces
from tfdist.core.spaces import Spaces
from tfdist.envs.factories import EnvFactory

HOSTS = 32
MESSAGE_BYTES = 2**22  # the most that a relay joins
CREDENTIALS = Credentials.of(SecuritySettings())


class Screen(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gymnasium.spaces.Discrete(6)


def fill_with_pictures(frames, are_stacked):
    """Stacked pictures move on by one at each step, as Atari's do, but start afresh in the middle of the unroll."""
    frames[:] = np.random.default_rng(0).integers(256, size=frames.shape, dtype=np.uint8)
    for step in range(1, len(frames)) if are_stacked else ():
        if step != len(frames) // 2:
            frames[step, :, :-1] = frames[step - 1, :, 1:]


class StackedScreen(Screen):
    """Its four pictures are the last four, where those of a `Screen` are all new at each step."""


class Host:
    """Has one connection for all its workers, as a relay does. Each worker answers an assignment at once."""

    def __init__(self, address, name):
        self.client = Client(address, CREDENTIALS)
        self.name = name
        self.reports = {}  # by member
        self.assignments = queue.Queue()

    def join(self, worker, steps):
        """Adds a worker, and returns the size of its reports."""
        connection = Connection(self.client, self.name, worker, "worker")
        welcome = connection.call("Join", connection._request)
        setup = WorkerSetup.model_validate_json(welcome.setup)
        spaces = spaces_of(setup.env)
        connection.prepare(welcome, EnvSpaces.of_one(spaces))
        unrolls, attachment = encoded_unrolls(setup.env, steps, len(setup.env_indices))
        report = pb.ReportRequest(unrolls=unrolls)
        report.unrolls[0].env_indices[:] = setup.env_indices
        report.member = welcome.member
        self.reports[welcome.member] = (report, attachment)
        return report.ByteSize() + attachment.size

    def beat(self):
        while True:
            self.client.call("Heartbeat", pb.HeartbeatRequest(host=host_message(self.name, "")))
            time.sleep(1)

    def work(self):
        for reply in self.client.stream("Report", self._messages()):
            for assignment in reply.assignments:
                self.assignments.put(assignment)

    def _messages(self):
        yield b"".join(part for member in self.reports for part in frame_report(pb.ReportRequest(member=member)))
        report, attachment = next(iter(self.reports.values()))
        most = max(MESSAGE_BYTES // (report.ByteSize() + attachment.size), 1)
        while True:
            assignments = [self.assignments.get()]
            assignments += [self.assignments.get() for _ in range(min(self.assignments.qsize(), most - 1))]
            parts = []
            for assignment in assignments:
                report, attachment = self.reports[assignment.member]
                report.assignment = assignment.id
                parts += frame_report(report, attachment)
            yield b"".join(parts)


@functools.cache
def spaces_of(env_text):
    env = EnvFactory.from_text(env_text).resolved().make(0, 0)
    return Spaces(env.observation_space, env.action_space)


@functools.cache
def encoded_unrolls(env_text, steps, envs):
    unrolls = Unrolls.blank(spaces_of(env_text), 0, steps, range(envs), 0)
    if "Screen" in env_text:
        fill_with_pictures(unrolls.frames[0], are_stacked="StackedScreen" in env_text)
    attachment = Attachment()
    return write_report(Chunk(unrolls=[unrolls]), attachment).unrolls, attachment


def report(address, count, steps):
    hosts = [Host(address, f"host-{number}") for number in range(min(HOSTS, count))]
    (size, *_) = [hosts[number % HOSTS].join(f"light-{number}", steps) for number in range(count)]
    threads = [threading.Thread(target=target) for host in hosts for target in (host.beat, host.work)]
    for thread in threads:
        thread.start()
    print(size, flush=True)


def read(port, count, seconds, threads=8):
    """Prints the snapshot's size once every client is connected, and later how many reads they made."""
    variables = [ServiceVariables(Client(f"127.0.0.1:{port}", CREDENTIALS, service=PS), 60) for _ in range(count)]
    (size,) = {len(variable.read("tfdist/snapshot", 2**24)) for variable in variables}
    print(size, flush=True)
    deadline = time.monotonic() + seconds

    def in_turn(own):
        reads = 0
        while time.monotonic() < deadline:
            own[reads % len(own)].read("tfdist/snapshot", size)
            reads += 1
        return reads

    with ThreadPoolExecutor(threads) as pool:
        print(sum(pool.map(in_turn, [variables[i::threads] for i in range(min(threads, count))])), flush=True)
    time.sleep(60)  # closing the connections would count against the server


if __name__ == "__main__":
    role, where, count, amount = sys.argv[1:]
    allow_open_files(4 * int(count) + 1024)
    if role == "report":
        report(where, int(count), int(amount))
    else:
        read(int(where), int(count), float(amount))
