"""What a game's agents take and give."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from gymnasium.spaces import Box

from tfdist.core.space_data import space_from_json, space_to_json
from tfdist.core.spaces import Spaces


@dataclass(frozen=True, eq=False)
class Roster:
    """It is to a game what `Spaces` is to an env with one agent."""

    kinds: Sequence[Spaces]
    """No two of them fit each other."""
    agents: Mapping[str, int]
    """Each agent's position in `kinds`."""
    crowd: int
    """The most agents that act at once."""
    is_whole: bool = True
    """False if the env has no `possible_agents`, so that these are only the ones that some episodes showed."""
    is_padded: bool = False
    """Whether the agents' spaces change between episodes, so that one large kind stands for them all."""
    state: Box | None = None
    """What `state()` returns, if the env has that."""

    def spaces_of(self, agent: str) -> Spaces:
        return self.kinds[self.agents[agent]]

    def agents_of(self, kind: int) -> list[str]:
        return [agent for agent, own in self.agents.items() if own == kind]

    @property
    def frame_bytes(self) -> int:
        """At most, for one step of the env."""
        return self.crowd * max(kind.frame_bytes for kind in self.kinds)

    @property
    def action_bytes(self) -> int:
        return self.crowd * max(kind.action_bytes for kind in self.kinds)

    def fits(self, other: AnySpaces) -> bool:
        if not isinstance(other, Roster) or (self.is_whole, self.is_padded) != (other.is_whole, other.is_padded):
            return False
        if not self.is_whole:  # each agent is checked when it comes
            return True
        return self.agents == other.agents and all(map(Spaces.fits, self.kinds, other.kinds))

    def to_json(self) -> dict[str, Any]:
        kinds, state = (
            [kind.to_json() for kind in self.kinds],
            None if self.state is None else space_to_json(self.state),
        )
        return {**vars(self), "kinds": kinds, "state": state}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Roster:
        kinds = [Spaces.from_json(kind) for kind in data["kinds"]]
        state: Any = data["state"] and space_from_json(data["state"])
        return cls(**{**data, "kinds": kinds, "state": state})

    def __str__(self) -> str:
        kinds = [f"{some_of(self.agents_of(i))} with {kind}" for i, kind in enumerate(self.kinds)]
        return f"the agents {'; '.join(kinds[:5])}" + "; and more" * (len(kinds) > 5)


AnySpaces: TypeAlias = Spaces | Roster


def read_spaces(data: dict[str, Any]) -> AnySpaces:
    return Roster.from_json(data) if "agents" in data else Spaces.from_json(data)


def by_kind(agents: Mapping[str, Spaces]) -> tuple[list[Spaces], dict[str, int]]:
    """A roster's `kinds` and `agents`."""
    kinds: list[Spaces] = []
    positions: dict[Spaces, int] = {}
    for spaces in dict.fromkeys(agents.values()):
        positions[spaces] = next((i for i, kind in enumerate(kinds) if kind.fits(spaces)), len(kinds))
        if positions[spaces] == len(kinds):
            kinds.append(spaces)
    return kinds, {agent: positions[spaces] for agent, spaces in agents.items()}


def some_of(names: Iterable[str], most: int = 6) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")
