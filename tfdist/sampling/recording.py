"""The buffers that record the steps of single-agent envs, and that hold a vector env's surplus steps for later."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tfdist.core.chunk import PER_STEP, Unrolls
from tfdist.core.experience import map_nested
from tfdist.envs.pool import EpisodeEnd
from tfdist.policy.engines import Decisions


@dataclass
class Recording:
    """The `[T, B]` arrays of steps that a sampler is filling, with each ended episode's final observation in `ends`."""

    unrolls: Unrolls
    ends: list[EpisodeEnd]
    real: np.ndarray  # [T, B]; false for a filler step, or one that has been sent
    states: np.ndarray | None  # [T, B, S], before each step

    def write(self, t: int, frame: Sequence[np.ndarray], state: np.ndarray | None, decisions: Decisions) -> None:
        """Records the observations of all the envs at step `t`, and the actions that were chosen for them."""
        unrolls = self.unrolls
        for leaf, array in enumerate(unrolls.frames):
            array[t] = frame[leaf]
        for leaf, array in enumerate(unrolls.actions):
            array[t] = decisions.actions[leaf]
        unrolls.log_probs[t] = decisions.log_probs
        if self.states is not None:
            self.states[t] = state

    def rewrite(
        self, t: int, envs: list[int], frame: Sequence[np.ndarray], state: np.ndarray | None, decisions: Decisions
    ) -> None:
        """Overwrites the observations and actions of step `t` for only `envs`, which failed and have been replaced."""
        arrays = [*self.unrolls.frames, *self.unrolls.actions, self.unrolls.log_probs, self.states]
        for array, rows in zip(arrays, [*frame, *decisions.actions, decisions.log_probs, state], strict=True):
            if array is not None and rows is not None:
                array[t, envs] = rows[envs]

    def select(self, rows: np.ndarray, envs: np.ndarray) -> Recording:
        """Returns a recording whose column i holds the steps `rows[:, i]` of the env `envs[i]`."""
        unrolls = self.unrolls
        chosen = replace(
            unrolls,
            frames=[array[np.vstack([rows, rows[-1] + 1]), envs] for array in unrolls.frames],
            actions=[array[rows, envs] for array in unrolls.actions],
            info={key: array[rows, envs] for key, array in unrolls.info.items()},
            env_indices=unrolls.env_indices[envs],
            **{name: getattr(unrolls, name)[rows, envs] for name in PER_STEP},
        )
        end_at = {(end.step, end.env): end for end in self.ends}
        steps, columns = np.nonzero(chosen.terminated | chosen.truncated)
        places = np.transpose([steps, columns, rows[steps, columns], envs[columns]]).tolist()
        ends = [EpisodeEnd(step, column, *end_at[row, env][2:]) for step, column, row, env in places]
        states = None if self.states is None else self.states[rows, envs]
        return Recording(chosen, ends, self.real[rows, envs], states)

    def finished(self) -> Unrolls:
        frames = [end.frame for end in sorted(self.ends, key=lambda end: (end.step, end.env))]
        return replace(
            self.unrolls,
            finals=[np.array(leaf) for leaf in zip(*frames, strict=True)] if frames else self.unrolls.finals,
            initial_state=None if self.states is None else self.states[0],
        )


class Backlog:
    """Buffers a vector env's steps until they form whole unrolls, since some of its envs get ahead of the others.

    A vector env that resets on the next step spends a step on each reset, so its envs drift apart. An env that is a
    whole unroll ahead gives two, in place of the one that is furthest behind, so no step is lost or waits long.
    """

    def __init__(self, size: int) -> None:
        self._parts: list[Recording] = []
        self._held = np.zeros(size, np.int64)

    def add(self, recording: Recording) -> None:
        self._parts.append(recording)
        self._held += recording.real.sum(0)

    def missing_steps(self, count: int, steps: int) -> int:
        """Returns the fewest further steps that the vector env must take before `count` unrolls can be full."""
        return max(int(np.sort(self._shortfalls(steps), axis=None)[count - 1]), 0)

    def _shortfalls(self, steps: int) -> np.ndarray:
        """Returns the number of steps that each env lacks to complete each of its next unrolls, as `[unroll, env]`."""
        return steps * np.arange(1, self._held.max() // steps + 3)[:, None] - self._held

    def take(self, count: int, steps: int) -> tuple[Recording, list[int]]:
        """Removes the `count` unrolls that were complete first, and returns them with the env of each."""
        shortfalls = self._shortfalls(steps)
        numbers, envs = np.unravel_index(np.argsort(shortfalls, axis=None, kind="stable")[:count], shortfalls.shape)
        order = np.lexsort((numbers, envs))
        numbers = numbers[order]
        envs = envs[order]
        whole = _join(self._parts)
        real_first = np.argsort(~whole.real, axis=0, kind="stable")
        rows = real_first[numbers * steps + np.arange(steps)[:, None], envs]
        taken = whole.select(rows, envs)
        whole.real[rows, envs] = False
        self._held = whole.real.sum(0)
        self._parts = [_from_row(whole, int(whole.real.any(1).argmax()))] if self._held.any() else []
        return taken, envs.tolist()


def _join(parts: Sequence[Recording]) -> Recording:
    if len(parts) == 1:
        return parts[0]
    unrolls = [part.unrolls for part in parts]
    frames = [
        np.concatenate([*(array[:-1] for array in leaf), leaf[-1][-1:]])
        for leaf in zip(*(one.frames for one in unrolls), strict=True)
    ]
    actions = [np.concatenate(leaf) for leaf in zip(*(one.actions for one in unrolls), strict=True)]
    per_step: dict[str, Any] = {name: np.concatenate([getattr(one, name) for one in unrolls]) for name in PER_STEP}
    info = map_nested(lambda *arrays: np.concatenate(arrays), *(one.info for one in unrolls))
    ends = []
    offset = 0
    for part in parts:
        ends += [EpisodeEnd(step + offset, env, frame, numbers) for step, env, frame, numbers in part.ends]
        offset += len(part.real)
    states = [part.states for part in parts if part.states is not None]
    return Recording(
        replace(unrolls[0], frames=frames, actions=actions, info=info, **per_step),
        ends,
        np.concatenate([part.real for part in parts]),
        np.concatenate(states) if states else None,
    )


def _from_row(whole: Recording, first: int) -> Recording:
    unrolls = replace(
        whole.unrolls,
        frames=[array[first:] for array in whole.unrolls.frames],
        actions=[array[first:] for array in whole.unrolls.actions],
        info={key: array[first:] for key, array in whole.unrolls.info.items()},
        **{name: getattr(whole.unrolls, name)[first:] for name in PER_STEP},
    )
    ends = [
        EpisodeEnd(step - first, env, frame, info) for step, env, frame, info in whole.ends if whole.real[step, env]
    ]
    return Recording(unrolls, ends, whole.real[first:], None if whole.states is None else whole.states[first:])
