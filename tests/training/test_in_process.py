"""With `workers=0`, the envs run in the caller's process, and the run is otherwise the same."""

import bdb
import os
import random
import signal
import sys
import threading
from types import SimpleNamespace

import gymnasium
import keras
import numpy as np
import pexpect
import psutil
import pytest
from in_process import QUICK
from processes import status_of

import tfdist
from tfdist.reporting.progress import describe

SMALL = {**QUICK, "model": {"hidden": [8]}, "algorithm": {"batch_steps": 64, "unroll_steps": 16, "epochs": 1}}


class Watched(gymnasium.Wrapper):
    """Tells `on_step` of each step."""

    def __init__(self, on_step=lambda env: None, on_close=lambda: None):
        super().__init__(gymnasium.make("CartPole-v1", max_episode_steps=20))
        self.on_step = on_step
        self.on_close = on_close
        self.level = 0

    def step(self, action):
        self.on_step(self)
        return super().step(action)

    def close(self):
        self.on_close()


def train(tmp_path, on_step=lambda env: None, on_close=lambda: None, **settings):
    usual = {**SMALL, "steps": 128, "evaluation": {"episodes": 2}, "directory": tmp_path / "run"}
    return tfdist.train(env=lambda: Watched(on_step, on_close), **usual | settings)


def footprint():
    process = psutil.Process()
    return {*process.children(), *(c.laddr for c in process.net_connections("all") if c.status == "LISTEN")}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A finished run, with what its envs have seen of their process."""
    run = SimpleNamespace(threads=set(), closed=[], before=footprint(), during=None)

    def on_step(env):
        if not run.threads:
            run.during = footprint()
        run.threads.add((os.getpid(), threading.get_ident()))

    unused = {"timeouts": {"env": 5}, "start_method": "exec"}
    folder = tmp_path_factory.mktemp("in_process")
    run.result = train(folder, on_step, lambda: run.closed.append(True), steps=192, **unused)
    return run


def test_every_env_is_stepped_by_the_calling_thread(run):
    assert (run.threads, run.result.evaluation.episodes) == ({(os.getpid(), threading.get_ident())}, 2)


def test_it_has_no_cluster(run):
    assert run.during <= run.before


def test_the_error_of_an_env_keeps_its_frames_for_a_debugger(tmp_path):
    with pytest.raises(tfdist.EnvError, match="raised at step 1") as raised:
        train(tmp_path, lambda env: 1 / 0)
    assert isinstance(raised.value.__cause__, ZeroDivisionError)


def test_each_env_is_closed_once(run):
    assert len(run.closed) == 4 + 2


def test_the_callers_global_generators_are_left_alone(tmp_path):
    def draws_after(action):
        random.seed(5)
        np.random.seed(5)
        action()
        return random.random(), np.random.random()

    with tfdist.Chief(
        env=lambda: Watched(lambda env: (random.random(), np.random.random())), **SMALL | {"xla": None, "algorithm": {}}
    ) as chief:
        assert draws_after(lambda: chief.episodes(3)) == draws_after(lambda: None)


def test_ctrl_c_inside_an_env_saves_the_run(tmp_path):
    steps = iter(range(10**6))

    def interrupt(env):
        if next(steps) == 200:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, interrupt, steps=10**6, evaluation=False)
    assert status_of(tmp_path / "run")["state"] == "stopped"
    assert tfdist.load_policy(tmp_path / "run").version in (3, 4)


def quit_debugger(*_):
    raise bdb.BdbQuit


class QuitsDebugger(tfdist.Callback):
    on_update = quit_debugger


@pytest.mark.parametrize(
    "settings",
    [{"on_step": quit_debugger, "restart_on": [Exception], "env_threads": True}, {"callbacks": [QuitsDebugger()]}],
    ids=["env", "callback"],
)
def test_quitting_a_debugger_stops_the_run_as_ctrl_c_does(settings, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, evaluation=False, **settings)
    assert status_of(tmp_path / "run")["state"] == "stopped"


def test_quitting_a_debugger_stops_a_chief_as_ctrl_c_does():
    with (
        pytest.raises(KeyboardInterrupt),
        tfdist.Chief(env=lambda: Watched(quit_debugger), **QUICK | {"xla": None}) as chief,
    ):
        chief.episodes(1)


def test_an_error_says_that_its_env_is_for_evaluation(tmp_path):
    with pytest.raises(tfdist.EnvError, match=r"^evaluation env \d+ .* raised at step 1"):
        train(tmp_path, evaluation={"episodes": 1, "env": lambda: Watched(lambda env: 1 / 0)})


def test_the_status_lists_only_the_chief(run):
    assert [task["job"] for task in status_of(run.result.directory)["tasks"]] == ["chief"]


def test_the_status_of_a_run_that_has_ended_has_no_rates(run):
    status = status_of(run.result.directory)
    assert (status["steps_per_second"], status["bottleneck"], status["tasks"][0]["steps_per_second"]) == (None,) * 3


def test_the_line_of_a_killed_run_says_nothing_of_the_present(run):
    stale = {"state": "lost", "steps_per_second": 9, "bottleneck": "envs", "tasks": [{"job": "worker"}]}
    line = describe(status_of(run.result.directory) | stale)
    assert [part.split()[0] for part in line.split(" | ")] == ["steps", "return", "evaluation"]


def test_env_threads_give_the_same_weights(run, tmp_path):
    threads = set()
    threaded = train(tmp_path, lambda env: threads.add(threading.get_ident()), env_threads=True, steps=192)
    assert (len(threads), threaded.weights_sha256) == (4 + 2, run.result.weights_sha256)


def test_set_env_reaches_the_envs(tmp_path):
    class Raise(tfdist.Callback):
        def on_update(self, update):
            update.run.set_env(level=update.policy_version)

    levels = []
    train(tmp_path, lambda env: levels.append(env.level), steps=192, evaluation=False, callbacks=[Raise()])
    assert levels == [0] * 64 + [1] * 64 + [2] * 64


def test_settings_for_processes_are_named_as_unused(run):
    log = (run.result.directory / "logs/chief.log").read_text()
    assert "start_method, timeouts.env are not used: workers=0" in log


def loops_over_time():
    """Its graph holds a loop, which is a function in the graph's library."""
    observations = keras.Input((4,))
    features = keras.layers.LSTM(4)(keras.layers.Reshape((4, 1))(observations))
    return keras.Model(
        observations, {"logits": keras.layers.Dense(2)(features), "value": keras.layers.Dense(1)(features)}
    )


def test_a_model_with_a_loop_has_its_gradients_computed(tmp_path):
    algorithm = {"name": "a3c", "batch_steps": 32, "unroll_steps": 16}
    assert train(tmp_path, model=loops_over_time, algorithm=algorithm, evaluation=False).updates == 4


def test_breakpoint_in_an_env_prompts_in_a_terminal(tmp_path):
    (tmp_path / "paused.py").write_text(
        "import gymnasium\n"
        "class Paused(gymnasium.Wrapper):\n"
        "    def __init__(self):\n"
        "        super().__init__(gymnasium.make('CartPole-v1'))\n"
        "    def step(self, action):\n"
        "        answer = 6 * 7\n"
        "        breakpoint()\n"
        "        return super().step(action)\n"
    )
    words = ["-m", "tfdist", "train", "env=paused:Paused", "workers=0", "xla=false", "inference=tensorflow"]
    with pexpect.spawn(sys.executable, words, cwd=str(tmp_path), timeout=120) as terminal:
        terminal.expect_exact("(Pdb)")
        terminal.sendline("print('answer is', answer)")
        terminal.expect_exact("answer is 42")
        drawn_meanwhile = terminal.expect([r"\x1b\[2K", pexpect.TIMEOUT], timeout=1) == 0
        terminal.sendline("quit")
        if terminal.expect([pexpect.EOF, r"Quit anyway\?"]):  # Python 3.14 asks
            terminal.sendline("y")
            terminal.expect(pexpect.EOF)
    assert not drawn_meanwhile
    assert (terminal.exitstatus, b"Traceback" in terminal.before) == (130, False)
