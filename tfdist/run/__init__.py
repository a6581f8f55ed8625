"""What a run leaves behind and shows: its directory, checkpoints, metrics, progress and plots."""
