"""A worker's sample as a report, and a report as a checked report."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import numpy as np

from tfdist.envs.hindsight import GOALS_PER_STEP, LONGEST_STRETCH
from tfdist.envs.info import MAX_INFO_KEYS
from tfdist.envs.sampler import Sample
from tfdist.envs.spaces import ArraySpec
from tfdist.experience import Episode, Experience, Report, take_columns
from tfdist.policy.program import Program
from tfdist.wire import chief_pb2 as pb
from tfdist.wire.calls import BadReport
from tfdist.wire.codec import decode_arrays, decode_unrolls, encode_array, encode_unrolls

_LARGEST = 1e100  # so that sums of reported numbers stay finite


def write_report(sample: Sample, version: int, outputs: Sequence[np.ndarray] | None = None) -> pb.ReportRequest:
    """With `outputs`, the experience that they were computed from is left out."""
    report = pb.ReportRequest(
        policy_version=version,
        episodes=[vars(episode) for episode in sample.episodes],
        capped_episodes=sample.capped_episodes,
        info={key: pb.Sum(total=total, count=count) for key, (total, count) in sample.info.items()},
        env_seconds=sample.env_seconds,
        acting_seconds=sample.acting_seconds,
        waiting_seconds=sample.waiting_seconds,
        env_restarts=sample.env_restarts,
        env_indices=sample.unrolls[0].env_indices.tolist() if sample.from_backlog else (),
    )
    if outputs is None:
        for unrolls in sample.unrolls:
            encode_unrolls(unrolls, report.unrolls.add())
    for column, copies in sample.relabelled.items():
        encode_unrolls(copies, report.relabelled[column])
    for array in outputs or ():
        encode_array(array, report.outputs.add())
    return report


def read_report(
    report: pb.ReportRequest,
    assignment: pb.Assignment,
    program: Program,
    *,
    env_indices: Sequence[int],
    newest_version: int,
    lane_envs: Collection[int] = (),
    outputs: Sequence[ArraySpec] = (),
) -> Report:
    """Raises `BadReport` unless `report` is just what `assignment` asked of the envs `env_indices`.

    A vector env may send as many unrolls of any of `lane_envs`, with steps that earlier versions sampled.
    """
    version, work = report.policy_version, assignment.WhichOneof("work")
    if assignment.exact_version:
        newest_version = assignment.policy_version
    if not assignment.policy_version <= version <= newest_version:
        raise BadReport(f"policy_version should be {assignment.policy_version} to {newest_version}, not {version}")
    columns, episodes = len(env_indices), _read_episodes(report)
    if work == "unroll_steps":
        steps = columns * assignment.unroll_steps
        _expect("episodes", len(episodes), range(steps + 1))
    else:
        steps = sum(episode.length for episode in episodes)
        _expect("episodes", len(episodes), [assignment.evaluation.episodes or columns])
    _expect("capped episodes", report.capped_episodes, range(len(episodes) + 1))

    oldest = version
    if report.env_indices:
        _expect("env indices", len(report.env_indices), [columns])
        if not all(index in lane_envs for index in report.env_indices):
            raise BadReport("it names an env that is not its own")
        env_indices, oldest = list(report.env_indices), 0

    groups = [env_indices] if work == "unroll_steps" else [[index] for index in env_indices]
    groups = [] if outputs else groups
    _expect("unrolls", len(report.unrolls), [len(groups)])
    experience, extra_lag = [], 0
    for position, (message, group) in enumerate(zip(report.unrolls, groups, strict=True)):
        length = assignment.unroll_steps or episodes[position].length
        batch = decode_unrolls(message, program.spaces, program.state_size, length, group).experience(program.spaces)
        extra_lag += _extra_lag(batch.policy_versions, oldest, version)
        experience.append(batch if work == "unroll_steps" else take_columns(batch, 0))
    return Report(
        version=version,
        steps=steps,
        columns=columns,
        experience=experience,
        relabelled=_read_relabelled(report, assignment, program, env_indices),
        outputs=decode_arrays(report.outputs, outputs, "outputs"),
        episodes=episodes,
        capped_episodes=report.capped_episodes,
        extra_lag=extra_lag,
        info=_read_info(report),
        env_seconds=abs(_number("env_seconds", report.env_seconds)),
        acting_seconds=abs(_number("acting_seconds", report.acting_seconds)),
        waiting_seconds=abs(_number("waiting_seconds", report.waiting_seconds)),
    )


def _extra_lag(versions: np.ndarray, oldest: int, version: int) -> int:
    """How many versions before `version` the steps were sampled, summed."""
    if not np.count_nonzero(versions != version):
        return 0
    if versions.min() < oldest or versions.max() > version:
        raise BadReport(f"policy_versions should all be {version}" + " or earlier" * (oldest < version))
    return int((version - versions).sum())


def _read_relabelled(
    report: pb.ReportRequest, assignment: pb.Assignment, program: Program, env_indices: Sequence[int]
) -> dict[int, Experience]:
    found, most = {}, GOALS_PER_STEP * (LONGEST_STRETCH + 2 * assignment.unroll_steps)
    for column, message in report.relabelled.items():
        if not assignment.hindsight_steps or column >= len(env_indices):
            raise BadReport("it holds relabelled episodes that were not asked for")
        copies = decode_unrolls(message, program.spaces, 0, None, [env_indices[column]])
        _expect("relabelled steps", len(copies.rewards), range(most + 1))
        found[column] = copies.experience(program.spaces)
    return found


def _expect(what: str, count: int, allowed: Sequence[int]) -> None:
    if count not in allowed:
        expected = allowed[0] if len(allowed) == 1 else f"at most {allowed[-1]}"
        raise BadReport(f"it holds {count} {what}, but should hold {expected}")


def _number(name: str, value: float) -> float:
    if not (math.isfinite(value) and abs(value) < _LARGEST):
        raise BadReport(f"{name} is not finite")
    return value


def _read_episodes(report: pb.ReportRequest) -> list[Episode]:
    if not all(0 < episode.length < 2**40 for episode in report.episodes):
        raise BadReport("an episode has an impossible number of steps")
    return [
        Episode(_number("total_reward", e.total_reward), e.length, e.env_index, _final_info(e)) for e in report.episodes
    ]


def _final_info(episode: pb.Episode) -> dict[str, float]:
    if not episode.info:
        return {}
    _expect("info keys", len(episode.info), range(MAX_INFO_KEYS + 1))
    return {key[:200]: value for key, value in sorted(episode.info.items()) if abs(value) < _LARGEST}


def _read_info(report: pb.ReportRequest) -> dict[str, tuple[float, int]]:
    """Numbers from `info` are only metrics, so an odd one is left out rather than refused."""
    _expect("info keys", len(report.info), range(MAX_INFO_KEYS + 1))
    sums = report.info.items()
    return {key[:200]: (held.total, held.count) for key, held in sums if held.count and abs(held.total) < _LARGEST}
