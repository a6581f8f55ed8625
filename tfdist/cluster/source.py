"""The interface of a source of experience: workers, live agents or stored data."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfdist.cluster.control.coordinator import Coordinator, WhileWaiting
from tfdist.config.schema import Config
from tfdist.core.env_spaces import EnvSpaces
from tfdist.core.snapshot import Snapshot
from tfdist.policy.program import Programs
from tfdist.sampling.batches import Batch, BatchRequest
from tfdist.store.checkpoints import Checkpoint
from tfdist.store.store import Store


@dataclass(frozen=True, kw_only=True)
class RunStart:
    """The facts about a run that its source is given, once the networks have been built."""

    coordinator: Coordinator
    programs: Programs
    snapshot: Snapshot
    steps: int
    """The number of steps that the run has had before this start."""
    store: Store | None
    resumed: Checkpoint | None
    network_revision: int
    on_policy: bool
    """True if the learner can use only the actions that a recent version sampled."""
    is_trained: bool
    """True if the policy may be good before it has learned, as a warm start or a user's own model may be."""


class Inbox:
    """Holds the experience that has arrived and cannot be sampled again, so that checkpoints must keep it.

    This base class is the inbox of a source that can always sample again. It is always empty.
    """

    is_save_wanted = False

    @property
    def is_unsaved(self) -> bool:
        """True if experience has arrived that no checkpoint holds."""
        return False

    def take_uncounted(self) -> Batch | None:
        """Returns a batch of only the dropped steps and the finished episodes that the run has not counted yet."""
        return None

    def capture(self, with_last_batch: bool) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Returns plain data and arrays for a checkpoint. The last batch is wanted if its update was cut short."""
        return {}, {}

    def note_saved(self) -> None:
        """Records that the latest capture has reached the disk."""

    def close(self) -> None:
        """Stops taking experience, so that the last checkpoint holds all that was taken."""


class Source(ABC):
    """Supplies a run with batches. Only `status` may be called from another thread than the learner's."""

    inbox = Inbox()

    def __init__(self, config: Config, log: logging.Logger) -> None:
        self._config = config
        self._log = log

    @staticmethod
    @abstractmethod
    def with_defaults(config: Config) -> Config:
        """Fills in the settings whose defaults under `train` depend on the source."""

    @abstractmethod
    def spaces(
        self, env_spaces: Callable[[], EnvSpaces], stored: EnvSpaces | None, while_waiting: WhileWaiting
    ) -> EnvSpaces:
        """Returns the spaces for the policies. `env_spaces` waits for an env's, and `stored` are a resumed run's."""

    @abstractmethod
    def start(self, run: RunStart) -> None: ...

    @abstractmethod
    def next_batch(self, request: BatchRequest, batches_left: int | None, while_waiting: WhileWaiting) -> Batch:
        """Waits for a batch. `batches_left` counts this batch, and limits how far sampling runs ahead."""

    @abstractmethod
    def publish(self, snapshot: Snapshot) -> None:
        """Tells the source the newest version of the policy."""

    def state(self) -> dict[str, Any]:
        """Returns the plain data that a checkpoint keeps for this source."""
        return {}

    def status(self, status: dict[str, Any]) -> dict[str, Any]:
        """Returns the entries that this source adds to the run's status, or changes in it."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Frees what the source holds, however the run has ended."""
