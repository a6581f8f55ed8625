"""Experience from live agents, which decide in their own time and send what happened."""

from __future__ import annotations

import logging
from functools import partial
from typing import Any, ClassVar

from tfdist.config.algorithms import LIVE_DQN
from tfdist.config.schema import Config
from tfdist.envs.pool import EnvState
from tfdist.envs.spaces import Spaces
from tfdist.errors import ConfigError
from tfdist.policy.program import Program
from tfdist.policy.snapshot import Snapshot
from tfdist.run.pins import Pins
from tfdist.tasks.chief.sources import FirstPolicy, WhileWaiting
from tfdist.tasks.control.agents import AgentService
from tfdist.tasks.control.plan import RunPlan
from tfdist.tasks.control.service import ChiefService
from tfdist.tasks.control.transition_queue import TransitionQueue
from tfdist.tasks.control.work import Batch, BatchRequest
from tfdist.wire.trainer_facts import TrainerFacts


class AgentSource:
    job: ClassVar[str] = "agent"
    has_envs: ClassVar[bool] = False

    def __init__(self, plan: RunPlan, service: ChiefService, log: logging.Logger) -> None:
        self._config, self._service, self._coordinator, self._log = plan.config, service, service.coordinator, log
        self._opened: tuple[TransitionQueue, Pins] | None = None

    @staticmethod
    def with_training_defaults(config: Config) -> Config:
        """Live agents train until they are stopped, so `steps` has no default."""
        algorithm = config.algorithm
        if algorithm.name != "dqn":
            return config
        defaults = {key: value for key, value in LIVE_DQN.items() if key not in algorithm.model_fields_set}
        return config.model_copy(update={"algorithm": algorithm.model_copy(update=defaults)})

    def describe(self) -> str:
        return ""

    def spaces(self, while_waiting: WhileWaiting) -> Spaces:
        return Spaces.live(self._config)

    def open(self, policy: FirstPolicy) -> None:
        assert isinstance(policy.program, Program)
        if policy.program.state_size:
            raise ConfigError("model: a live agent's policy cannot be recurrent; put the history in the observation")
        folder, about = (policy.store.checkpoints, policy.store.about) if policy.store else (None, {})
        pins = Pins(policy.program, policy.snapshot, folder, about)
        queue = TransitionQueue(self._config.policy_lag, policy.on_policy, paused=pins.pinned is not None)
        self._opened = (queue, pins)
        agents = AgentService(self._coordinator, policy.program.spaces, queue, pins, self._log)
        facts = TrainerFacts(policy.network_revision, policy.on_policy)
        self._service.offer_program(policy.program, agents, facts.to_files())

    def set_env(self, attributes: EnvState) -> None:
        raise ConfigError("set_env: this run learns from live agents, so it has no training env; change the service")

    def env_state(self, only_tried: bool = False) -> EnvState:
        return {}

    def published(self, snapshot: Snapshot) -> None:
        assert self._opened
        self._opened[1].published(snapshot)

    def next_batch(self, request: BatchRequest, batches_left: int | None, while_waiting: WhileWaiting) -> Batch:
        if request.lock_step or not request.unroll_steps:
            raise ConfigError("this Chief has no env, so it has only what live agents send; use batches()")
        assert self._opened
        queue, pins = self._opened
        take = partial(queue.take, pins.newest.version, request.unroll_steps, request.size)
        return self._coordinator.wait_for(take, while_waiting)

    def stop(self) -> None:
        """Agents are served until the cluster closes."""

    def status(self, status: dict[str, Any]) -> dict[str, Any]:
        changes: dict[str, Any] = {"sampled_steps": 0}
        if status["bottleneck"] == "envs":
            changes["bottleneck"] = "agents"
        if not self._opened:
            return changes
        queue, pins = self._opened
        changes["pinned_version"] = pins.pinned.version if pins.pinned else None
        changes["sampled_steps"] = queue.rows
        changes["dropped_steps"] = status["dropped_steps"] + queue.dropped  # the counters learn of them with a batch
        if not status["waiting_for"] and not any(task["job"] == "agent" for task in status["tasks"]):
            changes["waiting_for"] = "agents"
        elif queue.paused and queue.on_policy:
            changes["waiting_for"] = "the pin to be released"
        return changes
