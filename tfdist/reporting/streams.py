"""Makes a closed standard input, output or error harmless."""

from __future__ import annotations

import os
import sys


def fill_closed_descriptors() -> None:
    """Otherwise the next file or socket would take the number, and get whatever is printed."""
    for number in (0, 1, 2):
        try:
            os.fstat(number)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # which takes the lowest free number


def fill_closed_streams() -> None:
    """For the command line. Python leaves a stream as None if its descriptor was closed at the start."""
    fill_closed_descriptors()
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        stream = getattr(sys, name)
        if stream is None or getattr(stream, "closed", False):
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
