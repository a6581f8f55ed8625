"""The gate's plans and comparisons as messages."""

from __future__ import annotations

import math

import numpy as np

from tfdist.gate.plan import Comparison, Plan
from tfdist.wire import chief_pb2 as pb
from tfdist.wire.calls import BadReport


def encode_plan(plan: Plan) -> pb.Plan:
    return pb.Plan(**vars(plan))


def decode_plan(message: pb.Plan) -> Plan:
    return Plan(
        incumbent=message.incumbent,
        challengers=tuple(message.challengers),
        has_learner=message.has_learner,
        group_size=message.group_size,
        block_seconds=message.block_seconds,
        seed=message.seed,
    )


def encode_comparison(comparison: Comparison) -> pb.Comparison:
    return pb.Comparison(
        **{key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in vars(comparison).items()}
    )


def decode_comparison(message: pb.Comparison) -> Comparison:
    totals, decisions, missing = (np.array(x, np.float64) for x in (message.totals, message.decisions, message.missing))
    span, bounds = tuple(message.span), (message.lowest, message.highest)
    has_no_rewards = bounds == (math.inf, -math.inf)
    if not (
        1 < len(totals) == len(decisions) == len(missing)
        and len(span) in (0, 2)
        and (missing <= decisions).all()
        and (np.abs([*totals, *span, *(() if has_no_rewards else bounds)]) < 1e100).all()
    ):
        raise BadReport("a comparison's units do not match each other, or hold a number that is not finite")
    return Comparison(
        incumbent=message.incumbent,
        challenger=message.challenger,
        totals=totals,
        decisions=decisions,
        missing=missing,
        lowest=message.lowest,
        highest=message.highest,
        span=(span[0], span[1]) if span else None,
    )
