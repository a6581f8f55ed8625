"""The docs' service under real gunicorn, and `tfdist serve` under real uvicorn, through restarts and kills."""

import os
import random
import signal
import sys
import time
from collections import Counter

import pytest
from in_process import code_in
from processes import ROOT, Command, free_address, is_alive, status_of
from traffic import answers, replayed, request

EXAMPLE = ROOT / "docs/examples/service.py"
SPACES = ["observation_space={type: Box, low: 0, high: 1, shape: [1]}", "action_space={type: Discrete, n: 2}"]
GUNICORN = ["gunicorn", "--workers", 4, "service:app"]
SERVERS = {
    "gunicorn --preload": [*GUNICORN, "--preload", "--bind"],
    "gunicorn": [*GUNICORN, "--bind"],
    "uvicorn": [
        "tfdist",
        "serve",
        *SPACES,
        "directory=runs/layouts",
        "--fallback",
        "rule:usual",
        "--processes",
        4,
        "--address",
    ],
}


class Visitors:
    """Each request goes to whichever worker takes it. A reward follows a few requests after its decision."""

    def __init__(self, address):
        self._address, self._random = address, random.Random(0)
        self._unpaid, self._count = [], 0
        self.accepted = {}
        """For each rewarded observation, the time of its reward."""

    def visit(self, count=20):
        for _ in range(count):
            self._count += 1
            observation = self._count * 40503 % 2**16 / 2**16  # each is another, and float32 holds it exactly
            decision = self._post("/act", {"observation": [observation]})
            self._unpaid.append((observation, decision["id"], float(decision["action"] == (observation > 0.5))))
            if len(self._unpaid) > 10:
                self._pay(*self._unpaid.pop(self._random.randrange(10)))

    def pay_all(self):
        while self._unpaid:
            self._pay(*self._unpaid.pop())

    def _pay(self, observation, number, reward):
        assert self._post("/reward", {"id": number, "reward": reward})["accepted"]
        self.accepted[observation] = time.monotonic()

    def _post(self, path, body):
        status, reply = request(self._address, path, body, "key")
        assert status == 200, reply
        return reply


def test_the_page_quotes_its_service():
    assert code_in("docs/live-agent.md", "@app.post") in EXAMPLE.read_text()


@pytest.mark.parametrize(
    "server", ["gunicorn --preload", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gunicorn", "uvicorn"))]
)
def test_each_reward_counts_once_through_restarts_and_kills(server, tmp_path):
    quicker = "xla=False, " if server == "gunicorn --preload" else ""  # the slow cases keep every default
    (tmp_path / EXAMPLE.name).write_text(EXAMPLE.read_text().replace("directory=", f"{quicker}directory="))
    (tmp_path / "rule.py").write_text("def usual(observation):\n    return 0\n")
    address = free_address().replace("localhost", "127.0.0.1")
    run, visitors = tmp_path / "runs/layouts", Visitors(address)

    def agents():
        return {task["pid"] for task in status_of(run)["tasks"] if task["job"] == "agent" and is_alive(task["pid"])}

    def workers():
        return agents() - {command.pid}

    def visit_until(condition, what):
        command.until(lambda: visitors.visit() or condition(), what, 200)

    with Command([sys.executable, "-m", *SERVERS[server], address], tmp_path, {"TFDIST_SERVE_KEY": "key"}) as command:
        command.until(lambda: answers(address), "it listened")
        command.until(lambda: status_of(run)["state"] == "running", "the trainer started")
        visit_until(lambda: len(workers()) == 4, "each worker had joined")
        old, trainer = workers(), status_of(run)["tasks"][0]["pid"]
        command.process.send_signal(signal.SIGHUP)
        visit_until(lambda: len(workers() - old) == 4 and not any(map(is_alive, old)), "the workers were replaced")
        if server == "gunicorn":  # its old workers end before the new ones have loaded, and so does their trainer
            trainer = status_of(run)["tasks"][0]["pid"]
        os.kill(trainer, signal.SIGKILL)
        visit_until(lambda: len(workers()) == 4 and status_of(run)["tasks"][0]["pid"] != trainer, "a new trainer")
        visit_until(lambda: status_of(run).get("promoted_version") is not None, "a promotion")
        command.until(lambda: status_of(run)["steps"] > len(visitors.accepted) - 256, "the trainer had caught up")
        visitors.visit(100)
        visitors.pay_all()
        os.kill(min(workers()), signal.SIGKILL)
        killed_at = time.monotonic()
        time.sleep(1)
        command.process.terminate()
        command.wait()
        command.leaves_nothing()
    counts = Counter(map(float, replayed(run)))
    lost = [killed_at - at for observation, at in visitors.accepted.items() if observation not in counts]
    print(f"{len(visitors.accepted)} rewards; the kill lost {len(lost)}, of its last {max(lost, default=0):.2f} s")
    assert set(counts.values()) == {1}
    assert max(lost, default=0) < 1
