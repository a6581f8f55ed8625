"""The chief's side of live learning: it takes the agents' decisions, and tells them which policy to serve."""
