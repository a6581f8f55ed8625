"""`train`: a chief whose loop is one of the algorithms."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from tfdist.cluster.resources import usable_cpus
from tfdist.cluster.spec import place
from tfdist.config.algorithms import algorithm_reference
from tfdist.config.loading import Source, load_config
from tfdist.config.schema import DEFAULT_STEPS, Config, EvaluationSettings
from tfdist.config.values import import_object
from tfdist.experience import Delivery
from tfdist.run.events import Callback, Result
from tfdist.run.summary import summarize
from tfdist.tasks.chief import Chief, joined
from tfdist.tasks.quotas import Order

if TYPE_CHECKING:
    from tfdist.policy.network import Blueprint, Network


def train(config: Source = None, /, *, callbacks: Sequence[Callback] = (), **settings: Any) -> Result:
    """Trains a policy, and returns when it has finished. Keywords override the config's settings.

        result = tfdist.train("configs/cartpole.yaml", workers=4)

    The same `directory` again resumes. Ctrl-C and SIGTERM save before they raise.
    """
    return Trainer(load_config(config, keywords=settings), callbacks).run()


def with_training_defaults(config: Config) -> Config:
    defaults = {"steps": DEFAULT_STEPS, "evaluation": EvaluationSettings(), "progress": True}
    return config.model_copy(update={key: value for key, value in defaults.items() if getattr(config, key) is None})


def build_algorithm(config: Config, blueprint: Blueprint) -> Any:
    settings = config.algorithm
    blueprint = dataclasses.replace(blueprint, normalize_observations=settings.normalize_observations)
    return import_object(algorithm_reference(settings.name))(settings, blueprint)


class Trainer(Chief):
    _needs_directory = True

    def __init__(self, config: Config, callbacks: Sequence[Callback] = (), start_loopback_tasks: bool = False) -> None:
        config = with_training_defaults(config)
        self._open(config, place(config, start_loopback_tasks=start_loopback_tasks), callbacks, config.algorithm.name)

    def _build(self, blueprint: Blueprint) -> tuple[Network, Mapping[str, Any]]:
        self._algorithm = build_algorithm(self._session.config, blueprint)
        return self._algorithm.network, self._algorithm.tracked()

    def run(self) -> Result:
        session, config = self._session, self._session.config
        settings = config.algorithm
        try:
            wanted = config.steps and config.steps - self.steps
            for deliveries in self._deliveries(Order(settings.unroll_steps), settings.unrolls, wanted):
                session.publish(partial(self._update, deliveries))
        except BaseException as error:
            session.abort(error)
            raise
        return session.finish(lambda result: summarize(result, session.record.journal, config, usable_cpus()))

    def _update(self, deliveries: Sequence[Delivery]) -> dict[str, float]:
        step = self.steps - sum(delivery.steps for delivery in deliveries)
        return {name: float(value) for name, value in self._algorithm.update(joined(deliveries), step).items()}
