"""Runs many trials on one cluster: a search over settings, and then the best settings on fresh seeds."""
