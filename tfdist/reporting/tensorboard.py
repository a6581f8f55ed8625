"""Writes a run's metrics and settings for TensorBoard, without running a TensorFlow op."""

import contextlib
import json
import os
import textwrap
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from tfdist.config.writing import to_yaml
from tfdist.store.files import make_folder, open_private

GROUPS = {
    "episodes": ("mean_return", "episode_return", "episode_length", "success_rate", "rating"),
    "policy": ("entropy", "approx_kl", "clip_fraction", "epsilon", "temperature"),
    "value": ("explained_variance", "q_value"),
    "loss": ("policy_loss", "value_loss", "critic_loss", "loss"),
    "optimizer": ("learning_rate", "gradient_norm", "gradient_steps"),
    "sampling": ("steps_per_second", "policy_lag", "dropped_steps", "worker_restarts", "replay_size"),
    "totals": ("steps", "episodes", "updates", "policy_version", "seconds"),
}
"""The metrics of training that each section of TensorBoard shows. docs/metrics.md explains them."""

_GROUP_OF = {name: group for group, names in GROUPS.items() for name in names}
_NOT_HYPERPARAMETERS = ("directory", "progress", "checkpoints", "cluster", "security", "timeouts", "metrics_port")


class TensorBoardWriter:
    """Appends to a TensorBoard event file. It ignores disk errors, since the run's other files hold the same."""

    def __init__(self, folder: Path, start: int, first_step: int) -> None:
        """Starts a new event file, and tells TensorBoard to discard older files' events from `first_step` on."""
        self._path = folder / f"events.out.tfevents.{int(time.time())}.{start:06d}.{os.getpid()}"
        self._whole_bytes = 0
        self._write(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def scalars(self, step: int, numbers: Mapping[str, Any], prefix: str) -> None:
        event = Event(step=step)
        for name, number in numbers.items():
            if isinstance(number, int | float):
                event.summary.value.add(tag=_tag(name, prefix), simple_value=number)
        self._write(event)

    def settings(self, step: int, values: Mapping[str, Any]) -> None:
        """Writes a run's settings, with no secret in them: as text, and as hyperparameters by which to compare runs."""
        as_code = textwrap.indent(to_yaml(dict(values)), "    ")  # so that no part of it is read as Markdown
        self._write(Event(step=step, summary=text_pb("config", _as_utf8(as_code))))
        compared = {key: value for key, value in values.items() if key not in _NOT_HYPERPARAMETERS}
        self._write(Event(step=step, summary=hparams_pb(dict(_flattened(compared)))))

    def _write(self, event: Event) -> None:
        with contextlib.suppress(OSError):
            make_folder(self._path.parent)  # someone may have deleted it
            with open_private(self._path, "ab") as file:
                if file.tell() > self._whole_bytes:  # a full disk tore the last event, and would hide all later ones
                    file.truncate(self._whole_bytes)
                header = [] if file.seek(0, os.SEEK_END) else [Event(file_version="brain.Event:2")]
                for written in (*header, event):
                    written.wall_time = time.time()
                    RecordWriter(file).write(written.SerializeToString())
                file.flush()
                self._whole_bytes = file.tell()


def _tag(name: str, prefix: str) -> str:
    """Returns a metric's name in TensorBoard, whose part before the first slash is its section."""
    metric, slash, _ = name.partition("/")  # with several policies, a policy's name follows
    if prefix != "train":
        return f"{prefix}/{name}"
    group = _GROUP_OF.get(metric, "" if slash else prefix)
    return f"{group}/{name}" if group and not name.startswith(f"{group}/") else name


def _flattened(settings: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, bool | float | str]]:
    """Yields each setting that is not empty under its dotted name, as a flag, a number or text."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None and value != []:
            is_number = isinstance(value, float) or (isinstance(value, int) and abs(value) <= 2**53)
            text = value if isinstance(value, str) else json.dumps(value, default=str)
            yield _as_utf8(f"{prefix}{key}"), value if is_number else _as_utf8(text)[:200]


def _as_utf8(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
