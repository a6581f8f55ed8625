"""Stored decisions: a live agent's record, tables and Minari datasets. None of it needs TensorFlow."""
