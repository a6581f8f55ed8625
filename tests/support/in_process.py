"""Real runs and pools in the test's own process, for tests that need no cluster."""

import contextlib
import logging
import os
import re
import tempfile
import weakref
from dataclasses import replace

import numpy as np
from processes import ROOT

from tfdist.config.loading import load_config
from tfdist.core.formats import ONLY_POLICY
from tfdist.core.quiet import import_tensorflow
from tfdist.envs.factories import EnvFactory
from tfdist.envs.lanes import open_pool
from tfdist.envs.watchdog import Watchdog
from tfdist.policy.engines import Decisions, litert_is_installed
from tfdist.policy.policy import Policy
from tfdist.sampling.array_sampler import ArraySampler
from tfdist.sampling.factory import make_sampler
from tfdist.sampling.sampler import EpisodeRequest, SamplingOptions, Share
from tfdist.training.loop import TrainingLoop
from tfdist.training.run import Run
from tfdist.training.setup import with_training_defaults

SEED = int(os.environ.get("TFDIST_TEST_SEED", 0))
SMALL_ENGINE = "litert" if litert_is_installed() else "tensorflow"
"""The engine that workers act through for a small network."""

QUICK = {"workers": 0, "xla": False, "inference": "tensorflow", "progress": False}
"""Settings for a short run. Processes, compiling and converting take seconds, which it would not win back."""


def pool_of(env, count=1, **settings):
    """Returns a pool of `count` envs. Its `warnings` lists what it has warned of."""
    factory = EnvFactory.from_pickle(EnvFactory.for_training(load_config({"env": env, **settings})).pickled())
    warnings = []
    pool = open_pool(factory, range(count), range(count), Watchdog(), warnings.append)
    pool.warnings = warnings
    return pool


class AlwaysFirst:
    """A policy that always takes the first action, and needs no TensorFlow."""

    version = state_size = 0

    def load(self, snapshot):
        pass

    def noise(self, generator, steps, envs=None):
        return np.zeros((steps, 1))

    def focus(self, envs):
        pass

    def act(self, frame, state, noise):
        zeros = np.zeros(len(frame[0]), np.int32)
        return Decisions([zeros], [zeros], np.float32(zeros), None)


def sampler_of(pool, policy=None):
    return ArraySampler(pool, policy or AlwaysFirst(), [np.random.default_rng(0)], lambda steps: None)


def unroll(env, steps, count=1, **settings):
    pool = pool_of(env, count, **settings)
    return sampler_of(pool).sample(range(count), steps, SamplingOptions()).unrolls[0].experience(pool.spaces)


class Training:
    """A run of `train` with `workers=0`, which the test advances one half of an update at a time."""

    def __init__(self, env, config=None, **settings):
        stack = contextlib.ExitStack()
        weakref.finalize(self, stack.close)
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        usual = {**QUICK, "env": env, "seed": SEED, "evaluation": False, "max_policy_lag": 0, "directory": directory}
        self.run = stack.enter_context(Run(with_training_defaults(load_config(config, keywords=usual | settings))))
        self.warnings = []
        self.run.log.addHandler(_Collector(self.warnings))
        self._loop = TrainingLoop(self.run)
        self.config = self.run.config
        self.algorithm = self._loop.learner.algorithms[ONLY_POLICY]
        self.network = self.algorithm.network
        self.program = self.run.programs.by_policy[ONLY_POLICY]

    @property
    def steps(self):
        return self.run.steps

    def snapshot(self):
        return self.network.snapshot("", 0)

    def batch(self):
        """Samples with the network as it is now, even if the test has changed it."""
        if self._loop.learner.has_unpublished_changes():
            self.run.publish({})
        self._batch = self._loop.next_batch()
        return self._batch.experience.get(ONLY_POLICY)

    def update(self, experience):
        """Learns from the latest batch, with `experience` in place of its own."""
        return self._loop.learn_from(replace(self._batch, experience={ONLY_POLICY: experience}))

    def train(self, updates):
        for _ in range(updates):
            self.update(self.batch())
        return self

    def mean_return(self, episodes=20):
        pool = open_pool(EnvFactory.for_training(self.config).resolved(), range(8), range(8), Watchdog(), print)
        request = EpisodeRequest(snapshot=self.snapshot(), deterministic=True, episodes=episodes, seed=(0,))
        chunks = make_sampler(pool, self.run.programs, lambda steps: None).play(request, Share())
        return np.mean([episode.total_reward for chunk in chunks for episode in chunk.episodes])

    def policy(self):
        return Policy(self.program, self.snapshot())


class _Collector(logging.Handler):
    def __init__(self, messages):
        super().__init__(logging.WARNING)
        self.emit = lambda record: messages.append(record.getMessage())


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
