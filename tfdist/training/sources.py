"""Where the learner's experience comes from."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from tfdist.cluster.control.plan import RunPlan
from tfdist.cluster.control.service import ChiefService
from tfdist.cluster.control.work import Batch, BatchRequest
from tfdist.config.schema import Config
from tfdist.core.snapshot import Snapshot
from tfdist.envs.multiagent.roster import AnySpaces
from tfdist.envs.pool import EnvState
from tfdist.live.trainer.inbox import Inbox
from tfdist.policy.policy_set import AnyProgram
from tfdist.store.checkpoints import Checkpoint
from tfdist.store.store import Store

WhileWaiting = Callable[[], None]
"""Called at least ten times a second during a wait, which it may end by raising."""


class ExperienceSource(Protocol):
    """Gives batches. Only `status` may be called from another thread than the learner's."""

    job: ClassVar[str]
    """Of the members that bring the experience."""
    has_envs: ClassVar[bool]
    """Whether there are envs that can be told what to do: play an episode, or compute a gradient."""

    def __init__(self, plan: RunPlan, service: ChiefService, log: logging.Logger) -> None: ...

    @staticmethod
    def with_training_defaults(config: Config) -> Config:
        """Fills in the settings whose defaults, under `train`, depend on the source."""

    def describe(self) -> str:
        """For the run's first line."""

    def spaces(self, while_waiting: WhileWaiting, stored: AnySpaces | None) -> AnySpaces:
        """`stored` are those of the run that resumes."""

    def open(self, policy: FirstPolicy) -> Inbox | None:
        """Hands out the acting graph. Experience that cannot be sampled again has an inbox, for the checkpoints."""

    def next_batch(self, request: BatchRequest, batches_left: int | None, while_waiting: WhileWaiting) -> Batch:
        """`batches_left` counts this one, and limits how far sampling runs ahead."""

    def set_env(self, attributes: EnvState) -> None:
        """Raises, and changes nothing, if the envs cannot take them."""

    def env_state(self, only_tried: bool = False) -> EnvState:
        """All that has been set or, with `only_tried`, what a worker has sampled with."""

    def state(self) -> dict[str, Any]:
        """Plain data for a checkpoint, under `source` in its `about`."""

    def published(self, snapshot: Snapshot) -> None: ...

    def stop(self) -> None:
        """No more batches are wanted."""

    def close(self) -> None:
        """The run is over, however it has ended."""

    def status(self, status: dict[str, Any]) -> dict[str, Any]:
        """What it adds to the run's `status`, or changes there."""


@dataclass(frozen=True)
class FirstPolicy:
    """What a source is told once the network is built."""

    program: AnyProgram
    snapshot: Snapshot
    network_revision: int
    on_policy: bool
    """Whether the learner can use only the actions that a recent version sampled."""
    store: Store | None
    steps: int
    """Those that the run has had before this start."""
    resumed: Checkpoint | None
    is_trained: bool
    """Whether it may be good before it has learned: it is a warm start, or a model of the user's."""
