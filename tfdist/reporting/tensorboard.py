"""Writes scalars for TensorBoard, without running a TensorFlow op."""

import contextlib
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from tfdist.store.files import make_folder, open_private


class TensorBoardWriter:
    """Appends scalars to a TensorBoard event file. It ignores disk errors, since metrics.jsonl has the same numbers."""

    def __init__(self, folder: Path, start: int, first_step: int) -> None:
        """Starts a new event file, and tells TensorBoard to discard older files' events from `first_step` on."""
        self._path = folder / f"events.out.tfevents.{int(time.time())}.{start:06d}.{os.getpid()}"
        self._whole_bytes = 0
        self._write(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def scalars(self, step: int, numbers: Mapping[str, Any], prefix: str) -> None:
        event = Event(step=step)
        for name, number in numbers.items():
            if isinstance(number, int | float):
                event.summary.value.add(tag=name if "/" in name else f"{prefix}/{name}", simple_value=number)
        self._write(event)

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
