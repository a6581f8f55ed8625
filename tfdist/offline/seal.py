"""Marks a live agent's Parquet log files with two metadata keys and a checksum of the whole file (the seal).

Parquet's own page checksums cover neither the page headers nor the footer. The seal lies just before the footer, where
Parquet readers ignore it. A tool that rewrites the table drops the seal.
"""

from __future__ import annotations

import os
import zlib
from pathlib import Path

SPACES_KEY = b"tfdist.spaces"
FORMAT_KEY = b"tfdist.format"
ACTION_PART_NAMED_MASK = "action_mask_part"
"""The column name for a Dict action's key `mask`. The usual name, `action_mask`, is taken by the legal-action mask."""

_MARK = b"tfdist.crc32"
_SEAL_BYTES = len(_MARK) + 4
_TAIL_BYTES = 8  # the footer's length, and "PAR1"


def _footer_bytes(tail: bytes) -> int:
    return int.from_bytes(tail[-_TAIL_BYTES:-4], "little") + _TAIL_BYTES


def _seal(pages: bytes, footer: bytes) -> bytes:
    return _MARK + zlib.crc32(footer, zlib.crc32(pages)).to_bytes(4, "little")


def sealed(parquet: bytes) -> bytes:
    """Returns the bytes of a Parquet file, with a checksum of the whole file inserted just before its footer."""
    start = len(parquet) - _footer_bytes(parquet)
    pages, footer = parquet[:start], parquet[start:]
    return pages + _seal(pages, footer) + footer


def has_broken_seal(path: Path) -> bool:
    """Checks whether a Parquet file holds tfdist's whole-file checksum, and no longer matches it."""
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _TAIL_BYTES, 0))
        start = file.seek(max(size - _footer_bytes(file.read()) - _SEAL_BYTES, 0))
        seal = file.read(_SEAL_BYTES)
        if not seal.startswith(_MARK):
            return False
        footer = file.read()
        file.seek(0)
        return seal != _seal(file.read(start), footer)
