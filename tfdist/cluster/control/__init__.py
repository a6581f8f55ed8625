"""The control plane: the gRPC service, membership, deadlines, scheduling and the evaluation queue."""
