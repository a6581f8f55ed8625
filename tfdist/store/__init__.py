"""What a run stores: its directory, settings, checkpoints and logs of metrics."""
