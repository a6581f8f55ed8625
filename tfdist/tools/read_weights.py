"""Reads the newest weights of a running job, from a parameter server or from the chief."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tfdist.cluster.ps.publisher import NEWEST_VARIABLE
from tfdist.cluster.ps.variables import ServerLost, ServiceVariables, SessionVariables, Variables, call_seconds
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import MAX_MESSAGE_BYTES, PS, Refused, Unreachable
from tfdist.cluster.wire.client import Client
from tfdist.cluster.wire.credentials import Credentials
from tfdist.config.loading import load_config
from tfdist.config.values import read_address
from tfdist.core.errors import ClusterError, ConfigError
from tfdist.core.snapshot import Snapshot

_SECONDS_FOR_A_SMALL_CALL = 10.0


class Weights(NamedTuple):
    """One version of a run's policy, with the value of each variable by its name."""

    version: int
    variables: dict[str, np.ndarray]


def read_weights(address: str, /, *, security: Mapping[str, Any] | None = None) -> Weights:
    """Returns the newest version of a running job's policy, and its variables by name.

        version, weights = tfdist.read_weights("alpha:2223")

    `address` is the HOST:PORT of a parameter server or of the chief. `security` holds the settings of that name, if the
    run does not use the token that this user has by default.
    """
    if not (address and isinstance(address, str)):
        raise ConfigError(
            f"read_weights: expected the HOST:PORT of a ps or a chief, but got {address!r:.100}. A run with workers=0 "
            "has neither; for a stored run, use load_model."
        )
    address = read_address(address)
    credentials = Credentials.of(load_config({"security": security or {}}, env_is_optional=True).security)
    try:
        data = _from_chief(address, credentials)
    except Unreachable as error:
        raise ClusterError(
            f"no ps or chief answers at {address} ({error.reason}); check the address, and that the run has started"
        ) from None
    except Refused as refusal:
        try:
            data = _from_ps(address, credentials)
        except ServerLost as error:
            raise ClusterError(f"cannot read the weights.\nAs from a ps: {error}\nAs from a chief: {refusal}") from None
    if not data:
        raise ClusterError(f"the ps at {address} holds no weights yet; try again once its run has started training")
    snapshot = Snapshot.unpack(data)
    variables: dict[str, np.ndarray] = {}
    for position, (name, array) in enumerate(zip(snapshot.names, snapshot.weights, strict=True)):
        variables[f"{name}_{position}" if name in variables else name] = array.copy()  # tf.Variables may share a name
    return Weights(snapshot.version, variables)


def _from_chief(address: str, credentials: Credentials) -> bytes:
    with contextlib.closing(Client(address, credentials)) as client:
        client.call("Status", pb.StatusRequest(), _SECONDS_FOR_A_SMALL_CALL)  # a frozen server fails this one soon
        seconds = call_seconds(_SECONDS_FOR_A_SMALL_CALL, MAX_MESSAGE_BYTES)
        return client.call("ReadSnapshot", pb.SnapshotRequest(), seconds).snapshot


def _from_ps(address: str, credentials: Credentials) -> bytes:
    variables: Variables
    if credentials.is_open:
        variables = SessionVariables(f"grpc://{address}", None, _SECONDS_FOR_A_SMALL_CALL)
    else:
        variables = ServiceVariables(Client(address, credentials.for_ps(), service=PS), _SECONDS_FOR_A_SMALL_CALL)
    with contextlib.closing(variables):
        return variables.read(NEWEST_VARIABLE, MAX_MESSAGE_BYTES)
