"""The chief's gRPC service, `tfdist.v1`: its messages, their codec, and both ends of the connection."""
