"""The learner: the networks that a run trains, and the updates that turn one version of them into the next.

It takes batches and gives snapshots, and knows nothing of where the batches come from.
"""

from __future__ import annotations

import contextlib
import dataclasses
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from gymnasium.spaces import Box, Discrete

from tfdist.cluster.processes.resources import free_memory
from tfdist.config.algorithms import BUILT_IN, AlgorithmSettings, algorithm_reference
from tfdist.config.schema import Config
from tfdist.config.sections import normalizes_observations
from tfdist.config.values import import_object
from tfdist.core.chunk import Unrolls
from tfdist.core.errors import ConfigError, TfdistError, Warn
from tfdist.core.snapshot import Snapshot
from tfdist.core.spaces import Spaces
from tfdist.policy.blueprint import Blueprint
from tfdist.policy.mapping import PolicyMapping
from tfdist.policy.program import Programs
from tfdist.sampling.batches import Batch, BatchRequest
from tfdist.sampling.sampler import SamplingOptions
from tfdist.store import tracked as tracking
from tfdist.store.checkpoints import StoredPolicy

if TYPE_CHECKING:
    from tfdist.algorithms.base import Algorithm
    from tfdist.policy.network import Network
    from tfdist.policy.sharding import Learners

T = TypeVar("T")

_DEFAULT_DISCOUNT = AlgorithmSettings.model_fields["discount"].default
_SHORTEST_USUAL_TIME = 0.02
_LONGEST_USUAL_TIME = 50.0


class Learner:
    """Holds the network of each policy, and the other state that checkpoints keep.

    This base class leaves the updates to its owner, which for a `Chief` is the user's own loop.
    """

    snapshot: Snapshot
    """The latest version of all the policies' variables."""

    def __init__(
        self,
        mapping: PolicyMapping,
        networks: Mapping[str, Network],
        frozen: Mapping[str, StoredPolicy],
        tracked: Mapping[str, Any],
        on_policy: bool,
    ) -> None:
        self.mapping = mapping
        self.networks = networks
        self.tracked = dict(tracked)
        """The optimizers and other objects whose state checkpoints hold, by name."""
        self.on_policy = on_policy
        """True if the updates can use only the actions that a recent version sampled."""
        self._frozen = frozen

    def first_version(self, session: str, version: int) -> Snapshot:
        """Snapshots the current variables as the first policy version of this launch. Raises if one is not finite."""
        self.snapshot = self._read_variables(session, version)
        if name := self.snapshot.non_finite():
            raise ConfigError(f"model: {name} holds NaN or infinity before any training; check its initializer")
        return self.snapshot

    def next_version(self, metrics: Mapping[str, float], steps: int) -> Snapshot:
        """Snapshots the variables as the next policy version. If one is not finite, it undoes the update and raises."""
        snapshot = self._read_variables(self.snapshot.session, self.snapshot.version + 1)
        if name := snapshot.non_finite():
            for policy, network in self.networks.items():
                tracking.load_weights(network, self.snapshot.weights_under(self.mapping.prefix(policy)))
            bad = [key for key, value in metrics.items() if not np.isfinite(value)]
            raise TfdistError(
                f"the update at step {steps:,} made {', '.join([*bad, name])} NaN or infinite, so it was undone and "
                "not saved. Lower the learning rate, or check the loss and the size of the observations and rewards."
            )
        self.snapshot = snapshot
        return snapshot

    def has_unpublished_changes(self) -> bool:
        return self._read_variables(self.snapshot.session, self.snapshot.version).sha256() != self.snapshot.sha256()

    def _read_variables(self, session: str, version: int) -> Snapshot:
        parts = {name: network.snapshot(session, version) for name, network in self.networks.items()}
        parts |= {name: policy.snapshot for name, policy in self._frozen.items()}
        return Snapshot.join(session, version, {self.mapping.prefix(name): part for name, part in parts.items()})

    def trace(self, inference: str, note: Callable[[str], None]) -> Programs:
        """Traces each policy's graph for choosing actions, for the engine that the setting `inference` names.

        If an engine cannot be used, `note` is called with a message that says why.
        """
        from tfdist.policy.tracing import trace_policy

        programs = {name: policy.program for name, policy in self._frozen.items()}
        for name, network in self.networks.items():
            weights = self.snapshot.weights_under(self.mapping.prefix(name))
            programs[name] = trace_policy(network, weights, inference, note)
        return Programs(self.mapping, {name: programs[name] for name in self.mapping.policies})

    def state(self) -> dict[str, np.ndarray]:
        return tracking.capture(self.tracked)

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        trainable = [variable for network in self.networks.values() for variable in network.trainable_variables]
        tracking.restore(self.tracked, state, trainable)

    def warm_start(self, policy: str, state: Mapping[str, np.ndarray]) -> None:
        """Does nothing. A subclass may override it to reuse another run's training `state` for the named policy.

        It is called after that run's weights have been loaded into the policy's network.
        """


class AlgorithmLearner(Learner):
    """A `Learner` in which an algorithm updates each policy."""

    def __init__(
        self,
        config: Config,
        mapping: PolicyMapping,
        frozen: Mapping[str, StoredPolicy],
        revision: int,
        warn: Warn,
        learners: Learners | None = None,
    ) -> None:
        self.algorithms = build_for_each_policy(config, mapping, revision, partial(_build_algorithm, learners), warn)
        self._settings = config.algorithm
        self._warn = warn
        self._unchecked_time_key = config.elapsed if config.algorithm.name != "bc" else None
        # In a game, an env step makes any number of transitions, so each algorithm counts its policy's own.
        self._transitions = dict.fromkeys(self.algorithms if mapping.env.is_game else (), 0)
        tracked: dict[str, object] = {"transitions": self._transitions} if self._transitions else {}
        for name, algorithm in self.algorithms.items():
            tracked |= {mapping.prefix(name, ".") + key: value for key, value in algorithm.tracked().items()}
        networks = {name: algorithm.network for name, algorithm in self.algorithms.items()}
        on_policy = not all(algorithm.learns_from_stale for algorithm in self.algorithms.values())
        super().__init__(mapping, networks, frozen, tracked, on_policy)

    def warm_start(self, policy: str, state: Mapping[str, np.ndarray]) -> None:
        self.algorithms[policy].warm_start(state)

    def _algorithms_with_fixed_batches(self) -> list[Algorithm]:
        """Returns the algorithms whose batches have a fixed shape: all of them, or none in a multi-agent env."""
        return [algorithm for name, algorithm in self.algorithms.items() if name not in self._transitions]

    def request(self, steps: Callable[[], int]) -> BatchRequest:
        """Returns a description of the batches that workers must sample for `update`.

        `steps` is a function that returns the number of env steps so far. Schedules use it when workers compute
        gradients.
        """
        from tfdist.algorithms.base import GradientAlgorithm
        from tfdist.policy.tracing import trace_function

        unroll_steps = self._settings.unroll_steps
        request = BatchRequest(unroll_steps=unroll_steps, size=self._settings.unrolls, drops_stale=self.on_policy)
        for algorithm in self._algorithms_with_fixed_batches():
            request = dataclasses.replace(request, each_report=algorithm.each_report)
            if isinstance(algorithm, GradientAlgorithm):
                arguments = algorithm.arguments
                function = trace_function(algorithm.on_workers, algorithm.network, unroll_steps, len(arguments(0)))
                return dataclasses.replace(request, function=function, arguments=lambda: arguments(steps()))  # noqa: B023
        return request

    def sampling_options(self) -> SamplingOptions:
        """Returns how workers should sample the next batch, which may depend on what the algorithm has seen."""
        options = (algorithm.sampling_options() for algorithm in self._algorithms_with_fixed_batches())
        return next(options, SamplingOptions())

    def warm_up(self) -> None:
        """Compiles the updates whose shapes are known, so that this can overlap the sampling of the first batch."""
        settings = self._settings
        for algorithm in self._algorithms_with_fixed_batches():
            network = algorithm.network
            if network.info_keys:  # only the first batch shows their shapes
                continue
            spaces = network.env_spaces
            blank = Unrolls.blank(spaces, network.state_size, settings.unroll_steps, range(settings.unrolls), 0)
            algorithm.warm_up(blank.experience(spaces))

    def update(self, batch: Batch, step: int) -> dict[str, float]:
        """Updates each policy from a batch, and returns metrics.

        `step` is the run's count of env steps before the batch.
        """
        if self._unchecked_time_key:
            self._check_unit_of_time(batch, self._unchecked_time_key)
        metrics: dict[str, float] = {}
        for name in self.algorithms:
            with naming_policy(self.mapping, name):
                own = self._update_policy(name, batch, step)
            suffix = f"/{name}" if len(self.algorithms) > 1 else ""
            metrics |= {key + suffix: float(value) for key, value in own.items()}
        return metrics

    def _check_unit_of_time(self, batch: Batch, key: str) -> None:
        """Warns, once, if the default discount per unit of time looks far too few or too many steps ahead."""
        if batch.outputs:  # the workers sent gradients in place of their steps
            sums = [chunk.sums.get(f"info/{key}", (0.0, 0)) for chunk in batch.chunks]
        else:
            times = (steps.elapsed[~steps.terminated] for steps in batch.experience.values())
            sums = [(array.sum(dtype=np.float64), array.size) for array in times]
        total = sum(total for total, _ in sums)
        if not total:
            return
        self._unchecked_time_key = None
        mean = total / sum(count for _, count in sums)
        discount = self._settings.discount
        if discount == _DEFAULT_DISCOUNT and not _SHORTEST_USUAL_TIME < mean < _LONGEST_USUAL_TIME:
            self._warn(
                f"elapsed: a step takes {mean:.3g} units of time on average, and algorithm.discount={discount} is for "
                f"each unit, so the policy looks about {1 / (1 - discount) / mean:.2g} steps ahead. To look 100 steps "
                f"ahead, set algorithm.discount={discount ** (1 / mean):.10g}, or give the time in another unit."
            )

    def _update_policy(self, name: str, batch: Batch, step: int) -> Mapping[str, Any]:
        algorithm: Any = self.algorithms[name]
        if batch.outputs:
            return algorithm.apply(batch.outputs, batch.steps, step)
        if name not in batch.experience:
            return {}
        experience = batch.experience[name]
        for copies in batch.relabelled:
            algorithm.remember(copies)
        if name not in self._transitions:
            return algorithm.update(experience, step)
        own_step = self._transitions[name]
        algorithm.follow_run(step, own_step, batch.steps / experience.rewards.size)
        metrics = {**algorithm.update(experience, own_step), "transitions": experience.rewards.size}
        self._transitions[name] += experience.rewards.size
        return metrics


def build_for_each_policy(
    config: Config, mapping: PolicyMapping, revision: int, build: Callable[[str, Config, Blueprint], T], warn: Warn
) -> dict[str, T]:
    """Calls `build` with each learning policy's name, settings and network description. Returns the results by name."""
    _refuse_shared_instances(config, mapping)
    built = {}
    for name in mapping.learners:
        policy = mapping.policies[name]
        own = config.of_policy(name)
        seed = config.seed if len(mapping.policies) == 1 else (config.seed + zlib.crc32(name.encode())) % 2**31
        state_space = mapping.state_space if policy.sees_state else None
        blueprint = dataclasses.replace(
            Blueprint.of(own, policy.spaces),
            seed=seed,
            revision=revision,
            state_space=state_space,
            warn=warn if len(mapping.learners) == 1 else partial(_warn_of_policy, warn, name),
        )
        with naming_policy(mapping, name):
            built[name] = build(name, own, blueprint)
    return built


def _warn_of_policy(warn: Warn, name: str, message: str) -> None:
    warn(f"the policy {name}: {message}")


def _refuse_shared_instances(config: Config, mapping: PolicyMapping) -> None:
    owners: dict[int, str] = {}
    for name in mapping.learners:
        own = config.of_policy(name)
        for key, value in (("model", own.model), ("algorithm.optimizer", getattr(own.algorithm, "optimizer", None))):
            is_instance = hasattr(value, "variables") and not isinstance(value, type)
            if is_instance and (other := owners.setdefault(id(value), name)) != name:
                raise ConfigError(f"{key}: the policies {other} and {name} cannot share one instance; give a factory")


@contextlib.contextmanager
def naming_policy(mapping: PolicyMapping, name: str) -> Iterator[None]:
    """Puts the policy's name before the message of a `ConfigError`, if the run has several policies."""
    try:
        yield
    except ConfigError as error:
        if len(mapping.policies) == 1:
            raise
        raise ConfigError(f"the policy {name}: {error}") from error.__cause__


def _build_algorithm(learners: Learners | None, name: str, config: Config, blueprint: Blueprint) -> Algorithm:
    check_algorithm(config, blueprint.spaces)
    blueprint = dataclasses.replace(
        blueprint,
        normalize_observations=normalizes_observations(config.algorithm.normalize_observations, config.model),
        free_bytes=free_memory(),
        learners=learners,
    )
    return import_object(algorithm_reference(config.algorithm.name))(config.algorithm, blueprint)


def check_algorithm(config: Config, spaces: Spaces) -> None:
    """Raises `ConfigError` if the algorithm cannot use this action space or data source, and names those that can."""
    settings = config.algorithm
    actions = spaces.action
    kinds = {"any"}
    if isinstance(actions.space, Discrete):
        kinds.add("Discrete")
    if not actions.has_box:
        kinds.add("discrete")
    if all(isinstance(leaf.space, Box) for leaf in actions.leaves):
        kinds.add("Box")
    usable = {name: known for name, (known, _) in BUILT_IN.items() if config.source.has_envs or not known.needs_workers}
    suited = ", ".join(name for name, known in usable.items() if known.actions in kinds and not known.is_offline)
    if settings.needs_workers and not config.source.has_envs:
        raise ConfigError(
            f"algorithm: {settings.name} needs workers, not {config.source.description}. These suit them: {suited}."
        )
    if settings.actions not in kinds:
        raise ConfigError(
            f"algorithm: {settings.name} needs {settings.actions} actions, but the env has {actions.space!s:.200}. "
            f"These suit it: {suited}."
        )
