"""Holds the steps of an env's random episodes as arrays, and describes them for the `check` command."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from gymnasium.spaces import Box

from tfdist.core.env_spaces import list_names
from tfdist.core.spaces import Leaf
from tfdist.reporting.progress import amount
from tfdist.tools.env_probe import Evidence, ItemFeature, action_names, is_summarized
from tfdist.tools.regression import Fit, correlations, fit

LEAST_STEPS_TO_LINK = 200
"""The fewest random steps from which to conclude that the reward follows a feature."""
_LEAST_STEPS_TO_FIT = 500
_MOST_RANGES = 30
_MOST_PARTS = 12
_MOST_CHOICES = 600


class RandomPlay:
    """The steps of an env's random episodes, as arrays with a row for each step."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.features = evidence.features
        self.episodes = [episode for episode in evidence.episodes if len(episode)]
        self.ended = [episode for episode in self.episodes if episode.has_ended]
        self.lengths = np.array([len(episode) for episode in self.ended])
        self.returns = np.array([sum(episode.rewards) for episode in self.ended])
        self.rewards = np.concatenate([episode.rewards for episode in self.episodes])
        self.ages = np.concatenate([np.arange(len(episode)) for episode in self.episodes])
        """The number of earlier steps in each step's episode."""
        self.is_last = np.concatenate([np.arange(len(one)) == len(one) - one.has_ended for one in self.episodes])
        self.before = np.concatenate([episode.observations[:-1] for episode in self.episodes])
        self.after = np.concatenate([episode.observations[1:] for episode in self.episodes])
        self.observations = np.concatenate([self.before, self.after])
        actions = [action for episode in self.episodes for action in episode.actions]
        self.actions = np.hstack([np.reshape(leaf, (len(actions), -1)) for leaf in zip(*actions, strict=True)])
        self.is_plain = ~self.features.where(is_summarized)
        self.is_amount = self.is_plain & self.features.where(lambda leaf: isinstance(leaf.space, Box))
        self.varies = np.ptp(self.observations, axis=0) > 0
        self.moves = (self.before != self.after).any(0)
        """Flags each feature of the observation whose value has changed in some step."""

    def values_of(self, leaf: Leaf, columns: slice) -> np.ndarray:
        """Returns the values that one part of the observation took, with a row for each step.

        For a picture, a row holds the lowest and the highest pixel. If the part is a set, its empty steps are left out.
        """
        rows = self.observations[:, leaf.count_column] > 0 if isinstance(leaf, ItemFeature) else slice(None)
        return self.observations[rows, columns][:, : 2 if is_summarized(leaf) else None]

    def under(self, key: str) -> np.ndarray:
        """Flags the features that lie under `key` in a Dict observation."""
        return self.features.where(lambda leaf: leaf.path[:1] == (key,))

    def names(self, flags: np.ndarray) -> str:
        return list_names(dict.fromkeys(np.array(self.features.names)[flags]), 4)

    @cached_property
    def schedule(self) -> tuple[np.ndarray, np.ndarray]:
        """Flags the features that took the same course in every episode, and gives that course as `[step, feature]`.

        The course goes as far as two episodes went.
        """
        *others, longest = (np.array(episode.observations) for episode in sorted(self.episodes, key=len))
        course = longest[: len(others[-1]) if others else 1]
        is_scheduled = self.is_plain & (np.ptp(course, axis=0) > 0)
        for other in others:
            is_scheduled &= (other == course[: len(other)]).all(0)
        return is_scheduled, course

    @property
    def shows_time(self) -> bool:
        """True if a feature is a clock: it rose at every step, or fell at every step, alike in every episode."""
        is_scheduled, course = self.schedule
        changes = np.diff(course[:, is_scheduled], axis=0)
        return bool(((changes > 0).all(0) | (changes < 0).all(0)).any())

    @cached_property
    def inputs(self) -> np.ndarray | None:
        """Each step's observation and action as inputs of a regression, or None if they do not suit one."""
        leaves = (*self.features.leaves, *self.evidence.spaces.action.leaves)
        is_too_wide = sum(sum(leaf.choices) or leaf.size for leaf in leaves) > _MOST_CHOICES
        if is_too_wide or not self.is_plain.all() or len(self.rewards) < _LEAST_STEPS_TO_FIT:
            return None
        is_choice = np.repeat([bool(leaf.choices) for leaf in leaves], [leaf.size for leaf in leaves])
        columns = zip(np.hstack([self.before, self.actions]).T, is_choice, strict=True)
        return np.hstack([one[:, None] == np.unique(one) if flag else one[:, None] for one, flag in columns])

    def predict(self, targets: np.ndarray, more_inputs: np.ndarray | None = None) -> Fit | None:
        """Fits `targets` to the steps that do not end an episode, or to all steps if episodes are very short."""
        if self.inputs is None:
            return None
        inputs = self.inputs if more_inputs is None else np.hstack([self.inputs, more_inputs])
        kept = ~self.is_last if self.is_last.mean() < 0.3 else np.ones(len(inputs), bool)
        return fit(inputs[kept], targets[kept], self.ages[kept] > 0)

    @cached_property
    def amounts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The names and values of the continuous numbers in observations and actions, with each step's reward.

        Steps that end an episode are left out, since their rewards are often of another kind.
        """
        is_amount = np.concatenate([self.is_amount, _flags_of_amounts(self.evidence.spaces.action.leaves)])
        names = np.array([*self.features.names, *action_names(self.evidence.spaces)])
        values = np.hstack([self.after, self.actions])[~self.is_last]
        return names[is_amount], values[:, is_amount], self.rewards[~self.is_last]


def _flags_of_amounts(leaves: Sequence[Leaf]) -> np.ndarray:
    return np.repeat([isinstance(leaf.space, Box) for leaf in leaves], [leaf.size for leaf in leaves])


def describe_play(play: RandomPlay) -> list[str]:
    """Returns lines that give the episodes' lengths and endings, and the ranges of returns, rewards and features."""
    rewards = f"Rewards: {_span(play.rewards)}"
    if 0 < (share := np.count_nonzero(play.rewards) / len(play.rewards)) < 0.5:
        rewards += f", and 0 in all but {np.count_nonzero(play.rewards):,} steps ({100 * share:.2g}%)"
    names, values, paid = play.amounts
    if len(names) and len(paid) >= LEAST_STEPS_TO_LINK:
        name, link = max(zip(names, correlations(values, paid), strict=True), key=lambda pair: abs(pair[1]))
        if abs(link) > 0.5:
            rewards += f"; they {'rise' if link > 0 else 'fall'} with {name} (correlation {link:.2f}, last steps aside)"
    if play.ended:
        rewards += f". Returns: {_span(play.returns)}"
    return [_describe_episodes(play), f"{rewards}.", *_describe_ranges(play)]


def _describe_episodes(play: RandomPlay) -> str:
    limit = play.evidence.time_limit
    text = f"In {len(play.rewards):,} random steps, "
    if not play.ended:
        return text + "no episode ended." + f" The time limit is {limit:,} steps." * bool(limit)
    terminated = sum(episode.terminated for episode in play.ended)
    truncated = len(play.ended) - terminated
    text += f"{counted(len(play.ended), 'episode')} ended: {terminated:,} terminated, {truncated:,} truncated."
    text += f" Lengths: {_span(play.lengths)}."
    if truncated or not play.evidence.repeats:
        return text
    return text + (f" The time limit is {limit:,} steps." if limit else " No time limit was seen.")


def _describe_ranges(play: RandomPlay) -> Iterator[str]:
    for leaf, columns in list(zip(play.features.leaves, play.features.columns, strict=True))[:_MOST_PARTS]:
        values = play.values_of(leaf, columns)
        if not len(values):
            continue
        if is_summarized(leaf) or leaf.size == 1:
            yield f"{leaf.name}: {describe_range(values)}"
        else:
            places = [name.removeprefix(leaf.name) for name in play.features.names[columns]]
            yield f"{leaf.name}: {', '.join(_ranges_by_place(places, values))}"
    if (more := len(play.features.leaves) - _MOST_PARTS) > 0:
        yield f"The observation has {counted(more, 'more part')}."


def _ranges_by_place(places: Sequence[str], values: np.ndarray) -> Iterator[str]:
    """Yields the range of each column of `values`, after its place. Neighbours with one range are given together."""
    runs = itertools.groupby(range(len(places)), lambda column: describe_range(values[:, column]))
    for number, (text, run) in enumerate(runs):
        first, *others = run
        if number == _MOST_RANGES:
            yield f"the other {len(places) - first} {describe_range(values[:, first:])}"
            return
        yield f"{places[first]}..{places[others[-1]]} {text}" if others else f"{places[first]} {text}"


def describe_range(values: np.ndarray) -> str:
    low, high = values.min() + 0.0, values.max() + 0.0
    return f"always {amount(low)}" if low == high else " to ".join(_amount_within(end, values) for end in (low, high))


def _amount_within(number: float, values: np.ndarray) -> str:
    """Formats a number with the digits that the range of `values` needs, which for 300.1 to 300.4 is one decimal."""
    width = np.ptp(values)
    if width >= min(abs(number) / 10, 10):
        return amount(number)
    decimals = 1 - math.floor(math.log10(width))
    return f"{number:,.{decimals}f}".rstrip("0").rstrip(".")


def _span(values: np.ndarray) -> str:
    return describe_range(values) + (f", mean {_amount_within(values.mean(), values)}" if np.ptp(values) else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
