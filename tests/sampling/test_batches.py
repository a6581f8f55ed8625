"""Chunks are split and packed into batches without a step moving. The oracle lists each column one step at a time."""

from dataclasses import replace

import numpy as np
from chunks import made_up_unrolls, mapping_of
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import given
from hypothesis import strategies as st

from tfdist.core.chunk import PER_STEP, Chunk, Sums, unpack
from tfdist.core.events import Episode
from tfdist.core.spaces import Spaces
from tfdist.sampling.batches import BatchBuilder

SPACES = Spaces(Dict(a=Box(-1, 1, (2,)), b=Discrete(9)), Discrete(1000))
widths = st.lists(st.integers(1, 4), min_size=1, max_size=4)
lengths = st.integers(1, 5)
seeds = st.integers(0, 10**6)


def block(steps, envs, seed, state_size=0, **fields):
    actions = np.random.default_rng(seed).integers(1000, size=(steps, len(envs)), dtype=np.int32)
    return replace(made_up_unrolls(SPACES, steps, envs, seed, state_size), actions=[actions], **fields)


def blocks_of(widths, steps, seed, state_size=0):
    return [block(steps, range(10 * i, 10 * i + width), seed + i, state_size) for i, width in enumerate(widths)]


def plain_columns(unrolls):
    """Returns each column of `Unrolls` as its env, its first state, and a list of its steps."""
    finals = zip(*(leaf.tolist() for leaf in unrolls.finals), strict=True)
    columns = [[] for _ in unrolls.env_indices]
    for t, column in np.ndindex(unrolls.rewards.shape):
        frame, following = ([leaf[row, column].tolist() for leaf in unrolls.frames] for row in (t, t + 1))
        if unrolls.terminated[t, column] or unrolls.truncated[t, column]:
            following = list(next(finals))
        numbers = [getattr(unrolls, name)[t, column] for name in PER_STEP]
        columns[column].append((frame, following, unrolls.actions[0][t, column], numbers))
    assert next(finals, None) is None
    return with_envs_and_states(unrolls, columns)


def columns_of(batch):
    """Returns each column of an `Experience` in the form of `plain_columns`."""
    columns = [[] for _ in batch.env_indices]
    for t, column in np.ndindex(batch.rewards.shape):
        frame, following = (
            [seen[key][t, column].tolist() for key in "ab"] for seen in (batch.observations, batch.next_observations)
        )
        numbers = [getattr(batch, name)[t, column] for name in PER_STEP]
        columns[column].append((frame, following, batch.actions[t, column], numbers))
    return with_envs_and_states(batch, columns)


def with_envs_and_states(holder, columns):
    states = [None] * len(columns) if holder.initial_state is None else holder.initial_state.tolist()
    return list(zip(holder.env_indices.tolist(), states, columns, strict=True))


def placed(columns, places):
    return [columns[places.index(place)] for place in range(len(places))] if places else columns


def some_places(count, seed, shuffles):
    return np.random.default_rng(seed).permutation(count).tolist() if shuffles else []


@given(widths, lengths, seeds, st.integers(0, 2), st.booleans())
def test_unpacking_puts_each_column_in_its_place(widths, steps, seed, state_size, shuffles):
    parts = blocks_of(widths, steps, seed, state_size)
    places = some_places(sum(widths), seed, shuffles)
    expected = [column for part in parts for column in plain_columns(part)]
    assert columns_of(unpack(parts, SPACES, places)) == placed(expected, places)


@given(lengths, seeds)
def test_changing_a_batch_leaves_its_chunk_as_it_was(steps, seed):
    part = block(steps, range(2), seed, state_size=1)
    before = plain_columns(part)
    batch = unpack([part], SPACES)
    for array in (batch.observations["a"], batch.next_observations["a"], batch.rewards, batch.initial_state):
        array[...] = 7
    assert plain_columns(part) == before


def chunk_with_copies(steps, envs, seed, state_size=0):
    """Returns a chunk in which about half of the columns also have relabelled copies."""
    has_copies = np.random.default_rng(seed).random(len(envs)) < 0.5
    copies = [
        block(steps + column, [envs[column]], seed + column, kind="relabelled", first_column=column)
        for column in np.flatnonzero(has_copies).tolist()
    ]
    unrolls = [block(steps, envs, seed, state_size), *copies]
    return Chunk(version=4, steps=steps * len(envs), columns=len(envs), unrolls=unrolls)


def columns_by_place(chunks):
    """Returns each column of the chunks by its kind and its place, as if the chunks were side by side."""
    found = {}
    start = 0
    for chunk in chunks:
        for unrolls in chunk.unrolls:
            for place, column in enumerate(plain_columns(unrolls), start + unrolls.first_column):
                assert place < start + chunk.columns
                assert found.setdefault((unrolls.kind, place), column) is column
        start += chunk.columns
    return found


@given(widths, lengths, seeds, st.integers(0, 2))
def test_the_parts_of_a_split_chunk_hold_each_column_once(widths, steps, seed, state_size):
    whole = chunk_with_copies(steps, range(sum(widths)), seed, state_size)
    parts = [whole]
    for width in widths[:-1]:
        parts[-1:] = parts[-1].split(width)
    assert [(part.version, part.columns, part.steps) for part in parts] == [(4, n, n * steps) for n in widths]
    assert columns_by_place(parts) == columns_by_place([whole])


def test_a_split_chunk_is_counted_once():
    counted = {"episodes": [Episode(1.0, 2, 0)], "sums": Sums(x=(3.0, 1)), "env_restarts": ["it broke"]}
    first, rest = replace(chunk_with_copies(2, range(3), 0), **counted).split(1)
    assert {name: getattr(first, name) for name in counted} == counted
    assert not any(getattr(rest, name) for name in counted)


@given(widths, lengths, seeds, st.booleans())
def test_a_batch_holds_the_unrolls_with_their_copies_in_the_order_of_their_places(widths, steps, seed, shuffles):
    chunks = [chunk_with_copies(steps, range(10 * i, 10 * i + width), seed + i) for i, width in enumerate(widths)]
    places = some_places(sum(widths), seed, shuffles)
    batch = BatchBuilder(mapping_of(SPACES)).build(chunks, steps, places)
    columns = columns_by_place(chunks)
    order = placed(list(range(sum(widths))), places)
    assert columns_of(batch.experience["policy"]) == [columns["unrolls", i] for i in order]
    copies = [column for one in batch.relabelled for column in columns_of(one)]
    assert copies == [columns["relabelled", i] for i in order if ("relabelled", i) in columns]
    assert batch.steps == steps * sum(widths)


@given(widths, seeds)
def test_whole_episodes_come_in_the_order_of_their_places(widths, seed):
    chunks = [
        Chunk(
            columns=width,
            unrolls=[block(1 + j, [j], seed + 10 * i + j, kind="episode", first_column=j) for j in range(width)],
        )
        for i, width in enumerate(widths)
    ]
    places = some_places(sum(widths), seed, True)
    batch = BatchBuilder(mapping_of(SPACES)).build(chunks, None, places)
    expected = [unrolls.rewards[:, 0].tolist() for chunk in chunks for unrolls in chunk.unrolls]
    assert [episode.rewards.tolist() for episode in batch.whole_episodes] == placed(expected, places)


@given(widths, seeds)
def test_the_outputs_of_a_batch_are_the_mean_over_its_columns(widths, seed):
    outputs = np.random.default_rng(seed).normal(size=(len(widths), 3)).astype(np.float32)
    chunks = [Chunk(columns=width, outputs=[row]) for width, row in zip(widths, outputs, strict=True)]
    (mean,) = BatchBuilder(mapping_of(SPACES)).build(chunks, 1).outputs
    np.testing.assert_allclose(mean, np.repeat(outputs, widths, axis=0).mean(0), atol=1e-6)
