"""Opens stored decisions of any kind, and reads them a chunk at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
from gymnasium.spaces import Space

from tfdist.config.data import MINARI, DataSettings
from tfdist.core.errors import ConfigError
from tfdist.core.spaces import Spaces
from tfdist.offline.minari_dataset import MinariDataset
from tfdist.offline.rows import Rows
from tfdist.offline.table_dataset import TableDataset
from tfdist.offline.tables import column_key


class Dataset(Protocol):
    def spaces(self, observation_space: Space | None, action_space: Space | None) -> Spaces:
        """It works out those that are not given, and whether there are masks."""

    def count(self) -> int:
        """Returns the number of decisions, without checking them."""

    def rows(self, spaces: Spaces, needs_rewards: bool, warn: Callable[[str], None]) -> Iterator[Rows]: ...


def _open(settings: DataSettings) -> Dataset:
    return MinariDataset(settings) if settings.path.startswith(MINARI) else TableDataset(settings)


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"data: it cannot be read: {error}") from None


def with_columns_of(settings: DataSettings, earlier: DataSettings) -> DataSettings:
    """Takes the names that a run was trained with, if the table has them all. A record, for one, has not."""
    given, known = ([column_key(name) for name in one.columns.get("observation", ())] for one in (settings, earlier))
    if given != known and sorted(given) == sorted(known):
        raise ConfigError(f"data.columns.observation: the policy takes these in the order {', '.join(known)}")
    merged = settings.model_copy(update={"columns": earlier.columns | settings.columns})
    with contextlib.suppress(ConfigError, OSError):
        if TableDataset(merged).has_renamed_columns():
            return merged
    return settings


def spaces_of(settings: DataSettings, observation_space: Space | None, action_space: Space | None) -> Spaces:
    with _explaining():
        return _open(settings).spaces(observation_space, action_space)


def count_decisions(settings: DataSettings) -> int:
    """Returns the number of stored decisions, with or without a reward. It needs no spaces, and checks no cell."""
    with _explaining():
        return _open(settings).count()


def read_rows(
    settings: DataSettings, spaces: Spaces, needs_rewards: bool, warn: Callable[[str], None]
) -> Iterator[Rows]:
    """Yields the decisions in chunks, none of which is empty.

    If it `needs_rewards`, a missing reward becomes the worst one, or 0 if that is lower. Leaving such decisions out
    would favour the actions that never answer. Only those whose reward a restart has lost are left out.
    """
    kept = guessed = 0
    worst: float | None = None
    with _explaining():
        for rows in _open(settings).rows(spaces, needs_rewards, warn):
            if needs_rewards and np.isnan(rows["reward"]).any():
                worst = _worst_reward(settings, spaces) if worst is None else worst
                rows = rows[~(np.isnan(rows["reward"]) & rows["interrupted"])]
                rows["is_guessed"] = np.isnan(rows["reward"])
                rows["reward"][rows["is_guessed"]] = worst
                guessed += int(rows["is_guessed"].sum())
            kept += len(rows)
            if len(rows):
                yield rows
    if not kept:
        raise ConfigError(f"data: {settings.path} holds no decision")
    if guessed:
        warn(
            f"data: {guessed:,} of {kept:,} decisions have no reward, so each counts as {worst:g}: the worst reward, "
            "or 0 if that is lower. If you know better, fill them in."
        )


def _worst_reward(settings: DataSettings, spaces: Spaces) -> float:
    chunks = _open(settings).rows(spaces, True, lambda _: None)
    lowest = min(np.fmin.reduce(rows["reward"], initial=np.inf) for rows in chunks)
    if lowest == np.inf:
        raise ConfigError(f"data: {settings.path} holds no decision with a reward")
    return min(float(lowest), 0.0)
