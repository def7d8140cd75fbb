"""What surrounds every WebSocket: access, errors as events, limits, and an end that waits for the present reply."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Coroutine, Mapping
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from typing import Any, ClassVar

import msgspec
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from stagemesh.errors import RequestError
from stagemesh.settings import MB
from stagemesh_gateway import access, budget, dialect, exchange
from stagemesh_gateway.generation import Json
from stagemesh_gateway.guard import as_request_error, error_body
from stagemesh_gateway.mesh import Mesh
from stagemesh_gateway.parsing import read_object

MAX_MESSAGE = 16 * MB
DRAIN = "stagemesh.drain"  # the type of a message from our own server, which is stopping
_KEY = "openai-insecure-api-key."  # a browser can set no header, so OpenAI's clients put the key in a subprotocol
_RESTARTING, _REFUSED = 1012, 1008


class Talk(ABC):
    """One connection. `handle` must return quickly, and leaves long work to `spawn`."""

    IDLE: ClassVar[float]  # seconds with no message and no work, after which it is closed

    def __init__(self, scope: Scope, send: Send) -> None:
        self.scope, self.mesh, self._send = scope, Mesh.of(scope), send
        self.ending = False  # it takes no more messages, and closes once its work is done
        self._tasks: set[asyncio.Task[Any]] = set()

    async def open(self) -> None:  # noqa: B027
        """An error here is sent, and closes the connection."""

    @abstractmethod
    async def handle(self, event: Json) -> None: ...

    @abstractmethod
    async def refuse(self, error: RequestError, event: Json) -> None: ...

    async def send(self, content: Json | bytes) -> None:
        data = {"bytes": content} if isinstance(content, bytes) else {"text": msgspec.json.encode(content).decode()}
        with suppress(OSError, RuntimeError):  # the client has left, which the next message says
            await self._send({"type": "websocket.send", **data})

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def briefly(self) -> AbstractContextManager[None]:
        """What is decoded within this counts against the gateway's memory only until its end."""
        return budget.account(self.mesh.settings)

    @asynccontextmanager
    async def request(self) -> AsyncIterator[Scope]:
        """Holds one call to a model, as an HTTP exchange would. Any failure comes out as a RequestError."""
        try:
            with self.briefly():
                async with exchange.over_socket(self.scope) as scope:
                    yield scope
        except Exception as problem:
            raise as_request_error(problem, self.scope["path"]) from None

    async def _take(self, data: str | bytes) -> None:
        event = Json()
        try:
            await self.handle(event := read_object(data))
        except Exception as problem:
            await self.refuse(as_request_error(problem, self.scope["path"]), event)

    async def run(self, receive: Receive) -> int | None:
        """Returns the code to close with, or None if the client has closed."""
        try:
            await self.open()
        except RequestError as error:
            await self.refuse(error, {})
            return _REFUSED
        code, quiet = 1000, 0
        try:
            while self._tasks if self.ending else quiet < self.IDLE:
                with suppress(TimeoutError):
                    quiet = 0 if self._tasks else quiet + 1
                    async with asyncio.timeout(0.05 if self.ending else 1):
                        message = await receive()
                    if message["type"] == "websocket.disconnect":
                        return None
                    if message["type"] == DRAIN:
                        code, self.ending = _RESTARTING, True
                    elif not self.ending:
                        await self._take(message.get("text") or message.get("bytes") or "")
                    quiet = 0
            if not self.ending:
                await self.refuse(RequestError(f"Nothing was sent for {self.IDLE:g} s.", code="session_expired"), {})
            return code
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)


class Sockets:
    def __init__(self, app: ASGIApp, routes: Mapping[str, type[Talk]]) -> None:
        self._app, self._routes = app, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "websocket":
            return await self._app(scope, receive, send)
        await receive()
        settings, offered, path = Mesh.of(scope).settings, scope["subprotocols"], scope["path"]
        headers = MutableHeaders(raw=[(name.lower(), value) for name, value in scope["headers"]])
        for key in (one.removeprefix(_KEY) for one in offered if one.startswith(_KEY)):
            headers["authorization"] = f"Bearer {key}"
        try:
            if path not in self._routes:
                raise RequestError(f"No WebSocket is at {path[:200]}.{dialect.advice(path)}", status=404)
            access.check(settings, path, Headers(raw=headers.raw))
        except RequestError as error:
            return await JSONResponse(error_body(error, settings.omni), error.status)(scope, receive, send)
        await send({"type": "websocket.accept", "subprotocol": "realtime" if "realtime" in offered else None})
        with budget.account(settings):
            code = await self._routes[path]({**scope, "headers": headers.raw}, send).run(receive)
        with suppress(OSError, RuntimeError):
            if code:
                await send({"type": "websocket.close", "code": code})
        return None
