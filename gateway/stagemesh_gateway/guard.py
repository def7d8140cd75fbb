"""What surrounds every route: the API key, the body limit, OpenAI's error objects, and cancelling on a disconnect."""

import asyncio
import hmac
import logging
from contextlib import AsyncExitStack
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stagemesh.errors import RequestError
from stagemesh.settings import MB, Settings

log = logging.getLogger(__name__)

OPEN_PATHS = ("/health", "/live", "/ready")
IMAGE_FILES = "/v1/images/files/"  # a browser sends no key for these; their names cannot be guessed
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def error_body(error: RequestError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else _TYPES.get(error.status, "invalid_request_error")
    message, param = (text and text.encode(errors="replace").decode() for text in (error.message, error.param))
    return {"error": {"message": message, "type": kind, "param": param, "code": error.code}}


class Guard:
    """Routes find an exit stack in `scope["cleanup"]`, which unwinds however the exchange ends."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = False

        async def note_start(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        try:
            headers = Headers(scope=scope)
            self._authorise(scope["path"], headers)
            if (body := await self._read(headers, receive)) is not None:
                await self._serve(scope, body, receive, note_start)
        except Exception as problem:
            if isinstance(problem, RequestError):
                error = problem
            else:
                log.exception("%s failed", scope["path"])
                error = RequestError("The gateway failed; its log has the cause.", status=500)
            if not started:  # else returning drops the connection, so that a cut-off file never looks whole
                retry = {"Retry-After": "1"} if error.status in (429, 503) else None
                await JSONResponse(error_body(error), error.status, retry)(scope, receive, send)
        return None

    def _authorise(self, path: str, headers: Headers) -> None:
        if (key := self._settings.api_key) and path not in OPEN_PATHS and not path.startswith(IMAGE_FILES):
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), key.encode()):
                raise RequestError("Missing or incorrect API key.", status=401, code="invalid_api_key")

    async def _read(self, headers: Headers, receive: Receive) -> bytes | None:
        limit, declared = self._settings.max_body_mb, int(headers.get("content-length", 0))
        pieces, size = [], 0
        while max(size, declared) <= limit * MB:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            pieces.append(message["body"])
            size += len(message["body"])
            if not message.get("more_body") and size <= limit * MB:
                return b"".join(pieces)
        raise RequestError(f"The request body is over the limit of {limit} MB.", status=413)

    async def _serve(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        unread: asyncio.Queue[Message] = asyncio.Queue()
        unread.put_nowait({"type": "http.request", "body": body})

        async def expire_on_disconnect() -> None:
            await receive()
            exchange.reschedule(0)

        async with AsyncExitStack() as scope["cleanup"]:
            try:
                async with asyncio.timeout(None) as exchange:
                    watcher = asyncio.create_task(expire_on_disconnect())
                    try:
                        await self._app(scope, unread.get, send)
                    finally:
                        watcher.cancel()
            except TimeoutError:
                if not exchange.expired():
                    raise
