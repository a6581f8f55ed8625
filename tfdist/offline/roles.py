"""Decides which of a table's columns hold the observation, the action, the reward and the rest of a decision."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from tfdist.config.data import DataSettings
from tfdist.config.values import suggestion
from tfdist.core.cells import column_key
from tfdist.core.errors import ConfigError

SCALAR_ROLES = ("reward", "cost", "probability", "explored", "stream", "terminated", "truncated", "interrupted")
MASK_ROLES = ("action_mask", "next_action_mask")

_SYNONYMS = {
    "observation": ("observations", "obs"),
    "next_observation": ("next_observations", "next_obs"),
    "action": ("actions",),
    "reward": ("rewards",),
    "cost": ("costs",),
    "probability": ("propensity", "propensity_score", "pscore", "action_probability", "action_prob"),
    "stream": ("episode", "episode_id", "episode_index", "eps_id", "trajectory", "trajectory_id"),
    "terminated": ("done", "dones", "is_done", "terminal", "terminals", "is_terminal", "terminations", "termination"),
    "truncated": ("truncations", "truncation", "is_truncated", "is_last", "timeouts", "timeout"),
}
"""The column names that other tools use for each part of a decision, such as `obs` for the observation."""


def is_header(cells: Sequence[str], settings: DataSettings) -> bool:
    """Checks whether a CSV row is the header, which must name at least two of observation, action and reward."""
    named = 0
    for stems in (("observation", "obs"), ("action",), ("reward", "cost")):
        own = [column_key(name) for role, names in settings.columns.items() if role.startswith(stems) for name in names]
        starts = (*own, *stems)
        named += any(
            cell.startswith(starts) and (cell in starts or ("," not in cell and ";" not in cell)) for cell in cells
        )
    return named >= 2


class Roles:
    """Finds which columns of a table hold each part (role) of a decision, by `data.columns` or by usual names."""

    def __init__(self, table_name: str, columns: Sequence[str], settings: DataSettings) -> None:
        self.table_name = table_name
        self.columns = dict.fromkeys(columns)
        self.renames = {role: list(map(column_key, names)) for role, names in settings.columns.items()}
        self._uses_synonyms = not settings.as_release_0_2
        self._renamed = {name for names in self.renames.values() for name in names}
        self._numbered: dict[str, dict[int, str]] = {}
        for column in columns:
            if found := re.fullmatch(r"(.*?)_?(\d+)", column):
                self._numbered.setdefault(found[1], {})[int(found[2])] = column

    def find(self, role: str) -> list[str]:
        """Returns the columns that hold a part of a decision, such as "reward", or [] if the table has none."""
        if role in self.renames:
            return [column for name in self.renames[role] for column in self._renamed_columns(role, name)]
        if (role == "cost" and self.find("reward")) or (role == "reward" and self.renames.get("cost")):
            return []
        if found := self._named(role, role):
            return found
        if not self._uses_synonyms:
            return []
        for synonym in _SYNONYMS.get(role, ()):
            # In a service's log, a timeout is an outcome. It ends an episode only in a table that has episodes.
            is_plausible = not synonym.startswith("timeout") or self.find("terminated")
            if synonym not in self._renamed and is_plausible and (found := self._named(role, synonym)):
                return found
        if role == "next_observation":
            following = [f"next_{column}" for column in self.find("observation")]
            return following if all(name in self.columns and name not in self._renamed for name in following) else []
        return self._prefixed(role) if role == "observation" else []

    def require(self, role: str) -> list[str]:
        if not (found := self.find(role)):
            cost = " For a cost, such as a delay, set data.columns.cost=NAME." if role == "reward" else ""
            raise ConfigError(
                f"data: {self.table_name} has no column {role}, only {', '.join(self.columns):.500}. Name its own, "
                f"as in data.columns.{role}=NAME, or with several, data.columns.{role}=[A,B].{cost}"
            )
        return found

    def refuse_unknown_roles(self, known: Sequence[str]) -> None:
        for role in self.renames.keys() - known:
            raise ConfigError(f"data.columns.{role}: tfdist reads no such column; {suggestion(role, known)}")
        if self.renames.get("reward") and self.renames.get("cost"):
            raise ConfigError("data.columns.cost: a cost is a reward's negative, so set it or data.columns.reward")

    def _renamed_columns(self, role: str, name: str) -> list[str]:
        found = self._named(role, name) or (self._prefixed(name) if role.endswith("observation") else [])
        if not found:
            garbled = " If its names are garbled, set data.encoding." if "\ufffd" in "".join(self.columns) else ""
            raise ConfigError(
                f"data.columns.{role}: {self.table_name} has no {name}; {suggestion(name, self.columns):.500}{garbled}"
            )
        return found

    def _named(self, role: str, name: str) -> list[str]:
        """Returns the column called `name`, or else its numbered columns in order, such as `name_0` and `name_1`."""
        if name in self.columns:
            return [name]
        numbered = self._numbered.get(name)
        if not numbered or role in SCALAR_ROLES:
            return []
        numbers = list(itertools.islice(itertools.count(min(*numbered, 1)), len(numbered)))
        if missing := [number for number in numbers if number not in numbered]:
            raise ConfigError(f"data: {self.table_name} has {numbered[max(numbered)]}, but no {name}_{missing[0]}")
        return [numbered[number] for number in numbers]

    def _prefixed(self, name: str) -> list[str]:
        """Returns the columns whose names start with `name` and an underscore, such as `observation_price`."""
        return [column for column in self.columns if column.startswith(f"{name}_")]
