"""The relay: one process on each host, which carries reports, assignments and weights for all its workers."""
