"""The transitions of a game's agents, as a worker records them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tfdist.core.spaces import Spaces
from tfdist.sampling.unrolls import Unrolls


@dataclass(frozen=True)
class Track:
    """Consecutive transitions of one agent. When it has left, the next agent of its policy to come takes the track."""

    policy: str
    column: int
    """Which of the report's envs it is from."""
    number: int
    """Among the tracks of that env and policy."""
    first: int
    """How many transitions of this track came before. 0 means that it starts afresh."""
    steps: Unrolls
    """One column."""
    memory: np.ndarray | None
    """A recurrent policy's state before each step, `[T, S]`."""


class Decision(NamedTuple):
    frame: list[np.ndarray]
    action: list[np.ndarray]
    log_prob: float
    version: int
    memory: np.ndarray | None


class TrackWriter:
    def __init__(self, policy: str, number: int) -> None:
        self.policy, self._number, self._sent = policy, number, 0
        self.is_free = True
        self._rows: list[tuple[Decision, float, bool, bool]] = []
        self._finals: list[list[np.ndarray]] = []
        self._last_frame: list[np.ndarray] = []

    def __len__(self) -> int:
        return len(self._rows)

    def add(
        self, decision: Decision, reward: float, frame: list[np.ndarray], terminated: bool, truncated: bool
    ) -> None:
        """`frame` is what the decision led to."""
        self._rows.append((decision, reward, terminated, truncated))
        self._last_frame = frame
        if terminated or truncated:
            self._finals.append(frame)

    def drain(self, spaces: Spaces, column: int, env_index: int) -> Track:
        decisions, rewards, terminated, truncated = zip(*self._rows, strict=True)
        frames, actions, log_probs, versions, memory = zip(*decisions, strict=True)
        finals = [np.array(leaf) for leaf in zip(*self._finals, strict=True)]
        steps = Unrolls(
            frames=[_as_column(leaf) for leaf in zip(*frames, self._last_frame, strict=True)],
            finals=finals or [spec.zeros(0) for spec in spaces.frame_specs],
            actions=[_as_column(leaf) for leaf in zip(*actions, strict=True)],
            rewards=_as_column(rewards, np.float32),
            terminated=_as_column(terminated, bool),
            truncated=_as_column(truncated, bool),
            log_probs=_as_column(log_probs, np.float32),
            policy_versions=_as_column(versions, np.int64),
            discounts=np.ones((len(rewards), 1), np.float32),
            initial_state=None,
            env_indices=np.array([env_index], np.int64),
        )
        first, self._sent, self._rows, self._finals = self._sent, self._sent + len(rewards), [], []
        return Track(self.policy, column, self._number, first, steps, None if memory[0] is None else np.array(memory))


def _as_column(rows: tuple[object, ...], dtype: type | None = None) -> np.ndarray:
    return np.array(rows, dtype)[:, None]
