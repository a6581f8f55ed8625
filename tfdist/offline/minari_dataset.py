"""Reads the episodes of a Minari dataset on this machine as rows of transitions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from gymnasium.spaces import Box, Space

from tfdist.config.data import MINARI, DataSettings
from tfdist.core.errors import ConfigError, import_extra
from tfdist.core.experience import Nest
from tfdist.core.sets import SetRules, sets_in
from tfdist.core.spaces import ArraySpec, Spaces
from tfdist.envs.info import find_mask, look_up
from tfdist.offline.columns import Tally
from tfdist.offline.rows import Rows, row_type, set_parts


class MinariDataset:
    """A `Dataset` of the episodes that Minari has stored."""

    def __init__(self, settings: DataSettings, elapsed: str | None = None) -> None:
        for name in ("columns", "categories", "encoding", "decimal", "date_order"):
            if getattr(settings, name):
                raise ConfigError(f"data.{name} is for a table, and a Minari dataset is not one; unset it")
        minari = import_extra("minari", "minari", "Reading a Minari dataset")
        self.features: list[str] = []
        self._elapsed = elapsed
        self._id = str(settings.path).removeprefix(MINARI)
        try:
            self._dataset = minari.load_dataset(self._id)
        except FileNotFoundError:
            raise ConfigError(f"data: Minari has no {self._id} here; fetch it with `minari download`") from None
        except (ValueError, ImportError) as error:
            raise ConfigError(f"data: Minari cannot open {self._id}: {error}") from None

    def spaces(self, observation_space: Space | None, action_space: Space | None, sets: SetRules) -> Spaces:
        dataset = self._dataset
        if any(sets_in(observation_space or dataset.observation_space)):
            raise ConfigError("data: a Minari dataset cannot hold a Sequence; give the log as JSON Lines or Parquet")
        first = next(self._dataset.iterate_episodes(), None)
        masked = first is not None and find_mask(first.observations, first.infos, None) is not None
        return Spaces(observation_space or dataset.observation_space, action_space or dataset.action_space, masked)

    def count(self) -> int:
        return int(self._dataset.total_steps)

    def rows(self, spaces: Spaces, tally: Tally, needs_rewards: bool, is_scoring: bool) -> Iterator[Rows]:
        for episode in self._dataset.iterate_episodes():
            rows = np.zeros(len(episode.rewards), row_type(spaces))
            try:
                frames = _frames(spaces, episode.observations, episode.infos, len(rows) + 1)
                set_parts(rows, "action", _actions(spaces, episode.actions, len(rows)))
                rows["elapsed"] = _times(episode.infos, self._elapsed, len(rows)) if self._elapsed else 1
                if np.isinf(episode.rewards).any():
                    raise ValueError("a reward is not finite")
            except ValueError as error:
                raise ConfigError(f"data: in episode {episode.id} of {self._id}, {error}") from None
            set_parts(rows, "frame", [array[:-1] for array in frames])
            set_parts(rows, "next", [array[1:] for array in frames])
            rows["reward"] = episode.rewards
            rows["probability"] = rows["version"] = np.nan
            rows["stream"] = episode.id + 1
            rows["terminated"] = episode.terminations
            rows["truncated"] = episode.truncations
            yield rows

    def describe(self) -> list[str]:
        return [f"Read: {MINARI}{self._id}"]


def _frames(spaces: Spaces, observations: Nest, infos: Nest, count: int) -> list[np.ndarray]:
    masks = find_mask(observations, infos, None) if spaces.masked else None
    arrays = spaces.join(observations, np.ones((count, spaces.mask_size), bool) if masks is None else masks)
    pairs = zip(spaces.frame_specs, arrays, strict=True)
    frames = [replace(spec, shape=(count, *spec.shape)).cast(array) for spec, array in pairs]
    spaces.check_choices(frames)
    return frames


def _times(infos: Nest, key: str, count: int) -> np.ndarray:
    """Returns the time that each of an episode's `count` steps took, from `infos[key]`, without the reset's entry."""
    if (stored := look_up(infos or {}, key)) is None:
        raise ValueError(f"elapsed={key}, but the infos have no {key!r}")
    times = ArraySpec(f"elapsed={key}", (count,), np.dtype(np.float32)).cast(stored[-count:])
    if (times < 0).any():
        raise ValueError(f"elapsed={key} holds a negative time")
    return times


def _actions(spaces: Spaces, actions: Nest, count: int) -> list[np.ndarray]:
    arrays = []
    for leaf, spec in zip(spaces.action.leaves, spaces.action_specs, strict=True):
        array = replace(spec, shape=(count, *spec.shape)).cast(leaf.pick(actions))
        space = leaf.space
        is_box = isinstance(space, Box)
        arrays.append(np.clip(array, space.low, space.high) if is_box else array - getattr(space, "start", 0))
    spaces.check_actions(arrays)
    return arrays
