"""The state of the user's process that its tasks take over, so that an env sees what it would see there."""

from __future__ import annotations

import logging
import multiprocessing
import os
import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec

import numpy as np

from tfdist.core.errors import ConfigError


@dataclass(frozen=True)
class ProcessState:
    """The working directory, the environment and `sys.path` are not here: a new process starts with them."""

    argv: list[str]
    main_file: str | None
    main_module: str | None
    start_method: str | None
    authkey: bytes
    log_levels: dict[str, int]
    numpy_errors: dict[str, str]
    recursion_limit: int

    @classmethod
    def capture(cls) -> ProcessState:
        if getattr(multiprocessing.current_process(), "_inheriting", False):
            raise ConfigError(
                "multiprocessing is importing this script, which would start the run again. "
                'Put the call to tfdist under `if __name__ == "__main__":`.'
            )
        main = sys.modules["__main__"]
        main_file = getattr(main, "__file__", None)
        loggers = {"": logging.root, **logging.root.manager.loggerDict}
        return cls(
            argv=list(sys.argv),
            main_file=os.path.abspath(main_file) if main_file and os.path.isfile(main_file) else None,
            main_module=getattr(getattr(main, "__spec__", None), "name", None),
            start_method=multiprocessing.get_start_method(allow_none=True),
            authkey=bytes(multiprocessing.current_process().authkey),
            log_levels={name: level for name, logger in loggers.items() if (level := getattr(logger, "level", 0))},
            numpy_errors=dict(np.geterr()),  # type: ignore[arg-type]
            recursion_limit=sys.getrecursionlimit(),
        )

    def apply(self) -> None:
        sys.argv = self.argv
        # The script is never run here. A process that an env spawns imports it by these, as it would anywhere.
        main = sys.modules["__main__"]
        if self.main_file:
            main.__file__ = self.main_file
        if self.main_module:
            main.__spec__ = ModuleSpec(self.main_module, None)
        multiprocessing.set_start_method(self.start_method, force=True)
        multiprocessing.current_process().authkey = self.authkey
        for name, level in self.log_levels.items():
            logging.getLogger(name).setLevel(level)
        if logging.lastResort:  # handlers stay behind, so all that is enabled goes to the task's log
            logging.lastResort.setLevel(logging.NOTSET)
        np.seterr(**self.numpy_errors)  # type: ignore[arg-type]
        sys.setrecursionlimit(self.recursion_limit)
