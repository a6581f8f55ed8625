"""Many clients in one process, each with its own connection. They speak the real protocol, and step no env."""

import asyncio
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import gymnasium
import numpy as np

from tfdist.cluster.processes.resources import allow_open_files
from tfdist.cluster.ps.variables import ServiceVariables
from tfdist.cluster.task_start import WorkerSetup
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import CHANNEL_OPTIONS, CHIEF, PROOF_KEY, PS
from tfdist.cluster.wire.client import Client
from tfdist.cluster.wire.connection import host_message
from tfdist.cluster.wire.credentials import CERTIFICATE_NAME, Credentials
from tfdist.cluster.wire.reports import write_report
from tfdist.config.sections import SecuritySettings
from tfdist.core.chunk import Chunk, Unrolls
from tfdist.core.spaces import Spaces
from tfdist.envs.factories import EnvFactory

CLIENTS_A_HOST = 8
CREDENTIALS = Credentials.of(SecuritySettings())
OPTIONS = (*CHANNEL_OPTIONS, ("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0))


class Screen(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gymnasium.spaces.Discrete(6)


def connect(address):
    keys = CREDENTIALS.keys
    tls = grpc.ssl_channel_credentials(keys.authority, keys.identity.key, keys.identity.certificate)
    options = (*OPTIONS, ("grpc.max_reconnect_backoff_ms", 1000), ("grpc.ssl_target_name_override", CERTIFICATE_NAME))
    channel = grpc.aio.secure_channel(address, tls, options)
    proof = ((PROOF_KEY, keys.caller_proof),)

    async def call(name, request, more=b""):
        method = channel.unary_unary(f"/{CHIEF.name}/{name}", response_deserializer=CHIEF.calls[name].reply.FromString)
        return await method(request.SerializeToString() + more, timeout=120, metadata=proof, wait_for_ready=True)

    return call


async def join(call, number):
    host = host_message(f"host-{number // CLIENTS_A_HOST}", "")
    return await call("Join", pb.JoinRequest(host=host, name=f"light-{number}", job="worker", index=-1))


async def beat(call, number):
    while True:
        await call("Heartbeat", pb.HeartbeatRequest(host=host_message(f"host-{number}", "")))
        await asyncio.sleep(1)


async def prepare(call, welcome, spaces):
    while not (await call("Prepare", pb.PrepareRequest(member=welcome.member, spaces=spaces))).files:
        pass


def blank_report(welcome, spaces, steps):
    envs = WorkerSetup.model_validate_json(welcome.setup).env_indices
    return write_report(Chunk(unrolls=[Unrolls.blank(spaces, 0, steps, envs, 0)])).SerializeToString()


async def hand_in(call, welcome, sampled):
    assignment = pb.Assignment()
    while True:
        request = pb.ReportRequest(member=welcome.member, assignment=assignment.id)
        assignment = await call("Report", request, sampled if assignment.id else b"")  # joined messages merge


async def report(address, count, steps):
    calls = [connect(address)]
    welcome = await join(calls[0], 0)
    env = EnvFactory.from_text(WorkerSetup.model_validate_json(welcome.setup).env).resolved().make(0, 0)
    spaces = Spaces(env.observation_space, env.action_space)
    described = json.dumps(spaces.to_json())
    await prepare(calls[0], welcome, described)
    calls += [connect(address) for _ in range(1, count)]
    beating = [asyncio.create_task(beat(call, host)) for host, call in enumerate(calls[::CLIENTS_A_HOST])]
    welcomes = await asyncio.gather(*map(join, calls, range(count)))
    await asyncio.gather(*(prepare(*pair, described) for pair in zip(calls, welcomes, strict=True)))
    reports = [blank_report(welcome, spaces, steps) for welcome in welcomes]
    print(len(reports[0]), flush=True)
    await asyncio.gather(*beating, *map(hand_in, calls, welcomes, reports))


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
        asyncio.run(report(where, int(count), int(amount)))
    else:
        read(int(where), int(count), float(amount))
