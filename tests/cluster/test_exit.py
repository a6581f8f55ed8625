"""A program that ends at an awkward moment."""

import signal
import sys

import pytest
import toys
from processes import Command

import tfdist
from tfdist.run.checkpoints import Checkpoint, newest_first

LOSES_ITS_PS = """
import os, signal, tfdist
from processes import status_of, wait_until

with tfdist.Chief(env="toys:Match", workers=1, timeouts={"lease": 3}, inference="tensorflow", directory="run") as chief:
    chief.episodes(1)
    (ps,) = wait_until(lambda: [task["pid"] for task in status_of("run")["tasks"] if task["job"] == "ps"], "the ps")
    os.kill(ps, signal.SIGKILL)
"""
SWAPS_POLICIES = """
import threading, time, keras, numpy as np, tensorflow as tf, toys
from alone import Alone
from tfdist.live.serving import Serving

class Laborious(keras.layers.Dense):
    def call(self, x):
        return super().call(x) + tf.reduce_min((square := tf.fill([2000, 2000], x[0, 0])) @ square)

run = Alone(toys.Match, model=keras.Sequential([Laborious(2)]))
serving, swapped = Serving(np.random.default_rng(0)), threading.Event()

def swap(snapshot):  # as the thread of an agent that is never closed does
    while True:
        serving.swap(run.program, snapshot, "")
        swapped.set()

threading.Thread(target=swap, args=[run.snapshot()], daemon=True).start()
assert swapped.wait(60)
time.sleep(0.1)  # until it is well inside the next call
"""
ENDS_SLOWLY = """
import sys, time, types

class SlowToFree:  # so that Python is still shutting down when a thread's call returns
    def __del__(self, sleep=time.sleep):
        sleep(4)

sys.modules["held"] = types.ModuleType("held")
sys.modules["held"].value = SlowToFree()
"""


@pytest.mark.parametrize("program", [LOSES_ITS_PS, SWAPS_POLICIES], ids=["its ps died", "a policy is being loaded"])
def test_a_program_exits_0_though_a_thread_is_in_tensorflow(program, tmp_path):
    with Command([sys.executable, "-c", program + ENDS_SLOWLY], tmp_path) as command:
        command.succeeds()
        command.leaves_nothing()


def test_ctrl_c_between_a_batch_and_its_update_saves_no_step_that_was_not_learned_from(tmp_path):
    class Interrupt(tfdist.Callback):
        episodes = 0

        def on_episode(self, episode):
            self.episodes += 1
            if self.episodes == 3:  # the first of the second batch
                signal.raise_signal(signal.SIGINT)

    small = {"algorithm": {"batch_steps": 10, "unroll_steps": 10}, "xla": False, "inference": "tensorflow"}
    with pytest.raises(KeyboardInterrupt):
        tfdist.train(small, env=toys.Match, workers=1, evaluation=False, directory=tmp_path, callbacks=[Interrupt()])
    counters = Checkpoint.read(newest_first(tmp_path / "checkpoints")[0]).about["counters"]
    assert (counters["steps"], counters["updates"]) == (20, 2)
