"""Opens a dataset of logged decisions in any supported format, reads it in chunks, and logs a summary of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Protocol

import numpy as np
from gymnasium.spaces import Discrete, Space

from tfdist.config.data import MINARI, DataSettings
from tfdist.core.cells import column_key
from tfdist.core.encoding import NamedChoices, TableRow, TextFeature
from tfdist.core.errors import ConfigError, one_line
from tfdist.core.sets import SetRules
from tfdist.core.spaces import Spaces
from tfdist.offline.rows import NO_STREAM, Rows

if TYPE_CHECKING:
    from tfdist.offline.columns import Tally

_MOST_LISTED_ACTIONS = 12


class Dataset(Protocol):
    """Logged decisions in one format, which can be read more than once."""

    features: list[str]
    """The observation's columns, in the policy's order. Unless it is set first, `rows` takes the first table's."""

    def spaces(self, observation_space: Space | None, action_space: Space | None, sets: SetRules) -> Spaces:
        """Returns the dataset's observation and action spaces. A space given as None is inferred from the data."""

    def count(self) -> int:
        """Returns the number of decisions, without checking them."""

    def rows(self, spaces: Spaces, tally: Tally, needs_rewards: bool, is_scoring: bool) -> Iterator[Rows]:
        """Yields all the decisions, in chunks that may be empty."""

    def describe(self) -> list[str]:
        """Returns lines that name the files and the columns that `rows` has read."""


def _open(settings: DataSettings, elapsed: str | None = None) -> Dataset:
    # DuckDB and Arrow are loaded only by a run that has data.
    from tfdist.offline.minari_dataset import MinariDataset
    from tfdist.offline.table_dataset import TableDataset

    kind = MinariDataset if str(settings.path).startswith(MINARI) else TableDataset
    return kind(settings, elapsed)


@contextlib.contextmanager
def _explaining_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"data: it cannot be read: {error}") from None


def with_columns_of(settings: DataSettings, earlier: DataSettings) -> DataSettings:
    """Returns a copy of `settings` that inherits `data.columns` entries from `earlier`, a stored run's data settings.

    An entry is not inherited if `settings` has its own, or if the table that `settings` names does not need it.
    """
    from tfdist.offline.table_dataset import TableDataset

    given, known = ([column_key(name) for name in one.columns.get("observation", ())] for one in (settings, earlier))
    if given != known and sorted(given) == sorted(known):
        raise ConfigError(f"data.columns.observation: the policy takes these in the order {', '.join(known)}")
    names_rewards = not settings.columns.keys().isdisjoint(("reward", "cost"))
    inherited = {
        role: names for role, names in earlier.columns.items() if not (names_rewards and role in ("reward", "cost"))
    }
    with contextlib.suppress(ConfigError, OSError):
        dataset = TableDataset(settings.model_copy(update={"columns": inherited | settings.columns}))
        inherited = {role: names for role, names in inherited.items() if dataset.needs_renaming(role)}
    return settings.model_copy(update={"columns": inherited | settings.columns})


def lacks_usual_columns(settings: DataSettings, needs_rewards: bool) -> bool:
    """Checks whether a table cannot be read without `data.columns`. It is False for anything that is not a table."""
    from tfdist.offline.table_dataset import TableDataset

    with contextlib.suppress(ConfigError, OSError):
        has = TableDataset(settings).has_columns_for
        return not (has("observation") and has("action") and (has("reward", "cost") or not needs_rewards))
    return False


def spaces_of(
    settings: DataSettings, observation_space: Space | None, action_space: Space | None, sets: SetRules | None = None
) -> Spaces:
    """Returns a dataset's observation and action spaces: those that are given, or else ones inferred from the data."""
    with _explaining_os_errors():
        return _open(settings).spaces(observation_space, action_space, sets or SetRules())


def count_decisions(settings: DataSettings) -> int:
    """Returns the number of stored decisions, with or without a reward. It needs no spaces, and checks no cell."""
    with _explaining_os_errors():
        return _open(settings).count()


def read_rows(
    settings: DataSettings,
    spaces: Spaces,
    needs_rewards: bool,
    warn: Callable[[str], None],
    *,
    say: Callable[[str], None] | None = None,
    is_scoring: bool = False,
    elapsed: str | None = None,
    features: list[str] | None = None,
) -> Iterator[Rows]:
    """Yields a dataset's decisions in non-empty chunks, and then calls `say` with each line of a summary.

    With `needs_rewards`, a missing reward is replaced by the dataset's worst reward, or by 0 if that is lower. Leaving
    such decisions out would favour actions whose reward never arrives. Only decisions whose reward was lost in a live
    agent's restart are left out. `elapsed` names the column that holds the time that each decision took.

    `features` lists the observation's columns in the order in which the policy takes them, so that a table may have
    them in another. An empty list is filled with those that were read.
    """
    from tfdist.offline.columns import Tally

    tally = Tally()
    summary = _Summary(spaces)
    worst: float | None = None
    with _explaining_os_errors():
        dataset = _open(settings, elapsed)
        dataset.features = features or []
        for rows in dataset.rows(spaces, tally, needs_rewards, is_scoring):
            if needs_rewards and np.isnan(rows["reward"]).any():
                if worst is None:
                    worst = _worst_reward(dataset.rows(spaces, Tally(), True, is_scoring), settings)
                is_lost = np.isnan(rows["reward"]) & rows["interrupted"]
                rows = rows[~is_lost]
                rows["is_guessed"] = np.isnan(rows["reward"])
                rows["reward"][rows["is_guessed"]] = worst
                tally.lost_rewards += int(is_lost.sum())
                tally.guessed_rewards += int(rows["is_guessed"].sum())
            if len(rows):
                summary.add(rows)
                yield rows
    if not summary.decisions:
        gaps = " without a gap, and the policy takes no gaps" if tally.rows_with_gaps else ""
        raise ConfigError(f"data: {one_line(settings.path)} holds no decision{gaps}")
    if features is not None:
        features[:] = dataset.features
    if say:
        for line in summary.lines(dataset.describe(), tally):
            say(line)
    if tally.rows_with_gaps:
        warn(f"data: {tally.rows_with_gaps:,} rows are left out, because they have gaps and the policy takes none.")
    if is_scoring and tally.unseen:
        warn(f"data: {_describe_unseen(tally)}")
    elif rare := [name for name, count in tally.unseen.items() if 2 * count > summary.decisions]:
        warn(
            f"data: the policy learns little from {', '.join(rare):.500}, where most values are rare or new, and count "
            'as "other". Leave out ids and free text, and write times as 2024-12-31 23:59:00.'
        )
    if tally.guessed_rewards:
        warn(
            f"data: {tally.guessed_rewards:,} of {summary.decisions:,} decisions have no reward, so each counts as "
            f"{worst:g}: the worst reward, or 0 if that is lower. If you know better, fill them in."
        )


def _worst_reward(chunks: Iterator[Rows], settings: DataSettings) -> float:
    lowest = min((np.fmin.reduce(rows["reward"], initial=np.inf) for rows in chunks), default=np.inf)
    if lowest == np.inf:
        raise ConfigError(f"data: {one_line(settings.path)} holds no decision with a reward")
    return min(float(lowest), 0.0)


def _describe_unseen(tally: Tally) -> str:
    counts = ", ".join(f"{count:,} in {name}" for name, count in tally.unseen.items())
    return f'categories that are rare or new were read as "other": {counts}'


class _Summary:
    """Counts the episodes, the actions and the rewards of the rows that are read."""

    def __init__(self, spaces: Spaces) -> None:
        self.decisions = 0
        self._spaces = spaces
        self._episodes = 0
        self._alone = 0
        self._lowest = np.inf
        self._highest = -np.inf
        space = spaces.action.space
        self._action_counts = np.zeros(space.n, np.int64) if isinstance(space, Discrete) else None

    def add(self, rows: Rows) -> None:
        ends = rows["terminated"] | rows["truncated"]
        self.decisions += len(rows)
        self._episodes += int(ends.sum())
        self._alone += int((rows["stream"] == NO_STREAM).sum())
        self._lowest = np.fmin.reduce(rows["reward"], initial=self._lowest)
        self._highest = np.fmax.reduce(rows["reward"], initial=self._highest)
        if self._action_counts is not None:
            self._action_counts += np.bincount(rows["action0"], minlength=len(self._action_counts))

    def lines(self, origin: list[str], tally: Tally) -> list[str]:
        episodes = max(self._episodes, 1)
        grouping = (
            "that stand alone" if self._alone == self.decisions else f"in {episodes:,} episode{'s' * (episodes > 1)}"
        )
        details = [*origin, f"Observations: {self._observations()}", f"Actions: {self._actions()}"]
        has_rewards = self._lowest <= self._highest
        details.append(f"Rewards: {self._lowest:.6g} to {self._highest:.6g}" if has_rewards else "Rewards: none")
        left_out = {"totals": tally.totals, "with a reward that a restart lost": tally.lost_rewards}
        if any(left_out.values()):
            details.append(f"Rows left out: {', '.join(f'{n:,} {kind}' for kind, n in left_out.items() if n)}")
        if tally.unseen:
            details.append(f"Other: {_describe_unseen(tally)}")
        # A table's text must not move the terminal's cursor.
        printable = ("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line[:1000]) for line in details)
        return [f"Data: {self.decisions:,} decisions {grouping}.", *(f"  {line}" for line in printable)]

    def _observations(self) -> str:
        space = self._spaces.observation.space
        if not isinstance(space, TableRow):
            return f"{space!s:.300}"
        kinds = (
            f"{len(feature.categories):,} categories"
            if isinstance(feature, TextFeature)
            else feature.kind + ", with gaps" * feature.has_gaps
            for feature in space.features
        )
        return ", ".join(f"{feature.name} ({kind})" for feature, kind in zip(space.features, kinds, strict=True))

    def _actions(self) -> str:
        space = self._spaces.action.space
        counts = self._action_counts
        masks = ", with masks" if self._spaces.requires_masks else ""
        if counts is None:
            return f"{space!s:.300}{masks}"
        assert isinstance(space, Discrete)
        names = space.names if isinstance(space, NamedChoices) else range(space.start, space.start + space.n)
        shown = np.sort(np.argsort(-counts, kind="stable")[:_MOST_LISTED_ACTIONS])
        more = f" and {len(counts) - len(shown):,} more" if len(counts) > len(shown) else ""
        return ", ".join(f"{names[i]} ({counts[i]:,})" for i in shown) + more + masks
