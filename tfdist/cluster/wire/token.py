"""Finds the token that all processes of a run share, and the key of `tfdist serve`. Makes each if there is none."""

import contextlib
import os
import secrets
import shlex
import stat
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from tfdist.core.errors import ConfigError
from tfdist.reporting.log import package_log

TOKEN_VARIABLE = "TFDIST_TOKEN"
DEFAULT_FILE = "~/.tfdist/token"
SERVE_KEY_VARIABLE = "TFDIST_SERVE_KEY"

_MOST_CHARACTERS = 1024
_HAS_MODES = os.name == "posix"  # Windows keeps a home private by other means


@dataclass(frozen=True)
class Token:
    """The secret that the processes of a run share, and where it was found."""

    text: str = field(repr=False)
    file: Path | None = None
    """The file that the token was read from, or None if it came from the environment."""
    variable: str = TOKEN_VARIABLE

    @property
    def place(self) -> str:
        """Names where the token is kept, for a message."""
        return shlex.quote(str(self.file)) if self.file else self.variable


def find_token(token_file: Path | None) -> Token:
    """Returns the run's shared secret, from `token_file`, or else TFDIST_TOKEN, or else the user's default file."""
    if token_file:
        return _named_token(Path(os.path.abspath(os.path.expanduser(token_file))))
    return _find_secret(TOKEN_VARIABLE, Path(DEFAULT_FILE))


def find_serve_key() -> Token:
    """Returns the bearer key of `tfdist serve`, from TFDIST_SERVE_KEY, or else a file beside the user's token."""
    return _find_secret(SERVE_KEY_VARIABLE, Path(DEFAULT_FILE).with_name("serve-key"))


def _find_secret(variable: str, file: Path) -> Token:
    if variable in os.environ:
        return _checked(Token(os.environ[variable].strip(), variable=variable), variable)
    try:
        return _own_token(file.expanduser())
    except (OSError, RuntimeError) as error:  # the home is missing or read-only, as it often is in a container
        home_problem = error
    try:
        return _own_token(Path(tempfile.gettempdir(), f"tfdist-user-{os.getuid()}", file.name))
    except OSError as error:
        raise ConfigError(
            f"a token cannot be kept in the home folder ({home_problem}), nor in the temporary folder ({error}). "
            f"Set {variable}, for example to the output of `openssl rand -hex 32`."
        ) from None


def _named_token(path: Path) -> Token:
    try:
        token = _checked(_read(path), "security.token_file")
        if _is_readable_by(path, stat.S_IROTH, stat.S_IXOTH):
            package_log.warning(
                "tfdist: every user of this machine can read security.token_file; run `chmod 600 %s`.", token.place
            )
    except OSError as error:
        raise ConfigError(f"security.token_file: cannot read {path}: {error.strerror}") from None
    return token


def _own_token(path: Path) -> Token:
    """Reads the user's token file, and makes it first if there is none. Raises OSError if `path` is unusable."""
    if not path.exists():
        _make_token_file(path)
    _require_own(path.parent)
    _require_own(path)
    token = _read(path)
    if _is_readable_by(path, stat.S_IROTH, stat.S_IXOTH) or _is_readable_by(path, stat.S_IRGRP, stat.S_IXGRP):
        raise ConfigError(
            f"other users can read the token in {token.place}. Delete the file to get a new token, or run "
            f"`chmod 600 {token.place}` to keep this one."
        )
    return _checked(token, token.place)


def _make_token_file(path: Path) -> None:
    """Writes a new token atomically, so that processes which start together all get the same one."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    _require_own(path.parent)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".token-") as draft:
        if _HAS_MODES and os.fstat(draft.fileno()).st_mode & 0o077:
            raise PermissionError(f"the file system of {path.parent} keeps no file private")
        print(secrets.token_hex(32), file=draft, flush=True)
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)


def _require_own(path: Path) -> None:
    """Raises PermissionError unless a path belongs to this user or root. Another user could plant a known token."""
    owners = {entry.lstat().st_uid for entry in (path, path.resolve())}
    if _HAS_MODES and not owners <= {os.getuid(), 0}:
        raise PermissionError(f"{path} belongs to another user")


def _is_readable_by(path: Path, read_bit: int, search_bit: int) -> bool:
    path = path.resolve()
    if not (_HAS_MODES and path.is_file() and path.stat().st_mode & read_bit):
        return False
    return all(folder.stat().st_mode & (search_bit | stat.S_IXOTH) for folder in path.parents)


def _read(path: Path) -> Token:
    with path.open("rb") as file:
        return Token(file.read(4 * _MOST_CHARACTERS).decode("utf-8-sig", "replace").strip(), path)


def _checked(token: Token, where: str) -> Token:
    if not (0 < len(token.text) <= _MOST_CHARACTERS and token.text.isascii() and token.text.isprintable()):
        raise ConfigError(f"{where} must hold one line of plain ASCII; make one with `openssl rand -hex 32`")
    return token
