"""Reads `${env:NAME}` in a setting from the environment, and writes the setting as that reference again.

A reference among the arguments of an env or a wrapper stays in the `Config`, and the process that makes the env
reads it. Any other reference is read when the config is validated, and the `Config` remembers how it was written.
"""

import contextlib
import json
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from tfdist.config import secrets
from tfdist.config.reading import read_word
from tfdist.config.secrets import REFERENCE
from tfdist.config.values import Section
from tfdist.config.walking import Location, dotted, given_in, leaves, map_leaves, value_at
from tfdist.config.writing import plain
from tfdist.core.ambiguity import WORDS_WITH_TWO_READINGS
from tfdist.core.errors import ConfigError

T = TypeVar("T")

_SHORTEST_MASKED = 8  # a shorter value, such as "human" or "10", is an ordinary word in messages
_NUMBER_OR_BOOLEAN = re.compile(r"true|false|-?(0|[1-9]\d{0,17})(\.\d+)?([eE]-\d+)?", re.ASCII)


class Reference(NamedTuple):
    """A setting that was written with `${env:NAME}`, and so was read from an environment variable."""

    path: Location
    written: str
    value: Any
    """The setting's validated value, as plain data."""


def variables_in(settings: Any) -> list[str]:
    """Returns the names of the environment variables that the settings refer to."""
    texts = [value for _, value in leaves(settings) if isinstance(value, str)]
    return sorted({name for text in texts for name in REFERENCE.findall(text)})


def resolve_text(text: str, path: Location) -> str:
    """Returns the text of the setting at `path`, with each `${env:NAME}` replaced by that environment variable."""

    def read(match: re.Match[str]) -> str:
        if not os.environ.get(match[1]):
            raise ConfigError(
                f"{dotted(path)}: the environment variable {match[1]} is not set, or is empty; set it wherever this "
                "setting is used"
            )
        return os.environ[match[1]]

    _refuse_malformed(text, path)
    return REFERENCE.sub(read, text)


def _refuse_malformed(text: str, path: Location) -> None:
    if re.search(r"\$\{ *env *:", REFERENCE.sub("", text), re.IGNORECASE):
        raise ConfigError(
            f"{dotted(path)}: write a reference as ${{env:NAME}}, where NAME has only letters, digits and underscores"
        )


def resolve_arguments(arguments: T, path: Location) -> T:
    """Returns the arguments of an env or a wrapper, with each `${env:NAME}` replaced by that environment variable.

    A reference that is a whole value gives a number, or true or false, if its variable holds exactly that. A secret
    is always text.
    """

    def resolved(value: Any, where: Location) -> Any:
        if not isinstance(value, str) or (text := resolve_text(value, where)) == value:
            return value
        own_name = next((key for key in reversed(where) if isinstance(key, str)), "")
        variables = REFERENCE.findall(value)
        is_secret = any(secrets.is_secret(name, text) for name in (own_name, *variables))
        if REFERENCE.fullmatch(value) and not is_secret:
            if _NUMBER_OR_BOOLEAN.fullmatch(text):
                return json.loads(text)
            _refuse_possible_boolean(text, variables[0], where)
        for name in variables:
            if is_secret or len(os.environ[name]) >= _SHORTEST_MASKED:
                secrets.remember(os.environ[name], f"${{env:{name}}}")
        return text

    return map_leaves(arguments, resolved, path)


def _refuse_possible_boolean(text: str, variable: str, path: Location) -> None:
    if (meant := WORDS_WITH_TWO_READINGS.get(text.lower())) in ("true", "false"):
        raise ConfigError(
            f"{dotted(path)}: {variable}={text} can be read in two ways; set it to {meant} for that value, or write "
            f'"{text}" in the config itself for the text'
        )


def resolve_settings(data: dict[str, Any]) -> tuple[dict[str, Any], dict[Location, str]]:
    """Replaces each `${env:NAME}` with that environment variable, except in env and wrapper arguments.

    Returns the new settings, and the original text of each replaced setting by its location.
    """
    written = {}

    def resolved(value: Any, path: Location) -> Any:
        if not isinstance(value, str):
            return value
        _refuse_malformed(value, path)
        if _is_read_later(path) or (text := resolve_text(value, path)) == value:
            return value
        written[path] = value
        if not REFERENCE.fullmatch(value) or secrets.is_secret(str(path[-1]), text):
            return text
        return read_word(text, tuple(map(str, path)), f"{dotted(path)}: {value}")

    return map_leaves(data, resolved), written


def _is_read_later(path: Location) -> bool:
    if path[:2] == ("sweep", "space"):  # a value in a list is validated again with each trial's config
        return any(isinstance(key, int) for key in path)
    path = path[1:] if path[0] == "evaluation" else path
    return len(path) > 1 and (path[0] == "env_kwargs" or (path[0] == "env_wrappers" and "kwargs" in path[:-1]))


def note_references(config: Section, written: Mapping[Location, str]) -> list[Reference]:
    """Returns a `Reference` for each setting that came from `${env:NAME}`, with its text and its validated value."""
    references = []
    for path, text in written.items():
        with contextlib.suppress(AttributeError, LookupError, TypeError):  # a short form has no such place
            references.append(Reference(path, text, plain(value_at(config, path))))
    return references


def as_written(config: Section, given_only: bool = False) -> dict[str, Any]:
    """Returns a `Config` as plain data, with `${env:NAME}` wherever the user wrote it. Literal secrets are kept."""
    return _with_references(plain(config, given_only), config)


def given_settings(config: Section) -> dict[str, Any]:
    """Returns only the settings that the user gave to a `Config`, with each `${env:NAME}` as it was written."""
    return _with_references(given_in(config), config)


def _with_references(settings: dict[str, Any], config: Section) -> dict[str, Any]:
    for path, written, value in getattr(config, "_references", ()):
        with contextlib.suppress(AttributeError, LookupError, TypeError):
            # A run's algorithm cannot change, and readers of its settings go by that name.
            if path != ("algorithm", "name") and plain(value_at(config, path)) == value:
                settings = _replaced(settings, path, written)
    return settings


def _replaced(settings: Any, path: Location, value: Any) -> Any:
    if not path:
        return value
    copy: Any = list(settings) if isinstance(settings, list | tuple) else dict(given_in(settings))
    copy[path[0]] = _replaced(copy[path[0]], path[1:], value)
    return copy
