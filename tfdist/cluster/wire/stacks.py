"""Sends each picture of a frame stack once, although several consecutive observations hold it. Nothing is lost."""

from typing import NamedTuple

import numpy as np

_DEEPEST_STACK = 16


class Stacks(NamedTuple):
    """The observations `[T, B, K, ...]` of B envs, each a stack of K pictures, without the pictures that repeat."""

    pictures: np.ndarray
    """Each observation's new pictures, as `[N, ...]`: all of the first env's in order, then the next env's."""
    is_shifted: np.ndarray
    """Flags, as `[B, T]`, each observation that is the one before with its first picture dropped and one added."""

    def observations(self, depth: int) -> np.ndarray:
        """Returns the whole observations, each of `depth` pictures."""
        ends = np.cumsum(np.where(self.is_shifted, 1, depth)).reshape(self.is_shifted.shape).T
        return self.pictures.take(ends[..., None] + np.arange(-depth, 0), axis=0)


def may_be_stacks(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Returns True if observations of this shape `[T, B, ...]` may each be a few pictures along their first axis."""
    return dtype == np.uint8 and len(shape) >= 5 and 2 <= shape[2] <= _DEEPEST_STACK


def as_stacks(observations: np.ndarray) -> Stacks | None:
    """Returns the observations `[T, B, ...]` without their repeated pictures, or None if they are not stacks."""
    if not may_be_stacks(observations.shape, observations.dtype):
        return None
    by_env = observations.swapaxes(0, 1)
    is_shifted = np.zeros(by_env.shape[:2], bool)
    is_shifted[:, 1:] = (by_env[:, 1:, :-1] == by_env[:, :-1, 1:]).all(axis=tuple(range(2, by_env.ndim)))
    if not is_shifted.any():
        return None
    is_new = np.ones(by_env.shape[:3], bool)
    is_new[is_shifted, :-1] = False
    return Stacks(by_env[is_new], is_shifted)


def count_pictures(is_shifted: np.ndarray, depth: int) -> int:
    """Returns how many distinct pictures there are in frame stacks of `depth`, given which stacks are shifted."""
    return is_shifted.size * depth - int(np.count_nonzero(is_shifted)) * (depth - 1)
