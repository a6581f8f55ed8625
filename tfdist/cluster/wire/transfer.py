"""Sends large data in pieces, one piece a call, so that a transfer on a slow link goes on while it makes progress."""

from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import MAX_MESSAGE_BYTES, BadReport

SMALLEST_PIECE = 2**14
LARGEST_PIECE = 2**22
_FIRST_PIECE = 2**17
_QUICK_SECONDS = 1.0
_SLOW_SECONDS = 4.0


def next_piece(name: str, data: bytes, received: pb.Received, piece_bytes: int) -> pb.Piece:
    """Returns the piece of `data` that follows what the other end has received of it."""
    offset = received.size if received.name == name else 0
    end = offset + min(max(piece_bytes, SMALLEST_PIECE), LARGEST_PIECE)
    return pb.Piece(name=name, size=len(data), offset=offset, data=data[offset:end])


class Assembler:
    """Joins the pieces of one transfer at a time. A piece that comes again, or out of turn, is ignored."""

    def __init__(self) -> None:
        self._name = ""
        self._data = bytearray()

    @property
    def received(self) -> pb.Received:
        return pb.Received(name=self._name, size=len(self._data))

    def add(self, piece: pb.Piece) -> bytes | None:
        """Adds a piece. Returns the complete data if that piece was the last, and otherwise None."""
        if not piece.offset + len(piece.data) <= piece.size <= MAX_MESSAGE_BYTES:
            raise BadReport(f"a piece does not fit its transfer, or that is over {MAX_MESSAGE_BYTES // 2**20:,} MiB")
        if piece.offset == 0:
            self._name = piece.name
            self._data = bytearray()
        if (piece.name, piece.offset) != (self._name, len(self._data)):
            return None
        self._data += piece.data
        if len(self._data) < piece.size:
            return None
        whole = bytes(self._data)
        self._name = ""
        self._data = bytearray()
        return whole


class PieceSize:
    """Adapts the size of a transfer's pieces to the link: as large as possible while a call takes only seconds."""

    def __init__(self) -> None:
        self.bytes = _FIRST_PIECE

    def note_call(self, largest_piece: int, seconds: float) -> None:
        if seconds > _SLOW_SECONDS:
            self.bytes = max(self.bytes // 2, SMALLEST_PIECE)
        elif seconds < _QUICK_SECONDS and largest_piece >= self.bytes:
            self.bytes = min(2 * self.bytes, LARGEST_PIECE)

    def note_failure(self) -> None:
        self.bytes = SMALLEST_PIECE
