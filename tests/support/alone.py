"""The real sampler, engines and algorithms in one process, for tests of learning that need no cluster."""

import contextlib
import os
import re
from dataclasses import replace

import numpy as np
from processes import ROOT

from tfdist.config.loading import load_config
from tfdist.core.formats import NETWORK_REVISION
from tfdist.core.quiet import import_tensorflow
from tfdist.envs.factories import EnvFactory
from tfdist.envs.lanes import open_pool
from tfdist.envs.watchdog import Watchdog
from tfdist.policy.engines import Runner, litert_is_installed
from tfdist.policy.policy import Policy
from tfdist.sampling.evaluation import play
from tfdist.sampling.recording import Decisions
from tfdist.sampling.sampler import Sampler
from tfdist.training.setup import build_algorithm

SEED = int(os.environ.get("TFDIST_TEST_SEED", 0))
SMALL_ENGINE = "litert" if litert_is_installed() else "tensorflow"
"""What workers act through for a small network."""


def pool_of(env, count=1, **settings):
    factory = EnvFactory.for_training(load_config({"env": env, **settings}))
    return open_pool(EnvFactory.from_pickle(factory.pickled()), range(count), range(count), Watchdog())


class AlwaysFirst:
    """A policy that needs no TensorFlow."""

    version = state_size = 0

    def noise(self, generator, steps, envs=None):
        return np.zeros((steps, 1))

    def focus(self, envs):
        pass

    def act(self, frame, state, noise):
        zeros = np.zeros(len(frame[0]), np.int32)
        return Decisions([zeros], [zeros], np.float32(zeros), None)


def unroll(env, steps, count=1, **settings):
    pool = pool_of(env, count, **settings)
    sample = Sampler(pool, AlwaysFirst(), [np.random.default_rng(0)]).unrolls(range(count), steps)
    return sample.unrolls[0].experience(pool.spaces)


class Alone:
    def __init__(self, env, config=None, revision=NETWORK_REVISION, **settings):
        import_tensorflow()
        from tfdist.policy.network import Blueprint
        from tfdist.policy.tracing import trace_policy

        # Compiling and converting take seconds, which runs this short would not win back.
        self.config = config = load_config(
            config, keywords={"env": env, "seed": SEED, "xla": False, "inference": "tensorflow", **settings}
        )
        count, factory = config.algorithm.unrolls, EnvFactory.for_training(config).resolved()
        self.pool = open_pool(factory, range(count), range(count), Watchdog())
        self.algorithm = build_algorithm(config, replace(Blueprint.of(config, self.pool.spaces), revision=revision))
        self.network, self.steps, self.notes = self.algorithm.network, 0, []
        self.program = trace_policy(self.network, self.snapshot().weights, config.inference, self.notes.append)
        self.runner = Runner(self.program, count, np.linspace(0, 1, count))
        self.sampler = Sampler(self.pool, self.runner, [np.random.default_rng(config.seed)])

    def snapshot(self):
        return self.network.snapshot("", 0)

    def batch(self):
        self.runner.load(self.snapshot())
        options = self.algorithm.sampling_options()
        sample = self.sampler.unrolls(range(self.pool.size), self.config.algorithm.unroll_steps, options)
        for copies in sample.relabelled.values():
            self.algorithm.remember(copies.experience(self.pool.spaces))
        return sample.unrolls[0].experience(self.pool.spaces)

    def update(self, batch):
        metrics = self.algorithm.update(batch, self.steps)
        self.steps += batch.rewards.size
        return {name: float(value) for name, value in metrics.items()}

    def train(self, updates):
        for _ in range(updates):
            self.update(self.batch())
        return self

    def mean_return(self, episodes=20):
        self.runner.load(self.snapshot())
        sample = play(self.pool, self.runner, episodes, [0], deterministic=True)
        return np.mean([episode.total_reward for episode in sample.episodes])

    def policy(self):
        return Policy(self.program, self.snapshot())


@contextlib.contextmanager
def keras_settings(precision="float32", data_format="channels_last"):
    """Sets what a user's script may set for the whole process, and then the defaults again."""
    import_tensorflow()
    import keras

    def put(precision, data_format):
        keras.config.set_floatx("float64" if precision == "float64" else "float32")
        keras.mixed_precision.set_global_policy(precision)
        keras.config.set_image_data_format(data_format)

    put(precision, data_format)
    try:
        yield
    finally:
        put("float32", "channels_last")


def code_in(page, containing):
    """The one fenced block of a docs page that holds this text."""
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / page).read_text(), re.S)
    (block,) = [block for block in blocks if containing in block]
    return block
