"""What `train` improves: one algorithm's network, or for an env with several agents, each policy's."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Protocol

from tfdist.cluster.control.work import Batch, BatchRequest
from tfdist.config.policies import ONLY_POLICY
from tfdist.config.schema import Config
from tfdist.envs.multiagent.cast import Cast
from tfdist.envs.multiagent.roster import AnySpaces, Roster
from tfdist.envs.multiagent.unroll_queue import UnrollQueue
from tfdist.policy.blueprint import Blueprint
from tfdist.policy.network_set import NetworkSet
from tfdist.sampling.unrolls import Unrolls
from tfdist.store.checkpoints import Checkpoint
from tfdist.training import casting
from tfdist.training.setup import build_algorithm

if TYPE_CHECKING:
    from tfdist.algorithms.base import Algorithm
    from tfdist.policy.network import Network


class Learner(Protocol):
    @property
    def network(self) -> Network | NetworkSet: ...

    @property
    def algorithms(self) -> Mapping[str, Algorithm]:
        """By the name of the policy."""

    def tracked(self) -> dict[str, object]: ...

    def request(self, steps: Callable[[], int]) -> BatchRequest:
        """`steps` tells how far the run is."""

    def warm_up(self) -> None:
        """May compile the update, while the first batch is sampled."""

    def update(self, batch: Batch, step: int) -> dict[str, float]: ...


def build_learner(
    config: Config, spaces: AnySpaces, revision: int, resumed: Checkpoint | None, warn: Callable[[str], None]
) -> Learner:
    if not isinstance(spaces, Roster):
        return _OnePolicy(build_algorithm(config, dataclasses.replace(Blueprint.of(config, spaces), revision=revision)))
    cast, algorithms = Cast.of(config, spaces), {}
    frozen = casting.frozen_policies(config, cast, resumed, warn)
    for name, blueprint in casting.blueprints(config, cast, revision).items():
        with casting.naming_policy(cast, name):
            algorithms[name] = build_algorithm(config.of_policy(name), blueprint)
    networks = {name: algorithm.network for name, algorithm in algorithms.items()}
    return _GamePolicies(config, algorithms, NetworkSet(cast, networks, frozen))


class _OnePolicy:
    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm, self.algorithms, self.network = algorithm, {ONLY_POLICY: algorithm}, algorithm.network

    def tracked(self) -> dict[str, object]:
        return self._algorithm.tracked()

    def request(self, steps: Callable[[], int]) -> BatchRequest:
        from tfdist.algorithms.base import GradientAlgorithm
        from tfdist.policy.functions import trace_function

        algorithm, settings = self._algorithm, self._algorithm.settings
        request = BatchRequest(
            unroll_steps=settings.unroll_steps,
            size=settings.unrolls,
            options=algorithm.sampling_options(),
            drops_stale=not algorithm.learns_from_stale,
            each_report=algorithm.each_report,
        )
        if not isinstance(algorithm, GradientAlgorithm):
            return request
        argument_count = len(algorithm.arguments(0))
        function = trace_function(algorithm.on_workers, algorithm.network, settings.unroll_steps, argument_count)
        return dataclasses.replace(request, function=function, arguments=lambda: algorithm.arguments(steps()))

    def warm_up(self) -> None:
        settings, network = self._algorithm.settings, self.network
        blank = Unrolls.blank(network.spaces, network.state_size, settings.unroll_steps, range(settings.unrolls), 0)
        self._algorithm.warm_up(blank.experience(network.spaces))

    def update(self, batch: Batch, step: int) -> dict[str, float]:
        from tfdist.algorithms.base import GradientAlgorithm

        algorithm = self._algorithm
        if isinstance(algorithm, GradientAlgorithm):
            metrics = algorithm.apply(batch.outputs(), batch.steps, step)
        else:
            for copies in batch.relabelled():
                algorithm.remember(copies)
            metrics = algorithm.update(batch.experience(), step)
        return {name: float(value) for name, value in metrics.items()}


class _GamePolicies:
    """Each algorithm counts its own policy's transitions as its steps. Only its schedules follow the run's."""

    def __init__(self, config: Config, algorithms: Mapping[str, Algorithm], network: NetworkSet) -> None:
        self._settings, self.algorithms, self.network = config.algorithm, algorithms, network
        self._queues = {name: UnrollQueue(network.cast, name, self._settings.unroll_steps) for name in algorithms}
        self._transitions = dict.fromkeys(algorithms, 0)

    def tracked(self) -> dict[str, object]:
        tracked: dict[str, object] = {"transitions": self._transitions}
        for name, algorithm in self.algorithms.items():
            tracked |= {f"{name}.{key}": value for key, value in algorithm.tracked().items()}
        return tracked

    def request(self, steps: Callable[[], int]) -> BatchRequest:
        drops_stale = not all(algorithm.learns_from_stale for algorithm in self.algorithms.values())
        settings = self._settings
        return BatchRequest(unroll_steps=settings.unroll_steps, size=settings.unrolls, drops_stale=drops_stale)

    def warm_up(self) -> None:
        """The size of a batch is not known until it is there."""

    def update(self, batch: Batch, step: int) -> dict[str, float]:
        metrics, has_several = dict[str, float](), len(self.algorithms) > 1
        for name, experience in batch.by_policy(self._queues).items():
            algorithm, own_step = self.algorithms[name], self._transitions[name]
            algorithm.follow_run(step, own_step, batch.steps / experience.rewards.size)
            with casting.naming_policy(self.network.cast, name):
                own = {**algorithm.update(experience, own_step), "transitions": experience.rewards.size}
            self._transitions[name] += experience.rewards.size
            metrics |= {f"{key}/{name}" if has_several else key: float(value) for key, value in own.items()}
        return metrics
