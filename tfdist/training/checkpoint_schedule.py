"""When a checkpoint is due. A plain state machine: time is passed in."""

from __future__ import annotations

from tfdist.config.sections import CheckpointSettings

_SLOW_SECONDS = 0.5
_TRAINING_PER_SAVING = 15  # more than 9, since the next save may be larger, and the last one comes early


class CheckpointSchedule:
    """Stretches `every_seconds` so that saving takes under a tenth of the time. `every_steps` is kept exactly."""

    def __init__(self, settings: CheckpointSettings, steps: int, now: float) -> None:
        self._settings, self._steps, self._saved_at = settings, steps, now
        self._interval, self._has_warned = settings.every_seconds, False

    def is_due(self, steps: int, now: float) -> bool:
        return self._steps_are_due(steps) or now - self._saved_at >= self._interval

    def _steps_are_due(self, steps: int) -> bool:
        every = self._settings.every_steps
        return every is not None and steps // every > self._steps // every

    def saved(self, steps: int, began: float, now: float) -> str | None:
        """Returns a warning the first time that a save which was due is too slow for the settings."""
        seconds, was_due, by_steps = now - began, self.is_due(steps, began), self._steps_are_due(steps)
        shortest = seconds * _TRAINING_PER_SAVING if seconds >= _SLOW_SECONDS else 0.0
        too_often = began - self._saved_at < shortest if by_steps else self._settings.every_seconds < shortest
        self._steps, self._saved_at, self._interval = steps, now, max(self._settings.every_seconds, shortest)
        if self._has_warned or not (was_due and too_often):
            return None
        self._has_warned = True
        if by_steps:
            return f"a checkpoint takes {seconds:.1f} s, which slows training; raise checkpoints.every_steps."
        return (
            f"a checkpoint takes {seconds:.1f} s, so the next comes after {shortest:.0f} s, not "
            f"checkpoints.every_seconds={self._settings.every_seconds:g}, to keep saving under a tenth of the time."
        )
