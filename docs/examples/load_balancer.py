"""An HTTP load balancer that starts as least-connections and learns to do better, beside one that stays as it is.

Each balancer gets its own three backends on loopback, and the same requests at the same moments. Halfway through,
the fastest backend turns slow. No balancer may pick a backend that is at its connection limit, unless all are.

    python docs/examples/load_balancer.py [--seconds 240] [--plot latency.png]
"""

import argparse
import asyncio
import random
import tempfile
import time

import numpy as np
from gymnasium.spaces import Box, Discrete

import tfdist

BEFORE, AFTER = [0.010, 0.030, 0.060], [0.090, 0.030, 0.060]  # seconds that each backend takes for a request
SLOTS, CONNECTION_LIMIT, REQUESTS_PER_SECOND = 4, 6, 100


def least_connections(loads):
    return random.choice(np.flatnonzero(loads == loads.min()))


class Learned:
    """All that tfdist asks of a service: `act` for each request, and `reward` when it is answered."""

    def __init__(self, agent):
        self.agent = agent

    def pick(self, in_flight, allowed):
        decision = self.agent.act(np.minimum(in_flight / SLOTS, 4), mask=allowed)
        return decision.action, lambda seconds: self.agent.reward(decision.id, -10 * min(seconds, 0.5))


class LeastConnections:
    def pick(self, in_flight, allowed):
        return least_connections(in_flight), lambda seconds: None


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


async def start_backend(number, speeds):
    slots = asyncio.Semaphore(SLOTS)

    async def answer():
        async with slots:
            await asyncio.sleep(speeds[number] * random.uniform(0.8, 1.2))
        return b"%d" % number

    return await serve(answer)


async def start_balancer(policy, speeds):
    backends = [await start_backend(number, speeds) for number in range(len(speeds))]
    in_flight = np.zeros(len(backends), np.float32)

    async def answer():
        allowed = (in_flight < CONNECTION_LIMIT) | (in_flight.min() >= CONNECTION_LIMIT)
        backend, on_answer = policy.pick(in_flight, allowed)
        in_flight[backend] += 1
        start = time.monotonic()
        body = await get(backends[backend])
        in_flight[backend] -= 1
        on_answer(time.monotonic() - start)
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
    speeds, requests, start = list(BEFORE), [], time.monotonic()
    ports = [await start_balancer(policy, speeds) for policy in policies.values()]

    async def request(port):
        sent = time.monotonic()
        backend = int(await get(port))
        return sent - start, time.monotonic() - sent, backend

    due, announcing = 0.0, asyncio.create_task(announce_verdicts(agent, start))
    while (due := due + random.expovariate(REQUESTS_PER_SECOND)) < seconds:
        await asyncio.sleep(due - (time.monotonic() - start))
        speeds[:] = BEFORE if due < seconds / 2 else AFTER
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
            print(f"{span:10} {name:18} {figures}  first backend {np.mean(backend == 0):4.0%}")
    starts = np.arange(seconds - 9)
    ours, theirs = (np.array([between(log, at, at + 10)[:, 1].mean() for at in starts]) for log in logs.values())
    at_the_slowdown = (starts > seconds / 2 - 10) & (starts < seconds / 2 + 10)
    for name, chosen in (("that begin within 10 s of the slowdown", at_the_slowdown), ("elsewhere", ~at_the_slowdown)):
        print(f"the worst 10 s {name}: {(ours / theirs)[chosen].max() - 1:+.0%} against least-connections")


def plot(logs, seconds, path):
    from matplotlib.figure import Figure

    axes = Figure(figsize=(8, 3.5), layout="constrained").add_subplot(xlabel="Seconds", ylabel="Mean latency (ms)")
    for name, log in logs.items():
        counts, edges = np.histogram(log[:, 0], 60)
        axes.plot(edges[1:], 1000 * np.histogram(log[:, 0], edges, weights=log[:, 1])[0] / counts, label=name)
    axes.axvline(seconds / 2, color="grey", linestyle=":", label="the fastest turns slow")
    axes.set_ylim(0, 150)
    axes.legend(loc="upper left")
    axes.figure.savefig(path, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--seconds", type=float, default=240)
    parser.add_argument("--plot")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as directory,
        tfdist.Agent.local(
            observation_space=Box(0, 4, (3,)),
            action_space=Discrete(3),
            fallback=least_connections,
            # Each request delays the next ones, so the gate compares blocks of time, and not single requests.
            deployment={"mode": "gated", "block_seconds": 0.1},
            # A short replay forgets how the backends were. A little exploration notices when one recovers.
            algorithm={
                "name": "dqn",
                "batch_steps": 32,
                "replay_steps": 600,
                "learning_starts": 32,
                "samples_per_insert": 64,
                "learning_rate": 3e-3,
                "epsilon": 0.02,
            },
            model={"hidden": [32]},
            xla=False,  # so that the first update does not wait for the compiler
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
