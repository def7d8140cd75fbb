"""From bytes to a checked body, with errors that name the field."""

import json
from collections.abc import Collection
from functools import cache
from typing import Any

import msgspec
from pydantic import BaseModel, ValidationError
from starlette.datastructures import UploadFile
from starlette.requests import Request

from stagemesh import typos
from stagemesh.errors import RequestError

MAX_DEPTH, MAX_VALUES, MAX_CONTAINERS = 64, 1_100_000, 50_000
MAX_FILES = 20
Files = dict[str, list[tuple[bytes, str]]]  # by field: the content and the media type of each


def parse[T: BaseModel](kind: type[T], raw: bytes) -> T:
    return validate(kind, read_object(raw))


def read_object(raw: bytes | str) -> dict[str, Any]:
    try:
        if not isinstance(data := _load(raw if isinstance(raw, str) else raw.decode(json.detect_encoding(raw))), dict):
            raise ValueError("expected an object")
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}") from None
    return data


def from_form(value: Any) -> Any:
    """A form holds an object or a list as JSON text."""
    return _load(value) if isinstance(value, str) and value.lstrip()[:1] in ("{", "[") else value


def _load(text: str) -> Any:
    _check_size(text)
    try:
        _check_depth(data := json.loads(text))
        msgspec.msgpack.encode(data)  # what the bus cannot carry: lone surrogates, and integers over 64 bits
    except RecursionError:
        raise RequestError(f"The JSON is nested more than {MAX_DEPTH} deep.") from None
    except OverflowError as error:
        raise ValueError(error) from None
    return data


def _check_size(text: str) -> None:
    """Before parsing: as Python's objects, millions of tiny values take thirty times the room, and seconds."""

    def too_many(part: str) -> bool:
        return part.count(",") > MAX_VALUES or part.count("[") + part.count("{") > MAX_CONTAINERS

    if len(text) > MAX_CONTAINERS and too_many(text):  # they may all be inside strings
        plain = text.replace("\\\\", "").replace('\\"', "")
        if plain.count('"') > 2 * MAX_VALUES or too_many("".join(plain.split('"')[::2])):
            message = f"The JSON has over {MAX_VALUES:,} values, or over {MAX_CONTAINERS:,} objects and arrays."
            raise RequestError(message, status=413)


async def read_body[T: BaseModel](request: Request, kind: type[T], file_fields: Collection[str]) -> tuple[T, Files]:
    """JSON, or a form."""
    if "form" not in request.headers.get("content-type", "").lower() or (await request.body()).lstrip()[:1] == b"{":
        return parse(kind, await request.body()), {}
    return await _read_form(request, kind, [field for field in file_fields if field in kind.model_fields], MAX_FILES)


async def read_form[T: BaseModel](
    request: Request, kind: type[T], file_field: str
) -> tuple[T, tuple[bytes, str] | None]:
    """The fields of a form, and its one file."""
    body, files = await _read_form(request, kind, [file_field], 1)
    return body, files[file_field][0] if files else None


async def _read_form[T: BaseModel](
    request: Request, kind: type[T], file_fields: Collection[str], most: int
) -> tuple[T, Files]:
    """OpenAI's SDK writes a list as `name[]`, and an object as `name[key]`."""
    fields, files = dict[str, Any](), Files()
    async with request.form(max_files=most, max_fields=64, max_part_size=len(await request.body()) + 1) as form:
        for key, value in form.multi_items():
            name, *path = key.replace("]", "").split("[")
            if isinstance(value, UploadFile) and name in file_fields:
                files.setdefault(name, []).append((await value.read(), value.content_type or ""))
            elif name in file_fields and name not in kind.model_fields and value:
                raise RequestError(f"`{name}` must be a file.", name)
            elif value != "":
                _put(fields, [name, *(path or [""] * (name in file_fields))], value)
    return validate(kind, fields), files


def _put(fields: dict[str, Any], path: list[str], value: Any) -> None:
    name, *rest = path
    if len(rest) > 4 or (
        rest and not isinstance(fields.setdefault(name, {} if rest[0] else []), dict if rest[0] else list)
    ):
        raise RequestError(f"The form's field `{name[:100]}` is given in two shapes, or nested too deep.", name[:100])
    if not rest:
        fields[name] = value
    elif rest[0]:
        _put(fields[name], rest, value)
    else:
        fields[name].append({rest[-1]: value} if rest[-1] else value)


def _check_depth(data: Any) -> None:
    level = [data] if isinstance(data, dict | list) else []
    for _ in range(MAX_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return
    raise RecursionError


def validate[T: BaseModel](kind: type[T], data: dict[str, Any], within: str = "") -> T:
    try:
        return kind.model_validate(data)
    except ValidationError as errors:
        # A mistyped key also leaves the right one missing, and it is the typo that must be named.
        error, *others = errors.errors(include_input=False)
        if error["type"] == "missing":
            error = next((one for one in others if one["type"] == "extra_forbidden"), error)
        param = ".".join(filter(None, (within, _locate(data, error["loc"]))))
        if error["type"] == "extra_forbidden":
            key, schemas = str(error["loc"][-1]), _schemas(kind)
            known = (name for one in (schemas[1:] if error["loc"][1:] else schemas[:1]) for name in one if name != key)
            message = f"`{param}` is not supported.{typos.hint(key, known, 0.8)}"
            raise RequestError(message, param, code="unsupported_parameter") from None
        raise RequestError(f"Invalid `{param}`: {error['msg']}.", param) from None


@cache
def _schemas(kind: type[BaseModel]) -> list[list[str]]:
    """The fields of a body, and then those of each object that it may hold."""
    schema = kind.model_json_schema()
    return [list(one.get("properties", ())) for one in (schema, *schema.get("$defs", {}).values())]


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
