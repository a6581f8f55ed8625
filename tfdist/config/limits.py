"""Upper limits on the sizes in a config. They are far above any real use, and catch typing mistakes."""

import itertools
from typing import Any

from tfdist.config.values import Section

MAX_TASKS = 2048
MAX_EPISODES = 2**20
MAX_BATCH_STEPS = 2**26
MAX_INFO_KEYS = 64
MAX_REPRODUCIBLE_LAG = 64
MAX_ENV_STATE_BYTES = 16 * 2**20
MAX_WEIGHTS = 2**28
"""The most weights that a network may have. That many float32 values fill the largest allowed message."""

LIMITS = {
    "workers": MAX_TASKS - 2,  # the ps and the evaluator are tasks too
    "worker_processes": MAX_TASKS - 2,
    "learners": 64,
    "envs": 2**16,
    "envs_per_worker": 2**16,
    "algorithm.batch_steps": MAX_BATCH_STEPS,
    "algorithm.unroll_steps": MAX_BATCH_STEPS,
    "algorithm.minibatch_steps": MAX_BATCH_STEPS,
    "algorithm.epochs": 10_000,
    "algorithm.samples_per_insert": 10**6,
    "model.hidden": 2**20,
    "model.memory_size": 8192,
    "evaluation.episodes": MAX_EPISODES,
}
MAX_HIDDEN_LAYERS = 256


def check_limits(config: Any, prefix: str = "") -> None:
    """Raises ValueError if a size in the config is over its limit. The message puts `prefix` before the size's key.

    Sizes that depend on the env are checked later.
    """
    for key, limit in LIMITS.items():
        value = config
        for name in key.split("."):
            value = getattr(value, name, None) if isinstance(value, Section) else None
        largest = max(value, default=0) if isinstance(value, tuple) else value
        if isinstance(largest, int | float) and largest > limit:
            raise ValueError(f"{prefix}{key}: {largest:,.0f} is over the limit of {limit:,}; lower it")
    hidden = getattr(config.model, "hidden", None) if isinstance(config.model, Section) else None
    if isinstance(hidden, tuple):
        if len(hidden) > MAX_HIDDEN_LAYERS:
            raise ValueError(f"{prefix}model.hidden: {len(hidden):,} layers are over the limit of {MAX_HIDDEN_LAYERS}")
        if (weights := sum(a * b for a, b in itertools.pairwise(hidden))) > MAX_WEIGHTS:
            raise ValueError(
                f"{prefix}model.hidden: {weights:,} weights are over the limit of {MAX_WEIGHTS:,}; narrow it"
            )
