"""The exceptions that tfdist raises. Each message names the cause and the fix."""


class TfdistError(Exception):
    """The base of every error that tfdist raises on purpose."""


class ConfigError(TfdistError, ValueError):
    """A setting, argument, model or directory cannot be used as given."""


class EnvError(TfdistError):
    """An env raised, kept crashing, or returned something outside its spaces."""


class EnvCrash(EnvError):
    """An env's process died or must be given up, which may not happen another time."""


class ClusterError(TfdistError):
    """A task could not be started or reached before its deadline."""


class BadValue(Exception):
    """An env did not raise, but what it returned does not fit its spaces. Its pool makes an `EnvError` of this."""
