"""Experience from workers, which step envs when the chief asks them to."""

from __future__ import annotations

import logging
from collections import deque
from functools import partial
from typing import Any, ClassVar

from tfdist.cluster.control.plan import RunPlan
from tfdist.cluster.control.rounds import Round
from tfdist.cluster.control.service import ChiefService
from tfdist.cluster.control.stream import Stream
from tfdist.cluster.control.work import Batch, BatchRequest
from tfdist.config.algorithms import ActorCriticSettings
from tfdist.config.limits import MAX_ENV_STATE_BYTES
from tfdist.config.policies import SELF_PLAY_ENTROPY_WEIGHT
from tfdist.config.schema import Config
from tfdist.config.sections import EvaluationSettings
from tfdist.config.values import DEFAULT_STEPS
from tfdist.core.errors import ConfigError
from tfdist.core.snapshot import Snapshot
from tfdist.envs.attributes import no_such_attribute
from tfdist.envs.multiagent.roster import AnySpaces, Roster
from tfdist.envs.pool import EnvState
from tfdist.training.casting import opponents_files
from tfdist.training.sizes import as_recorded, refuse_oversized_batch, refuse_oversized_report
from tfdist.training.sources import FirstPolicy, WhileWaiting


class WorkerSource:
    job: ClassVar[str] = "worker"
    has_envs: ClassVar[bool] = True

    def __init__(self, plan: RunPlan, service: ChiefService, log: logging.Logger) -> None:
        self._config, self._placement, self._service = plan.config, plan.placement, service
        self._coordinator, self._scheduler = service.coordinator, service.coordinator.scheduler
        self._spaces: AnySpaces | None = None
        self._version, self._log = 0, log
        self._checked: BatchRequest | None = None
        self._rounds_ahead: deque[Round] = deque()
        self._stream: Stream | None = None

    @staticmethod
    def with_training_defaults(config: Config) -> Config:
        evaluation = EvaluationSettings() if config.evaluation is None else config.evaluation
        algorithm = config.algorithm
        is_unset = isinstance(algorithm, ActorCriticSettings) and "entropy_weight" not in algorithm.model_fields_set
        if config.self_play and is_unset:
            algorithm = algorithm.model_copy(update={"entropy_weight": SELF_PLAY_ENTROPY_WEIGHT})
        steps = config.steps or DEFAULT_STEPS
        return config.model_copy(update={"steps": steps, "evaluation": evaluation, "algorithm": algorithm})

    def describe(self) -> str:
        workers = self._placement.tasks("worker")
        envs = sum(self._placement.envs[task] for task in workers)
        if not workers:
            return ": workers may join"
        return f": {len(workers)} worker{'s' * (len(workers) != 1)} with {envs} env{'s' * (envs != 1)} in all"

    def spaces(self, while_waiting: WhileWaiting, stored: AnySpaces | None) -> AnySpaces:
        return self._coordinator.wait_for(lambda: self._service.env_spaces, while_waiting)

    def open(self, policy: FirstPolicy) -> None:
        self._spaces, self._version = policy.program.spaces, policy.snapshot.version
        opponents = None
        if isinstance(self._spaces, Roster):
            opponents = opponents_files(self._config.opponents, self._spaces, "evaluation.opponents", self._log.warning)
        self._service.offer_program(policy.program, more_files=opponents)

    def set_env(self, attributes: EnvState) -> None:
        known = self._service.env_attributes
        for name in attributes:
            if known and name not in known:
                raise no_such_attribute(name, known)
        state = {**self._scheduler.env_state, **attributes}
        if (size := sum(map(len, state.values()))) > MAX_ENV_STATE_BYTES:
            raise ConfigError(
                f"set_env: the values take {size / 2**20:,.1f} MiB as text, over the limit of "
                f"{MAX_ENV_STATE_BYTES // 2**20} MiB; keep data in a file, and set its path"
            )
        if state != self._scheduler.env_state:
            with self._coordinator.locked():
                self._scheduler.set_env_state(state)

    def env_state(self, only_tried: bool = False) -> EnvState:
        return self._scheduler.tried_env_state if only_tried else self._scheduler.env_state

    def state(self) -> dict[str, Any]:
        return {}

    def published(self, snapshot: Snapshot) -> None:
        self._version = snapshot.version

    def next_batch(self, request: BatchRequest, batches_left: int | None, while_waiting: WhileWaiting) -> Batch:
        lag = 0 if request.lock_step else self._config.policy_lag
        if request != self._checked:
            self._refuse_oversized(request, lag)
            self._checked = request
        if not lag:
            return self._in_lock_step(request, while_waiting)
        if self._config.reproducible:
            return self._with_fixed_lag(request, min(lag + 1, batches_left or lag + 1), while_waiting)
        return self._from_stream(request, lag, while_waiting)

    def _in_lock_step(self, request: BatchRequest, while_waiting: WhileWaiting) -> Batch:
        with self._coordinator.changing():
            round = self._scheduler.open_round(request, hold_version=False)
        try:
            return self._coordinator.wait_for(round.batch, while_waiting)
        finally:
            with self._coordinator.locked():
                self._scheduler.close_round(round)

    def _with_fixed_lag(self, request: BatchRequest, open_rounds: int, while_waiting: WhileWaiting) -> Batch:
        """Asking for batch n opens the round of batch n + lag, with the version that is newest at that moment."""
        rounds = self._rounds_ahead
        if rounds and rounds[0].request != request:
            rounds.clear()  # they are still sampled, so that the envs' state does not depend on timing
        with self._coordinator.changing():
            while len(rounds) < open_rounds:
                rounds.append(self._scheduler.open_round(request, hold_version=True))
        batch = self._coordinator.wait_for(rounds[0].batch, while_waiting)
        rounds.popleft()
        return batch

    def _from_stream(self, request: BatchRequest, lag: int, while_waiting: WhileWaiting) -> Batch:
        if self._stream is None or self._stream.request != request:
            self._stream = Stream(request, lag, self._unroll_bytes(request))
            with self._coordinator.changing():
                self._scheduler.set_stream(self._stream)
        return self._coordinator.wait_for(partial(self._stream.take, self._version), while_waiting)

    def _unroll_bytes(self, request: BatchRequest) -> int:
        """About how much of a report each unroll takes."""
        assert self._spaces
        if request.function:
            return sum(spec.nbytes for spec in request.function.outputs) // self._envs_in_a_report(request)
        return ((request.unroll_steps or 0) + 1) * as_recorded(self._config, self._spaces).frame_bytes

    def _envs_in_a_report(self, request: BatchRequest) -> int:
        return min(self._placement.envs_per_worker, request.size)

    def _refuse_oversized(self, request: BatchRequest, lag: int) -> None:
        assert self._spaces
        if request.unroll_steps and not request.function:
            spaces = as_recorded(self._config, self._spaces)
            refuse_oversized_report(spaces, self._envs_in_a_report(request), request.unroll_steps)
            waiting = lag if self._config.reproducible else 0
            refuse_oversized_batch(spaces, "batch_steps", request.unroll_steps * request.size, waiting)

    def stop(self) -> None:
        with self._coordinator.changing():
            self._scheduler.set_stream(None)
            while self._rounds_ahead:
                self._scheduler.close_round(self._rounds_ahead.pop())

    def close(self) -> None:
        """The workers are the cluster's."""

    def status(self, status: dict[str, Any]) -> dict[str, Any]:
        with self._coordinator.locked():
            return {"sampled_steps": self._scheduler.sampled_steps, "mean_reward": None}
