"""The source of experience whose workers step envs when the chief asks them to."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial

from tfdist.cluster.control.coordinator import WhileWaiting
from tfdist.cluster.control.queues import Delivery, Round
from tfdist.cluster.sizes import refuse_oversized_batch, refuse_oversized_report
from tfdist.cluster.source import RunStart, Source
from tfdist.config.algorithms import ActorCriticSettings, with_first_exploration
from tfdist.config.policies import SELF_PLAY_ENTROPY_WEIGHT
from tfdist.config.schema import Config
from tfdist.config.sections import EvaluationSettings
from tfdist.config.values import DEFAULT_STEPS
from tfdist.core.env_spaces import EnvSpaces
from tfdist.core.snapshot import Snapshot
from tfdist.sampling.batches import Batch, BatchBuilder, BatchRequest


class WorkerSource(Source):
    """Gets training batches from workers: synchronously, with a fixed policy lag, or first come, first served."""

    @staticmethod
    def with_defaults(config: Config) -> Config:
        evaluation = EvaluationSettings() if config.evaluation is None else config.evaluation
        algorithm = config.algorithm
        is_unset = isinstance(algorithm, ActorCriticSettings) and "entropy_weight" not in algorithm.model_fields_set
        if config.self_play and is_unset:
            algorithm = algorithm.model_copy(update={"entropy_weight": SELF_PLAY_ENTROPY_WEIGHT})
        steps = config.steps or DEFAULT_STEPS
        if not config.warm_start:
            algorithm = with_first_exploration(algorithm, steps)
        return config.model_copy(update={"steps": steps, "evaluation": evaluation, "algorithm": algorithm})

    def spaces(
        self, env_spaces: Callable[[], EnvSpaces], stored: EnvSpaces | None, while_waiting: WhileWaiting
    ) -> EnvSpaces:
        return env_spaces()

    def start(self, run: RunStart) -> None:
        self._coordinator = run.coordinator
        self._scheduler = run.coordinator.scheduler
        self._mapping = run.programs.mapping
        self._builder = BatchBuilder(self._mapping)
        self._version = run.snapshot.version
        self._checked: BatchRequest | None = None
        self._rounds_ahead: deque[Round] = deque()

    def publish(self, snapshot: Snapshot) -> None:
        self._version = snapshot.version

    def next_batch(self, request: BatchRequest, batches_left: int | None, while_waiting: WhileWaiting) -> Batch:
        lag = 0 if request.lock_step else self._config.policy_lag
        if request != self._checked:
            self._refuse_oversized(request, lag)
            self._checked = request
        if not lag:
            delivery = self._in_lock_step(request, while_waiting)
        elif self._config.reproducible:
            delivery = self._with_fixed_lag(request, min(lag + 1, batches_left or lag + 1), while_waiting)
        else:
            delivery = self._from_stream(request, lag, while_waiting)
        return self._builder.build(delivery.chunks, request.unroll_steps, delivery.places, delivery.dropped)

    def _in_lock_step(self, request: BatchRequest, while_waiting: WhileWaiting) -> Delivery:
        with self._coordinator.changing():
            round = self._scheduler.open_round(request, hold_version=False)
        try:
            return self._coordinator.wait_for(round.take, while_waiting)
        finally:
            with self._coordinator.locked():
                self._scheduler.close_round(round)

    def _with_fixed_lag(self, request: BatchRequest, open_rounds: int, while_waiting: WhileWaiting) -> Delivery:
        """Asks the workers to sample batch n + lag with the newest weights, and then waits for batch n."""
        rounds = self._rounds_ahead
        if rounds and rounds[0].request != request:
            rounds.clear()  # they are still sampled, so that the envs' state does not depend on timing
        with self._coordinator.changing():
            while len(rounds) < open_rounds:
                rounds.append(self._scheduler.open_round(request, hold_version=True))
        delivery = self._coordinator.wait_for(rounds[0].take, while_waiting)
        rounds.popleft()
        return delivery

    def _from_stream(self, request: BatchRequest, lag: int, while_waiting: WhileWaiting) -> Delivery:
        stream = self._scheduler.stream
        if stream is None or stream.request != request:
            with self._coordinator.changing():
                stream = self._scheduler.open_stream(request, lag, self._column_bytes(request))
        elif stream.request.options != request.options:
            with self._coordinator.locked():
                stream.request = request
        return self._coordinator.wait_for(partial(stream.take, self._version), while_waiting)

    def _column_bytes(self, request: BatchRequest) -> int:
        """Estimates how many bytes each env adds to a message in which a worker sends its results."""
        if request.function:
            return sum(spec.nbytes for spec in request.function.outputs) // self._envs_in_a_report(request)
        return ((request.unroll_steps or 0) + 1) * self._mapping.frame_bytes

    def _envs_in_a_report(self, request: BatchRequest) -> int:
        return min(self._coordinator.plan.placement.envs_per_worker, request.size)

    def _refuse_oversized(self, request: BatchRequest, lag: int) -> None:
        if request.unroll_steps and not request.function:
            refuse_oversized_report(self._mapping, self._envs_in_a_report(request), request.unroll_steps)
            waiting = lag if self._config.reproducible else 0
            refuse_oversized_batch(self._mapping, "batch_steps", request.unroll_steps * request.size, waiting)
