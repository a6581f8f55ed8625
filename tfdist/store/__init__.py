"""Stores a run on disk: its directory, settings, checkpoints and logs of metrics."""
