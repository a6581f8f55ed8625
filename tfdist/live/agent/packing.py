"""Packs transitions from any streams as one column of an unroll, which every algorithm can learn from."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence

import numpy as np

from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.codec import encode_unrolls
from tfdist.core.experience import NOT_SAMPLED
from tfdist.core.spaces import ArraySpec, Spaces
from tfdist.live.agent.open_decisions import OpenDecision
from tfdist.sampling.unrolls import Unrolls


def join_rows(rows: Sequence[Sequence[np.ndarray]], specs: Sequence[ArraySpec]) -> list[np.ndarray]:
    """Joins batches of one, leaf by leaf. NumPy would give up the GIL for each, and a busy service would keep it."""
    joined = []
    for spec, *leaves in zip(specs, *rows, strict=True):
        data = bytearray().join([leaf.astype(spec.dtype, copy=False).tobytes() for leaf in leaves])
        joined.append(np.frombuffer(data, spec.dtype).reshape(len(leaves), *spec.shape))
    return joined


def encode_packet(entries: Sequence[OpenDecision], spaces: Spaces) -> bytes:
    """Versions count only within one session of the chief, so a packet passes on those of its newest session."""
    entries = sorted(entries, key=lambda entry: entry.id)
    session = next((entry.source[0] for entry in reversed(entries) if entry.source), "")
    packet = pb.Packet(session=session)
    encode_unrolls(_as_unrolls(entries, spaces, session), packet.transitions)
    episodes = [(entry.reward or 0.0, 1) if entry.stream is None else entry.completes for entry in entries]
    packet.episode_returns.extend([episode[0] for episode in episodes if episode])
    packet.episode_lengths.extend([episode[1] for episode in episodes if episode])
    return packet.SerializeToString()


def _as_unrolls(entries: Sequence[OpenDecision], spaces: Spaces, session: str) -> Unrolls:
    """Where a row's successor is not the next row, it is marked as truncated, and so bootstraps from its own."""
    streams: dict[Hashable, list[OpenDecision]] = {}
    for entry in entries:
        streams.setdefault(entry.stream, []).append(entry)
    rows = [entry for stream in streams.values() for entry in stream]
    ends = [entry.successor != later.id for entry, later in itertools.pairwise(rows)] + [True]
    frames = [entry.frame for entry in rows] + [rows[-1].following or rows[-1].frame]
    finals = [entry.following or entry.frame for entry, ended in zip(rows, ends, strict=True) if ended]
    versions = [entry.source[1] if entry.source and entry.source[0] == session else NOT_SAMPLED for entry in rows]
    terminated = np.array([entry.terminated for entry in rows])[:, None]
    return Unrolls(
        frames=[leaf[:, None] for leaf in join_rows(frames, spaces.frame_specs)],
        finals=join_rows(finals, spaces.frame_specs),
        actions=[leaf[:, None] for leaf in join_rows([entry.action for entry in rows], spaces.action_specs)],
        rewards=np.array([entry.reward for entry in rows], np.float32)[:, None],
        terminated=terminated,
        truncated=np.array(ends)[:, None] & ~terminated,
        log_probs=np.array([entry.log_prob for entry in rows], np.float32)[:, None],
        policy_versions=np.array(versions, np.int64)[:, None],
        discounts=np.ones(terminated.shape, np.float32),
        initial_state=None,
        env_indices=np.zeros(1, np.int64),
    )
