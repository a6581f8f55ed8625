"""Writes scalars for TensorBoard, without running a TensorFlow op."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from tfdist.run.files import explaining


class TensorBoardWriter:
    def __init__(self, folder: Path, start: int, first_step: int) -> None:
        """TensorBoard discards what earlier starts wrote from `first_step` on."""
        self._path = folder / f"events.out.tfevents.{int(time.time())}.{start:06d}.{os.getpid()}"
        with explaining(folder):
            folder.mkdir(exist_ok=True)
        self._write(Event(file_version="brain.Event:2"))
        self._write(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def scalars(self, step: int, numbers: Mapping[str, Any], prefix: str) -> None:
        event = Event(step=step)
        for name, number in numbers.items():
            if isinstance(number, int | float):
                event.summary.value.add(tag=name if "/" in name else f"{prefix}/{name}", simple_value=number)
        self._write(event)

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        with explaining(self._path), self._path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())
