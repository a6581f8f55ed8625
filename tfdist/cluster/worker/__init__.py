"""A worker or an evaluator: its envs and samplers, and the process that connects them to the chief."""
