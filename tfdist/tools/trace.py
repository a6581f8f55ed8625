"""Writes each step of evaluated episodes as a row of a table, with the columns that the `data` setting reads."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow
import pyarrow.csv
import pyarrow.parquet

from tfdist.core.chunk import Unrolls
from tfdist.core.errors import ConfigError, one_line
from tfdist.core.experience import Nest, take_columns
from tfdist.core.spaces import Layout, Spaces, tensor_names
from tfdist.offline.seal import ACTION_PART_NAMED_MASK
from tfdist.store.files import explaining, replacing

_MOST_COLUMNS_OF_AN_ARRAY = 512

Column = tuple[str, pyarrow.Array]


def refuse_unknown_format(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS or path.is_dir():
        raise ConfigError(f"--trace: name a .csv, .jsonl or .parquet file, not {one_line(path.name)}")


def keep_episode(folder: Path, number: int, episode: Unrolls, spaces: Spaces, is_sampled: bool) -> None:
    """Stores one whole episode in `folder`, for `write_trace`. An episode with the same `number` is replaced."""
    steps = take_columns(episode.experience(spaces), 0)
    count = len(steps.rewards)
    columns = [("episode", np.full(count, number)), ("step", np.arange(count))]
    columns += _observation_columns("observation", spaces.observation, steps.observations)
    if spaces.has_own_masks:
        columns += _columns("action_mask", steps.action_masks)
    _, actions = spaces.both_forms(spaces.action.flatten(steps.actions))
    for name, array in zip(tensor_names("action", spaces.action.leaves), actions, strict=True):
        columns += _columns(ACTION_PART_NAMED_MASK if name == "action_mask" else name, array)
    if is_sampled and not spaces.action.has_box:  # an action that was clipped has no density
        columns.append(("probability", np.exp(steps.log_probs)))
    columns += [("reward", steps.rewards), ("terminated", steps.terminated), ("truncated", steps.truncated)]
    columns += _observation_columns("next_observation", spaces.observation, steps.next_observations)
    if spaces.has_own_masks:
        columns += _columns("next_action_mask", steps.next_action_masks)
    with explaining(folder):
        pyarrow.parquet.write_table(pyarrow.table(dict(columns)), folder / f"{number:09}.parquet")


def _observation_columns(stem: str, layout: Layout, observations: Nest) -> Iterator[Column]:
    """Yields the columns of `[steps, ...]` observations. Each field of a set's items gets a column of lists."""
    for name, leaf in zip(tensor_names(stem, layout.leaves), layout.leaves, strict=True):
        if not layout.set_of(leaf):
            yield from _columns(name, leaf.pick(observations))
    for one in layout.sets:
        present = one.mask.pick(observations)
        offsets = np.cumsum([0, *present.sum(1)])
        names = tensor_names(tensor_names(stem, [one.whole])[0], one.fields)
        for name, leaf in zip(names, one.items, strict=True):
            yield name, pyarrow.ListArray.from_arrays(offsets, _cells(leaf.pick(observations)[present]))


def _columns(name: str, array: np.ndarray) -> Iterator[Column]:
    """Yields a numbered column for each number in the rows of `array`, or one column of lists if they are many."""
    if array.ndim == 1 or array[0].size > _MOST_COLUMNS_OF_AN_ARRAY:
        yield name, _cells(array)
    else:
        yield from ((f"{name}_{i}", pyarrow.array(one)) for i, one in enumerate(array.reshape(len(array), -1).T))


def _cells(array: np.ndarray) -> pyarrow.Array:
    """Returns each row of an array as a cell, which is a number or a nested list."""
    cells = pyarrow.array(array.ravel())
    for size in reversed(array.shape[1:]):
        cells = pyarrow.ListArray.from_arrays(np.arange(0, len(cells) + 1, size), cells)
    return cells


def write_trace(folder: Path, path: Path) -> None:
    """Joins the episodes that `keep_episode` has stored in `folder` into the table `path`, one episode at a time."""
    with explaining(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, private=False) as file:
        _WRITERS[path.suffix.lower()](sorted(folder.iterdir()), file)


def _write_parquet(parts: Sequence[Path], file: IO[bytes]) -> None:
    with pyarrow.parquet.ParquetWriter(file, pyarrow.parquet.read_schema(parts[0])) as writer:
        for part in parts:
            writer.write_table(pyarrow.parquet.read_table(part))


def _write_json_lines(parts: Sequence[Path], file: IO[bytes]) -> None:
    for part in parts:
        file.writelines(f"{json.dumps(row)}\n".encode() for row in pyarrow.parquet.read_table(part).to_pylist())


def _write_csv(parts: Sequence[Path], file: IO[bytes]) -> None:
    for part in parts:
        table = pyarrow.parquet.read_table(part)
        columns = [
            list(map(json.dumps, column.to_pylist())) if pyarrow.types.is_list(column.type) else column
            for column in table.columns
        ]
        options = pyarrow.csv.WriteOptions(include_header=part is parts[0])
        pyarrow.csv.write_csv(pyarrow.table(columns, table.column_names), file, options)


_WRITERS = {".csv": _write_csv, ".jsonl": _write_json_lines, ".parquet": _write_parquet}
