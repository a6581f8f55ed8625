"""Names the inputs and outputs of exported and loaded models."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tfdist.core.spaces import Leaf


def tensor_names(stem: str, leaves: Sequence[Leaf]) -> list[str]:
    """Returns a distinct name in lower case for each leaf of a space, such as `observation_price` or `action_0`."""
    names = [re.sub(r"[^a-z0-9_]", "_", "_".join(map(str, (stem, *leaf.path))).lower()) for leaf in leaves]
    return [name if names.count(name) == 1 else f"{name}_{i}" for i, name in enumerate(names)]
