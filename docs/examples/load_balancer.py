"""An HTTP load balancer that starts as least-connections and learns to do better, beside one that stays as it is.

Each balancer gets its own backends on loopback, and the same requests at the same moments. Halfway through, the fastest
backend is taken away, and a new one is added. No balancer may pick one that is at its connection limit, unless all are.

    python docs/examples/load_balancer.py [--seconds 180] [--plot latency.png]
"""

import argparse
import asyncio
import random
import tempfile
import time
from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Sequence

import tfdist

SPEEDS = [0.010, 0.030, 0.060, 0.015]  # the seconds that each backend takes for a request
BEFORE, AFTER = [0, 1, 2], [1, 2, 3]  # the backends that are in use
SLOTS, CONNECTION_LIMIT, REQUESTS_PER_SECOND = 4, 6, 100


@dataclass
class Backend:
    port: int
    in_flight: int = 0
    recent_seconds: float = 0.0


def least_connections(observation):
    loads = np.array([load for load, _ in observation["backends"]])
    return random.choice(np.flatnonzero(loads == loads.min()))


class Learned:
    """All that tfdist asks of a service: `act` for each request, and `reward` when it is answered."""

    def __init__(self, agent):
        self.agent = agent

    def pick(self, observation, allowed):
        decision = self.agent.act(observation, mask=allowed)
        return decision.action, lambda seconds: self.agent.reward(decision.id, -10 * min(seconds, 0.5))


class LeastConnections:
    def pick(self, observation, allowed):
        return least_connections(observation), lambda seconds: None


async def serve(answer):
    """An HTTP server on a free loopback port."""

    async def handle(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n" + await answer())
        writer.close()

    return (await asyncio.start_server(handle, "127.0.0.1", 0)).sockets[0].getsockname()[1]


async def get(port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"GET / HTTP/1.0\r\n\r\n")
    reply = await reader.read()
    writer.close()
    return reply.partition(b"\r\n\r\n")[2]


async def start_backend(number):
    slots = asyncio.Semaphore(SLOTS)

    async def answer():
        async with slots:
            await asyncio.sleep(SPEEDS[number] * random.uniform(0.8, 1.2))
        return b"%d" % number

    return Backend(await serve(answer))


async def start_balancer(policy, in_use):
    every_backend = [await start_backend(number) for number in range(len(SPEEDS))]

    async def answer():
        backends = [every_backend[number] for number in in_use]
        observation = {"backends": [(one.in_flight / SLOTS, 10 * one.recent_seconds) for one in backends]}
        has_room = [one.in_flight < CONNECTION_LIMIT for one in backends]
        choice, on_answer = policy.pick(observation, has_room if any(has_room) else None)
        backend = backends[choice]
        backend.in_flight += 1
        start = time.monotonic()
        body = await get(backend.port)
        seconds = time.monotonic() - start
        backend.in_flight -= 1
        backend.recent_seconds += 0.2 * (seconds - backend.recent_seconds)
        on_answer(seconds)
        return body

    return await serve(answer)


async def announce_verdicts(agent, start):
    incumbent = None
    while True:
        await asyncio.sleep(0.5)
        if incumbent != (incumbent := agent.stats()["promoted_version"]):
            verdict = "withdrawn" if incumbent is None else f"promoted version {incumbent}"
            print(f"{time.monotonic() - start:5.0f} s: {verdict}", flush=True)


async def send_load(policies, agent, seconds):
    """For each policy, a row for each request: when it was sent, how long it took, and which backend answered."""
    in_use, requests, start = list(BEFORE), [], time.monotonic()
    ports = [await start_balancer(policy, in_use) for policy in policies.values()]

    async def request(port):
        sent = time.monotonic()
        backend = int(await get(port))
        return sent - start, time.monotonic() - sent, backend

    due, announcing = 0.0, asyncio.create_task(announce_verdicts(agent, start))
    while (due := due + random.expovariate(REQUESTS_PER_SECOND)) < seconds:
        await asyncio.sleep(due - (time.monotonic() - start))
        in_use[:] = BEFORE if due < seconds / 2 else AFTER
        requests.append([asyncio.create_task(request(port)) for port in ports])
    rows = np.array([[await one for one in moment] for moment in requests])
    announcing.cancel()
    return {name: rows[:, column] for column, name in enumerate(policies)}


def between(log, start, end):
    return log[(log[:, 0] >= start) & (log[:, 0] < end)]


def report(logs, seconds):
    spans = {"whole run": (0, 1), "before": (0.375, 0.5), "after": (0.875, 1)}
    for span, (low, high) in spans.items():
        for name, log in logs.items():
            _, latency, backend = between(log, low * seconds, high * seconds).T
            figures = f"mean {1000 * latency.mean():6.1f} ms  p99 {1000 * np.percentile(latency, 99):6.1f} ms"
            print(f"{span:10} {name:18} {figures}  new backend {np.mean(backend == 3):4.0%}")
    starts = np.arange(seconds - 9)
    ours, theirs = (np.array([between(log, at, at + 10)[:, 1].mean() for at in starts]) for log in logs.values())
    print(f"the worst 10 s: {(ours / theirs).max() - 1:+.0%} against least-connections")


def plot(logs, seconds, path):
    from matplotlib.figure import Figure

    axes = Figure(figsize=(8, 3.5), layout="constrained").add_subplot(xlabel="Seconds", ylabel="Mean latency (ms)")
    for name, log in logs.items():
        counts, edges = np.histogram(log[:, 0], 60)
        axes.plot(edges[1:], 1000 * np.histogram(log[:, 0], edges, weights=log[:, 1])[0] / counts, label=name)
    axes.axvline(seconds / 2, color="grey", linestyle=":", label="a backend is replaced")
    axes.set_ylim(0, 60)
    axes.legend(loc="upper left")
    axes.figure.savefig(path, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--plot")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as directory,
        tfdist.Agent.local(
            observation_space=Dict(backends=Sequence(Box(0, np.inf, (2,)))),
            action_space=Discrete(8),  # the most backends that there will ever be
            choose="backends",
            fallback=least_connections,
            # Each request delays the next ones, so the gate compares blocks of time, and not single requests.
            deployment={"mode": "gated", "block_seconds": 0.1},
            directory=directory,
        ) as agent,
    ):
        while not agent.stats()["connected"] and not agent.stats()["error"]:
            time.sleep(0.1)  # only so that the comparison starts with the trainer up; a service need not wait
        policies = {"learned": Learned(agent), "least-connections": LeastConnections()}
        logs = asyncio.run(send_load(policies, agent, arguments.seconds))
    report(logs, arguments.seconds)
    if arguments.plot:
        plot(logs, arguments.seconds, arguments.plot)
