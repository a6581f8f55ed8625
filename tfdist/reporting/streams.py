"""Replaces a closed standard input, output or error with the null device."""

from __future__ import annotations

import os
import sys


def fill_closed_descriptors() -> None:
    """Opens the null device on any of descriptors 0 to 2 that is closed, so that no file takes its number."""
    for number in (0, 1, 2):
        try:
            os.fstat(number)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # which takes the lowest free number


def fill_closed_streams() -> None:
    """Replaces any of `sys.stdin`, `sys.stdout` and `sys.stderr` that is closed or None with the null device."""
    fill_closed_descriptors()
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        stream = getattr(sys, name)
        if stream is None or getattr(stream, "closed", False):
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
