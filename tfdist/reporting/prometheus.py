"""Serves a run's status as Prometheus metrics."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tfdist.core.errors import ConfigError

_COUNTERS = {
    "steps": "Env steps trained on.",
    "episodes": "Training episodes that have ended.",
    "updates": "Versions published.",
    "dropped_steps": "Steps that were not trained on, as when they were too old.",
    "worker_restarts": "Workers that crashed or fell silent.",
}
_GAUGES = {
    "policy_version": "The newest version.",
    "steps_per_second": "The recent rate of training.",
    "mean_return": "The mean return of the last 100 training episodes.",
    "evaluation_return": "The mean return of the last evaluation.",
    "win_rate": "The share of games won in the last evaluation against opponents.",
    "rating": "The newest version's Elo rating, in self-play.",
    "sampled_steps": "Steps that wait for the learner.",
    "mean_reward": "The mean reward in the last batch of live agents' decisions.",
    "pinned_version": "The version that live agents are pinned to.",
    "pins_fallback": "1 if live agents are pinned to their fallback.",
    "promoted_version": "The version that the gate has promoted. It is absent while the fallback decides.",
    "candidate_version": "The version that the gate is comparing with the incumbent.",
    "candidate_evidence": "The evidence that the candidate is better, as a share of what a promotion needs.",
    "candidates": "Versions that the gate has tried, over all starts of the run.",
    "promotions": "Candidates that the gate has promoted, over all starts of the run.",
    "withdrawals": "Promoted versions that were withdrawn as worse, over all starts of the run.",
}
_POSITION = {
    "steps": "Env steps trained on, over all starts of the run.",
    "episodes": "Training episodes, over all starts of the run.",
    "updates": "Versions published, over all starts of the run.",
}


class Exporter(Collector):
    """An HTTP server that answers each Prometheus scrape from the run's current status."""

    def __init__(self, status: Callable[[], dict[str, Any]], host: str, port: int) -> None:
        self._status = status
        self._at_start = status()  # a counter starts from 0 in each process, or a resume would look like a burst
        self._counts = dict.fromkeys(_COUNTERS, 0)
        registry = CollectorRegistry(auto_describe=False)
        registry.register(self)
        try:
            self._server, _ = start_http_server(port, host, registry)
        except OSError as error:
            reason = os.strerror(error.errno or 0)
            raise ConfigError(f"metrics_port: cannot listen on {port}: {reason}; name another") from None

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        for name, about in _COUNTERS.items():
            # A status count can dip while it moves between two threads, but a counter must never fall.
            self._counts[name] = max(self._counts[name], status[name] - self._at_start[name])
            yield CounterMetricFamily(f"tfdist_{name}", about, self._counts[name])
        for name, about in _GAUGES.items():
            if status.get(name) is not None:
                yield GaugeMetricFamily(f"tfdist_{name}", about, status[name])
        for name, about in _POSITION.items():
            yield GaugeMetricFamily(f"tfdist_run_{name}", about, status[name])
        if target := status["total_steps"]:
            yield GaugeMetricFamily("tfdist_run_target_steps", "The number of steps at which the run ends.", target)
        tasks = GaugeMetricFamily("tfdist_tasks", "Tasks that have joined.", labels=["role"])  # Prometheus owns `job`
        for job, count in {"worker": 0, **Counter(task["job"] for task in status["tasks"])}.items():
            tasks.add_metric([job], count)
        yield tasks

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
