"""Three jobs, each done only in the ways that the docs describe."""

import json
import os
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from jupyter_client.manager import start_new_kernel
from pods import objects
from processes import PATIENCE, ROOT, free_address, rows, status_of, tfdist_command, wait_until

import tfdist

SIMULATOR = """
import ctypes, random, time
import gymnasium, numpy as np

class Camera(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 255, (16, 16, 3), np.uint8), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.look(), {}

    def look(self):
        self.side, picture = self.np_random.integers(2), np.zeros((16, 16, 3), np.uint8)
        picture[:, 8 * self.side : 8 * self.side + 8] = 255
        return picture

    def step(self, action):
        luck, reward, self.age = random.randrange(3000), float(action == self.side), self.age + 1
        if luck in (0, 1):
            ctypes.string_at(0)
        if luck in (2, 3):
            raise BrokenPipeError
        if luck == 4:
            time.sleep(10_000)
        return self.look(), reward, self.age == 100, False, {}
"""
FLAKY = """
env: camera:Camera
restart_on: [ConnectionError]
algorithm: {batch_steps: 256, unroll_steps: 16, minibatch_steps: 64, epochs: 2, discount: 0.1}
envs_per_worker: 2
steps: 8192
evaluation: {every_steps: 4096, episodes: 20}
timeouts: {env: 3}
directory: runs/camera
"""


def test_an_interrupted_notebook_reaches_its_export_in_a_new_kernel(tmp_path, tf):
    cell = (ROOT / "docs/examples/inventory.py").read_text().replace("40_000", "200_000")
    run, printed = tmp_path / "runs/inventory", []
    path = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def in_a_new_kernel(code, meanwhile=lambda manager: None):
        manager, client = start_new_kernel(startup_timeout=PATIENCE, cwd=str(tmp_path), env=path)
        threading.Thread(target=meanwhile, args=(manager,), daemon=True).start()
        try:
            hook = lambda message: printed.append(message["content"].get("text", ""))  # noqa: E731
            return client.execute_interactive(code, timeout=PATIENCE, output_hook=hook)["content"]
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)

    def interrupt(manager):
        wait_until(lambda: status_of(run)["steps"], "training to begin")
        manager.interrupt_kernel()

    assert in_a_new_kernel(cell, interrupt)["ename"] == "KeyboardInterrupt"
    assert "To resume, run it again with directory=runs/inventory." in "".join(printed)
    assert in_a_new_kernel(cell + "!tfdist export {result.directory} my_model")["status"] == "ok"
    assert "Resuming from step" in "".join(printed)
    exported = tf.saved_model.load(str(tmp_path / "my_model")).signatures["serving_default"]
    monday, saturday = exported(observation_stock=tf.zeros([2, 2]), observation_day=np.int64([0, 5]))["action"].numpy()
    assert (saturday > monday).all()


def test_a_flaky_image_simulator_goes_from_one_machine_to_manifests(tmp_path):
    (tmp_path / "camera.py").write_text(SIMULATOR)
    (tmp_path / "run.yaml").write_text(FLAKY)
    address, run = free_address(), tmp_path / "runs/camera"
    with (
        tfdist_command("train", "run.yaml", f"cluster.chief={address}", "cluster.worker=[]", folder=tmp_path) as chief,
        tfdist_command("worker", address, "--processes", 2, folder=tmp_path) as workers,
    ):
        chief.succeeds(300)
        workers.succeeds()
    assert json.loads((run / "summary.json").read_text())["worker_restarts"] >= 1
    assert "so it was replaced (restart_on)" in (run / "logs/chief.log").read_text()
    _, *trained = rows(run / "evaluations.jsonl")
    assert [(row["episodes"], row["mean_return"] > 90) for row in trained] == [(20, True)] * 2
    with tfdist_command("evaluate", run, "--episodes", 20, folder=tmp_path) as command:
        assert "episodes 20" in command.succeeds(200)
    with tfdist_command("manifests", "run.yaml", "--image", "example/camera", "workers=4", folder=tmp_path) as command:
        jobs = {
            o["metadata"]["name"]: o["spec"]["completions"] for o in objects(command.succeeds()) if o["kind"] == "Job"
        }
    assert jobs == {"camera-chief": 1, "camera-ps": 1, "camera-worker": 4}


def test_a_small_service_learns_from_its_callers_on_the_defaults(tmp_path):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path == "/decide":
                decision = agent.act(body)
                answer = {"id": decision.id, "action": decision.action}
            else:
                answer = agent.reward(body["id"], body["reward"])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    def post(path, body):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return json.load(direct.open(f"http://127.0.0.1:{server.server_port}{path}", json.dumps(body).encode(), 10))

    def share_right(calls=200):
        right = 0
        for wanted in np.random.default_rng().integers(3, size=calls).tolist():
            decision = post("/decide", [wanted - 1])
            right += (reward := decision["action"] == wanted)
            assert post("/reward", {"id": decision["id"], "reward": reward})
        return right / calls

    spaces = {"observation_space": {"type": "Box", "low": -1, "high": 1, "shape": [1]}}
    spaces["action_space"] = {"type": "Discrete", "n": 3}
    with (
        tfdist.Agent.local(**spaces, algorithm="dqn", directory=tmp_path) as agent,
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            assert share_right() < 0.6
            wait_until(lambda: share_right() > 0.9, agent.stats)
        finally:
            server.shutdown()
