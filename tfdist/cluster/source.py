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
    """The facts about a starting run that are given to its source of experience, once the networks have been built."""

    coordinator: Coordinator
    programs: Programs
    snapshot: Snapshot
    steps: int
    """The number of env steps that the run had already taken when it was resumed, or 0 for a new run."""
    store: Store | None
    resumed: Checkpoint | None
    network_revision: int
    on_policy: bool
    """True if the algorithm is on-policy: it can use only actions that a recent version of the policy sampled."""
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
        """Returns the dropped steps and finished episodes that the run has not counted, in a batch with no data."""
        return None

    def capture(self, with_last_batch: bool) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Returns the held experience for a checkpoint. `with_last_batch` adds the batch of an interrupted update."""
        return {}, {}

    def note_saved(self) -> None:
        """Records that the experience which `capture` last returned has been written to disk in a checkpoint."""

    def close(self) -> None:
        """Stops taking experience, so that the last checkpoint holds all that was taken."""


class Source(ABC):
    """The base class for what supplies a learner with batches of experience. Other threads may call only `status`."""

    inbox = Inbox()

    def __init__(self, config: Config, log: logging.Logger) -> None:
        self._config = config
        self._log = log

    @staticmethod
    @abstractmethod
    def with_defaults(config: Config) -> Config:
        """Returns `config` with the training defaults that depend on this kind of experience source filled in."""

    @abstractmethod
    def spaces(
        self, env_spaces: Callable[[], EnvSpaces], stored: EnvSpaces | None, while_waiting: WhileWaiting
    ) -> EnvSpaces:
        """Returns the policies' observation and action spaces. It may use an env's, or a resumed run's (`stored`)."""

    @abstractmethod
    def start(self, run: RunStart) -> None: ...

    @abstractmethod
    def next_batch(self, request: BatchRequest, batches_left: int | None, while_waiting: WhileWaiting) -> Batch:
        """Waits for the next batch, and returns it. `batches_left`, which includes this one, limits sampling ahead."""

    @abstractmethod
    def publish(self, snapshot: Snapshot) -> None:
        """Gives the newest version of the policy's weights to this source of experience."""

    def state(self) -> dict[str, Any]:
        """Returns the plain data that a checkpoint keeps for this source."""
        return {}

    def status(self, status: dict[str, Any]) -> dict[str, Any]:
        """Returns the entries that this source adds to the run's status, or changes in it."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Frees what the source holds, however the run has ended."""
