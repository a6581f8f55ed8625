"""What a run shows: its log, progress and summary, TensorBoard, and Prometheus."""
