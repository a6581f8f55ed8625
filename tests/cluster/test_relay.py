"""A host's relay between real lanes, a real chief's service and a ps's service, all in threads of one process."""

import contextlib
import logging
import os
import queue
import socket
import threading
import time
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from chunks import blank_programs, mapping_of
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st
from processes import wait_until

import tfdist
from tfdist.cluster.control.cluster import ChiefService
from tfdist.cluster.control.coordinator import Coordinator
from tfdist.cluster.control.membership import ClusterIdentity
from tfdist.cluster.control.plan import RunPlan
from tfdist.cluster.control.report_calls import ReportCall
from tfdist.cluster.ps.publisher import Publisher
from tfdist.cluster.ps.reader import SnapshotReader
from tfdist.cluster.ps.variables import HEAD_BYTES, PsConnector
from tfdist.cluster.relay.batcher import ReportBatcher
from tfdist.cluster.relay.link import LaneLink
from tfdist.cluster.relay.main import Relay
from tfdist.cluster.relay.memory import ReportBuffer, map_to_read
from tfdist.cluster.spec import place
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire import ps_pb2
from tfdist.cluster.wire.calls import CHIEF, PS, Forgotten
from tfdist.cluster.wire.client import Client
from tfdist.cluster.wire.connection import host_message
from tfdist.cluster.wire.credentials import Credentials
from tfdist.cluster.wire.framing import split_reports
from tfdist.cluster.wire.server import LOOPBACK, Server
from tfdist.cluster.wire.token import Token
from tfdist.core.chunk import Chunk, Unrolls
from tfdist.core.errors import TfdistError
from tfdist.core.snapshot import Snapshot
from tfdist.core.spaces import Spaces
from tfdist.envs.watchdog import Watchdog
from tfdist.sampling.batches import BatchRequest
from tfdist.sampling.sampler import EpisodeRequest

SPACES = Spaces(Box(0, np.inf, (1,)), Discrete(2))
CREDENTIALS = Credentials(Token("our token"))
LANES = 4
REQUEST = BatchRequest(unroll_steps=1, size=LANES)


class Rig(contextlib.ExitStack):
    """Each lane has one env, whose observation counts its assignments. It finishes one for each permit."""

    def __init__(self):
        super().__init__()
        self.variables, self.reads, self.messages, self.started, self.endings = {}, [], [], [], []
        self.permits = [threading.Semaphore(0) for _ in range(LANES)]
        self.link_is_up, self.cuts = threading.Event(), queue.Queue()
        self.link_is_up.set()
        self.read_seconds = 0
        self._start_chief()
        self.to_relay, from_lanes = map(self.enter_context, socket.socketpair())
        reader = self.enter_context(contextlib.closing(SnapshotReader(self.connector)))
        self._in_thread(Relay(self._new_client, reader).run, from_lanes)
        self.members = [self._start_lane(number) for number in range(LANES)]

    def _start_chief(self):
        config = tfdist.Config(env="CartPole-v1", envs_per_worker=1, cluster={"chief": "a:1", "worker": []})
        plan, log = RunPlan(config, place(config), 0, "session"), logging.Logger("test")
        self.connector = PsConnector(CREDENTIALS, LOOPBACK, None)
        weights = Publisher(plan.placement.tasks("ps"), self.connector, 10, log, self._wake, print)
        self.coordinator = Coordinator(plan, ClusterIdentity("run", "secret"), weights, log)
        self.coordinator.hand_out(blank_programs(mapping_of(SPACES)), {})
        self.service = ChiefService(self.coordinator, dict)
        weights.server_started(0, self._serve(PS, self._answer_as_ps).port)
        self.port = self._serve(
            CHIEF, None, answer_stream=lambda messages: self.service.report(self._carry(messages))
        ).port
        self.callback(weights.close)
        self.callback(self.coordinator.close)
        self.publish(0)

    def _serve(self, service, answer, **options):
        server = Server(service, answer, (LOOPBACK,), 0, CREDENTIALS, on_error=print, **options)
        return self.enter_context(contextlib.closing(server))

    def _answer_as_ps(self, name, request):
        if name == "Write":
            self.variables[request.variable] = request.data
            return ps_pb2.WriteReply()
        time.sleep(0 if request.head_only else self.read_seconds)
        data = self.variables[request.variable]
        self.reads += [] if request.head_only else [Snapshot.unpack(data).version]
        return ps_pb2.ReadReply(data=data[:HEAD_BYTES] if request.head_only else data)

    def _carry(self, messages):
        """Is the network. A cut ends the call, either before or after a message has arrived."""
        for message in messages:
            self.link_is_up.wait()
            self.messages.append([report.assignment for report, _ in split_reports(message) if report.unrolls])
            cut = None if self.cuts.empty() else self.cuts.get()
            if cut != "before":
                yield message
            if cut:
                return

    def _wake(self):
        with self.coordinator.changing():
            pass

    def _new_client(self):
        return self.enter_context(contextlib.closing(Client(f"{LOOPBACK}:{self.port}", CREDENTIALS)))

    def _in_thread(self, target, *arguments):
        def run():
            try:
                target(*arguments)
            except TfdistError as error:
                self.endings.append(error)

        threading.Thread(target=run, daemon=True).start()

    def _start_lane(self, number):
        with self.coordinator.changing():
            request = pb.JoinRequest(host=host_message("far", ""), name=f"w{number}", job="worker")
            welcome = self.coordinator.membership.join(request)
            member = self.coordinator.membership.member(welcome.member)
            self.coordinator.membership.note_ready(member)
        link = self.enter_context(contextlib.closing(LaneLink(self.to_relay, welcome, 0, Watchdog())))
        self.callback(self.permits[number].release)
        counts = iter(range(10**6))

        def sample(assignment):
            version = link.snapshot.version
            self.started.append(version)
            while not self.permits[number].acquire(timeout=0.05):
                link.count_steps(1)
            unrolls = Unrolls.blank(SPACES, 0, 1, [member.slots[0].index], version, link.buffer.empty)
            unrolls.frames[0][:] = next(counts)
            return Chunk(version=version, unrolls=[unrolls])

        self._in_thread(link.work, sample, [])
        return member

    def publish(self, version):
        self.coordinator.weights.publish(Snapshot.pack("session", version, ["w"], [np.zeros(3)]))

    def let_lanes_finish(self, times=1):
        for permits in self.permits:
            permits.release(times)

    def wait_for_starts(self, count):
        wait_until(lambda: len(self.started) >= count, f"{count} assignments to start", 30)

    def open_stream(self):
        """Returns a stream with a lag of 1, once each lane samples one assignment and holds the next."""
        with self.coordinator.changing():
            stream = self.coordinator.scheduler.open_stream(REQUEST, 1)
        self.wait_for_starts(LANES)
        wait_until(lambda: len(self.coordinator.scheduler.lanes_with_next_job()) == LANES, "the next assignments", 30)
        return stream

    def wait_for(self, look):
        deadline = time.monotonic() + 30

        def check():
            assert time.monotonic() < deadline

        return self.coordinator.wait_for(look, check).chunks

    def open_round(self):
        with self.coordinator.changing():
            return self.coordinator.scheduler.open_round(REQUEST, hold_version=False)


@pytest.fixture
def rig():
    with Rig() as rig:
        yield rig


def test_each_version_is_read_once_for_all_the_lanes_of_a_host(rig):
    rig.let_lanes_finish(3)
    for version in range(3):
        assert [chunk.version for chunk in rig.wait_for(rig.open_round().take)] == [version] * LANES
        rig.publish(version + 1)
    assert rig.reads == [0, 1, 2]


def test_a_hosts_lanes_report_in_one_message(rig, monkeypatch):
    monkeypatch.setattr("tfdist.cluster.relay.main._LONGEST_DELAY_SECONDS", 60)
    monkeypatch.setattr("tfdist.cluster.relay.main._DELAY_SHARE_WHEN_IDLE", 1e9)
    round = rig.open_round()
    rig.wait_for_starts(LANES)
    rig.let_lanes_finish()
    rig.wait_for(round.take)
    assert [sorted(message) for message in rig.messages if message] == [[1, 2, 3, 4]]


def test_with_a_lag_a_lane_goes_on_before_its_report_has_arrived(rig):
    stream = rig.open_stream()
    rig.link_is_up.clear()
    rig.let_lanes_finish()
    rig.wait_for_starts(2 * LANES)
    assert stream.sampled_steps == 0
    rig.link_is_up.set()


def test_an_assignment_that_was_held_starts_with_weights_that_came_later(rig):
    rig.open_stream()
    rig.publish(1)
    wait_until(lambda: rig.reads == [0, 1], "the relay to read ahead", 30)
    time.sleep(0.3)  # for the reply to reach the relay
    rig.let_lanes_finish()
    rig.wait_for_starts(2 * LANES)
    assert rig.started == [0] * LANES + [1] * LANES


def test_each_unroll_counts_once_however_the_connection_is_cut(rig):
    stream = rig.open_stream()
    for cut in ["before", None, "after", None, "after", "before"]:
        rig.cuts.put(cut)
    chunks = []
    for _ in range(6):  # any number of reports may share a message, and each cut needs one
        rig.let_lanes_finish(2)
        chunks += [chunk for _ in range(2) for chunk in rig.wait_for(partial(stream.take, 0))]
    seen = Counter((chunk.unrolls[0].env_indices[0], chunk.unrolls[0].frames[0].flat[0]) for chunk in chunks)
    assert seen == Counter((env, count) for env in range(LANES) for count in range(12))
    assert rig.cuts.empty()


@pytest.mark.parametrize("slow", ["network", "envs", "learner"])
def test_only_a_slow_network_is_counted_as_a_wait_for_the_network(rig, slow):
    first = rig.open_round()
    rig.let_lanes_finish()
    rig.wait_for(first.take)
    rig.read_seconds = 0.6 * (slow == "network")
    rig.publish(1)
    time.sleep(0.6 * (slow == "learner"))
    second = rig.open_round()
    time.sleep(0.6 * (slow == "envs"))
    rig.let_lanes_finish()
    waits = [chunk.sums.total("seconds/network") for chunk in rig.wait_for(second.take)]
    assert (min(waits) > 0.45) == (slow == "network")


def test_the_chief_hears_how_far_a_long_assignment_has_got(rig):
    rig.open_round()
    wait_until(lambda: rig.coordinator.scheduler.unreported_steps(rig.members[0]), "a count of steps", 30)


@pytest.mark.parametrize("is_sampling", [False, True])
def test_a_lane_that_the_chief_has_dropped_is_told_to_join_again(rig, is_sampling):
    if is_sampling:
        rig.open_round()
        rig.wait_for_starts(LANES)
    with rig.coordinator.changing():
        rig.coordinator.membership.join(pb.JoinRequest(host=host_message("far", ""), name="w0", job="worker"))
    assert isinstance(wait_until(lambda: rig.endings, "the lane to end", 30)[0], Forgotten)


def test_a_call_that_was_given_up_does_not_take_a_lane_back(rig):
    given_up = ReportCall(threading.RLock())
    given_up.number = -1
    rig.let_lanes_finish(2)
    rig.wait_for(rig.open_round().take)
    with rig.coordinator.locked():
        rig.coordinator.report_calls.attach(rig.members[0].lanes[0], given_up)
        rig.coordinator.report_calls.remove(given_up)
    assert len(rig.wait_for(rig.open_round().take)) == LANES


def test_a_run_that_ends_while_it_samples_leaves_no_held_version_to_the_next_run(rig):
    with rig.coordinator.changing():
        for _ in range(3):
            rig.coordinator.scheduler.open_round(REQUEST, hold_version=True)
    rig.wait_for_starts(LANES)
    rig.coordinator.stop_sampling()
    rig.coordinator.close()
    weights = rig.coordinator.weights
    weights.publish(Snapshot.pack("next session", 0, ["w"], [np.zeros(3)]))
    assert weights.read(weights.hold()).session == "next session"


def test_large_assignments_are_spread_over_several_replies():
    lock = threading.RLock()
    call = ReportCall(lock)
    with lock:
        for _ in range(5):
            call.assign(pb.Assignment(past_opponents={"snapshots": {0: bytes(3 * 2**20)}}))
    call.close()
    assert [len(reply.assignments) for reply in call] == [2, 2, 1]


def test_only_the_first_lane_of_an_evaluator_is_given_episodes():
    config = tfdist.Config(env="CartPole-v1", env_threads=True, envs_per_worker=2, evaluation=True)
    plan = RunPlan(config, replace(place(config), is_provisional=False), 0, "session")
    coordinator = Coordinator(plan, ClusterIdentity("run", "secret"), None, logging.Logger("test"))
    (task,) = plan.placement.tasks("evaluator")
    request = pb.JoinRequest(host=host_message("secret", ""), name=task.name, job="evaluator")
    member = coordinator.membership.member(coordinator.membership.join(request).member)
    coordinator.membership.note_ready(member)
    snapshot = Snapshot.pack("session", 0, [], [])
    coordinator.scheduler.evaluations.add(EpisodeRequest(snapshot=snapshot, deterministic=True, episodes=2, seed=(0,)))
    assert [bool(coordinator.scheduler.add_job(lane)) for lane in member.lanes[::-1]] == [False, True]


@given(st.lists(st.lists(st.tuples(st.sampled_from(["lent", "own", "bytes"]), st.integers(0, 9000)), max_size=4)))
def test_a_buffer_holds_each_report_as_it_was_written(reports):
    buffer = ReportBuffer()
    generator = np.random.default_rng(0)
    for report in reports:
        parts = [(buffer.empty if kind == "lent" else np.empty)((size,), np.dtype("uint8")) for kind, size in report]
        for part in parts:
            part[:] = generator.integers(256, size=part.size)
        parts = [part.tobytes() if kind == "bytes" else part for part, (kind, _) in zip(parts, report, strict=True)][
            ::-1
        ]
        expected = b"".join(parts)
        spans = buffer.write(parts)
        memory = map_to_read(os.dup(buffer.file.descriptor))
        assert b"".join(memory[start:end] for start, end in spans) == expected


@pytest.mark.parametrize("has_memfd", [True, False])
def test_shared_memory_has_no_name(has_memfd, monkeypatch):
    if not has_memfd:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    buffer = ReportBuffer()
    assert os.fstat(buffer.file.descriptor).st_nlink == 0


def test_reports_that_fill_a_message_do_not_wait():
    batcher = ReportBatcher()
    for _ in range(5):
        batcher.add(bytes(2**20), 3600)
    assert len(next(iter(batcher))) == 4 * 2**20
