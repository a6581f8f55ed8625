"""What the chief needs from an algorithm, and the machinery that they all share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np
import tensorflow as tf

from tfdist.algorithms.compiled import Compiled
from tfdist.config.algorithms import AlgorithmSettings
from tfdist.config.values import Schedule
from tfdist.core.experience import Experience, Nest
from tfdist.policy.keras_backend import require_tensorflow_backend
from tfdist.policy.network import Blueprint, Network
from tfdist.sampling.sampler import SamplingOptions

Metrics: TypeAlias = dict[str, tf.Tensor | float]
"""Numbers to log."""
Scheduled: TypeAlias = Mapping[str, tf.Tensor]
"""What `Algorithm.scheduled` gives, inside a compiled function."""

_XLA_MAX_LEAVES = 32
"""XLA's time to compile grows faster than the number of arrays: 500 of them take minutes."""
_BRIEF_BATCHES, _BRIEF_STEPS = 8, 2**14
"""A run within both of these ends before XLA has won back the seconds that it takes to compile."""


class Algorithm(ABC):
    """Builds `network`, which the workers act with, and improves it one batch at a time."""

    Settings: ClassVar[type[AlgorithmSettings]] = AlgorithmSettings
    network: Network
    learns_from_stale: ClassVar[bool] = False
    """Whether data that is over `max_policy_lag` versions old is still wanted."""
    each_report: ClassVar[bool] = False
    """Whether each worker's report makes an update, when sampling overlaps learning."""
    _run_position = (0, 0, 1.0)

    def __init__(self, settings: Any, blueprint: Blueprint) -> None:
        require_tensorflow_backend()
        self.settings, self.blueprint = settings, blueprint

    @abstractmethod
    def update(self, batch: Experience, step: int) -> Metrics:
        """Learns from a `[T, B, ...]` batch that follows `step` steps, and returns numbers to log. B may vary."""

    @abstractmethod
    def tracked(self) -> dict[str, object]:
        """All the state beside `network`, for checkpoints, as `Chief(track=...)` takes it. It is restored in order."""

    def warm_start(self, state: Mapping[str, np.ndarray]) -> None:  # noqa: B027
        """Called once `network` holds another run's weights. `state` is what that run's `tracked` saved, if known."""

    def sampling_options(self) -> SamplingOptions:
        return SamplingOptions()

    def remember(self, relabelled: Experience) -> None:
        """Takes episodes with other goals, if `sampling_options` has asked for them. They are not counted as steps."""
        raise NotImplementedError

    def warm_up(self, blank: Experience) -> None:  # noqa: B027
        """May compile the update for batches of this shape, while the first is sampled. It must change nothing."""

    def follow_run(self, run_step: int, own_step: int, pace: float) -> None:
        """With several agents, `step` counts a policy's own transitions. Each now stands for `pace` env steps."""
        self._run_position = (run_step, own_step, pace)

    def scheduled(self, step: int) -> dict[str, float]:
        """The value of each setting that is a schedule."""
        run_step, own_step, pace = self._run_position
        step = run_step + round((step - own_step) * pace)
        schedules = ((name, value) for name, value in self.settings if isinstance(value, Schedule))
        return {name: float(value.at(step, self.blueprint.steps)) for name, value in schedules}

    def generator(self, step: int) -> np.random.Generator:
        """Random numbers that depend on the seed and the step alone, so a resume needs no state for them."""
        return np.random.default_rng([self.blueprint.seed, step])

    def compile(self, function: Callable[..., Nest]) -> Compiled:
        xla, steps = self.blueprint.xla, self.blueprint.steps
        is_brief = steps and steps <= min(_BRIEF_STEPS, _BRIEF_BATCHES * self.settings.batch_steps)
        if xla is None and (is_brief or len(self.blueprint.spaces.observation.leaves) > _XLA_MAX_LEAVES):
            xla = False
        return Compiled(function, xla)


class GradientAlgorithm(Algorithm):
    """Its workers report the outputs of `on_workers`, such as gradients, in place of their experience."""

    @abstractmethod
    def on_workers(self, batch: Experience, arguments: tf.Tensor) -> list[tf.Tensor]:
        """Traced once, and run by each worker on its own unrolls with the weights that sampled them."""

    @abstractmethod
    def arguments(self, step: int) -> list[float]:
        """What `on_workers` gets, as one vector."""

    @abstractmethod
    def apply(self, outputs: Sequence[np.ndarray], steps: int, step: int) -> Metrics:
        """Learns from the workers' outputs, averaged over `steps` steps."""

    def update(self, batch: Experience, step: int) -> Metrics:
        """Both halves in this process, for experience that came whole."""
        if not hasattr(self, "_on_chief"):
            self._on_chief = self.compile(self.on_workers)
        outputs = self._on_chief(batch, np.array(self.arguments(step), np.float32))
        return self.apply([output.numpy() for output in outputs], batch.rewards.size, step)


def repeat(
    count: tf.Tensor | int,
    step: Callable[[tf.Tensor, Nest], tuple[Metrics, Nest]],
    names: Sequence[str],
    carried: Nest = (),
    while_carried: bool = False,
) -> tuple[Metrics, Nest]:
    """Runs `numbers, carried = step(i, carried)` `count` times as one graph loop, or only `while_carried` is true.

    Returns the mean of each number in `names`, and the last of what was carried.
    """

    def goes_on(i: tf.Tensor, sums: tf.Tensor, carried: Nest) -> tf.Tensor:
        return tf.logical_and(i < count, carried) if while_carried else i < count

    def body(i: tf.Tensor, sums: tf.Tensor, carried: Nest) -> tuple[tf.Tensor, tf.Tensor, Nest]:
        numbers, carried = step(i, carried)
        return i + 1, sums + tf.stack([numbers[name] for name in names]), carried

    done, sums, carried = tf.while_loop(goes_on, body, (0, tf.zeros(len(names)), carried), parallel_iterations=1)
    return dict(zip(names, tf.unstack(sums / tf.cast(done, tf.float32)), strict=True)), carried
