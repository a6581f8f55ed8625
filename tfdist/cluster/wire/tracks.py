"""The tracks of an env with several agents, as messages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import BadReport
from tfdist.cluster.wire.codec import decode_array, decode_unrolls, encode_array, encode_unrolls
from tfdist.core.spaces import ArraySpec
from tfdist.envs.multiagent.tracks import Track

if TYPE_CHECKING:
    from tfdist.policy.policy_set import PolicySet


def encode_track(track: Track, message: pb.Track) -> None:
    message.policy, message.column, message.number, message.first = (
        track.policy,
        track.column,
        track.number,
        track.first,
    )
    encode_unrolls(track.steps, message.steps)
    if track.memory is not None:
        encode_array(track.memory, message.memory)


def decode_track(message: pb.Track, policies: PolicySet, env_indices: Sequence[int], steps: int, version: int) -> Track:
    """Its env has taken so many `steps`. A decision that `version` did not make was still open at the last report."""
    spaces = policies.cast.recorded_spaces.get(message.policy)
    if spaces is None or message.column >= len(env_indices):
        raise BadReport(f"it holds a track of the policy {message.policy!r:.80}, or of an env, that was not asked for")
    unroll = decode_unrolls(message.steps, spaces, 0, None, [env_indices[message.column]])
    if (
        len(unroll.rewards) > steps + 1
        or not 0 <= unroll.policy_versions.min() <= unroll.policy_versions.max() <= version
    ):
        raise BadReport(f"a track should hold at most {steps + 1} steps, of versions up to {version}")
    memory = None
    if size := policies.programs[message.policy].state_size:
        memory = decode_array(message.memory, ArraySpec("memory", (size,), np.dtype("float32")), len(unroll.rewards))
    return Track(message.policy, message.column, message.number, message.first, unroll, memory)
