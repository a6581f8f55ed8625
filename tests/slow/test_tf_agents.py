"""TF-Agents pins old versions of its dependencies, so it goes in a folder of its own."""

import sys

import pytest
from processes import TF_AGENTS, Command, install_beside

SCRIPT = """
import numpy as np
import tfdist
from tf_agents.environments import py_environment
from tf_agents.specs import array_spec
from tf_agents.trajectories import time_step

class Game(py_environment.PyEnvironment):
    episodes = 0
    def observation_spec(self):
        return {"x": array_spec.BoundedArraySpec((1,), np.float32, 0, 1)}
    def action_spec(self):
        return array_spec.BoundedArraySpec((), np.int32, 2, 4)
    def _reset(self):
        self.episodes += 1
        return time_step.restart({"x": np.zeros(1, np.float32)})
    def _step(self, action):
        assert self.action_spec().check_array(action) and 2 <= action <= 4
        end = time_step.truncation if self.episodes % 2 else time_step.termination
        return end({"x": np.ones(1, np.float32)}, 1.0)

with tfdist.Chief(env=Game, workers=1, envs_per_worker=1) as chief:
    batch = next(chief.batches(batch_steps=2, unroll_steps=2))
print("FLAGS", batch.truncated.ravel().tolist(), batch.terminated.ravel().tolist())
"""


@pytest.mark.timeout(1200)
def test_a_real_py_environment_is_adapted_with_truncation_kept_apart(tmp_path):
    env = install_beside(tmp_path, *TF_AGENTS)
    (tmp_path / "script.py").write_text(SCRIPT)
    with Command([sys.executable, "script.py"], tmp_path, {**env, "TF_USE_LEGACY_KERAS": "1"}) as command:
        assert "FLAGS [True, False] [False, True]" in command.succeeds(600)
