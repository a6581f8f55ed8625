"""Finds how much a chief and a parameter server can take from 1,000 light workers on 32 hosts.

python tests/benchmarks/capacity.py [--clients N] [--seconds S]

Run nothing else meanwhile. The workers share the machine, so each rate comes with the server's own CPU time for one
report or read.
"""

import _thread
import argparse
import contextlib
import json
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

import tfdist

CLIENTS = Path(__file__).with_name("light_clients.py")
SIZES = {  # the envs of each client, and the unrolls in a batch
    "CartPole": {"env": "CartPole-v1", "envs_per_worker": 8, "unrolls": 8000},
    "Atari": {"env": "light_clients:StackedScreen", "envs_per_worker": 1, "unrolls": 32},
    "unstacked": {"env": "light_clients:Screen", "envs_per_worker": 1, "unrolls": 32},
}
UNROLL_STEPS = 128


@contextlib.contextmanager
def clients(*arguments):
    process = subprocess.Popen([sys.executable, CLIENTS, *map(str, arguments)], stdout=subprocess.PIPE, text=True)
    # A chief with no workers of its own would wait for clients that have failed.
    threading.Thread(target=lambda: process.wait() > 0 and _thread.interrupt_main(), daemon=True).start()
    try:
        yield process
    finally:
        process.kill()
        process.communicate()


def status_of(chief):
    command = [sys.executable, "-m", "tfdist", "status", chief.address, "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def time_reports(chief, name, count, seconds):
    """The chief checks and joins every report into batches, and learns nothing from them."""
    size = SIZES[name]
    batches = chief.batches(batch_steps=size["unrolls"] * UNROLL_STEPS, unroll_steps=UNROLL_STEPS)
    next(batches), next(batches)
    start, cpu, steps = time.monotonic(), time.process_time(), chief.steps
    while time.monotonic() - start < seconds:
        next(batches)
    wall, cpu = time.monotonic() - start, time.process_time() - cpu
    reports = (chief.steps - steps) / (UNROLL_STEPS * size["envs_per_worker"])
    present = sum(task["job"] == "worker" for task in status_of(chief)["tasks"])
    assert present == count, f"only {present} clients are left"
    return reports / wall, cpu / reports


def time_reads(chief, count, seconds):
    (pid,) = [task["pid"] for task in status_of(chief)["tasks"] if task["job"] == "ps"]
    server = psutil.Process(pid)
    (port,) = {link.laddr.port for link in server.net_connections() if link.status == psutil.CONN_LISTEN}
    with clients("read", port, count, seconds) as readers:
        size = int(readers.stdout.readline())
        start, cpu = time.monotonic(), sum(server.cpu_times()[:2])
        reads = int(readers.stdout.readline())
        return size, reads / (time.monotonic() - start), (sum(server.cpu_times()[:2]) - cpu) / reads


def show(what, size, rate, cpu):
    print(f"{what:36}{size / 1e3:8,.0f} kB{rate:8,.0f}/s{size * rate / 1e6:8,.0f} MB/s{1e3 * cpu:8.2f} ms", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clients", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=10)
    arguments = parser.parse_args()
    count, seconds = arguments.clients, arguments.seconds
    if 1000 % count:  # a client always reports all of its envs, so they must fill a batch exactly
        parser.error("--clients must divide 1,000")
    for name, lag in (("CartPole", 0), ("CartPole", 2), ("Atari", 2), ("unstacked", 2)):
        settings = {key: SIZES[name][key] for key in ("env", "envs_per_worker")}
        settings |= {"max_policy_lag": lag, "cluster": {"chief": "localhost:22422", "worker": []}}
        with contextlib.ExitStack() as stack:
            reporters = stack.enter_context(clients("report", "localhost:22422", count, UNROLL_STEPS))
            chief = stack.enter_context(tfdist.Chief(**settings, timeouts={"join": 120, "lease": 600}))
            size = int(reporters.stdout.readline())
            show(f"Reports, {name}, max_policy_lag={lag}", size, *time_reports(chief, name, count, seconds))
            reporters.kill()
            if lag and name != "unstacked":
                show(f"Reads, {name}", *time_reads(chief, count, seconds))


if __name__ == "__main__":
    main()
