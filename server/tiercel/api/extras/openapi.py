"""GET /openapi.json, generated from the route table and the request types."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import falcon
import msgspec

from tiercel import __version__
from tiercel.api.http.errors import OLLAMA_PATH_PREFIX
from tiercel.api.http.request import Request
from tiercel.api.http.upload import Upload
from tiercel.api.translation.fields import Json

_ERROR_SCHEMA = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["message", "type"],
            "properties": {
                "message": {"type": "string"},
                "type": {"type": "string"},
                "param": {"type": ["string", "null"]},
                "code": {"type": ["string", "null"]},
            },
        }
    },
}
_RESPONSES = {
    "200": {"description": "The response; server-sent events if the request sets `stream`."},
    "default": {
        "description": "An error.",
        "content": {falcon.MEDIA_JSON: {"schema": {"$ref": "#/components/schemas/Error"}}},
    },
}
_OLLAMA_ERROR_SCHEMA = _ERROR_SCHEMA | {"properties": {"error": {"type": "string"}}}
_OLLAMA_RESPONSES = {
    "200": {"description": "The response; a generation is JSON lines unless `stream` is false."},
    "default": {
        "description": "An error.",
        "content": {falcon.MEDIA_JSON: {"schema": _OLLAMA_ERROR_SCHEMA}},
    },
}
_MEDIA_TYPES = {"json": falcon.MEDIA_JSON, "form": falcon.MEDIA_MULTIPART}


class Route(NamedTuple):
    path: str
    resource: object
    suffix: str | None = None

    def iter_responders(self) -> Iterator[tuple[str, Any]]:
        for method in ("get", "post", "delete"):
            name = "_".join(filter(None, ["on", method, self.suffix]))
            if hasattr(self.resource, name):
                yield method, getattr(self.resource, name)


class OpenApiResource:
    def __init__(self, routes: list[Route]) -> None:
        self._routes = routes

    def on_get(self, request: Request, response: falcon.Response) -> None:
        response.data = self._document

    @cached_property
    def _document(self) -> bytes:
        operations = [
            (route, *responder) for route in self._routes for responder in route.iter_responders()
        ]
        input_types = list(
            dict.fromkeys(
                responder.input_type
                for *_, responder in operations
                if hasattr(responder, "input_type")
            )
        )
        references, components = msgspec.json.schema_components(
            input_types, ref_template="#/components/schemas/{name}", schema_hook=_get_upload_schema
        )
        paths: dict[str, Json] = {}
        for route, method, responder in operations:
            path = route.path.replace(":path}", "}")
            parameters = [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in re.findall(r"\{(\w+)\}", path)
            ]
            is_ollama = path.startswith(OLLAMA_PATH_PREFIX)
            operation = {
                "operationId": method + re.sub(r"\W+", "_", path).rstrip("_"),
                "summary": responder.__doc__,
                "parameters": parameters,
                "responses": _OLLAMA_RESPONSES if is_ollama else _RESPONSES,
            }
            if hasattr(responder, "input_type"):
                schema = references[input_types.index(responder.input_type)]
                if responder.input_location == "query":
                    parameters += _describe_query_parameters(
                        components[schema["$ref"].rpartition("/")[2]]
                    )
                else:
                    content = {_MEDIA_TYPES[responder.input_location]: {"schema": schema}}
                    operation["requestBody"] = {"required": True, "content": content}
            paths.setdefault(path, {})[method] = operation
        return msgspec.json.encode(
            {
                "openapi": "3.1.0",
                "info": {"title": "Tiercel", "version": __version__},
                "paths": paths,
                "components": {"schemas": components | {"Error": _ERROR_SCHEMA}},
            }
        )


def _get_upload_schema(custom_type: type) -> Json:
    assert custom_type is Upload
    return {"type": "string", "format": "binary"}


def _describe_query_parameters(schema: Json) -> list[Json]:
    return [
        {"name": name, "in": "query", "required": name in schema["required"], "schema": field}
        for name, field in schema["properties"].items()
    ]
