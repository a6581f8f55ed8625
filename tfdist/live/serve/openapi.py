"""The OpenAPI description of `tfdist serve`, for the spaces of one run."""

from typing import Any

from tfdist.core.sets import without_padding
from tfdist.core.spaces import Spaces
from tfdist.live.serve.bodies import Schema, object_of, schema_of
from tfdist.version import __version__

LONGEST_STREAM = 200

_STREAM = {"type": ["string", "integer"], "maxLength": LONGEST_STREAM}
_ERRORS = {
    400: "The body is not JSON",
    401: "The bearer key is missing or wrong",
    408: "The body came too slowly",
    409: "The server only acts, and does not learn",
    413: "The body is too large",
    422: "A value does not fit",
    503: "With wait=true: the trainer takes no more decisions",
}


def request_schemas(spaces: Spaces) -> dict[str, Schema]:
    """Returns the schema of each POST's body, by its path."""
    observation = schema_of(without_padding(spaces.observation.space))
    mask: dict[str, Schema] = {}
    if spaces.masked:
        flags = {"type": "array", "items": {"enum": [True, False, 1, 0]}, "maxItems": spaces.mask_size}
        mask["mask"] = _or_null(flags | {"minItems": 1 if spaces.observation.chosen_set else spaces.mask_size})
    ending = {"observation": _or_null(observation), "truncated": _or_null({"type": "boolean"}), **mask}
    return {
        "/act": object_of({"observation": observation}, {**mask, "stream": _or_null(_STREAM)}),
        "/reward": object_of({"id": {"type": "integer"}, "reward": {"type": "number"}}),
        "/end_episode": object_of({"stream": _STREAM}, ending),
    }


def describe_api(spaces: Spaces) -> dict[str, Any]:
    bodies = request_schemas(spaces)
    decision = {
        "id": {"type": ["integer", "null"]},
        "action": schema_of(spaces.action.space),
        "probability": {"type": ["number", "null"]},
        "policy_version": {"type": ["integer", "null"]},
    }
    posts = {
        "/act": ("Choose an action", object_of(decision)),
        "/reward": ("Report a decision's reward", object_of({"accepted": {"type": "boolean"}})),
        "/end_episode": ("End a stream's episode", object_of({})),
    }
    paths = {path: {"post": _operation(*post, bodies[path])} for path, post in posts.items()}
    paths["/stats"] = {"get": _operation("Get the counters of the process that answers", {"type": "object"})}
    paths["/healthz"] = {"get": _operation("Check that the server answers", object_of({})) | {"security": []}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "tfdist serve", "version": __version__},
        "paths": paths,
        "security": [{"key": []}],
        "components": {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _operation(summary: str, reply: Schema, body: Schema | None = None) -> dict[str, Any]:
    error = _json(object_of({"error": {"type": "string"}}))
    responses = {str(code): {"description": text, **error} for code, text in _ERRORS.items() if body or code == 401}
    operation = {"summary": summary, "responses": {"200": {"description": "Done", **_json(reply)}, **responses}}
    return operation | ({"requestBody": {"required": True, **_json(body)}} if body else {})


def _json(schema: Schema) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}


def _or_null(schema: Schema) -> Schema:
    return {"anyOf": [schema, {"type": "null"}]}
