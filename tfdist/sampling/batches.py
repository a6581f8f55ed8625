"""Describes the batches that a learner asks for, and packs the steps that workers have sampled into such batches."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter

import numpy as np

from tfdist.core.chunk import Chunk, Unrolls, unpack
from tfdist.core.events import Episode
from tfdist.core.experience import Experience, join_columns, join_rows, map_rows, take_columns, weighted_mean
from tfdist.core.snapshot import Snapshot
from tfdist.envs.info import unlike_info
from tfdist.policy.mapping import PolicyMapping
from tfdist.policy.program import Function
from tfdist.sampling.sampler import SamplingOptions

SEVERAL_ENVS = -1
"""The placeholder env index for an unroll that joins the steps of several agents, which may be in different envs."""

_LEAST_SHARE = 0.8
"""The smallest fraction of a policy's full unrolls that a batch takes, in order to have the size of an earlier one."""


@dataclass(frozen=True, kw_only=True)
class BatchRequest:
    """Describes the batches that the learner wants from its source of experience."""

    unroll_steps: int | None
    """The number of consecutive steps in each unroll (column) of the batch, or None for whole episodes."""
    size: int
    """The number of unrolls, or of whole episodes, in the batch."""
    reset_options: Sequence[str] = ()
    """The options for the reset that starts each whole episode, as JSON."""
    function: Function | None = None
    """A function of the steps, such as a gradient, whose outputs the workers send in place of the steps."""
    arguments: Callable[[], Sequence[float]] = tuple
    options: SamplingOptions = field(default_factory=SamplingOptions, compare=False)
    """How workers sample. Requests that differ only in these are equal, since the steps for one serve the other."""
    lock_step: bool = False
    """True if only the newest version of the policy may sample the batch, whatever `max_policy_lag` is."""
    drops_stale: bool = True
    each_report: bool = False
    """True if each worker's result becomes a batch of its own. It applies only when sampling overlaps learning."""
    opponents: Callable[[], Sequence[Snapshot]] = tuple
    """A function that returns the past versions of the policy that self-play trains against."""


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The data for one update of the learner, with the sampling results (chunks) that it was made from."""

    chunks: Sequence[Chunk] = ()
    dropped: Sequence[Chunk] = ()
    """The sampling results that came from too old a policy to learn from. Their episodes still count in the metrics."""
    experience: Mapping[str, Experience] = field(default_factory=dict)
    """The `[T, B, ...]` steps of each policy, by name. A policy that does not have `T` steps yet is left out."""
    whole_episodes: Sequence[Experience] = ()
    relabelled: Sequence[Experience] = ()
    """Copies of episodes with their goals replaced, as `[n, 1, ...]` arrays, for hindsight experience replay."""
    outputs: Sequence[np.ndarray] = ()
    """The mean of the values, such as gradients, that the workers computed from their steps and sent in their place."""

    @property
    def steps(self) -> int:
        return sum(chunk.steps for chunk in self.chunks)

    @property
    def episodes(self) -> list[Episode]:
        """The episodes that have ended in this batch."""
        return [episode for chunk in (*self.dropped, *self.chunks) for episode in chunk.episodes]


class BatchBuilder:
    """Packs workers' sampled steps into batches.

    Multi-agent steps that do not fill an unroll wait for a later batch.
    """

    def __init__(self, mapping: PolicyMapping) -> None:
        self._mapping = mapping
        self._packers: dict[str, _TrackPacker] = {}
        self._unroll_steps: int | None = None
        self._info_shapes: dict[tuple[str, str], tuple[int, ...]] = {}  # by policy and key

    def build(
        self,
        chunks: Sequence[Chunk],
        unroll_steps: int | None,
        places: Sequence[int] = (),
        dropped: Sequence[Chunk] = (),
    ) -> Batch:
        """Packs workers' sampling results (`chunks`) into one batch.

        `places`, if given, holds the column of the batch for each unroll. `dropped` are results too stale to learn
        from.
        """
        spaces = self._mapping.recorded_spaces
        blocks: list[Unrolls] = []
        single_columns: list[tuple[int, Unrolls]] = []
        start = 0
        for chunk in chunks:
            for unrolls in chunk.unrolls:
                for key, array in unrolls.info.items():
                    shape = self._info_shapes.setdefault((unrolls.policy, key), array.shape[2:])
                    if shape != array.shape[2:]:
                        raise unlike_info(key, shape, array.shape[2:])
                column = start + unrolls.first_column
                if unrolls.kind == "unrolls":
                    blocks.append(unrolls)
                else:
                    single_columns.append((places[column] if places else column, unrolls))
            start += chunk.columns
        # In the order of the columns, so that the batch does not depend on how the envs are spread over workers.
        single_columns.sort(key=itemgetter(0))

        def of_kind(kind: str) -> list[Unrolls]:
            return [unrolls for _, unrolls in single_columns if unrolls.kind == kind]

        experience = self._pack_tracks(of_kind("track"), unroll_steps) if unroll_steps else {}
        if blocks:
            experience[blocks[0].policy] = unpack(blocks, spaces[blocks[0].policy], places)
        return Batch(
            chunks=chunks,
            dropped=dropped,
            experience=experience,
            whole_episodes=[take_columns(one.experience(spaces[one.policy]), 0) for one in of_kind("episode")],
            relabelled=[copies.experience(spaces[copies.policy]) for copies in of_kind("relabelled")],
            outputs=weighted_mean([chunk.outputs for chunk in chunks], [chunk.columns for chunk in chunks]),
        )

    def _pack_tracks(self, tracks: Sequence[Unrolls], unroll_steps: int) -> dict[str, Experience]:
        if unroll_steps != self._unroll_steps:
            self._unroll_steps = unroll_steps
            self._packers = {name: _TrackPacker(unroll_steps) for name in self._mapping.learners}
        for track in tracks:
            steps = track.experience(self._mapping.recorded_spaces[track.policy])
            if self._mapping.policies[track.policy].sees_state:
                steps = _with_global_states_apart(steps)
            self._packers[track.policy].add(track, steps)
        return {name: batch for name, packer in self._packers.items() if (batch := packer.take())}


def _with_global_states_apart(steps: Experience) -> Experience:
    observations, states = steps.observations
    next_observations, next_states = steps.next_observations
    return replace(
        steps,
        observations=observations,
        next_observations=next_observations,
        global_states=states,
        next_global_states=next_states,
    )


@dataclass
class _Line:
    """A buffer of agents' steps, which wait until there are enough to fill one fixed-length unroll of a batch."""

    parts: list[Experience] = field(default_factory=list)
    states: list[np.ndarray] = field(default_factory=list)
    length: int = 0
    next_step: int = 0

    def cut(self) -> None:
        """Marks the last buffered step as truncated, unless it terminated, because another agent's steps follow it."""
        if self.parts:
            last = self.parts[-1]
            truncated = last.truncated.copy()
            truncated[-1] |= ~last.terminated[-1]
            self.parts[-1] = replace(last, truncated=truncated)


class _TrackPacker:
    """Cuts the step sequences of one policy's agents, which have any length, into unrolls of `unroll_steps` steps.

    Several sequences may share an unroll, except for a recurrent policy, since an unroll has one initial state.
    """

    def __init__(self, unroll_steps: int) -> None:
        self._unroll_steps = unroll_steps
        self._lines: dict[tuple[int, int] | None, _Line] = {}
        self._columns: deque[Experience] = deque()
        self._batch_sizes: set[int] = set()

    def add(self, unrolls: Unrolls, steps: Experience) -> None:
        track = unrolls.track
        assert track
        if track.states is None:
            line = self._lines.setdefault(None, _Line())
            line.parts.append(replace(steps, env_indices=np.array([SEVERAL_ENVS])))
            line.cut()
        else:
            key = (int(unrolls.env_indices[0]), track.number)
            line = self._lines.setdefault(key, _Line())
            if track.first_step == 0:
                line.cut()
            elif track.first_step != line.next_step:  # the steps in between were dropped as too old
                line = self._lines[key] = _Line()
            line.parts.append(steps)
            line.states.append(track.states)
            line.next_step = track.first_step + len(track.states)
        line.length += len(steps.rewards)
        if line.length >= self._unroll_steps:
            self._fill_columns(line)

    def _fill_columns(self, line: _Line) -> None:
        size = self._unroll_steps
        whole = join_rows(line.parts)
        states = np.concatenate(line.states) if line.states else None
        used = line.length - line.length % size
        for start in range(0, used, size):
            column = map_rows(itemgetter(slice(start, start + size)), whole)
            self._columns.append(column if states is None else replace(column, initial_state=states[start : start + 1]))
        line.length -= used
        line.parts = [map_rows(itemgetter(slice(used, None)), whole)] if line.length else []
        line.states = [] if states is None else [states[used:]]

    def take(self) -> Experience | None:
        """Removes the oldest full unrolls, and returns them as a batch, or None if there are none.

        It may leave a few, so that the batch has a size for which the learner's graph is already compiled.
        """
        if not (ready := len(self._columns)):
            return None
        size = max((size for size in self._batch_sizes if _LEAST_SHARE * ready <= size <= ready), default=ready)
        self._batch_sizes.add(size)
        return join_columns([self._columns.popleft() for _ in range(size)])
