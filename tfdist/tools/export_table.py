"""Encodes table columns with TensorFlow ops, so that an exported policy takes raw values and returns action names."""

from __future__ import annotations

import keyword
import math
import re
import unicodedata
from collections.abc import Mapping

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Space

from tfdist.core.cells import DAY_SECONDS, GAP_WORDS
from tfdist.core.encoding import OTHER, Feature, NamedChoices, NumberFeature, TableRow, TextFeature, TimeFeature

_TAKEN_NAMES = re.compile(r"(action|probabilities)(_.*)?|noise|state|self|observation_(numbers|categories)|[\d_].*")
_EARLIEST_SECONDS = -(2**40)
"""A time before this, in seconds since 1970, counts as missing. That includes NumPy's NaT, the lowest int64."""


class TableInputs:
    """Defines an exported policy's input tensors, one for each table column, and encodes them for the network."""

    def __init__(self, space: TableRow, has_strings: bool) -> None:
        """Names an input for each column. Without `has_strings`, a text column is given as integer codes."""
        self._has_strings = has_strings
        names = [re.sub(r"[^a-z0-9_]", "_", feature.name).strip("_") or "_" for feature in space.features]
        names = [
            f"column_{name}" if _TAKEN_NAMES.fullmatch(name) or keyword.iskeyword(name) else name for name in names
        ]
        names = [name if names.count(name) == 1 else f"{name}_{i}" for i, name in enumerate(names)]
        self._features = dict(zip(names, space.features, strict=True))
        self.specs = [self._spec(name, feature) for name, feature in self._features.items()]
        self.category_codes = {
            name: _spellings(feature) for name, feature in self._features.items() if isinstance(feature, TextFeature)
        }

    def _spec(self, name: str, feature: Feature) -> tf.TensorSpec:
        if isinstance(feature, NumberFeature):
            return tf.TensorSpec([None, feature.width] if feature.width > 1 else [None], tf.float32, name)
        return tf.TensorSpec(
            [None], tf.string if isinstance(feature, TextFeature) and self._has_strings else tf.int64, name
        )

    def encode(self, given: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Encodes a tensor of raw values for each column as the network's inputs, `numbers` and `categories`."""
        numbers, categories = [], []
        for name, feature in self._features.items():
            if isinstance(feature, TextFeature):
                categories.append(
                    _look_up(self.category_codes[name], given[name]) if self._has_strings else given[name]
                )
                continue
            if isinstance(feature, NumberFeature):
                own_numbers, own_categories = _encode_numbers(feature, given[name])
            else:
                own_numbers, own_categories = _encode_times(feature, given[name])
            numbers.append(own_numbers)
            categories += own_categories
        batch = {}
        if categories:
            batch["categories"] = tf.stack([tf.cast(codes, tf.int32) for codes in categories], 1)
        if numbers:
            batch["numbers"] = tf.concat(numbers, 1)
        return batch

    def example(self, rows: int, generator: np.random.Generator) -> list[np.ndarray]:
        """Returns a random batch for each input column, to test an export with. Categories are integer codes."""
        arrays = []
        values: np.ndarray
        for spec, feature in zip(self.specs, self._features.values(), strict=True):
            if isinstance(feature, NumberFeature):
                values = feature.means * generator.normal(1, 0.1, (rows, feature.width))
                values[generator.random(rows) < 0.3] = np.nan
            elif isinstance(feature, TimeFeature):
                values = generator.integers(feature.first, feature.last + 1, rows)
            else:
                values = generator.integers(feature.choices[0], size=rows)
            arrays.append(values.reshape(rows, *spec.shape[1:]).astype(spec.dtype.as_numpy_dtype))
        return arrays


def _spellings(feature: TextFeature) -> dict[str, int]:
    """Maps each spelling of a category to its integer code: those in the training data, and variants such as case."""
    texts = [*sorted(GAP_WORDS), *feature.other_spellings]
    for text in feature.categories:
        texts += [text, text.lower(), text.upper(), text.title(), unicodedata.normalize("NFD", text), f"{text}.0"]
    return {text: code for text, code in zip(texts, feature.read(texts).tolist(), strict=True) if code != OTHER}


def _look_up(codes: Mapping[str, int], texts: tf.Tensor) -> tf.Tensor:
    """Returns the integer code of each string in a tensor. A string that is not in `codes` gets 0, for "other"."""
    matches = tf.equal(tf.expand_dims(texts, 1), tf.constant([list(codes)]))
    return tf.reduce_max(tf.cast(matches, tf.int32) * tf.constant(list(codes.values())), 1)


def _encode_numbers(feature: NumberFeature, numbers: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
    numbers = tf.reshape(numbers, [-1, feature.width])
    is_gap = tf.not_equal(numbers, numbers)  # LiteRT has no is_nan, and after any other test tf2onnx keeps the NaN
    gaps = tf.reduce_max(tf.cast(is_gap, tf.int32), 1)
    return tf.where(is_gap, np.array([feature.means], np.float32), numbers), [gaps] * feature.has_gaps


def _encode_times(feature: TimeFeature, seconds: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
    gaps = seconds < _EARLIEST_SECONDS
    seconds = tf.where(gaps, np.int64(feature.middle), seconds)
    lateness = tf.cast(seconds - feature.first, tf.float32) / max(feature.last - feature.first, 1)
    numbers = [tf.minimum(tf.maximum(lateness, 0.0), 1.0)]
    for period in feature.periods:
        angles = tf.cast(_remainder(seconds, period), tf.float32) * (2 * math.pi / period)
        numbers += [tf.sin(angles), tf.cos(angles)]
    weekdays = tf.cast(_remainder(seconds, 7 * DAY_SECONDS), tf.int32) // DAY_SECONDS
    return tf.stack(numbers, 1), [weekdays] * feature.has_weekdays + [gaps] * feature.has_gaps


def _remainder(seconds: tf.Tensor, period: int) -> tf.Tensor:
    """Returns `seconds % period`. With only one `%`, ONNX would give a negative number for a time before 1970."""
    return (seconds % period + period) % period


def has_text_names(space: Space) -> bool:
    """Checks whether an export returns a space's actions as text, as it does for names and for ids past int64."""
    return isinstance(space, NamedChoices) and space.array.dtype == object


def named_action(space: NamedChoices, positions: tf.Tensor, has_strings: bool) -> tf.Tensor:
    """Maps action indices to the actions' names or ids. Without `has_strings`, text names are left as indices."""
    if not has_text_names(space):
        return tf.gather(space.array, tf.cast(positions, tf.int32))
    if not has_strings:
        return tf.cast(positions, tf.int64)
    return tf.gather(tf.constant(list(map(str, space.names))), tf.cast(positions, tf.int32))
