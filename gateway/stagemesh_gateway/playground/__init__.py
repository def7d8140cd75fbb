"""The page at /. It is these files as they are, and calls the same routes as any client."""

from functools import cache
from importlib.resources import files

from fastapi import Request, Response

from stagemesh.errors import RequestError

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    # Even if a model's words were ever taken for markup, they could run nothing and reach no other host.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' blob: data:; media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@cache
def _contents() -> dict[str, bytes]:
    return {one.name: one.read_bytes() for one in files(__name__).iterdir() if one.name.rpartition(".")[2] in _TYPES}


async def page(request: Request) -> Response:
    if (name := request.path_params.get("name", "index.html")) not in _contents():
        raise RequestError("The playground has no such file.", status=404)
    return Response(_contents()[name], 200, _HEADERS, _TYPES[name.rpartition(".")[2]])
