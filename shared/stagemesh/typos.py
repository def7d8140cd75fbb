"""Says what to write in place of a name that is not known."""

import difflib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from stagemesh.errors import SetupError


def nearest(word: str, known: Iterable[str], cutoff: float = 0.66) -> str | None:
    folded = {name.lower(): name for name in known}
    return next((folded[one] for one in difflib.get_close_matches(word[:200].lower(), folded, 1, cutoff)), None)


def hint(word: str, known: Iterable[str], cutoff: float = 0.66) -> str:
    """A sentence to append, or nothing."""
    return f" Did you mean `{near}`?" if (near := nearest(word, known, cutoff)) else ""


def _structs(kind: Any) -> Iterator[Any]:
    if isinstance(kind, msgspec.inspect.StructType):
        yield kind
    for inner in getattr(kind, "types", ()):
        yield from _structs(inner)


def _keys(kind: type, path: str) -> list[str]:
    """Those of the struct at a path such as $.stages[...]."""
    found = list(_structs(msgspec.inspect.type_info(kind)))
    for step in re.findall(r"\.(\w+)", path):
        inner = [field.type for struct in found for field in struct.fields if field.encode_name == step]
        found = [struct for one in inner for struct in _structs(getattr(one, "value_type", one))]
    return [field.encode_name for struct in found for field in struct.fields]


def convert[T](data: Any, kind: type[T], where: str) -> T:
    try:
        return msgspec.convert(data, kind, str_keys=True)
    except msgspec.ValidationError as error:
        if not (unknown := re.fullmatch(r"Object contains unknown field `(.*?)`(?: - at `(.*)`)?", str(error), re.S)):
            raise SetupError(f"{where}: {error}") from None
        known = _keys(kind, unknown[2] or "")
        advice = hint(unknown[1], known) or f" Use one of: {', '.join(known)}."
        raise SetupError(f"{where}: unknown field `{unknown[1]}`.{advice}") from None
