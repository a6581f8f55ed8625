"""What the learner asks the workers for, and what it gets."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter

import numpy as np

from tfdist.core.experience import Experience, Report, join_columns, take_columns, weighted_mean
from tfdist.core.snapshot import Snapshot
from tfdist.envs.multiagent.unroll_queue import UnrollQueue
from tfdist.policy.program import Function
from tfdist.sampling.sampler import SamplingOptions


@dataclass(frozen=True, kw_only=True)
class BatchRequest:
    unroll_steps: int | None
    """None asks for whole episodes."""
    size: int
    """How many unrolls or episodes: the columns of the batch."""
    reset_options: Sequence[str] = ()
    """For each episode, as JSON."""
    function: Function | None = None
    """Workers report its outputs, in place of their experience."""
    arguments: Callable[[], Sequence[float]] = tuple
    options: SamplingOptions = field(default_factory=SamplingOptions)
    lock_step: bool = False
    """Whether the newest version must sample it, whatever `max_policy_lag` is."""
    drops_stale: bool = True
    each_report: bool = False
    """Whether, when sampling overlaps learning, each report is a batch by itself."""
    opponents: Callable[[], Sequence[Snapshot]] = tuple
    """For self-play: the past versions, which play in `past_share` of the episodes."""
    past_share: float = 0.0


@dataclass(frozen=True)
class Work:
    """One lane's part of a batch."""

    envs: Sequence[int]
    """The envs to step, as ascending positions among the lane's."""
    columns: Sequence[int] = ()
    """The column of the batch that each of them fills, if that is fixed in advance."""


@dataclass(frozen=True)
class Batch:
    reports: Sequence[Report]
    dropped: Sequence[Report] = ()
    """Those that were too old to train on."""
    columns: Sequence[int] = ()
    """Where each of the reports' unrolls or episodes belongs. They stay in the reports' order unless set."""

    @property
    def steps(self) -> int:
        return sum(report.steps for report in self.reports)

    def experience(self) -> Experience:
        """The unrolls, `[T, B, ...]`."""
        joined = join_columns([unrolls for report in self.reports for unrolls in report.experience])
        in_order = list(self.columns) == sorted(self.columns)
        return joined if in_order else take_columns(joined, np.argsort(self.columns))

    def episodes(self) -> list[Experience]:
        episodes = [episode for report in self.reports for episode in report.experience]
        return [episodes[position] for position in np.argsort(self.columns)]

    def relabelled(self) -> list[Experience]:
        """In the order of the columns that they came from, which does not depend on the workers."""
        found = [report.relabelled.get(column) for report in self.reports for column in range(report.columns)]
        order = np.argsort(self.columns) if self.columns else range(len(found))
        return [copies for position in order if (copies := found[position])]

    def by_policy(self, queues: Mapping[str, UnrollQueue]) -> dict[str, Experience]:
        """From an env with several agents. A policy whose steps do not fill an unroll yet is left out."""
        found, start = [], 0
        for report in self.reports:
            columns = self.columns[start:] if self.columns else range(start, start + report.columns)
            found += [(columns[track.column], track) for track in report.tracks if track.column < report.columns]
            start += report.columns
        for _, track in sorted(found, key=itemgetter(0)):
            queues[track.policy].add(track)
        return {name: batch for name, queue in queues.items() if (batch := queue.take())}

    def outputs(self) -> list[np.ndarray]:
        """The mean of the function's outputs."""
        return weighted_mean([report.outputs for report in self.reports], [report.columns for report in self.reports])
