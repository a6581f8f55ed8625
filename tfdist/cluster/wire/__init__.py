"""The gRPC services of the chief and the ps: their messages and codec, the token, and both ends of a connection."""

import os

# gRPC would otherwise print a line for each failed handshake, such as one from a port scan or with a wrong token.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
