"""Says what a pin has done."""

from __future__ import annotations

from tfdist.cluster.wire import chief_pb2 as pb

_UNPINNED = {"": "served each new version", "shadow": "left to their fallback", "gated": "following the gate"}


def describe_pin(reply: pb.PinReply) -> str:
    if reply.pinned:
        state = "pinned to their fallback" if reply.pins_fallback else f"pinned to version {reply.version}"
    else:
        state = _UNPINNED.get(reply.deployment, "released")
    return f"Agents are {state}. The newest is {reply.newest_version}."
