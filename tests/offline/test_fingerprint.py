"""Decisions that a policy has learned from are recognised in any file, and no others are."""

import numpy as np
import pytest
from gymnasium.spaces import Discrete

from tfdist.core.spaces import Spaces
from tfdist.offline.fingerprint import Fingerprint
from tfdist.offline.rows import row_type


def log(seed, count=5000):
    """A log with so few kinds of row that each is in every other log too."""
    generator = np.random.default_rng(seed)
    rows = np.zeros(count, row_type(Spaces(Discrete(2), Discrete(2))))
    rows["frame0"] = generator.random(count) < 0.1
    rows["action0"] = generator.random(count) < 0.05
    return rows


def fingerprint(rows, chunks, known=()):
    found = Fingerprint(known)
    for chunk in np.array_split(rows, chunks):
        found.add(chunk)
    return found


LEARNED = log(0)


@pytest.mark.parametrize(
    "rows",
    [LEARNED, LEARNED[-1000:], np.concatenate([log(1), LEARNED]), np.random.default_rng(0).permutation(LEARNED)],
    ids=["copy", "last fifth", "appended", "shuffled"],
)
def test_the_same_decisions_are_recognised_in_any_chunks(rows):
    assert fingerprint(rows, 77, fingerprint(LEARNED, 2).hashes).overlaps_known


def test_other_decisions_of_the_same_policy_are_not():
    known = fingerprint(LEARNED, 2).hashes
    assert not any(fingerprint(log(seed), 1, known).overlaps_known for seed in range(1, 50))


def test_a_log_that_is_shorter_than_a_window_is_recognised():
    assert fingerprint(LEARNED[:50], 3, fingerprint(LEARNED[:50], 1).hashes).overlaps_known
