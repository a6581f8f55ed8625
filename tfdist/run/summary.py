"""The last words of a run: what it reached, where its time went, and which setting would speed it up."""

from __future__ import annotations

from tfdist.config.schema import Config
from tfdist.run.events import Result
from tfdist.run.journal import Journal
from tfdist.run.progress import amount, clock_time

_ACTIVITIES = {
    "starting": "starting",
    "sampling": "waiting for the envs",
    "learning": "learning",
    "evaluation": "waiting for evaluations",
    "saving": "saving",
}


def summarize(result: Result, journal: Journal, config: Config, cpus: int) -> str:
    totals = journal.stopwatch.totals
    if not journal.has_updated:
        return f"{result.directory} already has {result.steps:,} steps. Raise `steps` to train on."
    rate = f" at {amount(result.steps_per_second)} steps/s" if result.steps_per_second else ""
    score = f"; final return {amount(result.evaluation.mean_return)}" if result.evaluation else ""
    spent = [f"{label} {totals[name]:.1f} s" for name, label in _ACTIVITIES.items() if totals[name] >= 0.05]
    lines = [
        f"Finished {result.steps:,} steps in {clock_time(sum(totals.values()))}{rate}{score}.",
        f"The chief's time: {', '.join(spent)}.",
        advice(journal, config, cpus),
        f"Results are in {result.directory}.",
    ]
    return "\n".join(filter(None, lines))


def advice(journal: Journal, config: Config, cpus: int) -> str:
    bottleneck = journal.stopwatch.bottleneck(overlapped=config.policy_lag > 0, overall=True)
    totals, workers = journal.stopwatch.totals, journal.worker_seconds
    dropped = journal.counters.dropped_steps
    if dropped > 0.1 * journal.counters.steps:
        return f"{dropped:,} steps were dropped as too old: raise max_policy_lag, or algorithm.batch_steps."
    if bottleneck == "evaluation":
        return "The bottleneck was evaluation: evaluate less often, or lower evaluation.episodes."
    if not config.policy_lag and min(totals["sampling"], totals["learning"]) > 0.3 * totals["sampling"]:
        overlap = " max_policy_lag=1 would let sampling overlap learning."
    else:
        overlap = ""
    if bottleneck == "learner":
        return f"The bottleneck was the learner: use fewer or larger gradient steps, or a GPU.{overlap}"
    if bottleneck != "envs":
        return ""
    if workers["acting"] > workers["envs"]:
        return f"The bottleneck was acting in the workers: raise envs_per_worker, or shrink the model.{overlap}"
    more = f"raise workers; there are {cpus} cores" if (config.workers or cpus) < cpus else "add cores or machines"
    return f"The bottleneck was the envs: {more}.{overlap}"
