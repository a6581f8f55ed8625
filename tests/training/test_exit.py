"""A program that ends at an awkward moment."""

import signal
import sys

import pytest
import toys
from in_process import QUICK
from processes import Command

import tfdist
from tfdist.store.checkpoints import Checkpoint, newest_first

LOSES_ITS_PS = """
import os, signal, sys, time, types, tfdist
from processes import status_of, wait_until

with tfdist.Chief(env="toys:Match", workers=1, timeouts={"lease": 3}, inference="tensorflow", directory="run") as chief:
    chief.episodes(1)
    (ps,) = wait_until(lambda: [task["pid"] for task in status_of("run")["tasks"] if task["job"] == "ps"], "the ps")
    os.kill(ps, signal.SIGKILL)

class SlowToFree:  # so that Python is still shutting down when the call to the ps times out
    def __del__(self, sleep=time.sleep):
        sleep(4)

sys.modules["held"] = types.ModuleType("held")
sys.modules["held"].value = SlowToFree()
"""
CALLS_FOR_EVER = """
import atexit, os, threading, time
atexit.register(time.sleep, 1)  # runs after tfdist's handler, and leaves the thread time to go on
from tfdist.core.threads import holding_exit

def call():
    while True:
        with holding_exit():
            os.write(1, b"in ")
            began.set()
            time.sleep(0.5)
            os.write(1, b"out ")

began = threading.Event()
threading.Thread(target=call, daemon=True).start()
began.wait()
"""
NEVER_CLOSES = """
import tfdist

chief = tfdist.Chief(env="toys:Match", workers=1, model={"hidden": [2]}, inference="tensorflow", directory="run")
for batch in chief.batches(steps=64, batch_steps=32, unroll_steps=2):
    chief.publish()
raise ValueError("a mistake in the loop")
"""
TRAINS_IN_A_DAEMON = """
import threading, tfdist

updated = threading.Event()

class Tell(tfdist.Callback):
    def on_update(self, update):
        updated.set()

settings = dict(env="toys:Match", workers=1, model={"hidden": [2]}, inference="tensorflow", callbacks=[Tell()])
threading.Thread(target=tfdist.train, kwargs=settings, daemon=True).start()
updated.wait()
"""


def test_a_program_that_never_closes_its_chief_saves_and_exits(tmp_path):
    with Command([sys.executable, "-c", NEVER_CLOSES], tmp_path) as command:
        assert command.wait(90) == 1
        command.leaves_nothing()
    assert Checkpoint.read(newest_first(tmp_path / "run/checkpoints")[0]).about["counters"]["steps"] == 64


def test_a_program_that_trains_in_a_daemon_thread_exits(tmp_path):
    with Command([sys.executable, "-c", TRAINS_IN_A_DAEMON], tmp_path) as command:
        command.wait(90)
        command.leaves_nothing()


def test_a_program_whose_ps_died_at_the_end_exits_0(tmp_path):
    with Command([sys.executable, "-c", LOSES_ITS_PS], tmp_path) as command:
        command.succeeds()
        command.leaves_nothing()


def test_exit_waits_only_for_the_call_under_way(tmp_path):
    with Command([sys.executable, "-c", CALLS_FOR_EVER], tmp_path) as command:
        assert command.succeeds() == "in out "


def test_ctrl_c_just_before_an_update_saves_no_step_that_was_not_learned_from(tmp_path):
    class Interrupt(tfdist.Callback):
        episodes = 0

        def on_episode(self, episode):
            self.episodes += 1
            if self.episodes == 3:  # the first of the second batch
                signal.raise_signal(signal.SIGINT)

    small = {"algorithm": {"batch_steps": 10, "unroll_steps": 10}, "model": {"hidden": [2]}, **QUICK}
    with pytest.raises(KeyboardInterrupt):
        tfdist.train(small, env=toys.Match, evaluation=False, directory=tmp_path, callbacks=[Interrupt()])
    counters = Checkpoint.read(newest_first(tmp_path / "checkpoints")[0]).about["counters"]
    assert (counters["steps"], counters["updates"]) == (20, 2)


SIGNALLED_IN_AN_IMPORT = """
import os, signal, sys
from tfdist.cli import main

class Careless:  # as the many modules that catch every exception round an optional import
    def find_spec(self, name, *_):
        if name == "tensorflow":
            try:
                os.kill(os.getpid(), signal.SIGTERM)
                sum(range(1000))
            except BaseException:
                pass

sys.meta_path.insert(0, Careless())
sys.exit(main([sys.argv[1], "env=toys:Match", "steps=1", "workers=1"]))
"""


@pytest.mark.parametrize("name", ["train", "check"])
def test_a_signal_that_comes_while_tensorflow_is_imported_is_not_lost(name, tmp_path):
    with Command([sys.executable, "-c", SIGNALLED_IN_AN_IMPORT, name], tmp_path) as command:
        assert command.wait() == 143
        command.leaves_nothing()
