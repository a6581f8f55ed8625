"""The exceptions that tfdist raises, and helpers for their messages. Each message names the cause and the fix."""

import bdb
import importlib
import re
import traceback
from collections.abc import Callable
from typing import Any

Warn = Callable[[str], None]
"""A function that shows a warning to the user. Code that is not given one uses `reporting.log.package_log`."""


class TfdistError(Exception):
    """The base of every error that tfdist raises on purpose."""


class ConfigError(TfdistError, ValueError):
    """A setting, argument, model or directory cannot be used as given."""


class EnvError(TfdistError):
    """An env raised, kept crashing, or returned something outside its spaces."""


class EnvCrash(EnvError):
    """The error for an env whose process died or had to be given up. Another attempt may succeed."""


class ClusterError(TfdistError):
    """The error for a task of the cluster that could not be started or reached before its deadline."""


class BadValue(Exception):
    """An env returned a value that does not fit its spaces. The user sees this error as an `EnvError`."""


def is_debugger_quit(error: BaseException) -> bool:
    """Checks whether an error, or the one that caused it, means that the user has quit pdb."""
    cause = error.__cause__ or error
    if isinstance(cause, SystemExit):  # from Python 3.14, pdb calls `sys.exit`
        return any(frame.f_code.co_name == "do_quit" for frame, _ in traceback.walk_tb(cause.__traceback__))
    return isinstance(cause, bdb.BdbQuit)


def one_line(name: object) -> str:
    r"""Returns a user's name or path for a message, with each line break written as an escape such as \n."""
    return re.sub(r"[\n\r\v\f\x85\u2028\u2029]", lambda match: match[0].encode("unicode_escape").decode(), str(name))


def import_extra(module: str, extra: str, feature: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(f"{feature} needs {module.partition('.')[0]} ({error}). {how_to_install(extra)}") from None


def how_to_install(extra: str) -> str:
    return f'Install the extra tfdist[{extra}]: in tfdist\'s checkout, run pip install ".[{extra}]".'
