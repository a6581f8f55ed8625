"""`train`: a chief whose loop is one of the algorithms."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from tfdist.cluster.resources import free_memory, usable_cpus
from tfdist.cluster.spec import place, spare_workers
from tfdist.config.algorithms import BUILT_IN, LIVE_EPSILON, algorithm_reference
from tfdist.config.loading import Source
from tfdist.config.names import import_object
from tfdist.config.schema import Config, EvaluationSettings
from tfdist.config.values import DEFAULT_STEPS, schedule
from tfdist.envs.spaces import Spaces
from tfdist.envs.unrolls import Unrolls
from tfdist.errors import ConfigError
from tfdist.experience import Delivery
from tfdist.run.events import Callback, Result
from tfdist.run.settings import load_run_config
from tfdist.run.summary import summarize
from tfdist.tasks.chief import Chief, averaged, joined
from tfdist.tasks.quotas import Order
from tfdist.tasks.sizes import refuse_oversized_training

if TYPE_CHECKING:
    from tfdist.policy.network import Blueprint, Network


def train(config: Source = None, /, *, callbacks: Sequence[Callback] = (), **settings: Any) -> Result:
    """Trains a policy, and returns when it has finished. Keywords override the config's settings.

        result = tfdist.train("configs/cartpole.yaml", workers=4)

    A run directory in place of the config, or the same `directory` again, resumes: learning settings that are not
    given keep their stored values. Ctrl-C and SIGTERM save before they raise.
    """
    return Trainer(load_run_config(config, keywords=settings), callbacks).run()


def with_training_defaults(config: Config) -> Config:
    defaults: dict[str, Any] = {"progress": True}
    if config.env is not None:  # live agents train until they are stopped
        defaults |= {"steps": DEFAULT_STEPS, "evaluation": EvaluationSettings()}
    elif config.algorithm.name == "dqn" and "epsilon" not in config.algorithm.model_fields_set:
        gentle = config.algorithm.model_copy(update={"epsilon": schedule(LIVE_EPSILON)})
        config = config.model_copy(update={"algorithm": gentle})
    return config.model_copy(update={key: value for key, value in defaults.items() if getattr(config, key) is None})


def check_algorithm(config: Config, spaces: Spaces) -> None:
    settings, actions = config.algorithm, spaces.action
    usable = {name: known for name, (known, _) in BUILT_IN.items() if config.env is not None or not known.needs_workers}
    kinds = {"any", *(["Discrete"] if isinstance(actions.space, Discrete) else [])}
    kinds |= {"Box"} if all(isinstance(leaf.space, Box) for leaf in actions.leaves) else set()
    suited = ", ".join(name for name, known in usable.items() if known.actions in kinds)
    if settings.needs_workers and config.env is None:
        raise ConfigError(f"algorithm: {settings.name} needs workers, not live agents. These suit them: {suited}.")
    if settings.actions not in kinds:
        raise ConfigError(
            f"algorithm: {settings.name} needs {settings.actions} actions, but the env has {actions.space!s:.200}. "
            f"These suit it: {suited}."
        )


def build_algorithm(config: Config, blueprint: Blueprint) -> Any:
    settings = config.algorithm
    check_algorithm(config, blueprint.spaces)
    more: dict[str, Any] = {"normalize_observations": settings.normalize_observations, "free_bytes": free_memory()}
    return import_object(algorithm_reference(settings.name))(settings, dataclasses.replace(blueprint, **more))


class Trainer(Chief):
    _needs_directory = True

    def __init__(self, config: Config, callbacks: Sequence[Callback] = (), start_loopback_tasks: bool = False) -> None:
        config = with_training_defaults(config)
        self._placement = placement = place(config, start_loopback_tasks=start_loopback_tasks)
        self._open(config, placement, callbacks, config.algorithm.name)
        if spare := spare_workers(config, len(placement.tasks("worker"))):
            self._session.console.warn(spare)

    def _build(self, blueprint: Blueprint) -> tuple[Network, Mapping[str, Any]]:
        refuse_oversized_training(self._session.config, self._placement, blueprint.spaces)
        self._algorithm = build_algorithm(self._session.config, blueprint)
        self._on_policy = not self._algorithm.learns_from_stale
        return self._algorithm.network, self._algorithm.tracked()

    def _warm_start(self, state: Mapping[str, np.ndarray]) -> None:
        self._algorithm.warm_start(state)

    def run(self) -> Result:
        session = self._session
        if not session.record.origin.finished:
            self._train()
        return session.finish(lambda result: summarize(result, session.record.journal, session.config, usable_cpus()))

    def _train(self) -> None:
        session, config, algorithm = self._session, self._session.config, self._algorithm
        stream = {"drops_stale": not algorithm.learns_from_stale, "each_report": algorithm.each_report}
        try:
            order, wanted = self._order(), config.steps and config.steps - self.steps
            session.meanwhile = self._warm_up
            with session.interrupts.deferred():  # except while it waits, so that each batch counted is learned from
                for deliveries in self._deliveries(order, config.algorithm.unrolls, wanted, **stream):
                    session.learn(partial(self._update, deliveries))
        except BaseException as error:
            session.abort(error)
            raise

    def _warm_up(self) -> None:
        settings, spaces = self._session.config.algorithm, self._network.spaces
        blank = Unrolls.blank(spaces, self._network.state_size, settings.unroll_steps, range(settings.unrolls), 0)
        self._algorithm.warm_up(blank.experience(spaces))

    def _order(self) -> Order:
        from tfdist.algorithms.base import GradientAlgorithm
        from tfdist.policy.functions import trace_function

        algorithm, length = self._algorithm, self._session.config.algorithm.unroll_steps
        if not isinstance(algorithm, GradientAlgorithm):
            return Order(length)
        function = trace_function(algorithm.on_workers, self._network, length, len(algorithm.arguments(0)))
        return Order(length, function, lambda: algorithm.arguments(self.steps))

    def _update(self, deliveries: Sequence[Delivery]) -> dict[str, float]:
        steps = sum(delivery.steps for delivery in deliveries)
        if deliveries[0].outputs:
            metrics = self._algorithm.apply(averaged(deliveries), steps, self.steps - steps)
        else:
            metrics = self._algorithm.update(joined(deliveries), self.steps - steps)
        return {name: float(value) for name, value in metrics.items()}
