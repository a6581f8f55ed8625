"""The chief: the public `Chief`, the training loop, the sources of experience, and the status."""
