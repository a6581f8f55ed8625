"""The ASGI application of `tfdist serve`: its routes, its key, its limits and its errors."""

import contextlib
import hmac
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

import anyio
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from tfdist.core.errors import ClusterError, ConfigError
from tfdist.core.spaces import Spaces
from tfdist.live.serve.bodies import Schema, as_json
from tfdist.live.serve.openapi import describe_api, request_schemas
from tfdist.live.serve.service import Body, OnlyActs, Service

_BODY_SECONDS = 30.0
_SPARE_BYTES = 2**16
_BYTES_PER_NUMBER = 64
_STATUS_OF_ERRORS = {ConfigError: 422, OnlyActs: 409, ClusterError: 503, ClientDisconnect: 400}

_encode = json.JSONEncoder(default=as_json, separators=(",", ":")).encode

Endpoint = Callable[[Request], Awaitable[Response]]


def largest_body(spaces: Spaces) -> int:
    """Returns the most bytes that a request may hold. That is room for an indented observation and its mask."""
    return _SPARE_BYTES + _BYTES_PER_NUMBER * sum(spec.nbytes // spec.dtype.itemsize for spec in spaces.frame_specs)


def make_app(service: Service, key: str) -> Starlette:
    """Returns an application that serves whoever sends the bearer `key`. It closes `service` when it shuts down."""
    schemas = request_schemas(service.spaces)
    most_bytes = largest_body(service.spaces)
    secret = key.encode()

    def post(path: str, answer: Callable[[Body], Body], may_block: bool = False) -> Route:
        async def endpoint(request: Request) -> Response:
            _require_key(request, secret)
            body = _parse(await _read(request, most_bytes), schemas[path])
            return _reply(await run_in_threadpool(answer, body) if may_block else answer(body))

        return Route(path, endpoint, methods=["POST"])

    def get(path: str, answer: Callable[[], Body], needs_key: bool = True) -> Route:
        async def endpoint(request: Request) -> Response:
            if needs_key:
                _require_key(request, secret)
            return _reply(answer())

        return Route(path, endpoint, methods=["GET"])

    @contextlib.asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        with contextlib.closing(service):
            yield

    routes = [
        post("/act", service.act, service.may_block),
        post("/reward", service.reward),
        post("/end_episode", service.end_episode),
        get("/stats", service.stats),
        get("/openapi.json", lambda: describe_api(service.spaces)),
        get("/healthz", dict, needs_key=False),
    ]
    handlers = dict.fromkeys([*_STATUS_OF_ERRORS, HTTPException, Exception], _explain)
    return Starlette(routes=routes, exception_handlers=handlers, lifespan=lifespan)


def _require_key(request: Request, secret: bytes) -> None:
    header = next((value for name, value in request.scope["headers"] if name == b"authorization"), b"")
    scheme, _, key = header.partition(b" ")
    if scheme.lower() != b"bearer" or not hmac.compare_digest(key.strip(), secret):
        advice = "send the header `Authorization: Bearer KEY`. The server has printed where its key is."
        raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})


async def _read(request: Request, most_bytes: int) -> bytearray:
    data = bytearray()
    with anyio.move_on_after(_BODY_SECONDS):
        while True:
            message = await request.receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            data += message.get("body", b"")
            if len(data) > most_bytes:
                raise HTTPException(413, f"a request holds at most {most_bytes:,} bytes; send one decision in each")
            if not message.get("more_body"):
                return data
    raise HTTPException(408, f"the body did not arrive within {_BODY_SECONDS:g} s", {"Connection": "close"})


def _parse(data: bytearray, schema: Schema) -> Body:
    """Returns a request's JSON object, once it is known to have the keys that its `schema` lists."""
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"the body is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise ConfigError(f"the body should be an object with the keys {', '.join(schema['properties'])}")
    for key in body.keys() - schema["properties"].keys():
        raise ConfigError(f"{key!r:.100} is not a key of this request; it takes {', '.join(schema['properties'])}")
    for key in schema["required"] - body.keys():
        raise ConfigError(f"{key} is missing")
    return body


def _reply(body: Body, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(body), status, headers, "application/json")


async def _explain(request: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        return _reply({"error": error.detail}, error.status_code, error.headers)
    for kind, status in _STATUS_OF_ERRORS.items():
        if isinstance(error, kind):
            return _reply({"error": str(error)}, status)
    return _reply({"error": f"the server, or its fallback, raised {type(error).__name__}; see its output"}, 500)
