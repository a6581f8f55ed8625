"""Finds an id, such as classic/tictactoe-v3, in PettingZoo's registry."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class RegisteredGame:
    kind: Literal["parallel", "aec"]
    id: str

    def __call__(self, **kwargs: Any) -> Any:
        import pettingzoo

        return pettingzoo.make(self.kind, self.id, **kwargs)


def find_game(env_id: str) -> RegisteredGame | None:
    """The parallel form if there is one, since that takes fewer calls."""
    try:
        from pettingzoo import spec
    except ImportError:
        return None
    for game in (RegisteredGame("parallel", env_id), RegisteredGame("aec", env_id)):
        with contextlib.suppress(Exception):
            spec(game.kind, env_id)
            return game
    return None
