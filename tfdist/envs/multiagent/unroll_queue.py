"""Packs one policy's tracks, which have any length, into batches of unrolls. A plain state machine."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field, replace
from operator import itemgetter

import numpy as np

from tfdist.core.experience import Experience, join_columns, map_rows
from tfdist.envs.multiagent.cast import Cast
from tfdist.envs.multiagent.tracks import Track

SEVERAL_ENVS = -1
"""The env index of a column that is made of several tracks."""

_LEAST_SHARE = 0.8


@dataclass
class _Line:
    """Steps that wait to fill an unroll."""

    parts: list[Experience] = field(default_factory=list)
    memory: list[np.ndarray] = field(default_factory=list)
    length: int = 0
    next_first: int = 0

    def cut(self) -> None:
        """Marks that the next step is another agent's. The last one's value is then taken from its next observation."""
        if self.parts:
            last = self.parts[-1]
            truncated = last.truncated.copy()
            truncated[-1] |= ~last.terminated[-1]
            self.parts[-1] = replace(last, truncated=truncated)


class UnrollQueue:
    """Tracks follow one another in a column. A recurrent policy's cannot, since it has one state for each column."""

    def __init__(self, cast: Cast, policy: str, unroll_steps: int) -> None:
        self._spaces, self._has_state = cast.recorded_spaces[policy], cast.roles[policy].sees_state
        self.unroll_steps = unroll_steps
        self._lines: dict[tuple[int, int] | None, _Line] = {}
        self._unrolls: deque[Experience] = deque()
        self._sizes: set[int] = set()

    def add(self, track: Track) -> None:
        steps = track.steps.experience(self._spaces)
        if self._has_state:
            (now, states), (then, next_states) = steps.observations, steps.next_observations
            steps = replace(steps, observations=now, next_observations=then)
            steps = replace(steps, global_states=states, next_global_states=next_states)
        if track.memory is None:
            line = self._lines.setdefault(None, _Line())
            line.parts.append(replace(steps, env_indices=np.array([SEVERAL_ENVS])))
            line.cut()
        else:
            line = self._line_of(track, track.memory)
            line.parts.append(steps)
        line.length += len(steps.rewards)
        if line.length >= self.unroll_steps:
            self._make_unrolls(line)

    def _line_of(self, track: Track, memory: np.ndarray) -> _Line:
        key = (int(track.steps.env_indices[0]), track.number)
        line = self._lines.setdefault(key, _Line())
        if track.first == 0:
            line.cut()
        elif track.first != line.next_first:  # the steps in between were dropped as too old
            line = self._lines[key] = _Line()
        line.memory.append(memory)
        line.next_first = track.first + len(memory)
        return line

    def _make_unrolls(self, line: _Line) -> None:
        whole, size = map_rows(lambda *arrays: np.concatenate(arrays), *line.parts), self.unroll_steps
        memory, used = np.concatenate(line.memory) if line.memory else None, line.length - line.length % size
        for start in range(0, used, size):
            unroll = map_rows(itemgetter(slice(start, start + size)), whole)
            self._unrolls.append(unroll if memory is None else replace(unroll, initial_state=memory[start : start + 1]))
        line.length -= used
        line.parts = [map_rows(itemgetter(slice(used, None)), whole)] if line.length else []
        line.memory = [] if memory is None else [memory[used:]]

    def take(self) -> Experience | None:
        """The oldest unrolls. Each new size of batch is compiled anew, so a few may be left for the next."""
        if not (ready := len(self._unrolls)):
            return None
        size = max((size for size in self._sizes if _LEAST_SHARE * ready <= size <= ready), default=ready)
        self._sizes.add(size)
        return join_columns([self._unrolls.popleft() for _ in range(size)])
