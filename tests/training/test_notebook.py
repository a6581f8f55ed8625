import psutil
from jupyter_client.manager import start_new_kernel
from processes import PATIENCE, is_alive

CELL = """
import gymnasium, keras, numpy as np, tfdist

class Game(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 9, (1,)), gymnasium.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        return [0], {}
    def step(self, action):
        return [0], REWARD, True, False, {}

class Brain(keras.Model):
    def build(self, shape):
        self.bias = self.add_weight(shape=(2,), initializer="zeros")
    def call(self, observations):
        return observations + self.bias

with tfdist.Chief(env=Game, model=Brain(), workers=1, inference="tensorflow", directory="run") as chief:
    print("reward", chief.episodes(1)[0].rewards[0], "version", chief.policy.version)
    chief.publish()
    chief.episodes(1, reset_options={"fail": True})
"""


def test_a_cell_with_its_own_classes_can_be_run_again_after_an_error(tmp_path):
    manager, client = start_new_kernel(startup_timeout=PATIENCE, cwd=str(tmp_path))

    def run(code):
        printed = []
        hook = lambda message: printed.append(message["content"].get("text", ""))  # noqa: E731
        return client.execute_interactive(code, timeout=PATIENCE, output_hook=hook)["content"], "".join(printed)

    try:
        reply, printed = run(CELL.replace("REWARD", "1").replace("return [0], {}", "return [1 / (not options)], {}"))
        assert "reward 1.0 version 0" in printed
        assert reply["ename"] == "EnvError"
        assert "ZeroDivisionError" in reply["evalue"]

        reply, printed = run(CELL.replace("REWARD", "2"))
        assert (reply["status"], printed.strip()) == ("ok", "reward 2.0 version 1")
        assert not [child for child in psutil.Process(manager.provisioner.pid).children() if is_alive(child.pid)]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
