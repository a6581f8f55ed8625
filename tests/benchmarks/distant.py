"""Finds how much speed a worker loses when it is 100 ms from its chief and its ps. It needs root, `unshare` and `ip`.

python tests/benchmarks/distant.py [--milliseconds 100] [--lag 2] [--repeats 3]

The two are in network namespaces of their own, joined by a cable that holds each packet for half the round trip. One
run switches that delay off and on in turns.
"""

import argparse
import contextlib
import fcntl
import os
import queue
import struct
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from statistics import median

import gymnasium

CHIEF, WORKER = "10.78.0.1", "10.78.0.2"
BATCH_STEPS = 512
SETTLING_UPDATES, TIMED_UPDATES = 3, 6
TUNSETIFF, TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


class Steady(gymnasium.Wrapper):
    """CartPole, which sleeps 2 ms a step."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action):
        time.sleep(0.002)
        return self.env.step(action)


class Cable:
    """Two network devices, `near` and `far`, that pass packets to each other after `seconds`."""

    def __init__(self):
        self.seconds = 0.0
        ends = [os.open("/dev/net/tun", os.O_RDWR) for _ in range(2)]
        for end, name in zip(ends, (b"near", b"far"), strict=True):
            fcntl.ioctl(end, TUNSETIFF, struct.pack("16sH", name, TUN_WITHOUT_HEADER))
        for source, destination in (ends, ends[::-1]):
            packets = queue.Queue()
            threading.Thread(target=self._take, args=(source, packets), daemon=True).start()
            threading.Thread(target=self._deliver, args=(packets, destination), daemon=True).start()

    def _take(self, source, packets):
        with contextlib.suppress(OSError):  # the device ends with its namespace
            while packet := os.read(source, 2**16):
                packets.put((time.monotonic() + self.seconds, packet))

    def _deliver(self, packets, destination):
        while True:
            due, packet = packets.get()
            time.sleep(max(due - time.monotonic(), 0))
            with contextlib.suppress(OSError):  # the device is not up yet
                os.write(destination, packet)


def plug_in(device, address):
    return f"ip link set lo up && ip address add {address}/24 dev {device} && ip link set {device} up"


@contextlib.contextmanager
def far_worker():
    script = f'echo && read _ && {plug_in("far", WORKER)} && exec "$@" > /dev/null 2>&1'
    words = ["unshare", "--net", "sh", "-c", script, "sh", sys.executable, "-m", "tfdist", "worker", f"{CHIEF}:2222"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=Path(__file__).parent) as worker:
        try:
            worker.stdout.readline()
            subprocess.run(["ip", "link", "set", "far", "netns", str(worker.pid)], check=True)
            worker.stdin.write(b"\n")
            worker.stdin.flush()
            yield
        finally:
            worker.terminate()


def measure(milliseconds, lag, repeats):
    import tfdist

    cable = Cable()
    subprocess.run(["sh", "-c", plug_in("near", CHIEF)], check=True)
    turn = SETTLING_UPDATES + TIMED_UPDATES
    times = []

    class Switch(tfdist.Callback):
        def on_update(self, update):
            times.append(time.monotonic())
            cable.seconds = milliseconds / 2000 * (len(times) // turn % 2)

    with far_worker(), tempfile.TemporaryDirectory() as directory:
        tfdist.train(
            env="distant:Steady",
            envs_per_worker=4,
            algorithm={"name": "ppo", "batch_steps": BATCH_STEPS, "unroll_steps": 128},
            steps=2 * repeats * turn * BATCH_STEPS,
            max_policy_lag=lag,
            cluster={"chief": f"{CHIEF}:2222", "worker": []},
            evaluation=False,
            directory=directory,
            callbacks=[Switch()],
        )
    ends = range(turn - 1, len(times), turn)
    rates = [TIMED_UPDATES * BATCH_STEPS / (times[end] - times[end - TIMED_UPDATES]) for end in ends]
    near, far = rates[::2], rates[1::2]
    print(f"Steps a second: near {[round(rate, 1) for rate in near]}, far {[round(rate, 1) for rate in far]}")
    print(f"A worker {milliseconds:g} ms away loses {1 - median(far) / median(near):.1%}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--milliseconds", type=float, default=100)
    parser.add_argument("--lag", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.inside:
        os.execvp("unshare", ["unshare", "--net", sys.executable, *sys.argv, "--inside"])
    measure(arguments.milliseconds, arguments.lag, arguments.repeats)


if __name__ == "__main__":
    main()
