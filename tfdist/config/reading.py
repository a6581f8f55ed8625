"""Turns YAML or JSON text into plain data, and remembers the line of each key."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.events import CollectionEndEvent, CollectionStartEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from tfdist.config.merging import Layer as Layer  # MOVED
from tfdist.config.merging import key_path, layer_at
from tfdist.config.values import normal_key
from tfdist.config.walking import KeyPath, keys_are_ours
from tfdist.core.errors import ConfigError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 50_000  # after aliases are expanded

# `directory: 007` is a name, not 7.
_TEXT_KEYS = {"directory", "env", "warm_start", "frozen", "agents", "opponents", "data", "path"}
_TYPED_SCALARS = {f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "null")}
# YAML takes it for a letter, so a line that is indented with it would move to the top level.
_NO_BREAK_SPACE = re.compile(r"^[ -]*(?:\w+:)?\xa0", re.MULTILINE)


def read_file(path: Path) -> Layer:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(
            f"cannot read the config {path}: {error.strerror}. Give a YAML or JSON file, or key=value settings."
        ) from None
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"{path} is over {MAX_BYTES // 1024} kB; keep data in files that the env opens")
    reader = _Reader(str(path))
    data = reader.read(_decode(raw, path), ())
    if not isinstance(data, dict | None):
        raise ConfigError(f"{path} must hold `key: value` lines, such as `env: CartPole-v1`")
    return Layer(data or {}, str(path), reader.lines, is_file=True)


def read_override(text: str) -> Layer:
    """Reads `key.subkey=value`, where the value is YAML."""
    key, equals, written = text.partition("=")
    if not equals or not all(part.strip() for part in key.split(".")):
        raise ConfigError(f"expected key=value, such as workers=4, but got {text!r}")
    origin = f"argument {text!r}"
    return layer_at(key, read_word(written, key_path(key), origin), origin)


def read_word(written: str, path: KeyPath, origin: str) -> Any:
    """Reads the value of the setting at `path` from one word of a command line, or from an environment variable."""
    is_text = path[-1] == "directory" and written != "null" and keys_are_ours(path)
    # A shell word has no comments, and only brackets or quotes make it more than one scalar.
    if is_text or (not written.lstrip().startswith(tuple("[{\"'")) and not _is_bare_word(written)):
        return written
    return _Reader(origin).read(written, path)


def _hint(problem: str, text: str) -> str:
    if "\\t" in problem:
        return "indent with spaces, not tabs"
    if re.search(r"[\[{][^\n\"']*\$\{env:", text):
        return 'inside brackets or braces, put quotes round a reference: "${env:NAME}"'
    if re.search(r"^ *//", text, re.MULTILINE):
        return "start a comment with #, not //"
    return "check the indentation, the quotes, and the space after each colon"


def _is_merge(key: Node) -> bool:
    return str(key.tag).endswith(":merge")


def _is_bare_word(text: str) -> bool:
    return text != "-" and all(character.isalnum() or character in "+-._~" for character in text)


def _decode(raw: bytes, path: Path) -> str:
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8 or UTF-16 text; save it as UTF-8") from None


class _Reader:
    """Walks the node tree itself, to bound its size and to refuse tags and repeated keys."""

    def __init__(self, origin: str) -> None:
        self.lines: dict[KeyPath, int] = {}
        self._origin = origin
        self._yaml = YAML(typ="safe", pure=True)
        self._values = 0

    def read(self, text: str, path: KeyPath) -> Any:
        if text.lstrip().startswith("{"):
            text = text.replace("\t", " ")  # JSON may be indented with tabs
        if found := _NO_BREAK_SPACE.search(text):
            line = text.count("\n", 0, found.end()) + 1
            raise ConfigError(f"{self._origin}, line {line}: this has a no-break space; type a plain one instead")
        try:
            self._refuse_deep(text)
            root = self._yaml.compose(text)
        except YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            where = f", line {mark.line + 1}" if mark else ""
            problem = getattr(error, "problem", None) or str(error).splitlines()[0]
            hint = _hint(problem, text)
            raise ConfigError(f"{self._origin}{where}: not valid YAML or JSON: {problem}; {hint}") from None
        return None if root is None else self._value(root, path, 0)

    def _refuse_deep(self, text: str) -> None:
        depth = 0
        for event in YAML(typ="safe", pure=True).parse(text):
            depth += isinstance(event, CollectionStartEvent) - isinstance(event, CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise self._error(event, f"settings nest over {MAX_DEPTH} levels deep; flatten them")

    def _error(self, node: Any, problem: str) -> ConfigError:
        return ConfigError(f"{self._origin}, line {node.start_mark.line + 1}: {problem}")

    def _count(self, node: Node, depth: int) -> None:
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            raise self._error(node, "the config holds too many values once aliases are expanded; cut it down")

    def _value(self, node: Node, path: KeyPath, depth: int) -> Any:
        self._count(node, depth)
        tag = str(node.tag)
        if not tag.startswith("tag:yaml.org,2002:") or "python/" in tag:
            raise self._error(node, f"the tag {tag} is not supported; name Python objects as module:name")
        if isinstance(node, SequenceNode):
            return [self._value(item, (*path, str(i)), depth + 1) for i, item in enumerate(node.value)]
        if isinstance(node, MappingNode):
            return dict(self._items(node, path, depth))
        is_text = bool(path) and path[-1] in _TEXT_KEYS and keys_are_ours(path) and not tag.endswith("null")
        if is_text or tag not in _TYPED_SCALARS:
            return node.value
        try:
            return self._yaml.constructor.construct_object(node)
        except (ValueError, KeyError):
            return node.value

    def _items(self, node: MappingNode, path: KeyPath, depth: int) -> Iterator[tuple[Any, Any]]:
        seen: dict[Any, int] = {}
        # Merges come first, so that the mapping's own keys win.
        for key_node, value_node in sorted(node.value, key=lambda pair: not _is_merge(pair[0])):
            if not isinstance(key_node, ScalarNode):
                raise self._error(key_node, "a key must be a plain word")
            if _is_merge(key_node):
                merged = self._value(value_node, path, depth + 1)
                for mapping in reversed(merged if isinstance(merged, list) else [merged]):
                    if not isinstance(mapping, dict):
                        raise self._error(key_node, "<< takes a mapping")
                    yield from mapping.items()
                continue
            key = normal_key(key_node.value) if keys_are_ours(path) else self._value(key_node, (), depth)
            here = (*path, str(key))
            if key in seen:
                raise self._error(key_node, f"{'.'.join(here)} is already set on line {seen[key]}; keep one")
            seen[key] = self.lines[here] = key_node.start_mark.line + 1
            yield key, self._value(value_node, here, depth + 1)
