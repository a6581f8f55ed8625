"""Kills, freezes and partitions the tasks of a cluster on test hosts, starting again what dies, as a kubelet would."""

import contextlib
import itertools
import json
import random
import sys
import time
from collections import defaultdict
from statistics import median

import psutil
import pytest
from network import Network
from processes import is_alive, rows, status_of, wait_until

from tfdist.cli import main

LEASE = 4
HOSTS = {"chief": ("chief", 0), "ps": ("ps", 0), "worker-0": ("worker", 0), "worker-1": ("worker", 1)}
CONFIG = {
    "env": "CartPole-v1",
    "algorithm": {
        "name": "audited:AuditedPPO",
        "batch_steps": 1024,
        "unroll_steps": 64,
        "learning_rate": {"start": 3e-4, "end": 0},
        "epochs": 4,
    },
    "directory": "run",
    "evaluation": False,
    "checkpoints": {"every_seconds": 3},
    "timeouts": {"lease": LEASE},
    "cluster": {"chief": "chief:2222", "ps": "ps:2222", "worker": ["worker-0:2222", "worker-1:2222"]},
}


class Cluster:
    def __init__(self, network, folder):
        self.network, self.folder, self.steps, self.tasks = network, folder, 10**9, {}
        (folder / "run.json").write_text(json.dumps(CONFIG))
        (folder / "audit.txt").touch()
        network.add(*HOSTS)
        network.publish_names()
        for host in HOSTS:
            self.start(host)
        self.recover(time.time())

    def start(self, host):
        job, index = HOSTS[host]
        words = [
            sys.executable,
            "-m",
            "tfdist",
            "task",
            "run.json",
            f"steps={self.steps}",
            "--job",
            job,
            "--index",
            index,
        ]
        self.tasks[host] = self.network.start(host, words)

    def audit(self):
        return [line.split() for line in (self.folder / "audit.txt").read_text().split("\n")[:-1]]

    def recover(self, since):
        """Waits until every task is back and training goes on."""

        def whole():
            for host, task in self.tasks.items():
                assert task.process.poll() is None, f"{host} gave up:\n{task.output}"
            status, audit = status_of(self.folder / "run"), self.audit()
            pids = [task["pid"] for task in status["tasks"] if task["pid"] and is_alive(task["pid"])]
            return status["time"] > since and len(pids) == len(HOSTS) and len(audit) > 1 and float(audit[-2][0]) > since

        wait_until(whole, lambda: f"recovery:\n{self.tasks['chief'].output}")

    def kill(self, host):
        self.tasks[host].kill()
        self.start(host)

    def crash(self, host):
        """Only the process that does the work, which its supervisor replaces."""
        (pid,) = [task["pid"] for task in status_of(self.folder / "run")["tasks"] if task["name"].startswith(host)]
        psutil.Process(pid).kill()
        wait_until(lambda: not is_alive(pid), "it to die")

    def freeze(self, host):
        family = self.tasks[host].family()
        for process in family:
            process.suspend()
        time.sleep(LEASE + 2)
        for process in family[::-1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()

    def partition(self, host):
        self.network.plug(host, False)
        time.sleep(LEASE + 2)
        self.network.plug(host, True)

    def suffer(self, faults):
        """Prints how long training stood still, and how long after each fault's end all was as before."""
        times = defaultdict(list)
        for fault, host in faults:
            began = time.time()
            getattr(self, fault)(host)
            ended = time.time()
            self.recover(ended)
            updates = [began, *(float(line[0]) for line in self.audit() if float(line[0]) > began)]
            stall = max(later - earlier for earlier, later in itertools.pairwise(updates))
            times[fault, HOSTS[host][0]].append((stall, time.time() - ended))
        for (fault, job), found in sorted(times.items()):
            stall, back = map(median, zip(*found, strict=True))
            print(f"{fault:10} {job:7} x{len(found)}  stood still {stall:5.1f} s  whole again after {back:5.1f} s")

    def finish(self, more_steps):
        """The last fault: the chief is killed, and comes back with an end in sight."""
        self.tasks["chief"].kill()  # first, or it could pass the end before it is told of it
        self.steps = 1024 * len(self.audit()) + more_steps
        self.start("chief")
        output = self.tasks["chief"].succeeds(400)
        for task in self.tasks.values():
            task.succeeds(30)
            task.leaves_nothing()
        digests = [digest for line in self.audit() for digest in line[1:]]
        assert len(set(digests)) == len(digests), "an unroll was trained on twice"
        steps = [row["steps"] for row in rows(self.folder / "run/metrics.jsonl")]
        summary = json.loads((self.folder / "run/summary.json").read_text())
        assert steps == sorted(set(steps))
        assert summary["steps"] == steps[-1] == 1024 * summary["updates"] <= 64 * len(digests)
        return output


def test_training_goes_on_through_a_few_faults_and_the_log_says_what_was_lost(tmp_path):
    with Network(tmp_path) as network:
        cluster = Cluster(network, tmp_path)
        cluster.suffer([("crash", "worker-0"), ("crash", "ps"), ("partition", "worker-1"), ("freeze", "chief")])
        assert "Resuming from step" in cluster.finish(2048)
    log = (tmp_path / "run/logs/chief.log").read_text()
    assert "worker-1 on worker-1 has been silent for 4 s" in log
    assert log.count("steps were lost") >= 3


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_cartpole_is_solved_through_33_faults(tmp_path, capsys):
    kinds = [(fault, job) for fault in ("kill", "freeze", "partition", "crash") for job in ("chief", "ps", "worker")]
    choices = random.Random(0)
    faults = [
        (fault, job + choices.choice(["-0", "-1"]) * (job == "worker"))
        for fault, job in kinds * 3
        if (fault, job) != ("crash", "chief")
    ]
    choices.shuffle(faults)
    with Network(tmp_path) as network, capsys.disabled():
        cluster = Cluster(network, tmp_path)
        cluster.suffer(faults)
        cluster.finish(100_000)
    assert main(["evaluate", str(tmp_path / "run"), "--episodes", "100", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean_return"] >= 475
