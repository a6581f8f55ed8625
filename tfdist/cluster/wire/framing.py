"""Frames reports as bytes, so that a host can join many without parsing them, and the chief can read them in place.

A framed report is two little-endian 64-bit lengths, an attachment, and a `ReportRequest`. The attachment holds the data
of the large arrays, which protobuf would copy twice at each end. Each array and each report is padded to 16 bytes.
"""

import struct
from collections.abc import Iterator

import numpy as np

from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import BadReport

NOTHING = memoryview(b"")
"""Empty bytes, which stand for the array data of a report that has no arrays beside it."""

Part = bytes | np.ndarray
"""One piece of a report as it is sent: bytes, or an array that stands for its data in row-major order."""

_LENGTHS = struct.Struct("<QQ")
_ALIGNMENT = 16


class Attachment:
    """Collects the arrays whose data travels beside a report, without copying them."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.size = 0

    def add(self, array: np.ndarray) -> int:
        """Appends an array, and returns its offset in bytes."""
        offset = self.size
        padding = -array.nbytes % _ALIGNMENT
        self.parts += [np.ascontiguousarray(array), bytes(padding)]
        self.size += array.nbytes + padding
        return offset


def frame_report(report: pb.ReportRequest, attachment: Attachment | None = None) -> list[Part]:
    """Returns the pieces that make a report's bytes: its lengths, the data of its arrays, and its message."""
    attachment = attachment or Attachment()
    data = report.SerializeToString()
    return [_LENGTHS.pack(attachment.size, len(data)), *attachment.parts, data, bytes(-len(data) % _ALIGNMENT)]


def split_reports(message: bytes) -> Iterator[tuple[pb.ReportRequest, memoryview]]:
    """Splits a host's message into its reports, and yields each with a view of the array data that came beside it."""
    rest = memoryview(message)
    while rest:
        attached, size = _LENGTHS.unpack_from(rest) if len(rest) >= _LENGTHS.size else (0, 0)
        start = _LENGTHS.size + attached
        if start + size > len(rest):
            raise BadReport("a report is cut short")
        yield pb.ReportRequest.FromString(rest[start : start + size]), rest[_LENGTHS.size : start]  # type: ignore[arg-type]
        rest = rest[start + size + -size % _ALIGNMENT :]
