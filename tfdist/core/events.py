"""What a run tells the user's code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from tfdist.core.experience import Episode, Match
from tfdist.core.run_handle import Event
from tfdist.envs.info import first_few
from tfdist.policy.policy import Policy
from tfdist.sampling.evaluation import Played, standard_error


@dataclass(frozen=True, kw_only=True)
class Update(Event):
    """A new version has been published."""

    steps: int
    episodes: int
    policy_version: int
    metrics: Mapping[str, float]
    """The numbers of a row of metrics.jsonl, for this update alone."""


@dataclass(frozen=True, kw_only=True)
class Evaluation(Event):
    """One snapshot's episodes in the evaluation envs: the run's fixed scenarios, or fresh ones for its final policy."""

    steps: int
    training_episodes: int
    policy_version: int
    episodes: int
    mean_return: float
    std_return: float
    standard_error: float | None = None
    """The standard error of `mean_return`, or None if there was only one episode."""
    mean_length: float
    capped_episodes: int
    """How many did not end, and were cut off."""
    crashed_episodes: int = 0
    """How many more were begun, but have no return because their simulator died. None of them is a success."""
    deterministic: bool = True
    """Whether the policy took its likeliest actions. Otherwise it sampled them."""
    returns: tuple[float, ...]
    info: Mapping[str, float] = field(default_factory=dict, hash=False)
    """The mean of each number in `Episode.info`, over the episodes that have it."""
    success_rate: float | None = None
    """`info["is_success"]`, or None if the env has no such key. It counts the crashed episodes."""
    policy_returns: Mapping[str, float] = field(default_factory=dict, hash=False)
    """With several agents, the mean return of each policy's."""
    win_rate: float | None = None
    """Against opponents. With several seats or opponents, `info` holds the three rates for each."""
    draw_rate: float | None = None
    loss_rate: float | None = None
    policy: Policy = field(repr=False)
    policies: Mapping[str, Policy] = field(default_factory=dict, repr=False, hash=False)


def scores(played: Played) -> dict[str, Any]:
    """The fields of an `Evaluation` that come from its episodes."""
    episodes = played.episodes
    returns = played.returns
    info = first_few(_means([episode.info for episode in episodes]))
    matches = [episode.match for episode in episodes if episode.match]
    for word, field_name in (("as", "side"), ("against", "opponent")):
        names = sorted({getattr(match, field_name) for match in matches})
        for name in names if len(names) > 1 else ():
            rates = _rates([match for match in matches if getattr(match, field_name) == name])
            info |= {f"{key}/{word}/{name}": rate for key, rate in rates.items()}
    if "is_success" in info:
        info["is_success"] *= len(episodes) / (len(episodes) + played.crashed_episodes)
    return {
        "episodes": len(returns),
        "mean_return": fmean(returns),
        "std_return": pstdev(returns),
        "standard_error": standard_error(returns),
        "mean_length": played.mean_length,
        "capped_episodes": played.capped_episodes,
        "crashed_episodes": played.crashed_episodes,
        "returns": returns,
        "info": info,
        "success_rate": info.get("is_success"),
        "policy_returns": _means([episode.policy_returns for episode in episodes]),
        **_rates(matches),
    }


def _means(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    keys = sorted({key for row in rows for key in row})
    return {key: fmean(row[key] for row in rows if key in row) for key in keys}


def _rates(matches: Sequence[Match]) -> dict[str, float]:
    outcomes = {"win_rate": 1, "draw_rate": 0, "loss_rate": -1} if matches else {}
    return {name: fmean(match.outcome == outcome for match in matches) for name, outcome in outcomes.items()}


@dataclass(frozen=True, kw_only=True)
class Saved(Event):
    """A checkpoint has been written."""

    path: Path
    steps: int
    policy_version: int


@dataclass(frozen=True, kw_only=True)
class Result:
    """A run that has finished. The counts cover all of it, from before any resume."""

    directory: Path | None
    steps: int
    episodes: int
    updates: int
    policy_version: int
    steps_per_second: float | None
    """Of the steps sampled after this start's first update. None if there were none."""
    worker_restarts: int
    weights_sha256: str
    evaluation: Evaluation | None = field(repr=False)
    """Of the final policy, unless evaluation is off."""
    policy: Policy = field(repr=False)
    """The one that `load_policy` gives. Using it raises if several policies learn, or a fallback is served."""
    policies: Mapping[str, Policy] = field(default_factory=dict, repr=False, hash=False)
    """Each one by its name."""


class Callback:
    """Override any of these. They run on the chief, in the thread that trains. Return True to stop the run.

    class StopWhenSolved(tfdist.Callback):
        def on_evaluation(self, evaluation):
            return evaluation.mean_return >= 475
    """

    def on_update(self, update: Update) -> bool | None: ...

    def on_episode(self, episode: Episode) -> bool | None: ...

    def on_evaluation(self, evaluation: Evaluation) -> bool | None: ...

    def on_checkpoint(self, checkpoint: Saved) -> bool | None: ...

    def on_end(self, result: Result) -> None: ...
