"""Helpers that compare the updates of two algorithms, each of which belongs to a `Training`."""

import numpy as np
from in_process import Training

from tfdist.store import tracked


def sample(env, steps, unrolls, **settings):
    """Returns a batch from an untrained policy. A run of a2c gives none, since its workers report gradients."""
    algorithm = {"name": "impala", "batch_steps": steps * unrolls, "unroll_steps": steps}
    return Training(env, algorithm=algorithm, **{"model": {"hidden": []}, **settings}).batch()


def learn(run, batch, step=0):
    """Updates the run's algorithm from any batch, as if it followed `step` steps, and returns the metrics."""
    return {name: float(value) for name, value in run.algorithm.update(batch, step).items()}


def copy_state(source, target):
    """Gives one run's algorithm the weights and the tracked state of another's, as a resume does."""
    state = {key: np.array(array) for key, array in tracked.capture(source.algorithm.tracked()).items()}
    tracked.load_weights(target.network, source.snapshot().weights)
    tracked.restore(target.algorithm.tracked(), state, [])
