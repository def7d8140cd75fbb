"""Whole and streamed responses."""

from collections.abc import AsyncIterator, Callable
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from stagemesh.errors import RequestError
from stagemesh_gateway.guard import error_body

DONE = b"data: [DONE]\n\n"
_encode = msgspec.json.Encoder().encode


def json_reply(content: Any, status: int = 200) -> Response:
    return Response(_encode(content), status, media_type="application/json")


def sse(content: Any) -> bytes:
    return b"data: " + _encode(content) + b"\n\n"


class Stream(Response):
    """Holds the status back until there is something to send, so that a refusal by a stage is a real 4xx."""

    def __init__(
        self,
        pieces: AsyncIterator[bytes],
        media_type: str,
        on_error: Callable[[RequestError], bytes] | None = None,
        headers: dict[str, str] | None = None,
        status: int = 200,
    ) -> None:
        """`headers` may be added to until the first piece."""
        self._pieces, self._on_error, self._extra = pieces, on_error, {} if headers is None else headers
        self.status_code, self.media_type, self.background = status, media_type, None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def write(body: bytes, more: bool) -> None:
            nonlocal started
            if not started:
                started = True
                self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"} | self._extra)
                await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": body, "more_body": more})

        last = b""
        try:
            async for piece in self._pieces:
                if piece:
                    await write(piece, True)
        except RequestError as error:
            if not started or not self._on_error:
                raise
            last = self._on_error(error)
        await write(last, False)


def event_stream(pieces: AsyncIterator[bytes], omni: bool = False) -> Stream:
    return Stream(pieces, "text/event-stream", lambda error: sse(error_body(error, omni)))
