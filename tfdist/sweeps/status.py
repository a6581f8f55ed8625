"""Keeps a running sweep's progress.json up to date, and reads a sweep's directory for `tfdist status`."""

import contextlib
import json
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tfdist.config.secrets import mask
from tfdist.core.errors import Warn
from tfdist.core.threads import start_thread
from tfdist.reporting.log import printable
from tfdist.reporting.progress import describe
from tfdist.store.files import WriteError, write_json
from tfdist.sweeps.directory import PROGRESS, UNREADABLE, StoredSweep, read_sweep, trial_as_json
from tfdist.sweeps.results import SweepProgress, Trial, describe_seeds, score_table

_WRITE_SECONDS = 1.0


@contextlib.contextmanager
def keeping_status(directory: Path, progress: SweepProgress, warn: Warn) -> Iterator[None]:
    """Writes a sweep's progress.json each second while a `with` block runs, and at last with how that block ended."""
    file = directory.absolute() / PROGRESS
    has_ended = threading.Event()

    def write(state: str, reason: str = "") -> None:
        counts = {"done": progress.done, "total": progress.total, "directory": progress.run}
        with contextlib.suppress(WriteError):  # the next checkpoint tells of a full disk
            write_json(file, {"state": state, "reason": mask(reason), "time": time.time(), **counts}, durable=False)

    def keep_writing() -> None:
        while not has_ended.wait(_WRITE_SECONDS):
            write("running")

    write("running")
    thread = start_thread("sweep status", keep_writing, lambda what, error: warn(f"{what} has failed: {error!r}"))
    outcome = ("stopped", "")
    try:
        yield
        outcome = ("finished", "")
    except Exception as error:
        outcome = ("failed", str(error))
        raise
    finally:
        has_ended.set()
        thread.join(5)
        write(*outcome)


def read_status(directory: Path) -> dict[str, Any]:
    """Returns a sweep's state, its counts, its results so far, and as `run` the status of the run that it trains."""
    sweep = read_sweep(directory)
    status = _progress_from_results(sweep) | _read_json(directory / PROGRESS)
    run = status.pop("directory")
    run_status = run and _read_json(directory / run / "status.json")
    return {
        **status,
        "run": {"directory": run, **run_status} if run else None,
        "trials": [trial_as_json(trial) for trial in sweep.trials],
        "seeds": [trial_as_json(seed) for seed in sweep.seeds],
        **sweep.model_dump(include={"best_trial", "score", "low", "high"}),
    }


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return {**json.loads(file.read_bytes())}
    except UNREADABLE:
        return {}


def _progress_from_results(sweep: StoredSweep) -> dict[str, Any]:
    """Returns what sweep.json tells of the progress of a sweep, for one that has no progress.json."""
    searched = sweep.trials if sweep.settings["space"] else []
    planned = sweep.settings["trials"] if sweep.settings["space"] and not sweep.seeds else len(searched)
    done = sum(trial.state != "running" for trial in (*searched, *sweep.seeds))
    total = planned + sweep.settings["seeds"]
    state = "finished" if done >= total else "stopped"
    return {"state": state, "reason": "", "time": None, "done": done, "total": total, "directory": ""}


def describe_sweep(status: Mapping[str, Any]) -> str:
    """Returns a sweep's status as text: a line on its progress, a table of its trials, and its score so far."""
    trials = [Trial(**fields) for fields in status["trials"]]
    seeds = [Trial(**fields) for fields in status["seeds"]]
    lines = [f"{status['state']} | {status['done']:,}/{status['total']:,} done", status["reason"]]
    if (run := status["run"]) and status["state"] == "running":
        lines.append(f"{run['directory']}: {describe(run) if 'steps' in run else 'starting'}")
    if trials:
        lines.append(score_table(trials))
    if status["score"] is not None:
        lines.append(describe_seeds(status["score"], status["low"], status["high"], seeds, fresh=seeds != trials))
    return printable("\n".join(filter(None, lines)))
