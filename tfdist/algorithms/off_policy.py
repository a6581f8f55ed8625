"""The base class of the algorithms that learn from a replay buffer."""

from __future__ import annotations

import math
import operator
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
import tensorflow as tf

from tfdist.algorithms.base import Algorithm, Metrics, Scheduled, repeat
from tfdist.algorithms.extra_loss import ExtraLoss
from tfdist.algorithms.optimizer import Optimizer
from tfdist.algorithms.replay import Replay
from tfdist.algorithms.scaling import RewardSizes
from tfdist.config.algorithms import OnlineReplaySettings, ReplaySettings
from tfdist.core.errors import ConfigError
from tfdist.core.experience import Experience, Nest, map_nested, map_rows
from tfdist.policy.blueprint import Blueprint
from tfdist.policy.critic_inputs import CriticInputs
from tfdist.policy.network import Network, Outputs
from tfdist.policy.user_models import Variable
from tfdist.sampling.hindsight import GOALS_PER_STEP, piece_steps, require_goals
from tfdist.sampling.sampler import SamplingOptions

_CHUNK_BYTES = 2**25
_LONGEST_CHUNK = 256
_LONGEST_PRIORITIZED_CHUNK = 32  # priorities change only between chunks
_NO_ENV = -1  # so that a relabelled episode does not interrupt the one that its env is in
_STRAY_FACTOR = 128
"""Rewards are capped at this multiple of the largest reward that has been seen several times."""
_FAULT_FACTOR = 100_000
"""A reward over this multiple of the largest often-seen reward is taken for an error, and cut to that reward."""
_LARGEST_SCALED_REWARD = 32
_LARGE_REWARD = 8
"""A reward over this multiple of the rewards' typical size is drawn into minibatches more often."""


class _PrefilledSteps:
    """Counts the logged steps that were put in the replay buffer before training. Checkpoints store the count."""

    steps = 0

    def state(self) -> dict[str, np.ndarray]:
        return {"steps": np.array(self.steps)} if self.steps else {}

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        self.steps = int(state["steps"])


class OffPolicy(Algorithm):
    """An algorithm that stores each batch in a replay, and takes a fixed number of gradient steps for each env step.

    The gradient steps run in chunks. Each chunk is one compiled loop over minibatches that were drawn beforehand.
    """

    learns_from_stale = True
    adam_beta_1: ClassVar[float] = 0.9
    settings: ReplaySettings

    def __init__(self, settings: ReplaySettings, blueprint: Blueprint, network: Network) -> None:
        super().__init__(settings, blueprint)
        if network.state_size:
            raise ConfigError(
                f"model: {settings.name} replays single steps, so it cannot be recurrent; use ppo or impala"
            )
        self._hindsight = isinstance(settings, OnlineReplaySettings) and settings.hindsight
        if self._hindsight:
            require_goals(blueprint.spaces)
        self.network = network
        self._normalizers = network.normalizers
        self.optimizer = Optimizer.of(settings, network, epsilon=1e-8, beta_1=self.adam_beta_1)
        self.extra_loss = ExtraLoss(settings, network, 1, settings.minibatch_steps)
        self._prefilled = _PrefilledSteps()
        self._reward_sizes = RewardSizes()
        self.replay = Replay(
            blueprint.spaces,
            settings.replay_steps,
            blueprint.free_bytes,
            settings.priority_exponent,
            details=bool(self.extra_loss),
            is_timed=blueprint.is_timed,
        )
        minibatch_bytes = (3 if self.extra_loss else 2) * settings.minibatch_steps * blueprint.spaces.frame_bytes
        per_batch = settings.samples_per_insert * settings.unrolls * settings.unroll_steps / settings.minibatch_steps
        longest = _LONGEST_PRIORITIZED_CHUNK if settings.priority_exponent else _LONGEST_CHUNK
        chunks = math.ceil(per_batch / max(min(_CHUNK_BYTES // minibatch_bytes, longest), 1))
        self._chunk = math.ceil(per_batch / chunks)
        self._learn_compiled = self._compile_update(self.learn)

    def make_critic_inputs(self) -> CriticInputs:
        """Returns the inputs for a subclass's critics. Their statistics then follow the steps that are stored."""
        inputs = CriticInputs(self.blueprint, self.network.inputs, self.network.normalizer, "critics")
        self._normalizers += inputs.own_normalizers
        return inputs

    @abstractmethod
    def learn(self, drawn: dict[str, Nest], count: tf.Tensor, now: Scheduled) -> tuple[Metrics, tf.Tensor]:
        """Takes a gradient step on each of the first `count` minibatches that are stacked in `drawn`.

        `now` holds the scheduled settings' current values. Returns the metrics, and each transition's TD error.
        """

    def tracked(self) -> dict[str, object]:
        return {"replay": self.replay, "reward_sizes": self._reward_sizes, "prefilled": self._prefilled}

    def warm_start(self, state: Mapping[str, np.ndarray]) -> None:
        self._reward_sizes.start_from(state)

    def _capped_rewards(self, rewards: np.ndarray) -> np.ndarray:
        """Returns the rewards with outliers clipped: those that are far larger than any reward that has recurred.

        The replay holds each reward as it was paid, so a large reward counts in full as soon as it has recurred.
        """
        recurring = self._reward_sizes.recurring
        limits = np.where(np.abs(rewards) / _FAULT_FACTOR > recurring, recurring, _STRAY_FACTOR * recurring)
        return np.clip(rewards, -limits, limits).astype(np.float32)

    @property
    def _scales_rewards(self) -> bool:
        return isinstance(self.settings, OnlineReplaySettings) and self.settings.normalize_rewards

    def _draw(self, generator: np.random.Generator, correction: float) -> tuple[np.ndarray, np.ndarray]:
        """Samples replay indices for the minibatches of one compiled loop. Also returns their importance weights."""
        settings = self.settings
        shape = (self._chunk, settings.minibatch_steps)
        # An extra loss gets no importance weights, so a stratified minibatch would bias it.
        if settings.priority_exponent or self.extra_loss or not self._scales_rewards:
            return self.replay.draw(generator, shape, correction)
        return self.replay.draw_stratified(generator, shape, _LARGE_REWARD * self.reward_scale, self.n_steps)

    @property
    def reward_scale(self) -> float:
        """The number that rewards are divided by: their root mean square, or more if large ones are very rare."""
        if not self._scales_rewards:
            return 1.0
        sizes = self._reward_sizes
        return max(sizes.root_mean_square(sizes.recurring), sizes.recurring / _LARGEST_SCALED_REWARD) or 1.0

    def scheduled(self, step: int) -> dict[str, float]:
        return {**super().scheduled(step), "reward_scale": self.reward_scale}

    @property
    def gradient_steps(self) -> int:
        return self.optimizer.steps

    def sampling_options(self) -> SamplingOptions:
        return SamplingOptions(hindsight_steps=piece_steps(self.settings.n_steps) if self._hindsight else 0)

    def remember(self, relabelled: Experience) -> None:
        self._store(relabelled, 1 / GOALS_PER_STEP)  # or the copies of one stray reward would make it recur

    def _store(self, steps: Experience, reward_weight: float) -> None:
        """Adds one column of steps that no env of this run continues to the replay buffer."""
        self._update_statistics(steps, reward_weight)
        rows = len(steps.rewards)
        for start in range(0, rows, longest := max(self.replay.capacity // 4, 1)):  # a piece must fit the ring
            piece = map_rows(operator.itemgetter(slice(start, start + longest)), steps)
            self.replay.add(replace(piece, env_indices=np.array([_NO_ENV])))

    def _update_statistics(self, batch: Experience, reward_weight: float = 1.0) -> None:
        """Adds a batch that is about to be stored to the statistics of the observations and the rewards."""
        if self.replay.size and not self._reward_sizes.steps:  # a checkpoint from before 0.3 holds no sizes
            self._reward_sizes.add(self.replay.rewards())
        self._reward_sizes.add(batch.rewards, reward_weight)
        for normalizer in self._normalizers:
            normalizer.update(batch.observations)

    def prefill(self, stored: Experience) -> None:
        """Adds logged steps to the replay buffer. They count towards `learning_starts`, but not the run's length."""
        self._store(stored, 1.0)
        self._prefilled.steps += stored.rewards.size

    def follow_reward_scale(self, scale: float) -> None:
        """Lets a subclass adapt its network, before each update, to the number that rewards are divided by."""

    def noise(self, generator: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray | None:
        """Returns the random numbers that the gradient steps need for transitions of this `shape`, or None for none."""
        return None

    @property
    def n_steps(self) -> int:
        """The number of rewards that a target sums now."""
        return self.settings.n_steps

    @property
    def is_ready(self) -> bool:
        """False while the replay holds nothing to learn from. The gradient steps that fall due are then left out."""
        return True

    def _steps_due_by(self, steps: int) -> int:
        learning = max(steps - max(self.settings.learning_starts - self._prefilled.steps, 0), 0)
        return int(learning * self.settings.samples_per_insert / self.settings.minibatch_steps)

    def warm_up(self, blank: Experience) -> None:
        shape = (self._chunk, self.settings.minibatch_steps)
        drawn = self.minibatches(np.zeros(shape, np.int64), np.ones(shape, np.float32), self.generator(0))
        self._learn_compiled.warm_up(drawn, 0, self.scheduled(0))

    def minibatches(self, slots: np.ndarray, weights: np.ndarray, generator: np.random.Generator) -> dict[str, Nest]:
        """Returns the transitions at the replay indices `slots`, with their importance `weights` and random noise."""
        drawn = self.replay.transitions(slots, self.n_steps, self.settings.discount, self._capped_rewards)
        if self.extra_loss:
            drawn["first_steps"] = self.replay.first_steps(slots)
        return drawn | {"weights": weights, "noise": self.noise(generator, slots.shape)}

    def training_outputs(self, minibatch: dict[str, Nest]) -> Outputs:
        return self.network(minibatch["observations"], training=True, named=bool(self.extra_loss))

    def extra_terms(self, minibatch: dict[str, Nest], outputs: Outputs) -> dict[str, tf.Tensor]:
        """Returns the terms of the user's extra loss, which sees each transition as an unroll of one step."""
        if not self.extra_loss:
            return {}
        fields = {
            **minibatch["first_steps"],
            "observations": minibatch["observations"],
            "actions": minibatch["actions"],
        }
        batch = map_rows(lambda array: array[None], Experience(**fields, initial_state=None))
        return self.extra_loss(batch, tf.nest.map_structure(lambda array: array[None], outputs.named))

    def update(self, batch: Experience, step: int) -> Metrics:
        self._update_statistics(batch)
        self.replay.add(batch)
        now = self.scheduled(step)
        generator = self.generator(step)
        self.follow_reward_scale(now["reward_scale"])
        due = self._steps_due_by(step + batch.rewards.size) - self._steps_due_by(step) if self.is_ready else 0
        steps_before = self.gradient_steps
        learning_rate = self.optimizer.learning_rate(now)
        metrics: dict[str, float] = {}
        for done in range(0, due, self._chunk):
            count = min(self._chunk, due - done)
            slots, weights = self._draw(generator, now["priority_correction"])
            means, errors = self._learn_compiled(self.minibatches(slots, weights, generator), count, now)
            for name, mean in means.items():
                metrics[name] = metrics.get(name, 0.0) + float(mean) * count / due
            self.replay.prioritize(slots[:count], errors.numpy()[:count])
        self.extra_loss.require_finite(metrics)
        return {
            **metrics,
            "gradient_steps": self.gradient_steps - steps_before,
            "replay_size": self.replay.size,
            "learning_rate": learning_rate,
        }


def move_targets(targets: Sequence[Variable], learned: Sequence[Variable], share: float) -> None:
    """Moves each target variable the fraction `share` of the way to its learned variable."""
    for target, variable in zip(targets, learned, strict=True):
        target.assign((1 - share) * target + share * variable)


def for_each_minibatch(
    drawn: dict[str, Nest],
    count: tf.Tensor,
    step: Callable[[dict[str, Nest]], tuple[Metrics, tf.Tensor]],
    names: Sequence[str],
) -> tuple[Metrics, tf.Tensor]:
    """Calls `step` on each of the first `count` minibatches that are stacked in `drawn`, in one `tf.while_loop`.

    `step` returns metrics and TD errors. The result is the mean of each metric in `names`, and the stacked errors.
    """

    def indexed(i: tf.Tensor, errors: tf.Tensor) -> tuple[Metrics, tf.Tensor]:
        metrics, found = step(map_nested(lambda array: array[i], drawn))
        return metrics, tf.tensor_scatter_nd_update(errors, [[i]], found[None])

    return repeat(count, indexed, names, tf.zeros(drawn["rewards"].shape))
