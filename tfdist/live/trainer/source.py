"""The source of experience for a run that learns from live agents."""

import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gymnasium.spaces import Box

from tfdist.cluster.control.coordinator import WhileWaiting
from tfdist.cluster.source import RunStart, Source
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.config.algorithms import BUILT_IN, CrossQSettings, ReplaySettings, read_algorithm
from tfdist.config.data import DeploymentSettings
from tfdist.config.schema import Config, first_conflict
from tfdist.config.sections import ModelSettings
from tfdist.core.env_spaces import EnvSpaces
from tfdist.core.errors import ConfigError
from tfdist.core.formats import ONLY_POLICY
from tfdist.core.sets import SetRules
from tfdist.core.snapshot import Snapshot
from tfdist.core.spaces import Spaces
from tfdist.live.trainer.deployment import Deployment
from tfdist.live.trainer.inbox import AgentInbox
from tfdist.live.trainer.service import AgentService
from tfdist.policy.program import Program
from tfdist.sampling.batches import Batch, BatchRequest
from tfdist.store.checkpoints import under
from tfdist.store.finding import find_policy
from tfdist.store.served import GateFiles, Pins


class AgentSource(Source):
    """Gives batches of the decisions that live agents send, and serves those agents their policies."""

    _agents: AgentService | None = None

    @staticmethod
    def with_defaults(config: Config) -> Config:
        """Fills in the algorithm and its settings for live agents. `steps` stays unset, so the run goes on."""
        if "algorithm" not in config.model_fields_set:
            config = config.model_copy(update={"algorithm": read_algorithm(_default_algorithm(config))})
        if conflict := first_conflict(config):
            raise ConfigError(conflict)
        algorithm = config.algorithm
        if isinstance(algorithm, CrossQSettings):  # live agents cannot vary their exploration as workers do
            algorithm = algorithm.model_copy(update={"noise_correlation": 0.0})
        return config.model_copy(update={"algorithm": algorithm})

    def spaces(
        self, env_spaces: Callable[[], EnvSpaces], stored: EnvSpaces | None, while_waiting: WhileWaiting
    ) -> EnvSpaces:
        config = self._config
        return EnvSpaces.of_one(Spaces.live(config.observation_space, config.action_space, SetRules.of(config)))

    def start(self, run: RunStart) -> None:
        self._coordinator = run.coordinator
        self._drops = DropWatch()
        program = run.programs.by_policy[ONLY_POLICY]
        stored = run.resumed.about["source"] if run.resumed else {}
        settings = self._config.deployment
        if stored.get("is_direct") and not settings:
            self._log.info("This run was stored as direct, and stays so. For a gate, set deployment=gated.")
            settings = DeploymentSettings(mode="direct")
        self._steps = run.steps
        deployment = self._open_deployment(run, program, settings)
        deployment.is_trained = run.is_trained or stored.get("is_trained") or self._has_learned
        lock = run.coordinator.locked()
        lag = self._config.policy_lag
        self.inbox = inbox = AgentInbox(program.spaces, lag, run.on_policy, bool(run.store), lock, run.snapshot.session)
        if run.resumed:
            inbox.restore(run.resumed.about["inbox"], under(run.resumed.state, "inbox/"))
        trainer = pb.Trainer(
            network_revision=run.network_revision,
            on_policy=run.on_policy,
            is_direct=settings is not None and settings.mode == "direct",
        )
        run_id = str(run.store.about["run_id"]) if run.store else None
        self._agents = AgentService(self._coordinator, program, trainer, inbox, deployment, run_id, self._log)
        self._coordinator.serve_agents(self._agents)

    def _open_deployment(self, run: RunStart, program: Program, settings: DeploymentSettings | None) -> Deployment:
        folder = run.store.checkpoints if run.store else None
        about = run.store.about if run.store else {}
        pins = Pins(program, run.snapshot, folder, about, self._log.warning)
        files = GateFiles(folder, program, about, run.snapshot.version) if folder else None
        return Deployment(settings, pins, run.on_policy, files, self._log, has_warm_start=bool(self._config.warm_start))

    def state(self) -> dict[str, Any]:
        assert self._agents
        deployment = self._agents.deployment
        is_direct_unasked = self._agents.trainer.is_direct and not self._config.deployment
        return {"is_direct": is_direct_unasked, "is_trained": deployment.is_trained, "gate": deployment.counters()}

    def publish(self, snapshot: Snapshot) -> None:
        assert self._agents
        self._agents.deployment.pins.published(snapshot)
        self._agents.deployment.is_trained |= self._has_learned

    @property
    def _has_learned(self) -> bool:
        return self._steps > (0 if self._config.data else getattr(self._config.algorithm, "learning_starts", 0))

    def next_batch(self, request: BatchRequest, batches_left: int | None, while_waiting: WhileWaiting) -> Batch:
        assert request.unroll_steps
        assert self._agents
        inbox = self._agents.inbox
        deployment = self._agents.deployment

        def watch_while_waiting() -> None:
            while_waiting()
            inbox.advance(time.monotonic(), time.time())
            progress = self._steps + inbox.queue.rows
            dropped = dict[str, int](inbox.drop_reasons.items(), unmatched=inbox.ledger.unmatched_rewards)
            if warning := self._drops.look(dropped, progress, deployment.mode, time.monotonic()):
                self._log.warning(warning)

        take = partial(inbox.take_batch, deployment.pins.newest.version, request.unroll_steps, request.size)
        batch = self._coordinator.wait_for(take, watch_while_waiting)
        self._steps += batch.steps
        return batch

    def close(self) -> None:
        if self._agents:
            self._agents.deployment.close()
            self._agents.wait_for_last_receipts()

    def status(self, status: dict[str, Any]) -> dict[str, Any]:
        if not self._agents:
            return {}
        inbox = self._agents.inbox
        changes = self._agents.deployment.status()
        changes["sampled_steps"] = inbox.queue.rows
        changes["unmatched_rewards"] = inbox.ledger.unmatched_rewards
        changes["mean_reward"] = inbox.mean_reward
        changes["dropped_steps"] = status["dropped_steps"] + inbox.uncounted_drops
        if not status["waiting_for"] and not any(task["job"] == "agent" for task in status["tasks"]):
            changes["waiting_for"] = "agents"
        elif inbox.queue.is_paused and inbox.queue.on_policy:
            changes["waiting_for"] = "the pin to be released"
        return changes


def _default_algorithm(config: Config) -> str:
    """Picks a live run's default algorithm: DQN or SAC where they fit, as they learn from all traffic, or else PPO."""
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
    actions = Spaces.live(config.observation_space, config.action_space).action
    if not actions.has_box:
        return "dqn"
    return "sac" if all(isinstance(leaf.space, Box) and leaf.space.is_bounded() for leaf in actions.leaves) else "ppo"


_UNSAMPLED_SECONDS = 10.0


@dataclass
class DropWatch:
    """Watches why a live run drops decisions, and gives one warning for each reason."""

    _progress: int = 0
    _unsampled: int = 0
    _unsampled_since: float | None = None
    _warned_of: set[str] = field(default_factory=set)

    def look(self, dropped: Mapping[Any, int], progress: int, deployment: str, now: float) -> str | None:
        """Returns a new warning about dropped decisions, or None. `progress` counts the decisions that were usable."""
        warnings = {}
        if dropped.get("behind"):
            warnings["behind"] = (
                f"the trainer is slower than its agents, and has dropped {dropped['behind']:,} decisions. It goes on "
                "dropping the oldest, since this algorithm needs recent ones. dqn, sac and crossq drop none."
            )
        if dropped.get("unmatched"):
            warnings["unmatched"] = (
                f"{dropped['unmatched']:,} rewards named a decision that no agent has sent. Either the process that "
                "made it was killed, or the id was changed on its way. The status counts them as unmatched_rewards."
            )
        if dropped.get("stale"):
            warnings["stale"] = f"{dropped['stale']:,} decisions were dropped as too old; raise max_policy_lag."
        if self._has_had_only_unsampled(dropped.get("unsampled", 0), progress, now) and deployment == "direct":
            warnings["unsampled"] = (
                f"for {_UNSAMPLED_SECONDS:.0f} s no agent has sent an action that the policy sampled, and this "
                "algorithm learns from no other. Set explore=True on the agents, or use dqn or sac."
            )
        for reason in warnings.keys() - self._warned_of:
            self._warned_of.add(reason)
            return warnings[reason]
        return None

    def _has_had_only_unsampled(self, unsampled: int, progress: int, now: float) -> bool:
        """Returns True if, for 10 s, agents have sent only actions that were not sampled from the policy."""
        has_more = unsampled > self._unsampled
        if progress != self._progress:
            self._unsampled_since = None
        elif has_more and self._unsampled_since is None:
            self._unsampled_since = now
        self._progress = progress
        self._unsampled = unsampled
        return has_more and self._unsampled_since is not None and now - self._unsampled_since >= _UNSAMPLED_SECONDS
