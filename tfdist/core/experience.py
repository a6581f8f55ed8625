"""What the workers sample, as plain arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from tfdist.core.run_handle import Event

if TYPE_CHECKING:
    from tfdist.envs.multiagent.tracks import Track

Array: TypeAlias = Any
"""A NumPy array, or inside a traced function, a tensor."""
Nest: TypeAlias = Any
"""An array or a tensor, or dicts and tuples of them, nested as a space is."""

NOT_SAMPLED = -1
"""The policy version of a live agent's action that came from its fallback, or was greedy."""


def map_nested(function: Callable[..., Array], first: Nest, *others: Nest) -> Nest:
    """Applies `function` to the arrays of equally nested dicts and tuples. None stays None."""
    if first is None:
        return None
    if isinstance(first, dict):
        return {key: map_nested(function, first[key], *(other[key] for other in others)) for key in first}
    if isinstance(first, tuple):
        return tuple(map_nested(function, *parts) for parts in zip(first, *others, strict=True))
    return function(first, *others)


@dataclass(frozen=True, kw_only=True, eq=False)
class Experience:
    """A batch, `[T, B, ...]`, or one whole episode, `[T, ...]`. Row t is one whole transition.

    Observations and actions are nested like their spaces.

        targets = batch.rewards + 0.99 * batch.discounts * ~batch.terminated * value(batch.next_observations)
    """

    observations: Nest
    """As the env returned them, with float64 cast to float32."""
    actions: Nest
    """As the policy sampled them (indices from 0, or before clipping), so they match `log_probs`."""
    rewards: Array
    next_observations: Nest
    """Where an episode ends, its true final observation."""
    terminated: Array
    truncated: Array
    log_probs: Array
    policy_versions: Array
    discounts: Array = None
    """The env's own discount for each step, by which to multiply yours. It is 1 where the env gives none."""
    action_masks: Array
    """True for each legal choice, or None if the env has no masks."""
    next_action_masks: Array
    initial_state: Array
    """A recurrent policy's state before row 0, `[B, S]`, or None."""
    env_indices: Array
    """Which env each column came from, `[B]`. It is -1 for a column that holds the steps of several agents."""
    global_states: Array = None
    """With `algorithm.central_critic`: the env's `state()`, or else all the agents' observations."""
    next_global_states: Array = None


_PER_COLUMN = ("initial_state", "env_indices")


def _map_columns(function: Callable[..., Array], *batches: Experience) -> Experience:
    """Calls `function(axis, *arrays)` for each array, where `axis` counts its columns."""
    fields = {}
    for name in vars(batches[0]):
        axis = 0 if name in _PER_COLUMN else 1
        parts = (getattr(batch, name) for batch in batches)
        fields[name] = map_nested(lambda *arrays, axis=axis: function(axis, *arrays), *parts)
    return Experience(**fields)


def map_rows(function: Callable[..., Array], *batches: Experience) -> Experience:
    """Applies `function` to the arrays that have a row for each step."""
    return _map_columns(lambda axis, *arrays: function(*arrays) if axis else arrays[0], *batches)


def flatten(batch: Experience) -> list[Array]:
    """Every array, in an order that depends on the spaces alone."""
    arrays: list[Array] = []
    map_nested(arrays.append, vars(batch))
    return arrays


def unflatten(template: Experience, arrays: Sequence[Array]) -> Experience:
    remaining = iter(arrays)
    return Experience(**map_nested(lambda _: next(remaining), vars(template)))


def weighted_mean(outputs: Sequence[Sequence[np.ndarray]], weights: Sequence[int]) -> list[np.ndarray]:
    """The mean of several lists of arrays."""
    shares = [weight / sum(weights) for weight in weights]
    return [
        np.asarray(sum(share * array for share, array in zip(shares, arrays, strict=True)), arrays[0].dtype)
        for arrays in zip(*outputs, strict=True)
    ]


def take_columns(batch: Experience, columns: int | Array, take: Callable[..., Array] = np.take) -> Experience:
    """Selects columns. One integer drops the axis, which turns a column into an episode."""
    return _map_columns(lambda axis, array: take(array, columns, axis=axis), batch)


def as_one_column(episode: Experience, expand_dims: Callable[..., Array]) -> Experience:
    return _map_columns(lambda axis, array: expand_dims(array, axis), episode)


def join_columns(batches: Sequence[Experience]) -> Experience:
    """Always a copy, so its arrays can be written to."""
    return _map_columns(lambda axis, *arrays: np.concatenate(arrays, axis), *batches)


class Match(NamedTuple):
    """How an episode against an opponent went."""

    side: str
    opponent: str
    outcome: int
    """1 for a win, 0 for a draw, and -1 for a loss."""


@dataclass(frozen=True)
class Episode(Event):
    """An episode that has ended."""

    total_reward: float
    """With several agents, the mean over those that learn."""
    length: int
    env_index: int
    info: Mapping[str, float] = field(default_factory=dict, hash=False)
    """The numbers in the `info` of its last step. Nested keys are joined by a slash."""
    policy_returns: Mapping[str, float] = field(default_factory=dict, hash=False)
    """With several agents, the mean over each policy's."""
    match: Match | None = field(default=None, repr=False)
    """If it was against an opponent. It is for tfdist's own use, and not promised."""


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a worker has reported, once the chief has checked it."""

    version: int
    steps: int
    columns: int
    """How many unrolls or whole episodes."""
    experience: Sequence[Experience] = ()
    """One batch of unrolls, or each whole episode."""
    outputs: Sequence[np.ndarray] = ()
    """In place of experience: the mean of a function of it, such as a gradient."""
    relabelled: Mapping[int, Experience] = field(default_factory=dict)
    """For hindsight: episodes with other goals, `[n, 1, ...]`, by the column that they came from."""
    tracks: Sequence[Track] = ()
    """In place of experience, from an env with several agents. Then a column is one env's steps."""
    episodes: Sequence[Episode] = ()
    capped_episodes: int = 0
    crashed_episodes: int = 0
    info: Mapping[str, tuple[float, int]] = field(default_factory=dict)
    env_seconds: float = 0.0
    acting_seconds: float = 0.0
    waiting_seconds: float = 0.0
    """The part of `env_seconds` in which the envs did not compute."""
    extra_lag: int = 0
    """Summed over its steps, how many versions before `version` they were sampled. See `envs.recording.Backlog`."""
    dropped: bool = False
    """Whether it was too old to train on. Its episodes still count."""

    def split(self, columns: int) -> tuple[Report, Report]:
        """The first `columns` unrolls with all the statistics, and the rest."""
        length, left = self.steps // self.columns, self.columns - columns
        first, rest = (
            [take_columns(batch, part) for batch in self.experience]
            for part in np.split(np.arange(self.columns), [columns])
        )
        copies = {column - columns: copies for column, copies in self.relabelled.items() if column >= columns}
        tracks = [replace(track, column=track.column - columns) for track in self.tracks if track.column >= columns]
        later = Report(version=self.version, steps=left * length, columns=left, experience=rest)
        return (
            replace(self, steps=columns * length, columns=columns, experience=first),
            replace(later, relabelled=copies, tracks=tracks),
        )
