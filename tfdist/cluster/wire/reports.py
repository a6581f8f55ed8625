"""A worker's sample as a report, and a report as a checked report."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import BadReport
from tfdist.cluster.wire.codec import decode_arrays, decode_unrolls, encode_array, encode_unrolls
from tfdist.cluster.wire.tracks import decode_track, encode_track
from tfdist.core.experience import Episode, Experience, Match, Report, take_columns
from tfdist.core.spaces import ArraySpec
from tfdist.envs.info import MAX_INFO_KEYS
from tfdist.policy.program import Program
from tfdist.sampling.hindsight import GOALS_PER_STEP, LONGEST_STRETCH
from tfdist.sampling.sampler import Sample

if TYPE_CHECKING:
    from tfdist.policy.policy_set import AnyProgram

_LARGEST = 1e100  # so that sums of reported numbers stay finite


def write_report(sample: Sample, version: int, outputs: Sequence[np.ndarray] | None = None) -> pb.ReportRequest:
    """With `outputs`, the experience that they were computed from is left out."""
    report = pb.ReportRequest(
        policy_version=version,
        episodes=[{**vars(e), "match": e.match and e.match._asdict()} for e in sample.episodes],
        capped_episodes=sample.capped_episodes,
        crashed_episodes=sample.crashed_episodes,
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
    for track in sample.tracks:
        encode_track(track, report.tracks.add())
    for array in outputs or ():
        encode_array(array, report.outputs.add())
    return report


def read_report(
    report: pb.ReportRequest,
    assignment: pb.Assignment,
    program: AnyProgram,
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

    fields: dict[str, Any]
    if not isinstance(program, Program):
        _expect("unrolls", len(report.unrolls) + len(report.relabelled), [0])
        length = assignment.unroll_steps
        fields = {"tracks": [decode_track(track, program, env_indices, length, version) for track in report.tracks]}
    else:
        _expect("tracks", len(report.tracks), [0])
        groups = [env_indices] if work == "unroll_steps" else [[index] for index in env_indices]
        fields = _read_unrolls(report, assignment, program, [] if outputs else groups, oldest)
        fields["relabelled"] = _read_relabelled(report, assignment, program, env_indices)
    return Report(
        version=version,
        steps=steps,
        columns=columns,
        **fields,
        outputs=decode_arrays(report.outputs, outputs, "outputs"),
        episodes=episodes,
        capped_episodes=report.capped_episodes,
        crashed_episodes=report.crashed_episodes,
        info=_read_info(report),
        env_seconds=abs(_number("env_seconds", report.env_seconds)),
        acting_seconds=abs(_number("acting_seconds", report.acting_seconds)),
        waiting_seconds=abs(_number("waiting_seconds", report.waiting_seconds)),
    )


def _read_unrolls(
    report: pb.ReportRequest, assignment: pb.Assignment, program: Program, groups: Sequence[Sequence[int]], oldest: int
) -> dict[str, Any]:
    """`groups` are the envs of each of the report's unrolls."""
    _expect("unrolls", len(report.unrolls), [len(groups)])
    experience, extra_lag = [], 0
    for position, (message, group) in enumerate(zip(report.unrolls, groups, strict=True)):
        length = assignment.unroll_steps or report.episodes[position].length
        batch = decode_unrolls(message, program.spaces, program.state_size, length, group).experience(program.spaces)
        extra_lag += _extra_lag(batch.policy_versions, oldest, report.policy_version)
        experience.append(batch if assignment.unroll_steps else take_columns(batch, 0))
    return {"experience": experience, "extra_lag": extra_lag}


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
    return [_read_episode(episode) for episode in report.episodes]


def _read_episode(episode: pb.Episode) -> Episode:
    known = (_number("total_reward", episode.total_reward), episode.length, episode.env_index, _final_info(episode))
    if not episode.policy_returns and not episode.HasField("match"):
        return Episode(*known)
    _expect("policies' returns", len(episode.policy_returns), range(MAX_INFO_KEYS + 1))
    returns = {name[:200]: _number("a return", value) for name, value in sorted(episode.policy_returns.items())}
    match = Match(episode.match.side, episode.match.opponent, int(np.sign(episode.match.outcome)))
    return Episode(*known, returns, match if episode.HasField("match") else None)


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
