"""Experience from stored decisions, which it goes through again and again."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from tfdist.cluster.control.plan import RunPlan
from tfdist.cluster.control.service import ChiefService
from tfdist.cluster.control.work import Batch, BatchRequest
from tfdist.config.algorithms import ReplaySettings
from tfdist.config.schema import Config
from tfdist.config.sections import EvaluationSettings
from tfdist.config.values import DEFAULT_STEPS
from tfdist.core.errors import ConfigError
from tfdist.core.experience import Experience, Report
from tfdist.core.snapshot import Snapshot
from tfdist.core.spaces import Spaces
from tfdist.envs.multiagent.roster import AnySpaces
from tfdist.envs.pool import EnvState
from tfdist.offline.datasets import count_decisions, read_rows, spaces_of
from tfdist.offline.fingerprint import Fingerprint
from tfdist.offline.rows import as_experience, parts
from tfdist.offline.spool import Spool
from tfdist.training.sources import FirstPolicy, WhileWaiting

ONE_AGENTS_DATA = "data holds one agent's decisions, so it cannot go with an env that has several agents; unset it"


class DataSource:
    job: ClassVar[str] = "data"
    has_envs: ClassVar[bool] = False

    def __init__(self, plan: RunPlan, service: ChiefService, log: logging.Logger) -> None:
        self._config, self._service, self._log = plan.config, service, log
        self._opened: tuple[Spool, Spaces] | None = None
        self._version = self._steps = 0
        self._fingerprint = Fingerprint()

    @staticmethod
    def with_training_defaults(config: Config) -> Config:
        """A run reads all the data. An `env` is only evaluated in."""
        evaluation = EvaluationSettings() if config.evaluation is None and config.env else config.evaluation
        steps = config.steps or max(DEFAULT_STEPS, _steps_to_use_all_data(config))
        return config.model_copy(update={"steps": steps, "evaluation": evaluation})

    def describe(self) -> str:
        return ""

    def spaces(self, while_waiting: WhileWaiting, stored: AnySpaces | None) -> Spaces:
        """Also reads and checks every row, before anything is trained."""
        config, service, env_spaces = self._config, self._service, None
        assert config.data
        if config.evaluation:
            env_spaces = service.coordinator.wait_for(lambda: service.env_spaces, while_waiting)
        elif config.observation_space is None and config.action_space is None:
            env_spaces = stored  # the data may have grown, and would then suggest others
        spaces = data_spaces(config, env_spaces)
        spool = Spool(spaces, config.directory)
        self._opened = (spool, spaces)
        forbids_actions = bool(config.evaluation) and isinstance(env_spaces, Spaces) and env_spaces.masked
        for rows in read_rows(config.data, spaces, _needs_rewards(config), self._log.warning):
            spool.add(rows)
            self._fingerprint.add(rows)
            forbids_actions |= spaces.masked and not parts(rows, "frame")[-1].all()
            while_waiting()
        if not forbids_actions:  # a live agent's record has masks even if the agent was given none
            spaces = Spaces(spaces.observation.space, spaces.action.space, spaces.masked, optional_masks=True)
        self._log.info(f"Data: {spool.size:,} decisions, with {spaces}.")
        if config.steps and config.steps < spool.size:
            share = config.steps / spool.size
            self._log.warning(f"{config.steps:,} steps read only {share:.0%} of the data. Raise `steps` to use it all.")
        return spaces

    def open(self, policy: FirstPolicy) -> None:
        self._version, self._steps = policy.snapshot.version, policy.steps
        if policy.store:
            policy.store.note_data(self._fingerprint.hashes)
        self._service.offer_program(policy.program)

    def set_env(self, attributes: EnvState) -> None:
        raise ConfigError("set_env: this run learns from stored data, so it has no training env")

    def env_state(self, only_tried: bool = False) -> EnvState:
        return {}

    def state(self) -> dict[str, Any]:
        return {}

    def published(self, snapshot: Snapshot) -> None:
        self._version = snapshot.version

    def next_batch(self, request: BatchRequest, batches_left: int | None, while_waiting: WhileWaiting) -> Batch:
        if request.lock_step or not request.unroll_steps:
            raise ConfigError("this Chief has only stored data, so it cannot play episodes; use batches()")
        assert self._opened
        self._service.coordinator.wait_for(lambda: True, while_waiting)  # raises if a task has failed
        (spool, spaces), first = self._opened, self._steps // request.unroll_steps
        rows = spool.unrolls(range(first, first + request.size), request.unroll_steps)
        self._steps += rows.size
        experience = [as_experience(rows, spaces)]
        return Batch([Report(version=self._version, steps=rows.size, columns=request.size, experience=experience)])

    def stop(self) -> None:
        """It reads only when it is asked."""

    def close(self) -> None:
        if self._opened:
            self._opened[0].close()

    def status(self, status: dict[str, Any]) -> dict[str, Any]:
        return {"sampled_steps": 0, "bottleneck": "data" if status["bottleneck"] == "envs" else status["bottleneck"]}


def _steps_to_use_all_data(config: Config) -> int:
    """Returns the steps that read every row, and then leave the last row in the replay as long as the first."""
    assert config.data
    decisions = count_decisions(config.data)
    return decisions + min(decisions, getattr(config.algorithm, "replay_steps", 0))


def with_room_for_data(config: Config) -> Config:
    """Enlarges a replay that starts with `data`, so that it holds all of that beside its usual new experience."""
    algorithm = config.algorithm
    if not config.data or config.source == "data" or "replay_steps" in algorithm.model_fields_set:
        return config
    assert isinstance(algorithm, ReplaySettings)
    observations = 2 * count_decisions(config.data)  # a decision that ends its episode also brings the next observation
    algorithm = algorithm.model_copy(update={"replay_steps": algorithm.replay_steps + observations})
    return config.model_copy(update={"algorithm": algorithm})


def data_spaces(config: Config, env_spaces: AnySpaces | None) -> Spaces:
    """Those of a run that learns from data alone. If it has an env to evaluate in, they are that env's."""
    assert config.data
    if env_spaces is None:
        return spaces_of(config.data, config.observation_space, config.action_space)
    own = _of_one_agent(env_spaces)
    stored = spaces_of(config.data, own.observation.space, own.action.space)
    return own.with_masks(own.masked or stored.masked)


def stored_pieces(
    config: Config, spaces: AnySpaces, warn: Callable[[str], None], fingerprint: Fingerprint | None = None
) -> Iterator[Experience]:
    """All of the data, in order. Each piece is one column."""
    assert config.data
    own = _of_one_agent(spaces)
    for rows in read_rows(config.data, own, _needs_rewards(config), warn):
        if fingerprint:
            fingerprint.add(rows)
        yield as_experience(rows[:, None], own)


def _needs_rewards(config: Config) -> bool:
    return config.algorithm.name != "bc"


def _of_one_agent(spaces: AnySpaces) -> Spaces:
    if not isinstance(spaces, Spaces):
        raise ConfigError(ONE_AGENTS_DATA)
    return spaces
