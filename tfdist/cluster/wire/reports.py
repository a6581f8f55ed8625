"""Converts workers' sampled experience, and the chief's requests for evaluation, to and from gRPC messages."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import BadReport
from tfdist.cluster.wire.codec import decode_array, decode_arrays, decode_unrolls, encode_array, encode_unrolls
from tfdist.cluster.wire.framing import NOTHING, Attachment
from tfdist.core.chunk import Chunk, Sums, Track, Unrolls
from tfdist.core.events import Episode, Match
from tfdist.core.snapshot import Snapshot
from tfdist.core.spaces import ArraySpec
from tfdist.envs.info import MAX_INFO_KEYS
from tfdist.policy.program import Programs
from tfdist.sampling.hindsight import GOALS_PER_STEP, LONGEST_STRETCH
from tfdist.sampling.sampler import EpisodeRequest

_LARGEST = 1e100  # so that sums of reported numbers stay finite
_MOST_SUMS = 2 * MAX_INFO_KEYS


def write_episode_request(request: EpisodeRequest) -> pb.Assignment:
    packed: dict[str, Any] = {"snapshot": request.snapshot.data, "rivals": [rival.data for rival in request.rivals]}
    work = pb.EvaluationWork(**vars(request) | packed)
    return pb.Assignment(policy_version=request.snapshot.version, exact_version=True, evaluation=work)


def read_episode_request(assignment: pb.Assignment) -> EpisodeRequest:
    work = assignment.evaluation
    return EpisodeRequest(
        snapshot=Snapshot.unpack(work.snapshot),
        deterministic=work.deterministic,
        episodes=work.episodes,
        seed=tuple(work.seed),
        skipped=work.skipped,
        first_env=work.first_env,
        max_steps=work.max_steps,
        longest_episode=work.longest_episode,
        rivals=tuple(map(Snapshot.unpack, work.rivals)),
        is_baseline=work.is_baseline,
    )


def write_report(chunk: Chunk, attachment: Attachment | None = None) -> pb.ReportRequest:
    """Encodes a worker's sampled steps as a message. Observations go into `attachment`, or with None, the message."""
    report = pb.ReportRequest(
        policy_version=chunk.version,
        episodes=[{**vars(episode), "match": episode.match and episode.match._asdict()} for episode in chunk.episodes],
        sums=[pb.Sum(name=name, total=total, count=count) for name, (total, count) in chunk.sums.items()],
        env_restarts=chunk.env_restarts,
    )
    for unrolls in chunk.unrolls:
        message = report.unrolls.add(
            policy=unrolls.policy,
            kind=unrolls.kind,
            first_column=unrolls.first_column,
            env_indices=unrolls.env_indices.tolist(),
        )
        encode_unrolls(unrolls, message, attachment)
        if track := unrolls.track:
            message.track.number = track.number
            message.track.first_step = track.first_step
            if track.states is not None:
                encode_array(track.states, message.track.states)
    for array in chunk.outputs:
        encode_array(array, report.outputs.add())
    return report


def read_report(
    report: pb.ReportRequest,
    assignment: pb.Assignment,
    programs: Programs,
    *,
    lane_envs: Collection[int],
    newest_version: int,
    outputs: Sequence[ArraySpec] = (),
    attached: memoryview = NOTHING,
) -> Chunk:
    """Decodes the experience in a worker's report. Raises `BadReport` unless it is what `assignment` asked for."""
    version = report.policy_version
    if assignment.exact_version:
        newest_version = assignment.policy_version
    if not assignment.policy_version <= version <= newest_version:
        raise BadReport(f"policy_version should be {assignment.policy_version} to {newest_version}, not {version}")
    columns = len(assignment.envs)
    episodes = [_read_episode(episode) for episode in report.episodes]
    if assignment.unroll_steps:
        steps = columns * assignment.unroll_steps
        _expect("episodes", len(episodes), range(steps + 1))
    else:
        steps = sum(episode.length for episode in episodes)
        _expect("episodes", len(episodes), [assignment.evaluation.episodes or columns])
    _check_kinds(report.unrolls, assignment, programs.mapping.env.is_game)
    # The sums are only measurements, so an odd one is left out rather than refused.
    _expect("sums", len(report.sums), range(_MOST_SUMS + 1))
    sums = Sums({one.name[:200]: (one.total, one.count) for one in report.sums if abs(one.total) < _LARGEST})
    return Chunk(
        version=version,
        steps=steps,
        columns=columns,
        unrolls=[
            _read_unrolls(message, report, assignment, programs, lane_envs, attached) for message in report.unrolls
        ],
        outputs=decode_arrays(report.outputs, outputs, "outputs"),
        episodes=episodes,
        sums=sums,
        env_restarts=list(report.env_restarts),
    )


def _check_kinds(messages: Sequence[pb.Unrolls], assignment: pb.Assignment, is_game: bool) -> None:
    """Raises `BadReport` unless a worker's report holds as many trajectories of each kind as were asked for."""
    columns = len(assignment.envs)
    work = None if assignment.HasField("function") else assignment.WhichOneof("work")
    counts = Counter(message.kind for message in messages)
    _expect("unrolls", counts.pop("unrolls", 0), [int(work == "unroll_steps" and not is_game)])
    _expect("whole episodes", counts.pop("episode", 0), [columns if work == "episodes" else 0])
    _expect("relabelled episodes", counts.pop("relabelled", 0), range(columns + 1 if assignment.hindsight_steps else 1))
    if work == "unroll_steps" and is_game:
        counts.pop("track", 0)
    if counts:
        raise BadReport(f"it holds unrolls of the kind {next(iter(counts))!r:.40}, which was not asked for")
    if work == "episodes" and [message.first_column for message in messages] != list(range(columns)):
        raise BadReport("its whole episodes are not in the order of their envs")


def _read_unrolls(
    message: pb.Unrolls,
    report: pb.ReportRequest,
    assignment: pb.Assignment,
    programs: Programs,
    lane_envs: Collection[int],
    attached: memoryview,
) -> Unrolls:
    kind: Any = message.kind
    env_indices = message.env_indices[:]
    _expect("env indices", len(env_indices), [len(assignment.envs) if kind == "unrolls" else 1])
    if not all(index in lane_envs for index in env_indices):
        raise BadReport("it names an env that is not its own")
    spaces = programs.mapping.recorded_spaces.get(message.policy)
    if spaces is None or message.first_column + len(env_indices) > len(assignment.envs):
        raise BadReport(f"it holds steps of the policy {message.policy!r:.80}, or of an env, that were not asked for")
    state_size = programs.by_policy[message.policy].state_size
    if kind in ("unrolls", "episode"):
        steps = assignment.unroll_steps or report.episodes[message.first_column].length
        unrolls = decode_unrolls(message, spaces, state_size, steps, env_indices, attached)
    else:
        unrolls = decode_unrolls(message, spaces, 0, None, env_indices, attached)
        # A track also holds the decision that was still open at the last report.
        most_copies = GOALS_PER_STEP * (LONGEST_STRETCH + 2 * assignment.unroll_steps)
        most = assignment.unroll_steps + 1 if kind == "track" else most_copies
        _expect(f"{kind} steps", len(unrolls.rewards), range(most + 1))
    if unrolls.policy_versions.view(np.uint64).max() > report.policy_version:  # unsigned, a negative one is very large
        raise BadReport(f"policy_versions should all be {report.policy_version} or earlier")
    track = _read_track(message.track, state_size, len(unrolls.rewards)) if kind == "track" else None
    return replace(unrolls, policy=message.policy, kind=kind, first_column=message.first_column, track=track)


def _read_track(message: pb.Track, state_size: int, steps: int) -> Track:
    spec = ArraySpec("states", (state_size,), np.dtype("float32"))
    return Track(message.number, message.first_step, decode_array(message.states, spec, steps) if state_size else None)


def _read_episode(message: pb.Episode) -> Episode:
    if not 0 < message.length < 2**40:
        raise BadReport("an episode has an impossible number of steps")
    total = _number("total_reward", message.total_reward)
    if not (message.info or message.policy_returns or message.HasField("match")):
        return Episode(total, message.length, message.env_index)
    _expect("info keys", len(message.info), range(MAX_INFO_KEYS + 1))
    _expect("policies' returns", len(message.policy_returns), range(MAX_INFO_KEYS + 1))
    info = {key[:200]: value for key, value in sorted(message.info.items()) if abs(value) < _LARGEST}
    returns = {name[:200]: _number("a return", value) for name, value in sorted(message.policy_returns.items())}
    match = Match(message.match.side, message.match.opponent, int(np.sign(message.match.outcome)))
    return Episode(
        total, message.length, message.env_index, info, returns, match if message.HasField("match") else None
    )


def _expect(what: str, count: int, allowed: Sequence[int]) -> None:
    if count not in allowed:
        expected = allowed[0] if len(allowed) == 1 else f"at most {allowed[-1]}"
        raise BadReport(f"it holds {count} {what}, but should hold {expected}")


def _number(name: str, value: float) -> float:
    if not (math.isfinite(value) and abs(value) < _LARGEST):
        raise BadReport(f"{name} is not finite")
    return value
