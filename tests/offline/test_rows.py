"""Rows are linked into streams, and read back from the spool."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st

from tfdist.core.spaces import Spaces
from tfdist.offline.rows import Spool, as_experience, row_type
from tfdist.offline.streams import link_streams

SPACES = Spaces(Box(-np.inf, np.inf, (2,)), Discrete(3))


def numbered(count):
    rows = np.zeros(count, row_type(SPACES))
    rows["frame0"] = rows["next0"] = np.arange(count)[:, None]
    rows["probability"] = np.nan
    return rows


@given(
    st.lists(st.tuples(st.integers(1, 3), st.booleans()), min_size=1, max_size=30),
    st.integers(1, 8),
    st.sampled_from([1, 100]),
)
def test_each_row_is_followed_by_the_next_of_its_stream_however_the_table_is_cut(table, size, most_waiting):
    rows = numbered(len(table))
    rows["stream"], rows["terminated"] = zip(*table, strict=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tfdist.offline.streams._MOST_WAITING_ROWS", most_waiting)
        linked = np.concatenate(list(link_streams(rows[at : at + size] for at in range(0, len(rows), size))))
    batch = as_experience(linked[:, None], SPACES)
    assert sorted(linked["frame0"][:, 0]) == list(range(len(table)))
    for position, row in enumerate(linked):
        stream, ends = table[number := int(row["frame0"][0])]
        later = [i for i in range(number + 1, len(table)) if table[i][0] == stream]
        assert (row["terminated"], row["truncated"]) == (ends, not (ends or later))
        if later and not ends:
            assert row["next0"][0] == later[0]
            assert batch.truncated[position, 0] != (later[:1] == linked["frame0"][position + 1 :][:1, 0].tolist())


@given(st.integers(1, 60), st.integers(1, 8), st.integers(0, 100))
def test_a_pass_over_the_spool_reads_every_row(count, length, first):
    spool = Spool(row_type(SPACES))
    spool.add(numbered(count))
    rows = spool.unrolls(range(first, first + -(-count // length)), length)
    spool.close()
    assert set(rows["frame0"][..., 0].ravel()) == set(range(count))
