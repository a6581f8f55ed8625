"""Opens stored decisions of any kind, and reads them a chunk at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
from gymnasium.spaces import Space

from tfdist.config.data import MINARI, DataSettings
from tfdist.data.minari_dataset import MinariDataset
from tfdist.data.rows import Rows
from tfdist.data.table_dataset import TableDataset
from tfdist.data.tables import column_key
from tfdist.envs.spaces import Spaces
from tfdist.errors import ConfigError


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
    """No chunk is empty. If it `needs_rewards`, the decisions that have none are left out."""
    kept = unrewarded = 0
    with _explaining():
        for rows in _open(settings).rows(spaces, needs_rewards, warn):
            is_left_out = np.isnan(rows["reward"]) & needs_rewards
            kept, unrewarded = kept + int((~is_left_out).sum()), unrewarded + int(is_left_out.sum())
            if not is_left_out.all():
                yield rows[~is_left_out]
    if not kept:
        raise ConfigError(f"data: {settings.path} holds no decision{' with a reward' * bool(unrewarded)}")
    if unrewarded:
        warn(
            f"data: {unrewarded:,} of {kept + unrewarded:,} decisions have no reward, and are left out. If a missing "
            "reward means that it went badly, fill those in, or the result will be too hopeful."
        )
