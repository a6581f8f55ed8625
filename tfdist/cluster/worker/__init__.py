"""A worker or an evaluator: its envs, its lanes, and its connection to the chief."""
