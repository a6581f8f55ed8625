"""Finds passwords and keys in settings, and keeps them out of everything that is stored or printed."""

import functools
import json
import os
import re
import shlex
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import quote, quote_plus, unquote

import numpy as np

from tfdist.config.walking import Location, dotted, leaves, map_leaves, value_at
from tfdist.config.writing import plain
from tfdist.core.errors import ConfigError, one_line

T = TypeVar("T")

WITHHELD = "<withheld>"
"""The text that is stored in place of a secret."""

REFERENCE = re.compile(r"\$\{env:([A-Za-z_][A-Za-z0-9_]*)\}")
"""Matches `${env:NAME}`, a reference to an environment variable. A reference is no secret, and so is stored."""

_SECTIONS_WITHOUT_SECRETS = ("security", "observation_space", "action_space", "directory", "warm_start")

# These patterns match a name as lower-case words with spaces between them, such as "db api key".
_KEY_KINDS = (
    "api|access|secret|private|licen[cs]e|auth|signing|encryption|session|account|app|client|master|subscription|ssh|"
    "service|consumer|shared|admin"
)
_TOKEN_KINDS = "api|access|auth|oauth|bearer|refresh|session"
_PASSWORD = re.compile(r"(password|passwd|passphrase|passcode)s?\b")
_ALWAYS_SECRET = re.compile(rf"{_PASSWORD.pattern}|\b(({_KEY_KINDS}) ?keys?|({_TOKEN_KINDS}) ?tokens?|authorization)\b")
_SECRET_AT_THE_END = re.compile(r"(secrets?|\b(credentials?|creds|auth|cookies?|bearer|jwt|pwd|token|(db|user) pass))$")
_SECRET_IF_RANDOM = re.compile(r"\b(key|token|secret|pass|pw|sig|signature)s?\b")
_VOCABULARY_TOKEN = re.compile(r"\b(pad|padding|eos|bos|unk|sep|cls|mask|start|end|stop|special|player|goal) token$")
_DESCRIBES_A_SECRET = re.compile(
    r"\b(file|path|dir|name|env|var|variable|url|uri|host|user|username|type|dtype|method|mode|scheme|region|"
    r"length|size|count|limit|timeout)$"
)

_NOT_A_SECRET = re.compile(r"|none|null|true|false|basic|digest", re.I)
_FILE_NAME = re.compile(r"[\w~./-]*\.(json|pem|key|txt|ya?ml|crt|ini)", re.I)
_MARK = re.compile(f"{REFERENCE.pattern}|{WITHHELD}")

# These patterns search a text in which each reference and placeholder has been overwritten with \0.
_SECRETS_IN_TEXT = (
    re.compile(r"://[^\s:/@]*:(?!\d+[/?#])(?P<secret>[^\s\0]+)@"),
    re.compile(r"://(?P<secret>[\w-]{20,})@"),
    re.compile(r"\bBearer (?P<secret>[\w.~+/=-]{8,})"),
    re.compile(r"(?<![\w/.-])(?P<secret>(sk-|gh[opsu]_|github_pat_|glpat-|xox[abp]-)[\w-]{20,}|hf_[A-Za-z0-9]{30,})"),
    re.compile(r"(?P<secret>-----BEGIN [A-Z ]*PRIVATE KEY-----\s*[^\s\0][^\0]*)"),
)

# The parts of `_ASSIGNMENT`, in their order.
_NAME = r"(?<![\w.-]) (?P<name> [\w.-]+ )"
_IS_AUTHORIZATION = r"""
    (?P<authorization>
        (?<= (?i:authorization) )
        # A space must not end the value, as it does in these two forms.
        (?! [ ] [^="'] )                      # --authorization KEY fast
        (?! = [\w-]+ [ ]+ \w+ = [^=\s"'] )    # authorization=KEY host=db
    )?
"""
_JOINT = r"""(?P<joint> = | [ ]=[ ] | ["']:[ ]? | :[ ] | (?<=\w)[ ] )  (?P<quote> ["'] )?"""
_SCHEME = r"""
    (?: (?: Basic | Bearer | Token ) [ ]+
      | (?(authorization) (?P<first_word> [A-Za-z][\w-]* ) [ ]+ (?= [^\s"'&;] ) )    # another scheme, or the key
    )?
"""
_QUOTED_VALUE = r"(?: \\[^\0] | (?!(?P=quote))[^\0] ){0,4096}"
_BARE_VALUE = r"""[^\s\0"'&;]{0,4096}"""
# The value is not consumed, since it may hold another assignment.
_VALUE = rf"(?= (?P<secret> (?(quote) {_QUOTED_VALUE} | {_BARE_VALUE} ) ) )"

_ASSIGNMENT = re.compile(_NAME + _IS_AUTHORIZATION + _JOINT + _SCHEME + _VALUE, re.VERBOSE)
"""Matches `name=value` in a URL or a connection string, `"name": "value"` in JSON, `--name value` and `Name: value`."""
_KNOWN_SCHEME = re.compile(r"basic|bearer|token|digest|negotiate|ntlm|oauth|(api-?)?key|aws4-hmac-sha256", re.I)

_MOST_BYTES = 2**14  # more are data, such as an image, and would be slow to search
_SHORTEST_MASKED = 4
_masks: dict[str, str] = {}
"""Maps each secret that this process has seen to the text that messages show in its place."""


@dataclass(frozen=True)
class Secret:
    """A password or key that is written literally in a config. `path` is the keys that lead to its setting."""

    path: Location
    text: str

    @property
    def setting(self) -> str:
        return dotted(self.path)

    @property
    def variable(self) -> str:
        """Returns a name for an environment variable that could hold the secret, such as ENV_KWARGS_API_KEY."""
        return re.sub(r"[^A-Za-z0-9]+", "_", self.setting).upper()


def withhold(settings: T, replacement: Callable[[Secret], str] = lambda _: WITHHELD) -> T:
    """Returns a `Config`, or plain settings, with `replacement` in place of each literal secret."""

    def replaced(value: Any, path: Location) -> Any:
        if path and path[0] in _SECTIONS_WITHOUT_SECRETS:
            return value
        if isinstance(value, np.ndarray) and value.dtype.kind == "U":
            texts = [replaced(text, path) for text in value.ravel().tolist()]
            return value if texts == value.ravel().tolist() else np.reshape(texts, value.shape)
        if isinstance(value, bytes | bytearray) and len(value) <= _MOST_BYTES:
            kept = _encoded(replaced(value.decode(errors="surrogateescape"), path))
            return value if kept == value else kept
        is_long_number = isinstance(value, int | np.integer) and int(value) >= 1000
        if not (is_long_number or isinstance(value, str | os.PathLike)):
            return value
        text = str(value)
        if not _MARK.search(text) and _is_secret_setting(settings, path, text, is_long_number):
            return replacement(Secret(path, text))
        without = withhold_in_text(text, lambda part: replacement(Secret(path, part)))
        return value if without == text else without

    return map_leaves(settings, replaced)


def find_secrets(settings: Any) -> list[Secret]:
    """Returns each literal secret in a `Config`, or in plain settings."""
    found = []

    def note(secret: Secret) -> str:
        found.append(secret)
        return WITHHELD

    withhold(settings, note)
    return found


def withhold_in_text(text: str, replacement: Callable[[str], str] = lambda _: WITHHELD) -> str:
    """Replaces the secrets that a text holds, such as a URL's password or the value in `api_key=...`."""
    literal = _MARK.sub(lambda mark: "\0" * len(mark[0]), text)
    spans = [match.span("secret") for pattern in _SECRETS_IN_TEXT for match in pattern.finditer(literal)]
    for match in _ASSIGNMENT.finditer(literal):
        spans += _secret_spans(match)
    parts = []
    position = 0
    for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
        if start >= position:
            parts += [text[position:start], replacement(text[start:end])]
            position = end
    return "".join([*parts, text[position:]])


def _secret_spans(assignment: re.Match[str]) -> Iterator[tuple[int, int]]:
    """Yields the start and the end of each secret in a match of `_ASSIGNMENT`."""
    name, joint, first_word, value = assignment.group("name", "joint", "first_word", "secret")
    # A reference may have a name of its own, as in `Authorization: Token token=${env:KEY}`.
    is_reference = re.fullmatch(r"([a-z_]+=)?", value) and assignment.string.startswith("\0", assignment.end("secret"))
    # An unknown word before a reference is taken for a scheme, so that the run can resume. Elsewhere it may be the key.
    if first_word and not _KNOWN_SCHEME.fullmatch(first_word) and (not is_reference or _looks_random(first_word)):
        yield assignment.span("first_word")
    if not is_reference and not _is_prose(name, joint) and is_secret(name, value):
        yield assignment.span("secret")


def _is_prose(name: str, joint: str) -> bool:
    """Checks whether a word, followed by `joint`, is part of a sentence, and not a command's option or a header."""
    if joint == ": ":
        return "-" not in name and name.lower() != "authorization"
    return joint == " " and not name.startswith("--")


def is_secret(name: str, text: str) -> bool:
    """Returns whether a value under this name is a secret. `api_key` always is, and `key` only if it looks random."""
    words = _words(name)
    if _NOT_A_SECRET.fullmatch(text) or _DESCRIBES_A_SECRET.search(words) or _VOCABULARY_TOKEN.search(words):
        return False
    if _FILE_NAME.fullmatch(text):
        return bool(_PASSWORD.search(words))  # keys come in files, but people make up passwords such as turn.the.key
    if _ALWAYS_SECRET.search(words):
        return True
    if _SECRET_AT_THE_END.search(words):
        return len(text) >= _SHORTEST_MASKED or not words.endswith("token")  # a board game's token may be "X"
    return bool(_SECRET_IF_RANDOM.search(words)) and _looks_random(text)


def _is_secret_setting(settings: Any, path: Location, text: str, is_number: bool) -> bool:
    names = [key for key in (path[2:] if path[:1] == ("policies",) else path) if isinstance(key, str)]
    if path and isinstance(path[-1], int) and isinstance(items := value_at(settings, path[:-1]), list | tuple):
        before = items[path[-1] - 1] if path[-1] else None
        is_pair_in_list = len(items) == 2 and len(path) > 1 and isinstance(path[-2], int)
        if isinstance(before, str) and (re.fullmatch(r"--[\w-]+", before) or is_pair_in_list):
            names.append(before)  # as in ["--password", "x"], or [("Authorization", "x")]
    if not names or _DESCRIBES_A_SECRET.search(_words(names[-1])):
        return False
    if is_secret(names[-1], text):
        return True
    return not is_number and any(_holds_secrets(name) and is_secret(name, text) for name in names[:-1])


def _holds_secrets(name: str) -> bool:
    """Returns whether every text inside a mapping of this name, such as `credentials`, is a secret."""
    return bool(_ALWAYS_SECRET.search(_words(name)) or _SECRET_AT_THE_END.search(_words(name)))


@functools.lru_cache(maxsize=1024)
def _words(name: str) -> str:
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()


def _looks_random(text: str) -> bool:
    switches = re.findall(r"(?=[A-Za-z]\d|\d[A-Za-z]|[a-z][A-Z]{2})", text)
    return len(text) >= 12 and " " not in text and len(switches) >= 4


def has_withheld(settings: Any) -> bool:
    """Returns whether any of the settings holds the placeholder for a secret that was not stored."""
    return any(isinstance(value, str) and WITHHELD in value for _, value in leaves(settings))


def are_alike(stored: Any, given: Any) -> bool:
    """Returns whether two sets of plain settings are equal. A removed secret's placeholder matches `${env:NAME}`."""
    if isinstance(stored, dict) and isinstance(given, dict):
        return stored.keys() == given.keys() and all(are_alike(stored[key], given[key]) for key in stored)
    if isinstance(stored, list) and isinstance(given, list):
        return len(stored) == len(given) and all(map(are_alike, stored, given))
    if isinstance(stored, str) and isinstance(given, str) and stored != given:
        return any(WITHHELD in one and REFERENCE.search(other) for one, other in ((stored, given), (given, stored)))
    return bool(stored == given)


def refuse_withheld(settings: dict[str, Any]) -> None:
    """Raises a `ConfigError` that names each secret that was not stored with the settings and must be given again."""
    missing = [Secret(path, value) for path, value in leaves(settings) if has_withheld(value)]
    if not missing:
        return

    def as_reference(value: Any, path: Location) -> Any:
        reference = f"${{env:{Secret(path, '').variable}}}"
        return value.replace(WITHHELD, reference) if isinstance(value, str) else value

    completed = map_leaves(plain(withhold(settings)), as_reference)
    examples = []
    for secret in missing:
        # A `key=value` word cannot reach inside a list, so it gives the whole list.
        end = next((index for index, key in enumerate(secret.path) if not isinstance(key, str)), len(secret.path))
        value = value_at(completed, secret.path[:end])
        word = f"{dotted(secret.path[:end])}={value if isinstance(value, str) else json.dumps(value)}"
        examples.append(one_line(shlex.quote(word)))
    raise ConfigError(
        f"{', '.join(secret.setting for secret in missing)}: a secret is not stored with a run. Give it again, or "
        f"give ${{env:NAME}} to read it from an environment variable, as in {' '.join(dict.fromkeys(examples))}"
    )


def remember(text: str, shown: str = WITHHELD) -> None:
    """Registers a secret, so that later messages hide it, also where it is quoted or is part of a URL."""
    if len(text) >= _SHORTEST_MASKED:
        data = _encoded(text)
        quoted = (repr(text)[1:-1], repr(data)[2:-1], json.dumps(text)[1:-1])
        for form in (text, *quoted, quote(data, ""), quote_plus(data), unquote(text)):
            _masks.setdefault(form, shown)
        if (credential := text.partition(" ")[2]) and text.startswith(("Bearer ", "Basic ", "Token ")):
            remember(credential, shown)


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def remember_secrets(settings: Any) -> None:
    """Registers each password or key that is written literally in the settings, so that later messages hide it."""
    for secret in find_secrets(settings):
        remember(secret.text)


def _pattern_for(secrets: list[str]) -> str:
    """Returns a pattern that matches the longest of the secrets first, and a short one only as a whole word."""
    texts = sorted(secrets, key=len, reverse=True)
    return "|".join(re.escape(text) if len(text) >= 8 else rf"(?<!\w){re.escape(text)}(?!\w)" for text in texts)


def mask(message: str) -> str:
    """Returns a message without the secrets that this process has seen."""
    present = [text for text in list(_masks) if text in message]
    return re.sub(_pattern_for(present), lambda match: _masks[match[0]], message) if present else message


def spans_of_known_secrets(data: bytes) -> list[tuple[int, int]]:
    """Returns the start and the end of each secret in `data` that this process has seen."""
    present = [text for text in list(_masks) if _encoded(text) in data]  # far quicker than a pattern of them all
    return [match.span() for match in re.finditer(_encoded(_pattern_for(present)), data)] if present else []


def longest_known_secret() -> int:
    """Returns the length in bytes of the longest secret that this process has seen, or 0."""
    return max((len(_encoded(text)) for text in list(_masks)), default=0)


def masked_traceback(error: BaseException) -> str:
    """Returns an error as Python prints it, without the secrets that this process has seen."""
    return mask("".join(traceback.format_exception(error)).rstrip())
