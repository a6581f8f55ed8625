"""Serves a run's status as Prometheus metrics."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from tfdist.errors import ConfigError

_COUNTERS = {
    "steps": "Env steps trained on.",
    "episodes": "Training episodes that have ended.",
    "updates": "Versions published.",
    "dropped_steps": "Steps that were too old to train on.",
    "worker_restarts": "Workers that crashed or fell silent.",
}
_GAUGES = {
    "policy_version": "The newest version.",
    "steps_per_second": "The recent rate of training.",
    "mean_return": "Of the last 100 training episodes.",
    "evaluation_return": "Of the last evaluation.",
    "sampled_steps": "Steps that wait for the learner.",
}


class Exporter:
    def __init__(self, status: Callable[[], dict[str, Any]], host: str, port: int) -> None:
        self._status = status
        registry = CollectorRegistry(auto_describe=False)
        registry.register(self)
        try:
            self._server, _ = start_http_server(port, host, registry)
        except OSError as error:
            raise ConfigError(
                f"metrics_port: cannot listen on {port}: {os.strerror(error.errno or 0)}; name another"
            ) from None

    def collect(self) -> Iterator[Any]:
        status = self._status()
        for kind, names in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
            yield from (
                kind(f"tfdist_{name}", about, status[name]) for name, about in names.items() if status[name] is not None
            )
        tasks = GaugeMetricFamily("tfdist_tasks", "Tasks that have joined.", labels=["job"])
        for job, count in Counter({"worker": 0} | Counter(task["job"] for task in status["tasks"])).items():
            tasks.add_metric([job], count)
        yield tasks

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
