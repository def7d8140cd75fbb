"""The OpenAPI document, from the table of routes and the models that check their bodies."""

import re
from collections.abc import Awaitable, Callable, Sequence
from importlib.metadata import version
from typing import NamedTuple

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.requests import Request
from starlette.responses import Response

from stagemesh_gateway.generation import Json

_TEXT, _NULLABLE = {"type": "string"}, {"type": ["string", "null"]}
_ERROR = {"type": "object", "properties": {"message": _TEXT, "type": _TEXT, "param": _NULLABLE, "code": _NULLABLE}}


class Route(NamedTuple):
    method: str
    path: str
    endpoint: Callable[[Request], Awaitable[Response]]
    summary: str
    fields: type[BaseModel] | None = None  # of the body of a POST, or the query of a GET
    files: Sequence[str] = ()  # the fields that are files in a form


def _request(route: Route, schemas: Json) -> Json:
    assert route.fields
    schema = schemas[route.fields.__name__]
    if route.method == "GET":
        return {"parameters": [{"name": k, "in": "query", "schema": v} for k, v in schema["properties"].items()]}
    content, own = {}, [name for name in route.files if name in route.fields.model_fields]
    if own or not route.files:  # a file that has a field may be a URL instead
        content["application/json"] = {"schema": {"$ref": f"#/components/schemas/{route.fields.__name__}"}}
    if route.files:
        files = {name: _TEXT | {"format": "binary"} for name in own or route.files}
        content["multipart/form-data"] = {"schema": schema | {"properties": schema["properties"] | files}}
    return {"requestBody": {"required": True, "content": content}}


def document(routes: Sequence[Route], keyed: bool) -> Json:
    models = [(route.fields, "validation") for route in routes if route.fields]
    schemas = models_json_schema(models, ref_template="#/components/schemas/{model}")[1]["$defs"]  # type: ignore[arg-type]
    schemas["Error"] = {"type": "object", "properties": {"error": _ERROR}}
    error = {
        "description": "An error",
        "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}},
    }
    paths: dict[str, Json] = {}
    for route in routes:
        path = route.path.replace(":path", "")
        operation: Json = {"summary": route.summary, "responses": {"200": {"description": "Done"}, "default": error}}
        operation |= _request(route, schemas) if route.fields else {}
        for name in re.findall(r"{(\w+)}", path):
            operation.setdefault("parameters", []).append(
                {"name": name, "in": "path", "required": True, "schema": _TEXT}
            )
        paths.setdefault(path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Stagemesh", "version": version("stagemesh")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}] if keyed else [],
    }
