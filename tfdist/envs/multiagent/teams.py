"""Who plays a game: policies as the acting loop sees them, and where the learner sits."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tfdist.core.spaces import Spaces
from tfdist.sampling.recording import Decisions


class Player(Protocol):
    """One policy, which acts for any number of agents at once."""

    version: int
    state_size: int
    noise_kind: Hashable
    """Players that have the same one can use the same noise."""

    def noise(self, generator: np.random.Generator | None, count: int, rank: float) -> np.ndarray:
        """For `count` decisions. With no generator, they are greedy."""

    def act(
        self, frames: Sequence[np.ndarray], memory: np.ndarray | None, noise: np.ndarray, places: Sequence[int]
    ) -> Decisions:
        """A row's result may depend on its number in `places`, but not on the other rows, if the run must repeat."""


class Team(Protocol):
    def player_of(self, agent: str, spaces: Spaces) -> Player: ...


class Seating(NamedTuple):
    """The learner plays `side`, and `opponent` all the other agents."""

    side: str
    opponent: Team
    opponent_name: str


class RandomTeam:
    """It takes any legal action with the same chance."""

    def __init__(self) -> None:
        self._players: dict[Spaces, _RandomPlayer] = {}

    def player_of(self, agent: str, spaces: Spaces) -> Player:
        if spaces not in self._players:
            self._players[spaces] = _RandomPlayer(spaces)
        return self._players[spaces]


class _RandomPlayer:
    version = state_size = 0
    noise_kind: Hashable = "seeds"

    def __init__(self, spaces: Spaces) -> None:
        self._spaces = Spaces.from_json(spaces.to_json())  # a copy, since it is seeded

    def noise(self, generator: np.random.Generator | None, count: int, rank: float) -> np.ndarray:
        assert generator
        return generator.integers(2**31, size=count)

    def act(
        self, frames: Sequence[np.ndarray], memory: np.ndarray | None, noise: np.ndarray, places: Sequence[int]
    ) -> Decisions:
        spaces, chosen = self._spaces, []
        for row, seed in enumerate(noise.tolist()):
            spaces.action.space.seed(seed)
            chosen.append(spaces.random_action(frames[-1][row] if spaces.masked else None, np.random.default_rng(seed)))
        actions = [np.array(leaf) for leaf in zip(*chosen, strict=True)]
        return Decisions(actions, actions, np.zeros(len(noise)), None)
