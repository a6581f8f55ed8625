"""Puts a user's text into a message, so that it cannot pass for a line of tfdist's own."""

from __future__ import annotations

import re


def one_line(name: object) -> str:
    r"""Returns a user's name or path for a message, with each line break written as an escape such as \n."""
    return re.sub(r"[\n\r\v\f\x85\u2028\u2029]", lambda match: match[0].encode("unicode_escape").decode(), str(name))
