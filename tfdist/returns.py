"""Computes returns and advantages for your own training loop, on NumPy arrays or TensorFlow tensors.

Every array is `[T, ...]`, as in `tfdist.Experience`, and `next_values` are those of `next_observations`.
"""

from tfdist.algorithms.returns import discounted, gae, vtrace

__all__ = ["discounted", "gae", "vtrace"]
