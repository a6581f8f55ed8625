"""A cluster on test hosts that suffers faults. What exits is started again, as a kubelet would."""

import contextlib
import http.client
import itertools
import json
import random
import sys
import time
from collections import defaultdict, namedtuple
from statistics import median

import psutil
from processes import PATIENCE, is_alive, rows, status_of, wait_until

LEASE, BATCH, SAVE_EVERY, EVALUATE_EVERY = 4, 1024, 4096, 2048
WITH_WORKERS = {"chief": "chief:2222", "ps": "ps:2222", "worker": ["worker-0:2222", "worker-1:2222"]}
CARTPOLE = {
    "env": "CartPole-v1",
    "env_wrappers": ["stamped:Unhurried"],
    "algorithm": {"name": "audited:AuditedPPO", "batch_steps": BATCH, "unroll_steps": 64, "epochs": 4},
    "cluster": WITH_WORKERS,
    "evaluation": False,
}
WITH_LEARNERS = {
    **CARTPOLE,
    "algorithm": {"name": "ppo", "batch_steps": BATCH, "unroll_steps": 64, "minibatch_steps": 512, "epochs": 2},
    "cluster": {**WITH_WORKERS, "worker": ["worker-0:2222"], "learner": ["learner-0:2222", "learner-1:2222"]},
    "security": {"open": True},
}
DQN = {"name": "audited:AuditedDQN", "batch_steps": BATCH, "replay_steps": 20_000, "samples_per_insert": 4}
LIVE = {
    "observation_space": {"type": "Box", "low": -1, "high": 1, "shape": [4]},
    "action_space": {"type": "Discrete", "n": 3},
    "algorithm": DQN,
    "deployment": "gated",
    "cluster": {"chief": "chief:2222"},
}
# Learners refuse a user's algorithm, so the chief audits the built-in one.
AUDITING_PPO = """
from tfdist.config.algorithms import BUILT_IN
BUILT_IN["ppo"] = BUILT_IN["ppo"][0], "audited:AuditedPPO"
import tfdist.__main__
"""
SERVER_PROCESSES = 2
SERVE_KEY = {"TFDIST_SERVE_KEY": "key"}
Update = namedtuple("Update", "time step digests")


class Cluster:
    def __init__(self, network, folder, config, over_http=False):
        """The run is in `folder/disk`. Without an env, a host named service feeds it: an agent, or `tfdist serve`."""
        self.network, self.folder, self.run = network, folder, folder / "disk/run"
        self.config, self.steps, self.tasks, self.random = config, 10**9, {}, random.Random(0)
        self.updates, self._read = [], defaultdict(int)
        self.over_http = over_http
        common = {"checkpoints": {"every_steps": SAVE_EVERY}, "timeouts": {"lease": LEASE}, "directory": "disk/run"}
        shared = {
            key: config[key] for key in config.keys() & {"cluster", "security", "observation_space", "action_space"}
        }
        (folder / "run.json").write_text(json.dumps(config | common))
        (folder / "others.json").write_text(json.dumps(shared | common))
        listed = [[addresses] if isinstance(addresses, str) else addresses for addresses in config["cluster"].values()]
        hosts = [address.partition(":")[0] for address in itertools.chain(*listed)]
        hosts += [] if "env" in config else ["service"]
        self.members = len({*hosts, "ps"} | ({"evaluator"} if config.get("evaluation") else set()))
        self.members += (SERVER_PROCESSES - 1) * over_http  # their parent does not join
        network.add(*hosts)
        network.publish_names()
        for host in hosts:
            self.start(host)
        self.visitor = over_http and network.start("service", [sys.executable, "-c", "import chaos; chaos.visit()"])
        self.recover(time.time())

    def start(self, host):
        job, _, index = host.partition("-")
        role = ["--job", job, "--index", index or 0]
        if job == "chief":
            words = ["-c", AUDITING_PPO, "task", "run.json", f"steps={self.steps}", *role]
        elif job != "service":
            words = ["-m", "tfdist", "task", "others.json", *role]
        elif self.over_http:
            words = ["-m", "tfdist", "serve", "others.json", "record=record", "reward_timeout=2"]
            words += ["--fallback", "chaos:first_action", "--processes", SERVER_PROCESSES]
        else:
            words = ["-c", "import stamped; stamped.serve('chief:2222')"]
        env = {"TMPDIR": str(self.folder), **SERVE_KEY}
        self.tasks[host] = self.network.start(host, [sys.executable, *words], env=env)

    def audit(self):
        for path in sorted(self.folder.glob("audit-*.txt"), key=lambda path: path.stat().st_mtime):
            with path.open() as file:
                file.seek(self._read[path])
                for line in file.read().split("\n")[:-1]:
                    when, step, *digests = line.split()
                    self.updates.append(Update(float(when), int(step), digests))
                    self._read[path] += len(line) + 1
        return self.updates

    def recover(self, since, may_exit=()):
        """Waits until every task is back and training goes on. Each host in `may_exit` may fail once."""
        may_exit = set(may_exit)

        def is_whole():
            for host, task in self.tasks.items():
                if (code := task.process.poll()) is not None:
                    assert (host in may_exit, code) == (True, 1), f"{host} gave up:\n{task.output}"
                    assert "Traceback" not in task.output, task.output
                    task.leaves_nothing()
                    may_exit.remove(host)
                    self.start(host)
            assert not self.visitor or self.visitor.process.poll() is None, self.visitor.output
            status, updates = status_of(self.run), self.audit()
            alive = [task for task in status["tasks"] if task["pid"] and is_alive(task["pid"])]
            return status["time"] > since and len(alive) == self.members and updates[1:] and updates[-2].time > since

        wait_until(is_whole, lambda: f"recovery: {status_of(self.run)}\n{self.tasks['chief'].output[-3000:]}")

    def possible_faults(self):
        """Each kind of fault with each of its targets."""
        processes = [task["name"] for task in status_of(self.run)["tasks"] if task["job"] not in ("chief", "agent")]
        supervising = [host for host in self.tasks if host != "service" and self._process(host).children()]
        relaying = [host for host in self.tasks if host.startswith(("worker", "evaluator"))]
        relaying += ["chief"] if self.config.get("evaluation") and "evaluator" not in self.tasks else []
        return [
            *itertools.product(["kill", "kill_at_start", "freeze", "partition"], self.tasks),
            *itertools.product(["kill_supervisor", "freeze_supervisor"], supervising),
            *itertools.product(["crash_relay", "freeze_relay"], relaying),
            *itertools.product(["crash_server", "freeze_server"], ["service"] * self.over_http),
            *itertools.product(["crash"], processes),
            *[("fill_disk", "chief")] * 2,
        ]

    # The faults. Each returns the hosts whose tasks it may end.

    def kill(self, host):
        self.tasks[host].kill()
        self.start(host)

    def kill_at_start(self, host):
        self.kill(host)
        time.sleep(self.random.uniform(0.2, 6))
        self.kill(host)

    def crash(self, name):
        """Only the process that does the work, which its supervisor replaces."""
        (pid,) = [task["pid"] for task in status_of(self.run)["tasks"] if task["name"].startswith(name)]
        self._kill(psutil.Process(pid))

    def crash_relay(self, host):
        """The process that reads the shared buffers of the host's workers, and shares the weights with them."""
        self._kill(self._relay(host))

    def freeze_relay(self, host):
        self._suspend([self._relay(host)])

    def crash_server(self, host):
        """One of the processes of `tfdist serve`, which their parent replaces."""
        self._kill(self._server(host))

    def freeze_server(self, host):
        self._suspend([self._server(host)])

    def freeze(self, host):
        self._suspend(self.tasks[host].family())

    def partition(self, host):
        self.network.plug(host, False)
        time.sleep(LEASE + 2)
        self.network.plug(host, True)

    def kill_supervisor(self, host):
        self._supervisor(host).kill()
        self.tasks[host].wait(30)
        return self._ended_with(host)

    def freeze_supervisor(self, host):
        self._suspend([self._supervisor(host)])
        return self._ended_with(host)

    def fill_disk(self, host):
        filler = self.run.with_name("filler")
        with filler.open("wb", 0) as file:

            def fill():
                with contextlib.suppress(OSError):
                    while True:
                        file.write(bytes(65536))
                return self.tasks[host].process.poll() is not None

            wait_until(fill, "the chief to give up")
        assert "No space left on device" in self.tasks[host].output
        filler.unlink()
        return self._ended_with(host)

    def _ended_with(self, host):
        """A chief that fails tells the other tasks, and they exit too."""
        return self.tasks.keys() - {"service"} if host == "chief" else {host}

    def _process(self, host):
        return psutil.Process(self.tasks[host].pid)

    def _supervisor(self, host):
        (supervisor,) = self._process(host).children()
        return supervisor

    def _relay(self, host):
        """The supervisor's one child that is no task."""

        def find():
            others = [child for child in self._supervisor(host).children() if child.pid not in self._member_pids()]
            return others[0] if len(others) == 1 else None

        return wait_until(find, "the status to list every task")

    def _server(self, host):
        def find():
            return [child for child in self._process(host).children() if child.pid in self._member_pids()]

        return self.random.choice(wait_until(find, "the status to list the server's processes"))

    def _member_pids(self):
        return {task["pid"] for task in status_of(self.run)["tasks"]}

    def _kill(self, process):
        process.kill()
        wait_until(lambda: not is_alive(process.pid), "it to die")

    def _suspend(self, processes):
        for process in processes:
            process.suspend()
        time.sleep(LEASE + 2)
        for process in processes[::-1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()

    def suffer(self, faults):
        """Prints how long training stood still, and how long after each fault's end all was as before."""
        times = defaultdict(list)
        for fault, target in faults:
            print(fault, target, file=sys.stderr)
            began = time.time()
            may_exit = getattr(self, fault)(target)
            ended = time.time()
            self.recover(ended, may_exit or ())
            updates = [began, *(update.time for update in self.updates if update.time > began)]
            stall = max(later - earlier for earlier, later in itertools.pairwise(updates))
            times[fault, target.partition("-")[0]].append((stall, time.time() - ended))
        for (fault, job), found in sorted(times.items()):
            stall, back = map(median, zip(*found, strict=True))
            print(f"{fault:18} {job:9} x{len(found)}  stood still {stall:5.1f} s  whole again after {back:5.1f} s")

    def finish(self, more_steps):
        """The last fault: the chief is killed, and comes back with an end in sight. Returns what it printed."""
        self.tasks["chief"].kill()  # first, or it could pass the end before it is told of it
        self.steps = self.audit()[-1].step + BATCH + more_steps
        self.start("chief")
        output = self.tasks["chief"].succeeds(400)
        for host in self.tasks.keys() - {"service"}:
            self.tasks[host].succeeds(30)
            self.tasks[host].leaves_nothing()
        self._check_the_counts()
        return output

    def _check_the_counts(self):
        updates = self.audit()
        # Agents send their decisions again to a trainer that has lost them, so its lost updates do not count.
        counted = updates if "env" in self.config else list({update.step: update for update in updates}.values())
        digests = [digest for update in counted for digest in update.digests]
        assert len(set(digests)) == len(digests), "a step was trained on twice"
        lost = [earlier.step + BATCH - later.step for earlier, later in itertools.pairwise(updates)]
        assert 0 <= min(lost) <= max(lost) <= SAVE_EVERY
        steps = [row["steps"] for row in rows(self.run / "metrics.jsonl")]
        summary = json.loads((self.run / "summary.json").read_text())
        assert steps == sorted(set(steps))
        assert summary["steps"] == steps[-1] == BATCH * summary["updates"] == updates[-1].step + BATCH
        if self.config.get("evaluation"):
            first, *evaluated = [row["steps"] for row in rows(self.run / "evaluations.jsonl")]
            assert first == 0
            count = steps[-1] // EVALUATE_EVERY  # one that fell due as the chief failed comes an update later
            assert [step // EVALUATE_EVERY for step in evaluated[:count]] == list(range(1, count + 1))
            assert evaluated[count:] in ([], [steps[-1]])
            assert evaluated[-1] == steps[-1]
        print(
            f"{len(digests):,} steps, none twice; at most {max(lost):,} lost at a time, of {SAVE_EVERY:,} between saves"
        )


def first_action(observation):
    return 0


def visit():
    """Calls `tfdist serve` for ever, and pays as `stamped.serve` does. Only a refusal or a hang ends it."""
    chance = random.Random()
    connection = http.client.HTTPConnection("127.0.0.1:8000", timeout=PATIENCE)

    def post(path, **body):
        if chance.random() < 0.05:  # so that any process may answer, and some rewards reach another one
            connection.close()
        connection.request("POST", path, json.dumps(body), {"Authorization": f"Bearer {SERVE_KEY['TFDIST_SERVE_KEY']}"})
        reply = connection.getresponse()
        assert reply.status == 200, reply.read()
        return json.load(reply)

    while True:
        features = [chance.uniform(-1, 1) for _ in range(4)]
        try:
            decision = post("/act", observation=features)
            reward = float(decision["action"] == 1 + (features[0] > 0)) if decision["action"] else 0.5
            post("/reward", id=decision["id"], reward=reward)
        except (ConnectionError, http.client.HTTPException):  # the server has been killed
            connection.close()
            time.sleep(0.1)
