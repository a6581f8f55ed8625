"""Decisions that a policy has learned from are recognised in any file, and no others are."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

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


def varied_log(seed, observations_seed=None):
    generator = np.random.default_rng(seed)
    rows = np.zeros(20_000, row_type(Spaces(Box(0, 1, (3,)), Discrete(2))))
    rows["frame0"] = np.random.default_rng(observations_seed or 1000 + seed).random((len(rows), 3))
    rows["action0"] = generator.random(len(rows)) < 0.1
    rows["reward"] = generator.random(len(rows)) < 0.1
    return rows


@pytest.mark.parametrize(("learned", "new"), [(1000, 0), (10_000, 0), (4000, 10_000)])
def test_a_shuffled_part_of_a_varied_log_is_recognised(learned, new):
    generator = np.random.default_rng(0)
    rows = generator.permutation(np.concatenate([generator.permutation(varied_log(0))[:learned], varied_log(1)[:new]]))
    assert fingerprint(rows, 3, fingerprint(varied_log(0), 5).hashes).overlaps_known


def test_a_shuffled_part_is_recognised_by_its_rewards_if_its_observations_recur():
    rows = log(0)
    rows["reward"] = np.random.default_rng(0).random(len(rows))
    assert fingerprint(np.random.default_rng(1).permutation(rows)[:500], 1, fingerprint(rows, 2).hashes).overlaps_known


def test_new_decisions_for_the_same_observations_are_not_taken_for_old_ones():
    known = fingerprint(varied_log(0, observations_seed=7), 2).hashes
    assert not fingerprint(varied_log(1, observations_seed=7), 1, known).overlaps_known


@pytest.mark.parametrize("kinds", [100, 5000, 100_000, 1_000_000])
def test_rows_that_recur_by_chance_are_not_taken_for_old_ones(kinds):
    def drawn(seed):
        rows = np.zeros(5000, row_type(Spaces(Discrete(kinds), Discrete(2))))
        rows["frame0"] = np.random.default_rng(seed).integers(kinds, size=len(rows))
        return rows

    known = fingerprint(drawn(0), 1).hashes
    assert not any(fingerprint(drawn(seed), 1, known).overlaps_known for seed in range(1, 20))


def test_a_shuffled_part_of_a_wide_log_of_whole_numbers_is_recognised():
    """The lowest byte of each such float is 0, so other bytes must be hashed too."""
    rows = np.zeros(2000, row_type(Spaces(Box(0, 9, (256,)), Discrete(2))))
    rows["frame0"] = np.random.default_rng(0).integers(10, size=(2000, 256))
    assert fingerprint(np.random.default_rng(1).permutation(rows)[:500], 1, fingerprint(rows, 2).hashes).overlaps_known
