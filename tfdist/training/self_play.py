"""Keeps the past versions that a policy meets in self-play, and rates the policy against them."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from tfdist.cluster.wire.calls import MAX_MESSAGE_BYTES
from tfdist.config.policies import SelfPlaySettings
from tfdist.core.errors import ConfigError
from tfdist.core.events import Episode
from tfdist.core.snapshot import Snapshot

_ELO_K = 16.0
_MOST_POINTS = 400.0
"""The most Elo points that all the games of one update can move the rating. With many games, Elo's K is lowered."""


@dataclass(frozen=True)
class _Past:
    snapshot: Snapshot
    rating: float
    """The learner's Elo rating when this version became an opponent. It stays fixed, so that ratings keep one scale."""


@dataclass
class League:
    """The pool of past versions for self-play, with the Elo rating of the newest version."""

    settings: SelfPlaySettings
    rating: float = 1000.0
    _pool: list[_Past] = field(default_factory=list)
    _joined_at: int = 0  # the step at which the newest past version joined

    def snapshots(self) -> list[Snapshot]:
        return [past.snapshot for past in self._pool[-self.settings.keep :]]

    def note_version(self, snapshot: Snapshot, steps: int) -> None:
        """Keeps a policy version as an opponent, if it is the first or another `every_steps` steps have passed."""
        every = self.settings.every_steps
        keep = self.settings.keep
        if keep * len(snapshot.data) > MAX_MESSAGE_BYTES - 2**20:
            raise ConfigError(
                f"self_play.keep: {keep} versions of {len(snapshot.data) / 2**20:,.0f} MiB are over the limit of "
                f"{MAX_MESSAGE_BYTES // 2**20 - 1:,} MiB; keep fewer, or use a smaller model"
            )
        if not self._pool or steps // every > self._joined_at // every:
            self._pool = [*self._pool, _Past(snapshot, self.rating)][-keep:]
            self._joined_at = steps

    def note_episodes(self, episodes: Iterable[Episode]) -> None:
        """Updates the learner's Elo rating from its games against the past versions that are still kept."""
        ratings = {str(past.snapshot.version): past.rating for past in self._pool}
        matches = [episode.match for episode in episodes if episode.match and episode.match.opponent in ratings]
        # Whole numbers, so that the sum does not depend on the order of the reports.
        for name, rating in ratings.items():
            outcomes = [match.outcome for match in matches if match.opponent == name]
            expected = 1 / (1 + 10 ** ((rating - self.rating) / 400))
            surprise = (sum(outcomes) + len(outcomes)) / 2 - expected * len(outcomes)
            self.rating += min(_ELO_K, _MOST_POINTS / max(len(matches), 1)) * surprise

    def state(self) -> dict[str, np.ndarray]:
        about = {"rating": self.rating, "joined_at": self._joined_at, "ratings": [past.rating for past in self._pool]}
        files = {"about": json.dumps(about).encode()}
        files |= {str(i): past.snapshot.data for i, past in enumerate(self._pool)}
        return {name: np.frombuffer(data, np.uint8) for name, data in files.items()}

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        about = json.loads(state["about"].tobytes())
        self.rating = about["rating"]
        self._joined_at = about["joined_at"]
        snapshots = (Snapshot.unpack(state[str(i)].tobytes()) for i in range(len(about["ratings"])))
        self._pool = list(map(_Past, snapshots, about["ratings"]))
