"""Decides which of a table's columns hold the observation, the action, the reward and the rest of a decision."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Collection, Mapping, Sequence

from tfdist.config.data import DataSettings
from tfdist.config.values import suggestion
from tfdist.core.cells import column_key
from tfdist.core.errors import ConfigError

SCALAR_ROLES = ("reward", "cost", "probability", "explored", "stream", "terminated", "truncated", "interrupted")
MASK_ROLES = ("action_mask", "next_action_mask")

_SEPARATE_ROLES = ("action", "reward", "cost", "probability")
"""No two of these parts of a decision can be the same column."""
_OUTCOME_ROLES = (*_SEPARATE_ROLES, "explored", "terminated", "interrupted")
"""A policy cannot observe these parts of a decision, because they are known only after it has decided."""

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


def advice_for_column(name: str, columns: Collection[str]) -> str:
    """Returns a hint for a column name that the table lacks: the closest name, or how to list several columns."""
    names = [part.strip("[]_'\"") for part in re.split("[,;]", name)]
    if len(names) > 1 and any(part in columns for part in names):
        return f"for several columns, write a list, as in [{', '.join(names):.500}]"
    return f"{suggestion(name, columns):.500}"


def _without_common_start(names: Sequence[str]) -> list[str]:
    length = len(os.path.commonprefix(names))  # noqa: RUF071 (these are not paths)
    return [name[length:] for name in names]


class Roles:
    """Finds which columns of a table hold each part (role) of a decision, by `data.columns` or by usual names."""

    def __init__(self, table_name: str, columns: Sequence[str], settings: DataSettings) -> None:
        self.table_name = table_name
        self.columns = dict.fromkeys(columns)
        self.renames = {role: list(map(column_key, names)) for role, names in settings.columns.items()}
        self.settings = settings
        self.features: Sequence[str] = ()
        """The observation's columns in the order in which the policy takes them, if that is known."""
        self._renamed = {name for names in self.renames.values() for name in names}
        self._numbered: dict[str, dict[int, str]] = {}
        for column in columns:
            if found := re.fullmatch(r"(.*?)_?(\d+)", column):
                self._numbered.setdefault(found[1], {})[int(found[2])] = column

    def find(self, role: str) -> list[str]:
        """Returns the columns that hold a part of a decision, such as "reward", or [] if the table has none."""
        found = self._find(role)
        if role == "observation" and sorted(found) == sorted(self.features):
            return list(self.features)
        if role == "next_observation" and found and self.features:
            return self._in_order_of_observation(found)
        return found

    def _in_order_of_observation(self, following: list[str]) -> list[str]:
        """Returns the next observation's columns, each in the place that its feature has in the observation."""
        ordered = self.find("observation") or self.features
        if len(following) != len(ordered):
            if self._find("observation") not in ([], ordered):
                raise ConfigError(
                    f"data: {self.table_name} gives the observation's columns in another order than the policy takes "
                    f"them, so the order of the numbers in {', '.join(following):.200} is unclear. If those are in the "
                    f"policy's order, set data.columns.observation=[{','.join(ordered):.500}]. Otherwise give each "
                    "feature a column of its own, with next_ before its name."
                )
            return following
        is_listed = len(self.renames.get("next_observation", ())) > 1
        is_observation_listed = len(self.renames.get("observation", ())) > 1
        endings = _without_common_start(ordered)
        by_ending = dict(zip(_without_common_start(following), following, strict=True))
        if not (is_listed and is_observation_listed) and by_ending.keys() == set(endings):
            return [by_ending[ending] for ending in endings]
        if is_listed and not is_observation_listed:  # a list does not change with the order of a table's columns
            return following
        by_feature = dict(zip(self._find("observation") or ordered, following, strict=True))
        return [by_feature[column] for column in ordered]

    def _find(self, role: str) -> list[str]:
        if role in self.renames:
            return [column for name in self.renames[role] for column in self._renamed_columns(role, name)]
        if (role == "cost" and self.find("reward")) or (role == "reward" and self.renames.get("cost")):
            return []
        if found := self._named(role, role):
            return found
        if self.settings.as_release_0_2:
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
        """Returns the columns that hold a part of a decision, such as "reward".

        Raises ConfigError if there are none.
        """
        if found := self.find(role):
            return found
        missing = [role]
        if role == "observation":  # the table has names of its own, so the user is asked for all of them at once
            missing += ["action"] * (not self._has("action")) + ["reward"] * (not self._has("cost"))
        examples = " ".join(f"data.columns.{name}={'[A,B]' if 'observation' in name else 'NAME'}" for name in missing)
        cost = " For a cost, such as a delay, set data.columns.cost=NAME." * ("reward" in missing)
        raise ConfigError(
            f"data: {self.table_name} has no column {' or '.join(missing)}, only {', '.join(self.columns):.500}. "
            f"Name its own, as in {examples}.{cost}"
        )

    def _has(self, role: str) -> bool:
        """Checks whether the table has a part of a decision. A reward stands in for a cost."""
        return bool(self.find(role) or (role == "cost" and self.find("reward")))

    def can_do_without_renaming(self, role: str) -> bool:
        """Checks whether the `data.columns` entry for `role`, such as "reward", can be dropped for this table.

        That is so if the table lacks the columns that the entry names, and the role is optional or has a column under
        its usual name.
        """
        try:
            self.find(role)
        except ConfigError:
            usual = Roles(self.table_name, list(self.columns), self.settings.model_copy(update={"columns": {}}))
            return role not in ("observation", "action", "reward", "cost") or usual._has(role)
        return False

    def refuse_other_features(self) -> None:
        """Raises if the table's features were found only by a prefix of their names, and are not the policy's."""
        own = self.find("observation")
        names = self.renames.get("observation", ("observation", *_SYNONYMS["observation"]))
        if self.features and own != self.features and not any(self._named("observation", name) for name in names):
            raise self.other_features(own)

    def other_features(self, own: Sequence[str]) -> ConfigError:
        """Returns the error for a table whose feature columns, `own`, cannot be matched with the policy's."""
        return ConfigError(
            f"data: the policy takes {', '.join(self.features):.500}, but {self.table_name} gives "
            f"{', '.join(own):.500}. List one column for each, in that order, in data.columns.observation."
        )

    def refuse_shared_columns(self, found: Mapping[str, Sequence[str]]) -> None:
        """Raises if one column has two roles that must differ, such as the observation and the reward."""
        pairs = [*(("observation", role) for role in _OUTCOME_ROLES), *itertools.combinations(_SEPARATE_ROLES, 2)]
        for first, second in pairs:
            if shared := sorted(set(found.get(first, ())).intersection(found.get(second, ()))):
                fix = "Give each a column of its own in data.columns"
                if first == "observation":
                    fix = f"A policy decides before it knows that, so train without it in data.columns.{first}"
                if second != "action" and second not in self.renames:
                    fix += f". If it is not the {second}, set data.columns.{second}=[]"
                raise ConfigError(
                    f"data: in {self.table_name}, the column {shared[0]} is both the {first} and the {second}. {fix}."
                )

    def refuse_unknown_roles(self, known: Sequence[str]) -> None:
        for role in self.renames.keys() - known:
            raise ConfigError(f"data.columns.{role}: tfdist reads no such column; {suggestion(role, known)}")
        if self.renames.get("reward") and self.renames.get("cost"):
            raise ConfigError("data.columns.cost: a cost is a reward's negative, so set it or data.columns.reward")

    def _renamed_columns(self, role: str, name: str) -> list[str]:
        found = self._named(role, name) or (self._prefixed(name) if role.endswith("observation") else [])
        if not found:
            garbled = " If its names are garbled, set data.encoding." if "\ufffd" in "".join(self.columns) else ""
            advice = advice_for_column(name, self.columns)
            raise ConfigError(f"data.columns.{role}: {self.table_name} has no {name}; {advice}{garbled}")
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
