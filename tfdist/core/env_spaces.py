"""The spaces of all the agents of an env. An ordinary env has one agent."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gymnasium.spaces import Box

from tfdist.core.errors import one_line
from tfdist.core.space_data import space_from_json, space_to_json
from tfdist.core.spaces import Spaces


@dataclass(frozen=True, eq=False, kw_only=True)
class EnvSpaces:
    """Gives the observation and action spaces of each agent in an env."""

    distinct: Sequence[Spaces]
    """The different pairs of observation and action spaces that the agents have. No two can share one policy."""
    agents: Mapping[str, int]
    """Maps each agent's name to the index of its spaces in `distinct`, the list of the env's different spaces."""
    is_game: bool = True
    """True for a PettingZoo env, whose agents have names and may come and go."""
    most_active: int = 1
    """The largest number of agents that act in one step."""
    lists_all_agents: bool = True
    """False if the env has no `possible_agents`, so that only the agents seen in some trial episodes are known."""
    is_padded: bool = False
    """True if the agents' spaces change between episodes, so that one large space stands for them all."""
    state: Box | None = None
    """The space of the env's `state()`, if the env has that method."""

    @classmethod
    def of_one(cls, spaces: Spaces) -> EnvSpaces:
        return cls(distinct=[spaces], agents={"agent": 0}, is_game=False)

    @classmethod
    def of_agents(cls, agents: Mapping[str, Spaces], **fields: Any) -> EnvSpaces:
        """Builds an `EnvSpaces` from each agent's spaces, by agent name. `fields` go to the constructor as keywords.

        Agents whose spaces one policy can serve share one entry.
        """
        distinct: list[Spaces] = []
        positions: dict[Spaces, int] = {}
        for spaces in dict.fromkeys(agents.values()):
            positions[spaces] = next((i for i, known in enumerate(distinct) if known.fits(spaces)), len(distinct))
            if positions[spaces] == len(distinct):
                distinct.append(spaces)
        return cls(distinct=distinct, agents={agent: positions[spaces] for agent, spaces in agents.items()}, **fields)

    def spaces_of(self, agent: str) -> Spaces:
        return self.distinct[self.agents[agent]]

    def agents_with(self, position: int) -> list[str]:
        """Returns the names of the agents whose spaces are `distinct[position]`, one of the env's different spaces."""
        return [agent for agent, own in self.agents.items() if own == position]

    def fits(self, other: EnvSpaces) -> bool:
        """Returns whether the same policies can be trained in this env and in the env that `other` describes."""
        if any(getattr(self, name) != getattr(other, name) for name in ("is_game", "lists_all_agents", "is_padded")):
            return False
        if not self.lists_all_agents:  # each agent is checked when it appears
            return True
        return self.agents == other.agents and all(map(Spaces.fits, self.distinct, other.distinct))

    def to_json(self) -> dict[str, Any]:
        if not self.is_game:
            return self.distinct[0].to_json()
        return {
            "kinds": [spaces.to_json() for spaces in self.distinct],
            "agents": self.agents,
            "crowd": self.most_active,
            "is_whole": self.lists_all_agents,
            "is_padded": self.is_padded,
            "state": None if self.state is None else space_to_json(self.state),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> EnvSpaces:
        if "agents" not in data:
            return cls.of_one(Spaces.from_json(data))
        state: Any = data["state"] and space_from_json(data["state"])
        return cls(
            distinct=[Spaces.from_json(spaces) for spaces in data["kinds"]],
            agents=data["agents"],
            most_active=data["crowd"],
            lists_all_agents=data["is_whole"],
            is_padded=data["is_padded"],
            state=state,
        )

    def __str__(self) -> str:
        if not self.is_game:
            return str(self.distinct[0])
        groups = [f"{list_names(self.agents_with(i))} with {spaces}" for i, spaces in enumerate(self.distinct)]
        return f"the agents {'; '.join(groups[:5])}" + "; and more" * (len(groups) > 5)


def list_names(names: Iterable[str], most: int = 6) -> str:
    """Joins names with commas for a message. Names past the first `most` are only counted."""
    listed = list(map(one_line, names))
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")
