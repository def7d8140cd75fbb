"""What surrounds every route: access, the body's limits, OpenAI's error objects, and cancelling on a disconnect."""

import asyncio
import logging
import traceback
from contextlib import AsyncExitStack
from http import HTTPStatus
from typing import Any

import nats.errors
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stagemesh.bus.calls import unreachable
from stagemesh.errors import RequestError
from stagemesh.settings import MB, Settings
from stagemesh_gateway import access, budget

log = logging.getLogger(__name__)

SILENCE = 60  # seconds for which a client may stop in the middle of a request
BODY_COPIES = 3  # as bytes, as text and decoded
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def as_request_error(problem: Exception, path: str) -> RequestError:
    if isinstance(problem, RequestError):
        return problem
    if isinstance(problem, nats.errors.Error):
        return unreachable()
    log.error("%r failed", path, exc_info=problem)
    return RequestError("The gateway failed; its log has the cause.", status=500)


def error_body(error: RequestError, omni: bool = False) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else _TYPES.get(error.status, "invalid_request_error")
    message, param = (text and text.encode(errors="replace").decode() for text in (error.message, error.param))
    if omni:
        kind = HTTPStatus(error.status).phrase.title().replace(" ", "").removesuffix("Error") + "Error"
    return {"error": {"message": message, "type": kind, "param": param, "code": error.status if omni else error.code}}


class Guard:
    """Routes find an exit stack in `scope["cleanup"]`, which unwinds however the exchange ends."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = False

        async def write(message: Message) -> None:
            nonlocal started
            started, body = True, message.get("body", b"")
            if len(body) <= MB:
                return await send(message)
            budget.charge(len(body), refuse=False)  # and in pieces, so that it counts until the client has taken it
            for start in range(0, len(body), MB):
                more = message.get("more_body") or start + MB < len(body)
                await send({**message, "body": body[start : start + MB], "more_body": more})
            return None

        try:
            headers = Headers(scope=scope)
            access.check(self._settings, scope["path"], headers)
            with budget.account(self._settings):
                if (body := await self._read(headers, receive)) is not None:
                    await self._serve(scope, body, receive, write)
        except Exception as problem:
            error = as_request_error(problem, scope["path"])
            traceback.clear_frames(problem.__traceback__)  # they hold the body
            if not started:  # else returning drops the connection, so that a cut-off file never looks whole
                retry = {"Retry-After": "1"} if error.status in (429, 503) else None
                await JSONResponse(error_body(error, self._settings.omni), error.status, retry)(scope, receive, send)
        return None

    async def _read(self, headers: Headers, receive: Receive) -> bytes | None:
        if headers.get("content-encoding", "identity").lower() != "identity":
            raise RequestError("A compressed body is not supported; leave out Content-Encoding.", status=415)
        limit, declared = self._settings.max_body_mb, int(headers.get("content-length", 0))
        pieces, size = [], 0
        while max(size, declared) <= limit * MB:
            try:
                async with asyncio.timeout(SILENCE):
                    message = await receive()
            except TimeoutError:
                raise RequestError(f"The request's body stopped for {SILENCE} s.", status=408) from None
            if message["type"] == "http.disconnect":
                return None
            budget.charge(BODY_COPIES * len(message["body"]))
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
