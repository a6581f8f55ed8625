"""Shows a run to its user: the log, progress line and summary, TensorBoard events, and Prometheus metrics."""
