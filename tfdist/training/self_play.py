"""Self-play's pool of past versions, and their ratings. A plain state machine."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from tfdist.cluster.wire.calls import MAX_MESSAGE_BYTES
from tfdist.config.policies import SelfPlaySettings
from tfdist.core.errors import ConfigError
from tfdist.core.events import Episode
from tfdist.core.snapshot import Snapshot

_FIRST_RATING = 1000.0
_STEP, _MOST_POINTS = 16.0, 400.0
"""Elo's K. In an update of many games it is smaller, so that together they stake no more than `_MOST_POINTS`."""


@dataclass(frozen=True)
class _Past:
    snapshot: Snapshot
    rating: float
    """The learner's when it joined. It stays fixed, and so carries the scale from one version to the next."""


class League:
    def __init__(self, settings: SelfPlaySettings) -> None:
        self._settings = settings
        self._pool: list[_Past] = []
        self.rating = _FIRST_RATING
        self._joined_at = 0  # the step at which the last one did

    def snapshots(self) -> list[Snapshot]:
        return [past.snapshot for past in self._pool[-self._settings.keep :]]

    def note_version(self, snapshot: Snapshot, steps: int) -> None:
        """The first version joins the pool at once."""
        every, keep = self._settings.every_steps, self._settings.keep
        if keep * len(snapshot.data) > MAX_MESSAGE_BYTES - 2**20:
            raise ConfigError(
                f"self_play.keep: {keep} versions of {len(snapshot.data) / 2**20:,.0f} MiB are over the limit of "
                f"{MAX_MESSAGE_BYTES // 2**20 - 1:,} MiB; keep fewer, or use a smaller model"
            )
        if not self._pool or steps // every > self._joined_at // every:
            self._pool, self._joined_at = [*self._pool, _Past(snapshot, self.rating)][-keep:], steps

    def note_episodes(self, episodes: Iterable[Episode]) -> None:
        """An opponent is named by its version. A game against one that has since left the pool does not count."""
        ratings = {str(past.snapshot.version): past.rating for past in self._pool}
        matches = [episode.match for episode in episodes if episode.match and episode.match.opponent in ratings]
        # Whole numbers, so that the sum does not depend on the order of the reports.
        for name, rating in ratings.items():
            outcomes = [match.outcome for match in matches if match.opponent == name]
            expected = 1 / (1 + 10 ** ((rating - self.rating) / 400))
            surprise = (sum(outcomes) + len(outcomes)) / 2 - expected * len(outcomes)
            self.rating += min(_STEP, _MOST_POINTS / max(len(matches), 1)) * surprise

    def state(self) -> dict[str, np.ndarray]:
        about = {"rating": self.rating, "joined_at": self._joined_at, "ratings": [past.rating for past in self._pool]}
        files = {"about": json.dumps(about).encode()} | {
            str(i): past.snapshot.data for i, past in enumerate(self._pool)
        }
        return {name: np.frombuffer(data, np.uint8) for name, data in files.items()}

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        about = json.loads(state["about"].tobytes())
        self.rating, self._joined_at = about["rating"], about["joined_at"]
        snapshots = (Snapshot.unpack(state[str(i)].tobytes()) for i in range(len(about["ratings"])))
        self._pool = list(map(_Past, snapshots, about["ratings"]))
