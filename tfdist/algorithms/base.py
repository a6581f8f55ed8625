"""What the chief needs from an algorithm, and the machinery that they all share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from tfdist.algorithms.compiled import Compiled
from tfdist.config.algorithms import AlgorithmSettings
from tfdist.config.values import Schedule
from tfdist.experience import Experience
from tfdist.policy.keras_backend import require_tensorflow_backend
from tfdist.policy.network import Blueprint, Network

_XLA_MAX_LEAVES = 32
"""XLA's time to compile grows faster than the number of arrays: 500 of them take minutes."""


class Algorithm(ABC):
    """Builds `network`, which the workers act with, and improves it one batch at a time."""

    Settings: ClassVar[type[AlgorithmSettings]] = AlgorithmSettings
    network: Network
    learns_from_stale: ClassVar[bool] = False
    """Whether data that is over `max_policy_lag` versions old is still wanted."""
    each_report: ClassVar[bool] = False
    """Whether each worker's report makes an update, when sampling overlaps learning."""

    def __init__(self, settings: Any, blueprint: Blueprint) -> None:
        require_tensorflow_backend()
        self.settings, self.blueprint = settings, blueprint

    @abstractmethod
    def update(self, batch: Experience, step: int) -> dict[str, Any]:
        """Learns from a `[T, B, ...]` batch that follows `step` env steps, and returns numbers to log."""

    @abstractmethod
    def tracked(self) -> dict[str, Any]:
        """All the state beside `network`, for checkpoints, as `Chief(track=...)` takes it."""

    def warm_start(self, state: Mapping[str, np.ndarray]) -> None:  # noqa: B027
        """Called once `network` holds another run's weights. `state` is what that run's `tracked` saved, if known."""

    def warm_up(self, blank: Experience) -> None:  # noqa: B027
        """May compile the update for batches of this shape, while the first is sampled. It must change nothing."""

    def scheduled(self, step: int) -> dict[str, float]:
        """The value of each setting that is a schedule."""
        schedules = ((name, value) for name, value in self.settings if isinstance(value, Schedule))
        return {name: float(value.at(step, self.blueprint.steps)) for name, value in schedules}

    def generator(self, step: int) -> np.random.Generator:
        """Random numbers that depend on the seed and the step alone, so a resume needs no state for them."""
        return np.random.default_rng([self.blueprint.seed, step])

    def compile(self, function: Callable[..., Any]) -> Compiled:
        xla = self.blueprint.xla
        if xla is None and len(self.blueprint.spaces.observation.leaves) > _XLA_MAX_LEAVES:
            xla = False
        return Compiled(function, xla)


class GradientAlgorithm(Algorithm):
    """Its workers report the outputs of `on_workers`, such as gradients, in place of their experience."""

    @abstractmethod
    def on_workers(self, batch: Experience, arguments: Any) -> list[Any]:
        """Traced once, and run by each worker on its own unrolls with the weights that sampled them."""

    @abstractmethod
    def arguments(self, step: int) -> list[float]:
        """What `on_workers` gets, as one vector."""

    @abstractmethod
    def apply(self, outputs: Sequence[np.ndarray], steps: int, step: int) -> dict[str, Any]:
        """Learns from the workers' outputs, averaged over `steps` steps."""

    def update(self, batch: Experience, step: int) -> dict[str, Any]:
        """Both halves in this process, for experience that came whole."""
        if not hasattr(self, "_on_chief"):
            self._on_chief = self.compile(self.on_workers)
        outputs = self._on_chief(batch, np.array(self.arguments(step), np.float32))
        return self.apply([output.numpy() for output in outputs], batch.rewards.size, step)


def repeat(
    count: Any, step: Callable[[Any, Any], tuple[dict[str, Any], Any]], names: Sequence[str], carried: Any = ()
) -> tuple[dict[str, Any], Any]:
    """Runs `numbers, carried = step(i, carried)` `count` times as one graph loop.

    Returns the mean of each number in `names`, and the last of what was carried.
    """

    def body(i: Any, sums: Any, carried: Any) -> tuple[Any, Any, Any]:
        numbers, carried = step(i, carried)
        return i + 1, sums + tf.stack([numbers[name] for name in names]), carried

    start = (0, tf.zeros(len(names)), carried)
    _, sums, carried = tf.while_loop(lambda i, *_: i < count, body, start, parallel_iterations=1)
    return dict(zip(names, tf.unstack(sums / tf.cast(count, tf.float32)), strict=True)), carried
