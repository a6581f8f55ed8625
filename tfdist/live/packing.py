"""Transitions from any streams as one column of an unroll, which every algorithm can learn from."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence

import numpy as np

from tfdist.envs.unrolls import Unrolls
from tfdist.experience import NOT_SAMPLED
from tfdist.live.open_decisions import OpenDecision


def join_rows(rows: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    """Batches of one, joined leaf by leaf. NumPy would give up the GIL for each, and a busy service would keep it."""
    joined = []
    for leaves in zip(*rows, strict=True):
        dtype, shape = leaves[0].dtype, leaves[0].shape[1:]
        data = bytearray().join([leaf.astype(dtype, copy=False).tobytes() for leaf in leaves])
        joined.append(np.frombuffer(data, dtype).reshape(len(leaves), *shape))
    return joined


def pack(entries: Sequence[OpenDecision], session: str) -> Unrolls:
    """Where a row's successor is not the next row, it is marked as truncated, and so bootstraps from its own.

    Versions count only within one `session` of the chief, so those of an earlier one are not passed on.
    """
    streams: dict[Hashable, list[OpenDecision]] = {}
    for entry in sorted(entries, key=lambda entry: entry.id):
        streams.setdefault(entry.stream, []).append(entry)
    rows = [entry for stream in streams.values() for entry in stream]
    ends = [entry.successor != later.id for entry, later in itertools.pairwise(rows)] + [True]
    frames = [entry.frame for entry in rows] + [rows[-1].following or rows[-1].frame]
    finals = [entry.following or entry.frame for entry, ended in zip(rows, ends, strict=True) if ended]
    versions = [entry.source[1] if entry.source and entry.source[0] == session else NOT_SAMPLED for entry in rows]
    terminated = np.array([entry.terminated for entry in rows])[:, None]
    return Unrolls(
        frames=[leaf[:, None] for leaf in join_rows(frames)],
        finals=join_rows(finals),
        actions=[leaf[:, None] for leaf in join_rows([entry.action for entry in rows])],
        rewards=np.array([entry.reward for entry in rows], np.float32)[:, None],
        terminated=terminated,
        truncated=np.array(ends)[:, None] & ~terminated,
        log_probs=np.array([entry.log_prob for entry in rows], np.float32)[:, None],
        policy_versions=np.array(versions, np.int64)[:, None],
        initial_state=None,
        env_indices=np.zeros(1, np.int64),
    )
