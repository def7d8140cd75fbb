"""Who may call the gateway."""

import hmac
import re
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from stagemesh.errors import RequestError
from stagemesh.settings import Settings

OPEN_PATHS = ("/health", "/live", "/ready")
IMAGE_FILES = "/v1/images/files/"  # a browser sends no key for these; their names cannot be guessed
PLAYGROUND = "/playground/"  # static files. The page asks for the key
# An address, or a name that no stranger can register and then point at this machine.
_PRIVATE_HOST = re.compile(r"[\d.]+|\[[\da-f:.]+\]|[^.]*|.+\.(localhost|local|internal|svc|home\.arpa)")


def check(settings: Settings, path: str, headers: Headers) -> None:
    if path in OPEN_PATHS or path == "/" or path.startswith((IMAGE_FILES, PLAYGROUND)):
        return
    if settings.api_key:
        _check_key(settings.api_key, headers)
    else:
        _keep_web_pages_out(settings, headers)


def _check_key(key: str, headers: Headers) -> None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), key.encode()):
        message = "Missing or incorrect API key. Send the server's as `Authorization: Bearer KEY`, or as `api_key`."
        raise RequestError(message, status=401, code="invalid_api_key")


def _keep_web_pages_out(settings: Settings, headers: Headers) -> None:
    """Any page in the user's browser can post to a private address, and with its own DNS can read the reply too."""
    host, public = headers.get("host", "").lower(), urlsplit((settings.public_url or "").lower())
    name = re.sub(r"\.?(:\d+)?$", "", host, count=1)
    known = {public.hostname, settings.host.lower(), *map(str.lower, settings.allowed_hosts)}
    if not (_PRIVATE_HOST.fullmatch(name) or known & {name, "*"}):
        message = f"This server has no API key, so {name[:100]!r} must be listed in STAGEMESH_ALLOWED_HOSTS."
        raise RequestError(message, status=403, code="host_not_allowed")
    origin = headers.get("origin")
    own = origin is None or origin.lower().partition("://")[2] in {host, public.netloc} - {""}
    if not (own or {origin, "*"} & set(settings.allowed_origins)):
        message = f"Web pages from {str(origin)[:100]!r} must be listed in STAGEMESH_ALLOWED_ORIGINS."
        raise RequestError(message, status=403, code="origin_not_allowed")
