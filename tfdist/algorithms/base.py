"""The base classes of all algorithms, and a graph loop for their gradient steps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, TypeAlias

import numpy as np
import tensorflow as tf

from tfdist.algorithms.compiled import Compiled
from tfdist.algorithms.returns import discount_over
from tfdist.algorithms.shared_update import SharedUpdate
from tfdist.config.algorithms import AlgorithmSettings
from tfdist.config.values import Schedule
from tfdist.core.experience import Array, Experience, Nest
from tfdist.policy.blueprint import Blueprint
from tfdist.policy.keras_backend import require_tensorflow_backend
from tfdist.policy.network import Network
from tfdist.sampling.sampler import SamplingOptions

Metrics: TypeAlias = dict[str, tf.Tensor | float]
"""The numbers that an update logs, by name."""
Scheduled: TypeAlias = Mapping[str, tf.Tensor]
"""The current value of each setting that follows a schedule, such as the learning rate, as tensors by name."""

_XLA_MAX_LEAVES = 32
"""The most observation arrays for which XLA is used by default. Compiling for 500 arrays takes minutes."""
# A run within both limits ends before XLA has saved the seconds that it takes to compile.
_BRIEF_BATCHES = 8
_BRIEF_STEPS = 2**14


class Algorithm(ABC):
    """A learning algorithm, which builds the `network` that workers act with and improves it one batch at a time.

    A subclass sets `Settings`, makes `self.network`, and defines `update` and `tracked`. docs/algorithms.md has a whole
    example.
    """

    Settings: ClassVar[type[AlgorithmSettings]] = AlgorithmSettings
    network: Network
    learns_from_stale: ClassVar[bool] = False
    """True if the algorithm also learns from data that is more than `max_policy_lag` versions old."""
    each_report: ClassVar[bool] = False
    """True if the chief updates on each worker's data as it arrives, instead of waiting for a whole batch."""
    _run_position = (0, 0, 1.0)

    def __init__(self, settings: Any, blueprint: Blueprint) -> None:
        require_tensorflow_backend()
        self.settings = settings
        self.blueprint = blueprint

    @abstractmethod
    def update(self, batch: Experience, step: int) -> Metrics:
        """Learns from one `[T, B, ...]` batch, and returns the numbers to log.

        `step` is the number of steps before this batch. B may differ between batches.
        """

    @abstractmethod
    def tracked(self) -> dict[str, object]:
        """Returns, by name, the objects other than `network` that a checkpoint must hold, such as optimizers.

        The objects are of the kinds that `Chief(track=...)` takes. They are restored in the order of the dict.
        """

    def warm_start(self, state: Mapping[str, np.ndarray]) -> None:  # noqa: B027
        """Prepares the algorithm to go on from another run's weights, which `network` already holds.

        `state` holds the arrays that the other run saved for its `tracked` objects, or is empty if they are not known.
        """

    def sampling_options(self) -> SamplingOptions:
        """Returns the options for how workers sample for this algorithm, such as hindsight relabelling of goals."""
        return SamplingOptions()

    def remember(self, relabelled: Experience) -> None:
        """Stores extra experience, such as episodes with hindsight goals, without counting it as env steps."""
        raise NotImplementedError

    def warm_up(self, blank: Experience) -> None:  # noqa: B027
        """Compiles the update ahead of time for batches shaped like the dummy batch `blank`. No state changes."""

    def follow_run(self, run_step: int, own_step: int, pace: float) -> None:
        """Makes this policy's schedules count the env steps of the whole run, in a run with several policies.

        The policy has had `own_step` transitions when the run is at env step `run_step`. Each further transition counts
        as `pace` env steps.
        """
        self._run_position = (run_step, own_step, pace)

    def _run_step(self, step: int) -> int:
        """Returns the run's count of env steps when this policy has had `step`. They differ with several policies."""
        run_step, own_step, pace = self._run_position
        return run_step + round((step - own_step) * pace)

    def scheduled(self, step: int) -> dict[str, float]:
        """Returns the value at `step` of each setting that is a schedule, by the setting's name."""
        run_step = self._run_step(step)
        schedules = ((name, value) for name, value in self.settings if isinstance(value, Schedule))
        return {name: float(value.at(run_step, self.blueprint.steps)) for name, value in schedules}

    def discounts(self, batch: Experience) -> Array:
        """Returns each step's discount factor: `algorithm.discount ** batch.elapsed * batch.discounts`."""
        discount = self.settings.discount
        return (discount_over(batch.elapsed, discount) if self.blueprint.is_timed else discount) * batch.discounts

    def generator(self, step: int) -> np.random.Generator:
        """Returns a random generator that depends only on the seed and `step`, so a resume needs no state for it."""
        return np.random.default_rng([self.blueprint.seed, step])

    def compile(self, function: Callable[..., Nest]) -> Compiled:
        """Wraps `function` so that it runs as one graph, under XLA where that is quicker."""
        xla = self.blueprint.xla
        steps = self.blueprint.steps
        is_brief = steps and steps <= min(_BRIEF_STEPS, _BRIEF_BATCHES * self.settings.batch_steps)
        if xla is None and (is_brief or len(self.blueprint.spaces.observation.leaves) > _XLA_MAX_LEAVES):
            xla = False
        return Compiled(function, xla)

    def _compile_update(self, function: Callable[..., Nest]) -> Compiled | SharedUpdate:
        """Compiles a built-in algorithm's gradient steps, for all the run's learners to share."""
        alone = self.compile(function)
        learners = self.blueprint.learners
        return SharedUpdate(function, alone, learners, self.blueprint.warn) if learners else alone


class GradientAlgorithm(Algorithm):
    """An algorithm whose workers compute gradients, and send those in place of their experience."""

    @abstractmethod
    def on_workers(self, batch: Experience, arguments: tf.Tensor) -> list[tf.Tensor]:
        """Returns the tensors, such as gradients, that a worker reports for its own unrolls.

        The chief traces this method once. Each worker runs the graph with the weights that sampled the unrolls.
        """

    @abstractmethod
    def arguments(self, step: int) -> list[float]:
        """Returns the numbers, such as scheduled settings, that workers need for their gradients at this step."""

    @abstractmethod
    def apply(self, outputs: Sequence[np.ndarray], steps: int, step: int) -> Metrics:
        """Updates the network from `outputs`, the mean of what `on_workers` returned on the workers.

        `steps` is the number of env steps in that mean, and `step` is the number of env steps before them.
        """

    def update(self, batch: Experience, step: int) -> Metrics:
        """Computes and applies the gradients in this process, for a batch that arrived as raw experience."""
        outputs = self._on_chief(batch, np.array(self.arguments(step), np.float32))
        return self.apply([output.numpy() for output in outputs], batch.rewards.size, step)

    @cached_property
    def _on_chief(self) -> Compiled:
        return self.compile(self.on_workers)


def repeat(
    count: tf.Tensor | int,
    step: Callable[[tf.Tensor, Nest], tuple[Metrics, Nest]],
    names: Sequence[str],
    carried: Nest = (),
    while_carried: bool = False,
) -> tuple[Metrics, Nest]:
    """Runs `metrics, carried = step(i, carried)` for each `i` below `count`, as one `tf.while_loop`.

    `carried` is the state that one iteration passes to the next. With `while_carried` it is a boolean, and the loop
    ends once it is false. Returns the mean of each metric in `names`, and the last `carried`.
    """

    def goes_on(i: tf.Tensor, sums: tf.Tensor, carried: Nest) -> tf.Tensor:
        return tf.logical_and(i < count, carried) if while_carried else i < count

    def body(i: tf.Tensor, sums: tf.Tensor, carried: Nest) -> tuple[tf.Tensor, tf.Tensor, Nest]:
        numbers, carried = step(i, carried)
        return i + 1, sums + tf.stack([numbers[name] for name in names]), carried

    done, sums, carried = tf.while_loop(goes_on, body, (0, tf.zeros(len(names)), carried), parallel_iterations=1)
    return dict(zip(names, tf.unstack(sums / tf.cast(done, tf.float32)), strict=True)), carried
