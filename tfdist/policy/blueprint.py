"""The settings and spaces that networks are built from."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from typing import Any

from gymnasium.spaces import Box

from tfdist.config.schema import Config
from tfdist.config.sections import ModelSettings
from tfdist.core.errors import Warn
from tfdist.core.formats import NETWORK_REVISION
from tfdist.core.spaces import Spaces


@dataclass(frozen=True)
class Blueprint:
    """What the run tells an algorithm, for it to build its networks from."""

    spaces: Spaces
    model: Any = field(default_factory=ModelSettings)
    seed: int = 0
    normalize_observations: bool = False
    xla: bool | None = None
    steps: int | None = None
    """The length of the run, for schedules."""
    free_bytes: int | None = None
    """How much memory a replay may take, if that is known."""
    revision: int = NETWORK_REVISION
    """Of the run whose weights are restored, if there is one."""
    reads_extra_outputs: bool = False
    """Whether `algorithm.extra_loss` is set, so that an output with another name is no mistake."""
    state_space: Box | None = None
    """That of `Experience.global_states`, for a central critic."""
    warn: Warn = logging.getLogger("tfdist").warning

    @classmethod
    def of(cls, config: Config, spaces: Spaces) -> Blueprint:
        extra = getattr(config.algorithm, "extra_loss", None) is not None
        return cls(spaces, config.model, config.seed, xla=config.xla, steps=config.steps, reads_extra_outputs=extra)

    @property
    def model_settings(self) -> ModelSettings:
        return self.model if isinstance(self.model, ModelSettings) else ModelSettings()
