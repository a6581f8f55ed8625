"""Makes a `Config` from a file or a mapping, `key=value` words, and Python keywords."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfdist.config.merging import Layer, merge_layers
from tfdist.config.reading import read_file, read_override
from tfdist.config.references import given_settings
from tfdist.config.schema import Config
from tfdist.config.validation import validate
from tfdist.core.errors import ConfigError

Source = str | os.PathLike[str] | Mapping[str, Any] | Config | None


def load_config(
    source: Source = None,
    overrides: Sequence[str] = (),
    keywords: Mapping[str, Any] | None = None,
    env_is_optional: bool = False,
) -> Config:
    """Returns the `Config` that a file, mapping or `Config` gives, with `key=value` overrides and keywords applied.

    With `env_is_optional`, the `env` setting may be missing, as for a worker that gets its env from the chief.
    """
    layers = read_layers(source, overrides, keywords)
    return validate(Config, merge_layers(layers), layers, env_is_optional)


def read_layers(source: Source, overrides: Sequence[str], keywords: Mapping[str, Any] | None) -> list[Layer]:
    """Returns the settings of the config, of each `key=value` override and of the keywords. Later ones win."""
    if isinstance(source, str | os.PathLike):
        first = read_file(Path(source))
    elif isinstance(source, Config):
        first = Layer(given_settings(source), "config")
    elif isinstance(source, Mapping | None):
        first = Layer(dict(source or {}), "config")
    else:
        raise ConfigError(f"a config is a path, a mapping or a tfdist.Config; pass {source!r} as env=...")
    return [first, *map(read_override, overrides), Layer(dict(keywords or {}), "keyword")]
