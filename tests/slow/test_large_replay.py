"""A DQN run whose replay takes 2 GB. It needs 5 GB of disk. Run it with -s to see the figures."""

import json
import sys

from processes import Command

SCRIPT = """
import json, resource, sys, time, gymnasium, numpy as np, tfdist

class Camera(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (10_000,)), gymnasium.spaces.Discrete(2)
    frame = np.full(10_000, 0.5, np.float32)

    def reset(self, *, seed=None, options=None):
        return self.frame, {}

    def step(self, action):
        return self.frame, 1.0, False, False, {}

class Timer(tfdist.Callback):
    saves, last_update = [], None

    def on_update(self, update):
        self.last_update = time.monotonic()
        return update.steps > 50_000 and len(self.saves) >= int(sys.argv[1])

    def on_checkpoint(self, saved):
        if saved.steps > 50_000:
            self.saves.append((self.last_update, time.monotonic()))

algorithm = {"name": "dqn", "replay_steps": 50_000, "samples_per_insert": 0.5, "minibatch_steps": 32}
tfdist.train(env=Camera, algorithm=algorithm, model={"hidden": [4]}, workers=1, steps=10**9, evaluation=False,
             checkpoints={"every_seconds": 5, "keep": 1}, directory="run", callbacks=[Timer()])
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
json.dump({"peak_kb": peak, "saves": Timer.saves}, open("figures.json", "w"))
"""


def test_a_large_replay_is_cheap_to_keep_across_a_resume(tmp_path):
    def run(saves):
        with Command([sys.executable, "-c", SCRIPT, saves], tmp_path) as command:
            output = command.succeeds(380)
        return output, json.loads((tmp_path / "figures.json").read_text())

    (output, first), (_, resumed) = run(2), run(0)
    (began, ended), (next_began, _) = first["saves"][:2]
    share, growth = (ended - began) / (next_began - began), resumed["peak_kb"] / first["peak_kb"]
    print(f"A save takes {ended - began:.1f} s, {share:.1%} of the time; a resume takes {growth:.2f} times the memory.")
    assert next(tmp_path.glob("run/checkpoints/step-*.zip")).stat().st_size > 2e9
    assert (share < 0.1, growth < 1.25, "under a tenth of the time" in output) == (True, True, True)
