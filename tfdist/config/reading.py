"""Reads a YAML or JSON file, or a `key=value` argument, as plain data, and remembers the line of each key."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from tfdist.config.merging import SPACE_KEYS, Layer, key_path, layer_at
from tfdist.config.secrets import is_secret, withhold_in_text
from tfdist.config.values import normal_key
from tfdist.config.walking import KeyPath, dotted, keys_are_ours
from tfdist.core import ambiguity
from tfdist.core.errors import ConfigError, one_line

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 50_000  # after aliases are expanded
_ROOM_OF_A_RUN = 256
"""The factor by which size limits are raised for a stored run's config.yaml, which may list many categories."""

# `directory: 007` is a name, not 7.
_TEXT_KEYS = {"directory", "env", "warm_start", "frozen", "agents", "opponents", "data", "path"}
_TYPED_SCALARS = {f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "null")}
_JSON_CONSTANTS = ("Infinity", "-Infinity", "NaN")
_TOO_DEEP = f"settings nest over {MAX_DEPTH} levels deep; flatten them"
_NO_BREAK_SPACE = "this has a no-break space; type a plain one instead"
_NEEDS_QUOTES = "put quotes round text that starts with !, * or &"

_SYNTAX_HINTS = {
    r"^[ -]*(\w+:)?\xa0": _NO_BREAK_SPACE,
    r"^```": "delete the lines of backticks, which belong to Markdown",
    r"^ *//": "start a comment with #, not //",
    r"[\[{][^\n\"']*\$\{env:": 'inside brackets or braces, put quotes round a reference: "${env:NAME}"',
}
"""Maps the pattern of each common mistake that makes a config invalid to the advice for mending it."""


def read_file(path: Path) -> Layer:
    """Reads a config file. JSON needs no reader of its own, since it is a form of YAML 1.2."""
    origin = one_line(path)
    room = _ROOM_OF_A_RUN if path.name == "config.yaml" and os.path.exists(path.with_name("run.json")) else 1
    try:
        with path.open("rb") as file:
            content = file.read(room * MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(
            f"cannot read the config {origin}: {error.strerror}. Give a YAML or JSON file, or key=value settings."
        ) from None
    if len(content) > room * MAX_BYTES:
        raise ConfigError(f"{origin} is over {room * MAX_BYTES // 1024} kB; keep data in files that the env opens")
    reader = _Reader(origin, is_json=path.suffix.lower() == ".json", room=room)
    data = reader.read(content, ())
    if not isinstance(data, dict | None):
        raise ConfigError(f"{origin} must hold `key: value` lines, such as `env: CartPole-v1`")
    return Layer(data or {}, origin, reader.lines, is_file=True)


def read_override(text: str) -> Layer:
    """Reads `key.subkey=value`, where the value is YAML."""
    key, equals, written = text.partition("=")
    if not equals or not all(part.strip() for part in key.split(".")):
        raise ConfigError(f"expected key=value, such as workers=4, but got {text!r}")
    path = key_path(key)
    origin = f"argument {f'{key}=...' if _may_hold_secret(written, path) else text!r}"
    return layer_at(key, read_word(written, path, origin), origin)


def _may_hold_secret(written: str, path: KeyPath) -> bool:
    """Checks whether a value that is not yet parsed must be left out of messages. A list or a mapping always must."""
    is_nested = written.lstrip().startswith(("[", "{"))
    return is_nested or any(is_secret(key, written) for key in path) or withhold_in_text(written) != written


def read_word(written: str, path: KeyPath, origin: str) -> Any:
    """Reads the value of the setting at `path` from one word of a command line, or from an environment variable."""
    if path[-1] == "directory" and written != "null" and keys_are_ours(path):
        return written
    # A shell word has no comments, and only brackets or quotes make it more than one scalar.
    is_bare = written != "-" and all(character.isalnum() or character in "+-._~" for character in written)
    if is_bare or written.lstrip().startswith(tuple("[{\"'")):
        return _Reader(origin, is_word=True).read(written, path)
    if _is_argument(path) and (advice := ambiguity.argument_advice(written)):
        raise _Reader(origin, is_word=True).ambiguous(None, path, advice)
    return written


def _is_argument(path: KeyPath) -> bool:
    """Returns whether the setting with the keys `path` is a keyword argument for user code, as in `env_kwargs`."""
    return not {"env_kwargs", "kwargs"}.isdisjoint(dotted(path).split(".")[:-1])


def _is_merge(key: Node) -> bool:
    return str(key.tag).endswith(":merge")


def _touch(left: Node, right: Node) -> bool:
    """Returns whether two unquoted scalars have nothing but a comma between them."""
    are_plain = all(isinstance(node, ScalarNode) and not node.style for node in (left, right))
    return are_plain and right.start_mark.index == left.end_mark.index + 1


def _is_left_as_text(text: str, path: KeyPath) -> bool:
    """Returns whether a YAML number must stay text: a password such as 0042, or an ambiguous 1.000, checked later."""
    if _is_argument(path):
        return text.isdigit() and text.startswith("0") and len(text) > 1 and is_secret(path[-1], text)
    has_type = keys_are_ours(path) and path[0] not in SPACE_KEYS
    return has_type and ambiguity.point_advice(text) is not None


def _advice(text: str, tag: str, path: KeyPath) -> str | None:
    is_letter_in_list = len(text) == 1 and path[-1].isdigit() and path[0] != "sweep"  # as in [x, y]
    if _is_argument(path) and not tag.endswith("bool") and not is_letter_in_list:
        return ambiguity.point_advice(text) or ambiguity.argument_advice(text)
    return ambiguity.point_advice(text)


class _Reader:
    """Turns the nodes that ruamel.yaml parses into plain data, and refuses what is too large, repeated or ambiguous."""

    def __init__(self, origin: str, *, is_json: bool = False, is_word: bool = False, room: int = 1) -> None:
        self.lines: dict[KeyPath, int] = {}
        self._origin = origin
        self._is_json = is_json
        self._is_word = is_word
        self._yaml = YAML(typ="safe", pure=True)
        self._values_left = room * MAX_VALUES

    def read(self, content: bytes | str, path: KeyPath) -> Any:
        try:
            root = self._yaml.compose(content)
        except RecursionError:
            raise self._error(None, _TOO_DEEP) from None
        except ReaderError as error:
            problem = f"character {error.position + 1} is not UTF-8 text, or is a control character; save it as UTF-8"
            raise self._error(None, problem) from None
        except MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        return None if root is None else self._value(root, path, 0)

    def _syntax_error(self, error: MarkedYAMLError) -> ConfigError:
        line = error.problem_mark.line
        text = error.problem_mark.buffer
        problem = error.problem
        hint = "check the indentation, the quotes, and the space after each colon"
        if "\\t" in problem:
            hint = "indent with spaces, not tabs"
        elif problem.startswith("found undefined"):
            problem = "found an undefined alias or tag"  # its name may be a password
            hint = _NEEDS_QUOTES
        for pattern, advice in _SYNTAX_HINTS.items():
            if match := re.search(pattern, text, re.MULTILINE):
                line = text.count("\n", 0, match.end())
                hint = advice
        return self._error(line, f"not valid YAML or JSON: {problem}; {hint}")

    def _error(self, line: int | None, problem: str) -> ConfigError:
        """Returns the error for a problem on a line, where lines count from 0."""
        where = self._origin if line is None or self._is_word else f"{self._origin}, line {line + 1}"
        return ConfigError(f"{where}: {one_line(problem)}")

    def ambiguous(self, line: int | None, path: KeyPath, advice: str) -> ConfigError:
        if self._is_word and "in quotes" in advice:
            advice += " (and single quotes round the whole argument, for the shell)"
        return self._error(line, f"{dotted(path)}: {advice}")

    def _value(self, node: Node, path: KeyPath, depth: int) -> Any:
        line = node.start_mark.line
        self._values_left -= 1
        if self._values_left < 0:
            raise self._error(line, "the config holds too many values once aliases are expanded; cut it down")
        if depth + (not isinstance(node, ScalarNode)) > MAX_DEPTH:
            raise self._error(line, _TOO_DEEP)
        tag = str(node.tag)
        if not tag.startswith("tag:yaml.org,2002:") or "python/" in tag:
            raise self._error(
                line, f"this tag is not supported; name Python objects as module:name, and {_NEEDS_QUOTES}"
            )
        if isinstance(node, SequenceNode):
            self._check_commas_in_list(node, path)
            return [self._value(item, (*path, str(i)), depth + 1) for i, item in enumerate(node.value)]
        if isinstance(node, MappingNode):
            self._check_commas_in_mapping(node, path)
            return dict(self._items(node, path, depth))
        assert isinstance(node, ScalarNode)
        return self._scalar(node, path)

    def _items(self, node: MappingNode, path: KeyPath, depth: int) -> Iterator[tuple[Any, Any]]:
        seen: dict[Any, int] = {}
        # Merges come first, so that the mapping's own keys win.
        for key_node, value_node in sorted(node.value, key=lambda pair: not _is_merge(pair[0])):
            line = key_node.start_mark.line
            if not isinstance(key_node, ScalarNode):
                raise self._error(line, "a key must be a plain word")
            if _is_merge(key_node):
                merged = self._value(value_node, path, depth + 1)
                for mapping in reversed(merged if isinstance(merged, list) else [merged]):
                    if not isinstance(mapping, dict):
                        raise self._error(line, "<< takes a mapping")
                    yield from mapping.items()
                continue
            key = normal_key(self._text(key_node)) if keys_are_ours(path) else self._value(key_node, (), depth)
            here = (*path, str(key))
            if key in seen:
                raise self._error(line, f"{dotted(here)} is already set on line {seen[key]}; keep one")
            seen[key] = self.lines[here] = line + 1
            yield key, self._value(value_node, here, depth + 1)

    def _text(self, node: ScalarNode) -> str:
        line = node.start_mark.line
        # YAML takes a no-break space for a letter, so a line that is indented with it would move to the top level.
        if not node.style and re.match(r"(-|\w+:)?\xa0", node.value):
            raise self._error(line, _NO_BREAK_SPACE)
        # JSON writes an emoji as two escapes, which YAML leaves apart.
        text: str = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        try:
            text.encode(errors="surrogateescape")
        except UnicodeEncodeError:
            raise self._error(line, "a \\u escape is only half of a character; type the character itself") from None
        return text

    def _scalar(self, node: ScalarNode, path: KeyPath) -> Any:
        text = self._text(node)
        tag = str(node.tag)
        if node.anchor and not (text or node.style):
            raise self._error(node.start_mark.line, f"this anchor has no value; {_NEEDS_QUOTES}")
        if path and not node.style:
            if path[-1] in _TEXT_KEYS and keys_are_ours(path) and not tag.endswith("null"):
                return text
            if self._is_json and text in _JSON_CONSTANTS:
                return float(text)
            if _is_left_as_text(text, path):
                return text
            if advice := _advice(text, tag, path):
                raise self.ambiguous(node.start_mark.line, path, advice)
        if tag not in _TYPED_SCALARS:
            return text
        try:
            return self._yaml.constructor.construct_object(node)
        except (ValueError, KeyError):
            return text

    def _check_commas_in_list(self, node: SequenceNode, path: KeyPath) -> None:
        pairs = [(a, b) for a, b in itertools.pairwise(node.value) if a.end_mark.line == b.start_mark.line]
        touching = [pair for pair in pairs if _touch(*pair)]
        has_spaced_commas = any(b.start_mark.index > a.end_mark.index + 1 for a, b in pairs)
        are_layers = "hidden" in dotted(path).split(".")
        for left, right in touching:
            may_be_thousands = has_spaced_commas or (are_layers and len(left.value) == 1)
            if advice := ambiguity.comma_advice(left.value, right.value, may_be_thousands):
                raise self.ambiguous(left.start_mark.line, path, advice)

    def _check_commas_in_mapping(self, node: MappingNode, path: KeyPath) -> None:
        for (key, left), (right, value) in itertools.pairwise(node.value):
            is_split = _touch(left, right) and value.value == "" and not value.style
            if is_split and (advice := ambiguity.split_number_advice(left.value, right.value)):
                raise self.ambiguous(left.start_mark.line, (*path, str(key.value)), advice)
