"""From bytes to a checked body, with errors that name the field."""

import json
from typing import Any, TypeVar

import msgspec
from pydantic import BaseModel, ValidationError
from starlette.datastructures import UploadFile
from starlette.requests import Request

from stagemesh.errors import RequestError

MAX_DEPTH, MAX_VALUES, MAX_CONTAINERS = 64, 1_100_000, 50_000
T = TypeVar("T", bound=BaseModel)


def parse(kind: type[T], raw: bytes) -> T:
    try:
        data = json.loads(raw)
        if not isinstance(data, dict):
            raise ValueError("expected an object")
        _check_shape(data)
        msgspec.msgpack.encode(data)  # what the bus cannot carry: lone surrogates, and integers over 64 bits
    except RecursionError:
        raise RequestError(f"The JSON is nested more than {MAX_DEPTH} deep.") from None
    except (ValueError, OverflowError) as error:
        raise RequestError(f"The body is not valid JSON: {error}") from None
    return validate(kind, data)


async def read_form(request: Request, kind: type[T], file_field: str) -> tuple[T, tuple[bytes, str] | None]:
    """The fields of a form, and the content and media type of its one file."""
    async with request.form(max_files=1, max_fields=64) as form:
        file = form.get(file_field)
        fields = {
            key.removesuffix("[]"): form.getlist(key) if key.endswith("[]") else form[key]
            for key in form
            if key != file_field and form[key] != ""
        }
        if isinstance(file, UploadFile):
            return validate(kind, fields), (await file.read(), file.content_type or "")
        if file:
            raise RequestError(f"`{file_field}` must be a file.", file_field)
        return validate(kind, fields), None


def _check_shape(data: Any) -> None:
    """Checking a million tiny messages one by one would block every other request."""
    level, values, containers = [data], 0, 0
    for _ in range(MAX_DEPTH):
        values, containers = values + sum(map(len, level)), containers + len(level)
        if values > MAX_VALUES or containers > MAX_CONTAINERS:
            message = f"The JSON has over {MAX_VALUES:,} values, or over {MAX_CONTAINERS:,} objects and arrays."
            raise RequestError(message, status=413)
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return
    raise RecursionError


def validate(kind: type[T], data: dict[str, Any]) -> T:
    try:
        return kind.model_validate(data)
    except ValidationError as errors:
        error = errors.errors(include_input=False)[0]
        param = _locate(data, error["loc"])
        if error["type"] == "extra_forbidden":
            raise RequestError(f"`{param}` is not supported.", param, code="unsupported_parameter") from None
        raise RequestError(f"Invalid `{param}`: {error['msg']}.", param) from None


def _locate(data: Any, location: tuple[int | str, ...]) -> str:
    """A path such as messages[0].content, without the steps that pydantic adds for the members of a union."""
    path, in_content = "", False
    for key in location:
        if in_content:  # this step is the part's `type`
            in_content = False
        elif isinstance(data, list) and isinstance(key, int):
            in_content = path.endswith(".content")
            path, data = f"{path}[{key}]", data[key]
        elif isinstance(data, dict) and "[" not in str(key):
            path, data = f"{path}.{key}", data.get(key)
    return path.removeprefix(".")
