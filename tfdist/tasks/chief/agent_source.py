"""Experience from live agents, which decide in their own time and send what happened."""

from __future__ import annotations

import logging
from functools import partial
from typing import Any, ClassVar

from tfdist.config.algorithms import LIVE_DQN
from tfdist.config.schema import Config
from tfdist.envs.multiagent.roster import AnySpaces
from tfdist.envs.pool import EnvState
from tfdist.envs.spaces import Spaces
from tfdist.errors import ConfigError
from tfdist.policy.program import Program
from tfdist.policy.snapshot import Snapshot
from tfdist.run.gate_files import GateFiles
from tfdist.run.pins import Pins
from tfdist.tasks.chief.sources import FirstPolicy, WhileWaiting
from tfdist.tasks.control.agents import AgentService
from tfdist.tasks.control.deployment import Deployment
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
        self._agents: AgentService | None = None
        self._steps = 0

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

    def spaces(self, while_waiting: WhileWaiting, stored: AnySpaces | None) -> Spaces:
        return Spaces.live(self._config)

    def open(self, policy: FirstPolicy) -> None:
        assert isinstance(policy.program, Program)
        folder, about = (policy.store.checkpoints, policy.store.about) if policy.store else (None, {})
        pins = Pins(policy.program, policy.snapshot, folder, about)
        queue, settings = TransitionQueue(self._config.policy_lag, policy.on_policy), self._config.deployment
        self._steps, deployment = policy.steps, None
        if settings and settings.mode != "direct":
            files = GateFiles(folder, policy.program, about) if folder else None
            deployment = Deployment(settings, pins, policy.on_policy, files, self._log)
            deployment.is_trained = policy.is_trained or self._has_learned
        spaces, sequences = policy.program.spaces, policy.source_state.get("sequences", {})
        self._agents = AgentService(self._coordinator, spaces, queue, pins, deployment, sequences, self._log)
        facts = TrainerFacts(policy.network_revision, policy.on_policy, settings.mode if settings else None)
        self._service.offer_program(policy.program, self._agents, facts.to_files())

    def set_env(self, attributes: EnvState) -> None:
        raise ConfigError("set_env: this run learns from live agents, so it has no training env; change the service")

    def env_state(self, only_tried: bool = False) -> EnvState:
        return {}

    def state(self) -> dict[str, Any]:
        with self._coordinator.locked():
            return {"sequences": dict(self._agents.sequences) if self._agents else {}}

    def published(self, snapshot: Snapshot) -> None:
        assert self._agents
        self._agents.pins.published(snapshot)
        if self._agents.deployment and self._has_learned:
            self._agents.deployment.is_trained = True

    @property
    def _has_learned(self) -> bool:
        return self._steps > (0 if self._config.data else getattr(self._config.algorithm, "learning_starts", 0))

    def next_batch(self, request: BatchRequest, batches_left: int | None, while_waiting: WhileWaiting) -> Batch:
        if request.lock_step or not request.unroll_steps:
            raise ConfigError("this Chief has no env, so it has only what live agents send; use batches()")
        assert self._agents
        take = partial(self._agents.queue.take, self._agents.pins.newest.version, request.unroll_steps, request.size)
        batch = self._coordinator.wait_for(take, while_waiting)
        self._steps += batch.steps
        return batch

    def stop(self) -> None:
        """Agents are served until the cluster closes."""

    def close(self) -> None:
        if not self._agents:
            return
        if self._agents.deployment:
            self._agents.deployment.close()
        if (left := self._agents.queue.rows) > self._config.algorithm.batch_steps:
            self._log.warning(f"the trainer was behind its agents, so {left:,} decisions are not learned from.")

    def status(self, status: dict[str, Any]) -> dict[str, Any]:
        changes: dict[str, Any] = {"sampled_steps": 0}
        if status["bottleneck"] == "envs":
            changes["bottleneck"] = "agents"
        if not self._agents:
            return changes
        queue, pins, deployment = self._agents.queue, self._agents.pins, self._agents.deployment
        changes |= deployment.status() if deployment else {"deployment": "direct"}
        changes["pinned_version"] = pins.pinned.version if pins.pinned else None
        changes["sampled_steps"] = queue.rows
        changes["dropped_steps"] = status["dropped_steps"] + queue.dropped  # the counters learn of them with a batch
        if not status["waiting_for"] and not any(task["job"] == "agent" for task in status["tasks"]):
            changes["waiting_for"] = "agents"
        elif queue.paused and queue.on_policy:
            changes["waiting_for"] = "the pin to be released"
        return changes
