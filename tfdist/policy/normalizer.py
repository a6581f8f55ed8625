"""Running standardisation of observations and rewards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.envs.spaces import Layout
from tfdist.experience import Experience

CLIP = 10.0
_EPSILON = 1e-8


def merge_moments(old: Sequence[Any], new: Sequence[Any]) -> tuple[Any, Any, Any]:
    """Joins two sets of values, each given as a count, mean and variance (Chan, Golub and LeVeque, 1979)."""
    total = old[0] + new[0]
    share, shift = new[0] / total, new[1] - old[1]
    return total, old[1] + share * shift, (1 - share) * old[2] + share * new[2] + share * (1 - share) * shift**2


class ObservationNormalizer:
    """Part of the policy, so its variables travel in each snapshot. It leaves integers and images alone."""

    def __init__(self, layout: Layout, enabled: bool) -> None:
        self._layout = layout
        leaves = [leaf for leaf in layout.leaves if enabled and leaf.space.dtype.kind == "f"]
        self._moments = {
            leaf.name: [
                tf.Variable(value, trainable=False, name=f"normalizer_{index}_{name}")
                for name, value in (
                    ("count", np.int64(0)),
                    ("mean", np.zeros(leaf.shape, np.float32)),
                    ("variance", np.ones(leaf.shape, np.float32)),
                )
            ]
            for index, leaf in enumerate(leaves)
        }
        self.variables = [variable for moments in self._moments.values() for variable in moments]

    def __call__(self, observations: Any) -> Any:
        arrays = self._layout.flatten(observations)
        for index, leaf in enumerate(self._layout.leaves):
            if leaf.name in self._moments:
                _, mean, variance = self._moments[leaf.name]
                scaled = (arrays[index] - mean) * tf.math.rsqrt(variance + _EPSILON)
                arrays[index] = tf.clip_by_value(scaled, -CLIP, CLIP)
        return self._layout.nest(arrays)

    def moments(self, observations: Any, xp: Any = tf.experimental.numpy) -> list[Any]:
        """The mean and mean square of each leaf that is standardised. Those of several batches can be averaged."""
        leaves = [leaf for leaf in self._layout.leaves if leaf.name in self._moments]
        arrays = [xp.reshape(xp.asarray(leaf.pick(observations), np.float64), (-1, *leaf.shape)) for leaf in leaves]
        return [xp.mean(power, 0) for array in arrays for power in (array, array * array)]

    def merge(self, count: int, moments: Sequence[np.ndarray]) -> None:
        for variables, mean, square in zip(self._moments.values(), moments[::2], moments[1::2], strict=True):
            old = [variable.numpy() for variable in variables]
            merged = merge_moments(old, (count, mean, np.maximum(square - mean**2, 0)))
            for variable, value in zip(variables, merged, strict=True):
                variable.assign(np.asarray(value, variable.dtype.as_numpy_dtype))

    def update(self, observations: Any) -> None:
        first = self._layout.leaves[0]
        self.merge(first.pick(observations).size // first.size, self.moments(observations, np))


class RewardNormalizer:
    """Divides rewards by the running deviation of each env's discounted sum of them."""

    def __init__(self, discount: float) -> None:
        self._discount = discount
        self._moments = (0.0, 0.0, 1.0)
        self._carried: dict[int, float] = {}  # each env's sum at the end of its last unroll

    def __call__(self, batch: Experience) -> np.ndarray:
        sums = self._running_sums(batch)
        self._moments = merge_moments(self._moments, (sums.size, sums.mean(), sums.var()))
        _, mean, variance = self._moments
        # A reward that never varies has no deviation; the floor keeps it from being scaled up to the clip.
        scale = np.sqrt(max(variance, 0.01 * mean**2) + _EPSILON)
        return np.clip(batch.rewards / scale, -CLIP, CLIP).astype(np.float32)

    def _running_sums(self, batch: Experience) -> np.ndarray:
        decays = self._discount * ~(batch.terminated | batch.truncated)
        sums = batch.rewards.astype(np.float64)
        for t in range(1, len(sums)):
            sums[t] += decays[t - 1] * sums[t - 1]
        reach = np.cumprod(np.concatenate([np.ones_like(decays[:1]), decays[:-1]]), axis=0)
        for column, env in enumerate(batch.env_indices.tolist()):  # one env may fill several columns, in order
            sums[:, column] += reach[:, column] * self._carried.get(env, 0.0)
            self._carried[env] = decays[-1, column] * sums[-1, column]
        return sums

    def state(self) -> dict[str, np.ndarray]:
        return {"moments": np.array(self._moments), "carried": np.array(list(self._carried.items())).reshape(-1, 2)}

    def load_state(self, state: dict[str, np.ndarray]) -> None:
        self._moments = tuple(state["moments"])
        self._carried = {int(env): value for env, value in state["carried"]}
