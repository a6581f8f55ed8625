"""Reads the packets in which live agents send their transitions."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from google.protobuf.message import DecodeError

from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import BadReport
from tfdist.cluster.wire.codec import decode_unrolls
from tfdist.core.experience import NOT_SAMPLED, Episode, Experience
from tfdist.core.spaces import Spaces


def decode_packet(data: bytes, spaces: Spaces, session: str) -> tuple[Experience, list[Episode]]:
    """Returns a packet's transitions as one column, and the episodes that they complete. Raises `BadReport`.

    An action that another `session` of the chief sampled counts as not sampled, since its version means nothing here.
    """
    try:
        packet = pb.Packet.FromString(data)
    except DecodeError as error:
        raise BadReport(f"a packet cannot be read: {error}") from None
    returns, lengths = packet.episode_returns, packet.episode_lengths
    if len(returns) != len(lengths) or not all(map(math.isfinite, returns)):
        raise BadReport("the returns of a packet's episodes are not finite, or lack their lengths")
    experience = decode_unrolls(packet.transitions, spaces, 0, None, [0]).experience(spaces)
    if packet.session != session:
        experience = replace(experience, policy_versions=np.full_like(experience.policy_versions, NOT_SAMPLED))
    return experience, [Episode(total, length, 0) for total, length in zip(returns, lengths, strict=True)]
