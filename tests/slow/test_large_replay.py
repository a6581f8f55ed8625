"""A DQN run whose replay takes 1 GB. It needs 3 GB of disk. Run it with -s to see the figures."""

import json
import sys

from processes import Command

SCRIPT = """
import json, resource, sys, time, gymnasium, numpy as np, psutil, tfdist

steps, every_steps, step_seconds = json.loads(sys.argv[1])

class Camera(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (10_000,)), gymnasium.spaces.Discrete(2)
    frame = np.full(10_000, 0.5, np.float32)

    def reset(self, *, seed=None, options=None):
        return self.frame, {}

    def step(self, action):
        time.sleep(step_seconds)
        return self.frame, 1.0, False, False, {}

class Meter(tfdist.Callback):
    updates, written = [], []

    def on_update(self, update):
        self.updates.append(time.monotonic())

    def on_checkpoint(self, saved):
        self.written.append(psutil.Process().io_counters().write_chars)

algorithm = {"name": "dqn", "replay_steps": 25_000, "samples_per_insert": 0.5, "minibatch_steps": 32, "batch_steps": 64}
tfdist.train(env=Camera, algorithm=algorithm, model={"hidden": [4]}, workers=0, steps=steps, evaluation=False,
             checkpoints={"every_steps": every_steps, "every_seconds": 999}, directory="run", callbacks=[Meter()],
             xla=False)
gaps = np.diff(Meter.updates[3:])
figures = {"usual": np.median(gaps), "longest": gaps.max(), "bytes": np.diff(Meter.written).tolist()}
json.dump(figures | {"peak_kb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}, open("figures.json", "w"))
"""


def test_a_large_replay_is_cheap_to_keep_across_a_resume(tmp_path):
    def run(*arguments):
        with Command([sys.executable, "-c", SCRIPT, json.dumps(arguments)], tmp_path) as command:
            command.succeeds(380)
        return json.loads((tmp_path / "figures.json").read_text())

    filled = run(25_600, None, 0)
    resumed = run(25_600 + 3 * 1280, 1280, 0.002)  # a twentieth of the replay is new at each save
    written = max(resumed["bytes"])
    growth = resumed["peak_kb"] / filled["peak_kb"]
    on_disk = sum(path.stat().st_size for path in tmp_path.glob("run/checkpoints/**/*"))
    print(
        f"Between updates: usually {resumed['usual']:.2f} s, at most {resumed['longest']:.2f} s. A save writes "
        f"{written / 1e6:,.0f} MB, and {on_disk / 1e6:,.0f} MB are kept. A resume takes {growth:.2f} times the memory."
    )
    assert (written < 0.13e9, 2e9 < on_disk < 2.4e9, growth < 1.25) == (True, True, True)
