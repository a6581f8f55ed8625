"""Experience from live agents, which decide in their own time and send what happened."""

from __future__ import annotations

import contextlib
import logging
import time
from functools import partial
from typing import Any, ClassVar

from gymnasium.spaces import Box, Discrete

from tfdist.cluster.control.plan import RunPlan
from tfdist.cluster.control.service import ChiefService
from tfdist.cluster.control.work import Batch, BatchRequest
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.config.algorithms import BUILT_IN, LIVE_DQN, ReplaySettings, read_algorithm
from tfdist.config.data import DeploymentSettings
from tfdist.config.schema import Config
from tfdist.config.sections import ModelSettings
from tfdist.config.sources import check_source
from tfdist.core.errors import ConfigError
from tfdist.core.snapshot import Snapshot
from tfdist.core.spaces import Spaces
from tfdist.envs.multiagent.roster import AnySpaces
from tfdist.envs.pool import EnvState
from tfdist.live.gate.files import GateFiles
from tfdist.live.gate.pins import Pins
from tfdist.live.trainer.deployment import Deployment
from tfdist.live.trainer.drops import DropWatch
from tfdist.live.trainer.inbox import Inbox
from tfdist.live.trainer.service import AgentService
from tfdist.policy.program import Program
from tfdist.store import arrays
from tfdist.store.finding import find_policy
from tfdist.training.sources import FirstPolicy, WhileWaiting


class AgentSource:
    job: ClassVar[str] = "agent"
    has_envs: ClassVar[bool] = False

    def __init__(self, plan: RunPlan, service: ChiefService, log: logging.Logger) -> None:
        self._config = plan.config
        self._service = service
        self._coordinator = service.coordinator
        self._log = log
        self._agents: AgentService | None = None
        self._drops = DropWatch()
        self._steps = 0

    @staticmethod
    def with_training_defaults(config: Config) -> Config:
        """Live agents train until they are stopped, so `steps` has no default."""
        if "algorithm" not in config.model_fields_set:
            config = config.model_copy(update={"algorithm": read_algorithm(_default_algorithm(config))})
            try:
                check_source(config)
            except ValueError as error:
                raise ConfigError(str(error)) from None
        algorithm = config.algorithm
        if algorithm.name != "dqn":
            return config
        defaults = {key: value for key, value in LIVE_DQN.items() if key not in algorithm.model_fields_set}
        return config.model_copy(update={"algorithm": algorithm.model_copy(update=defaults)})

    def describe(self) -> str:
        return ""

    def spaces(self, while_waiting: WhileWaiting, stored: AnySpaces | None) -> Spaces:
        return Spaces.live(self._config)

    def open(self, policy: FirstPolicy) -> Inbox:
        assert isinstance(policy.program, Program)
        stored = policy.resumed.about.get("source", {}) if policy.resumed else {}
        settings = self._config.deployment
        if policy.resumed and not settings and stored.get("is_direct", True):  # direct was the default until 0.3
            self._log.info("This run was stored as direct, and stays so. For a gate, set deployment=gated.")
            settings = DeploymentSettings(mode="direct")
        self._steps = policy.steps
        deployment = self._open_deployment(policy, policy.program, settings)
        deployment.is_trained = policy.is_trained or stored.get("is_trained", False) or self._has_learned
        inbox = self._open_inbox(policy, policy.program.spaces)
        trainer = pb.Trainer(
            network_revision=policy.network_revision,
            on_policy=policy.on_policy,
            is_direct=settings is not None and settings.mode == "direct",
        )
        run_id = str(policy.store.about["run_id"]) if policy.store else None
        self._agents = AgentService(self._coordinator, policy.program, trainer, inbox, deployment, run_id, self._log)
        self._service.offer_program(policy.program, self._agents)
        return inbox

    def _open_deployment(
        self, policy: FirstPolicy, program: Program, settings: DeploymentSettings | None
    ) -> Deployment:
        folder, about = (policy.store.checkpoints, policy.store.about) if policy.store else (None, {})
        pins = Pins(program, policy.snapshot, folder, about, self._log.warning)
        files = GateFiles(folder, program, about, policy.snapshot.version) if folder else None
        return Deployment(settings, pins, policy.on_policy, files, self._log)

    def _open_inbox(self, policy: FirstPolicy, spaces: Spaces) -> Inbox:
        is_stored = policy.store is not None
        inbox = Inbox(spaces, self._config.policy_lag, policy.on_policy, is_stored, self._coordinator.locked())
        if resumed := policy.resumed:
            numbers = resumed.about.get("source", {}).get("sequences", {})  # all that release 0.2 kept
            about = resumed.about.get("inbox", {"senders": {sender: [taken, 0] for sender, taken in numbers.items()}})
            inbox.restore(about, arrays.under(resumed.state, "inbox/"))
        return inbox

    def set_env(self, attributes: EnvState) -> None:
        raise ConfigError("set_env: this run learns from live agents, so it has no training env; change the service")

    def env_state(self, only_tried: bool = False) -> EnvState:
        return {}

    def state(self) -> dict[str, Any]:
        assert self._agents
        deployment = self._agents.deployment
        is_direct_unasked = self._agents.trainer.is_direct and not self._config.deployment
        return {"is_direct": is_direct_unasked, "is_trained": deployment.is_trained, "gate": deployment.counters()}

    def published(self, snapshot: Snapshot) -> None:
        assert self._agents
        self._agents.deployment.pins.published(snapshot)
        self._agents.deployment.is_trained |= self._has_learned

    @property
    def _has_learned(self) -> bool:
        return self._steps > (0 if self._config.data else getattr(self._config.algorithm, "learning_starts", 0))

    def next_batch(self, request: BatchRequest, batches_left: int | None, while_waiting: WhileWaiting) -> Batch:
        if request.lock_step or not request.unroll_steps:
            raise ConfigError("this Chief has no env, so it has only what live agents send; use batches()")
        assert self._agents
        inbox, deployment = self._agents.inbox, self._agents.deployment

        def watch_while_waiting() -> None:
            while_waiting()
            progress = self._steps + inbox.queue.rows
            if warning := self._drops.look(inbox.drop_reasons, progress, deployment.mode, time.monotonic()):
                self._log.warning(warning)

        take = partial(inbox.take_batch, deployment.pins.newest.version, request.unroll_steps, request.size)
        batch = self._coordinator.wait_for(take, watch_while_waiting)
        self._steps += batch.steps
        return batch

    def stop(self) -> None:
        """Agents are served until the cluster closes."""

    def close(self) -> None:
        if self._agents:
            self._agents.deployment.close()
            self._agents.wait_for_last_receipts()

    def status(self, status: dict[str, Any]) -> dict[str, Any]:
        changes: dict[str, Any] = {"sampled_steps": 0}
        if status["bottleneck"] == "envs":
            changes["bottleneck"] = "agents"
        if not self._agents:
            return changes
        inbox = self._agents.inbox
        changes |= self._agents.deployment.status()
        changes["sampled_steps"] = inbox.queue.rows
        changes["dropped_steps"] = status["dropped_steps"] + inbox.uncounted_drops
        if not status["waiting_for"] and not any(task["job"] == "agent" for task in status["tasks"]):
            changes["waiting_for"] = "agents"
        elif inbox.queue.is_paused and inbox.queue.on_policy:
            changes["waiting_for"] = "the pin to be released"
        return changes


def _default_algorithm(config: Config) -> str:
    """Under a gate, PPO could learn from only a twentieth of the traffic. A replay algorithm learns from all of it."""
    is_direct = config.deployment is not None and config.deployment.mode == "direct"
    has_default_network = isinstance(config.model, ModelSettings) and not config.model.memory
    if is_direct or not has_default_network:
        return "ppo"
    if config.warm_start:  # unless it learned offline, a run's weights fit only its own algorithm's network
        with contextlib.suppress(ConfigError):
            about = find_policy(config.warm_start, "latest", lambda _: None).about
            kind, _ = BUILT_IN.get(about.get("identity", {}).get("algorithm"), BUILT_IN["ppo"])
            if not kind.is_offline:
                return about["identity"]["algorithm"] if issubclass(kind, ReplaySettings) else "ppo"
    actions = Spaces.live(config).action
    if isinstance(actions.space, Discrete):
        return "dqn"
    return "sac" if all(isinstance(leaf.space, Box) and leaf.space.is_bounded() for leaf in actions.leaves) else "ppo"
