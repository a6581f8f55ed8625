"""The compact form in which steps travel from a sampler to the batch builder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from tfdist.core.events import Episode
from tfdist.core.experience import Experience, map_nested
from tfdist.core.formats import ONLY_POLICY
from tfdist.core.spaces import Spaces

PER_STEP = ("rewards", "terminated", "truncated", "log_probs", "policy_versions", "discounts", "elapsed")
"""The names of the fields of `Unrolls` that hold one number for each step."""

UnrollKind = Literal["unrolls", "episode", "relabelled", "track"]
"""The four kinds of `Unrolls`: a fixed number of steps of several envs, one whole episode, copies of episodes with
other goals for hindsight replay, and the steps of one agent in a multi-agent env."""

Allocate = Callable[[tuple[int, ...], np.dtype], np.ndarray]
"""A function like `np.empty`, which returns an array of a given shape and dtype."""


class Track(NamedTuple):
    """Describes one sequence of steps in a multi-agent env, made by joining the steps of agents that share a policy.

    When one agent leaves the episode, the next agent's steps continue the sequence.
    """

    number: int
    """The index that tells this sequence of agents' steps from the others of the same env and policy."""
    first_step: int
    """The number of steps of this sequence that the worker has already sent. 0 starts a new sequence."""
    states: np.ndarray | None
    """A recurrent policy's state before each step, as `[T, S]`."""


@dataclass(frozen=True)
class Unrolls:
    """T consecutive steps of one policy in each of B envs. Each observation is held only once."""

    frames: list[np.ndarray]  # [T + 1, B, ...]; after an episode ends, the first frame of the next
    finals: list[np.ndarray]  # [episodes ended, ...], in the row-major order of their ends
    actions: list[np.ndarray]  # [T, B, ...]
    rewards: np.ndarray  # [T, B], as are the next six
    terminated: np.ndarray
    truncated: np.ndarray
    log_probs: np.ndarray
    policy_versions: np.ndarray
    discounts: np.ndarray
    elapsed: np.ndarray
    initial_state: np.ndarray | None  # [B, S]
    env_indices: np.ndarray  # [B]
    info: dict[str, np.ndarray] = field(default_factory=dict)  # [T, B, ...] for each of `info_keys`
    policy: str = ONLY_POLICY
    kind: UnrollKind = "unrolls"
    first_column: int = 0
    """The position of this object's first env among all the envs whose steps the worker delivered together."""
    track: Track | None = None

    @classmethod
    def blank(
        cls,
        spaces: Spaces,
        state_size: int,
        steps: int,
        env_indices: Sequence[int],
        version: int,
        allocate: Allocate = np.zeros,
    ) -> Unrolls:
        """Returns arrays for a sampler to fill. `allocate` makes those of the frames, which are most of the bytes."""
        shape = (steps, len(env_indices))
        return cls(
            frames=[allocate((steps + 1, shape[1], *spec.shape), spec.dtype) for spec in spaces.frame_specs],
            finals=[spec.zeros(0) for spec in spaces.frame_specs],
            actions=[spec.zeros(*shape) for spec in spaces.action_specs],
            rewards=np.zeros(shape, np.float32),
            terminated=np.zeros(shape, bool),
            truncated=np.zeros(shape, bool),
            log_probs=np.zeros(shape, np.float32),
            policy_versions=np.full(shape, version, np.int64),
            discounts=np.ones(shape, np.float32),
            elapsed=np.ones(shape, np.float32),
            initial_state=np.zeros((shape[1], state_size), np.float32) if state_size else None,
            env_indices=np.array(env_indices, np.int64),
        )

    def within(self, start: int, stop: int) -> Unrolls | None:
        """Returns a view of the steps of the envs numbered `start` to `stop - 1`, or None if none of those is here.

        The envs are numbered within the `Chunk`, the worker's delivery, that holds this object.
        """
        columns = slice(max(start - self.first_column, 0), min(stop - self.first_column, len(self.env_indices)))
        if columns.start >= columns.stop:
            return None
        _, ended_columns = np.nonzero(self.terminated | self.truncated)
        is_kept = (columns.start <= ended_columns) & (ended_columns < columns.stop)
        return replace(
            self,
            frames=[array[:, columns] for array in self.frames],
            finals=[array[is_kept] for array in self.finals],
            actions=[array[:, columns] for array in self.actions],
            info={key: array[:, columns] for key, array in self.info.items()},
            initial_state=None if self.initial_state is None else self.initial_state[columns],
            env_indices=self.env_indices[columns],
            first_column=max(self.first_column - start, 0),
            **{name: getattr(self, name)[:, columns] for name in PER_STEP},
        )

    def experience(self, spaces: Spaces) -> Experience:
        return unpack([self], spaces)


def unpack(parts: Sequence[Unrolls], spaces: Spaces, places: Sequence[int] = ()) -> Experience:
    """Joins several `Unrolls` of the same length along the env axis, into a new `[T, B, ...]` `Experience`.

    The i-th env of `parts` goes to index `places[i]` of that axis. Without `places`, the envs keep their order.
    """
    ends = np.cumsum([len(part.env_indices) for part in parts])
    columns = np.split(np.array(places) if places else np.arange(ends[-1]), ends[:-1])
    keeps_order = list(places) == sorted(places)

    def join(arrays: Sequence[np.ndarray], axis: int = 1) -> np.ndarray:
        if keeps_order:
            return np.concatenate(arrays, axis)
        shape = arrays[0].shape
        joined = np.empty((*shape[:axis], len(places), *shape[axis + 1 :]), arrays[0].dtype)
        for array, own in zip(arrays, columns, strict=True):
            joined.swapaxes(0, axis)[own] = array.swapaxes(0, axis)
        return joined

    leaves = list(zip(*(part.frames for part in parts), strict=True))
    frames = [join([array[:-1] for array in leaf]) for leaf in leaves]
    next_frames = [join([array[1:] for array in leaf]) for leaf in leaves]
    for part, own in zip(parts, columns, strict=True):
        if len(part.finals[0]):
            rows, ended_columns = np.nonzero(part.terminated | part.truncated)
            for array, finals in zip(next_frames, part.finals, strict=True):
                array[rows, own[ended_columns]] = finals
    observations, masks = spaces.split(frames)
    next_observations, next_masks = spaces.split(next_frames)
    states = [part.initial_state for part in parts if part.initial_state is not None]
    return Experience(
        observations=observations,
        actions=spaces.action.nest([join(leaf) for leaf in zip(*(part.actions for part in parts), strict=True)]),
        next_observations=next_observations,
        info=map_nested(lambda *arrays: join(arrays), *(part.info for part in parts)),
        action_masks=masks,
        next_action_masks=next_masks,
        initial_state=join(states, axis=0) if states else None,
        env_indices=join([part.env_indices for part in parts], axis=0),
        **{name: join([getattr(part, name) for part in parts]) for name in PER_STEP},
    )


class Sums(dict[str, tuple[float, int]]):
    """Named measurements, each with its total and the number of values in that total.

    The chief logs the mean of each measurement that has a count. A measurement without a count is only a total.
    """

    def add(self, name: str, total: float, count: int = 0) -> None:
        earlier_total, earlier_count = self.get(name, (0.0, 0))
        self[name] = (earlier_total + total, earlier_count + count)

    def total(self, name: str) -> float:
        return self.get(name, (0.0, 0))[0]


@dataclass(kw_only=True)
class Chunk:
    """The steps, finished episodes and measurements that a sampler delivers for one piece of assigned work."""

    version: int = 0
    """The version of the policy that sampled the steps."""
    steps: int = 0
    columns: int = 0
    """The number of columns of a batch that the chunk fills: one for each env that was stepped."""
    unrolls: list[Unrolls] = field(default_factory=list)
    outputs: Sequence[np.ndarray] = ()
    """The mean result of a function, such as a gradient, that the worker computed and sent in place of its steps."""
    episodes: list[Episode] = field(default_factory=list)
    sums: Sums = field(default_factory=Sums)
    env_restarts: list[str] = field(default_factory=list)
    """A description of the error of each env that was replaced."""

    def split(self, columns: int) -> tuple[Chunk, Chunk]:
        """Splits the chunk in two: the steps of its first `columns` envs, and those of the other envs.

        The finished episodes and the measurements all go to the first part.
        """
        steps = self.steps // self.columns * columns
        first = replace(self, steps=steps, columns=columns, unrolls=self._unrolls_within(0, columns))
        rest = Chunk(
            version=self.version,
            steps=self.steps - steps,
            columns=self.columns - columns,
            unrolls=self._unrolls_within(columns, self.columns),
        )
        return first, rest

    def _unrolls_within(self, start: int, stop: int) -> list[Unrolls]:
        return [part for unrolls in self.unrolls if (part := unrolls.within(start, stop))]
