"""What the process that times a spare env finds out, and what that env is shown."""

import contextlib
import logging
import queue
from functools import partial

import pytest

import tfdist
from tfdist.cluster.control.plan import RunPlan
from tfdist.cluster.local_tasks import LocalTasks
from tfdist.cluster.processes.supervised_tasks import make_scratch
from tfdist.cluster.spec import place
from tfdist.cluster.task_start import Launch, PackedEnv
from tfdist.envs.factories import EnvFactory

MIB = 2**20
SIMULATOR = """
import gymnasium, numpy as np, os, pathlib

ASSETS = []

class World(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, dies_in_close):
        self.dies_in_close = dies_in_close
        self.terrain = np.ones(120 * 2**20, np.uint8)
        ASSETS[:] = ASSETS or [np.ones(40 * 2**20, np.uint8)]
        pathlib.Path(__file__).with_name("gpus").write_text(os.environ["CUDA_VISIBLE_DEVICES"])

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 0.0, True, False, {}

    def close(self):
        if self.dies_in_close:
            os._exit(3)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("timing")
    (folder / "large_world.py").write_text(SIMULATOR)
    return folder


@pytest.fixture(scope="module")
def timings(folder):
    """The env's timing, by whether its process dies as it closes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("TFDIST_ENV_GPUS", "3")
        launch = partial(Launch, scratch=make_scratch())
        config = tfdist.Config(env="large_world:World", start_method="exec")
        with contextlib.closing(LocalTasks(launch, config, print, logging.getLogger(), None)) as tasks:
            return {dies: time_env(tasks, config, dies) for dies in (False, True)}


def time_env(tasks, config, dies_in_close):
    config = config.model_copy(update={"env_kwargs": {"dies_in_close": dies_in_close}})
    setups = RunPlan(config, place(config), 0, "session").setups_for_timing()
    results = queue.Queue()
    tasks.time_env(PackedEnv.of(EnvFactory.for_training(config)), setups, results.put)
    return results.get(timeout=100)


def test_the_memory_of_each_env_is_told_from_that_of_each_process(timings):
    assert 40 * MIB <= timings[False].process_bytes < 80 * MIB
    assert 110 * MIB <= timings[False].env_bytes < 130 * MIB


def test_an_env_that_dies_as_it_closes_is_still_timed(timings):
    assert timings[True].process_bytes >= 160 * MIB


def test_an_env_sees_the_gpus_that_are_listed_for_envs(timings, folder):
    assert (folder / "gpus").read_text() == "3"
