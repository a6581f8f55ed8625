"""Reads logged decisions from tables, Minari datasets and live agents' recordings, without TensorFlow."""
