"""Gives each HTTP exchange an id and a span, and records how it went: in the log, and as metrics."""

import logging
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stagemesh.client import Call
from stagemesh.errors import RequestError
from stagemesh.messages import Audio, Event, Text, Transcript
from stagemesh.observe import logs, metrics
from stagemesh.observe.traces import Span, Value
from stagemesh.playback import Player
from stagemesh_gateway.access import OPEN_PATHS

log = logging.getLogger(__name__)

_POLLED = (*OPEN_PATHS, "/metrics", "/v1/mesh", "/v1/mesh/load", "/v1/mesh/timeline")
_LEFT = 499


@dataclass
class Exchange:
    span: Span
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    began: float = field(default_factory=time.monotonic)
    fields: dict[str, Value] = field(default_factory=dict)
    calls: int = 0

    def next_id(self) -> str:
        """A batch makes several requests in one exchange."""
        self.calls += 1
        return self.id if self.calls == 1 else f"{self.id}_{self.calls - 1}"

    async def measured(self, call: Call, events: AsyncIterator[Event], live: bool) -> AsyncIterator[Event]:
        """Of several choices, the first is the one that is timed."""
        model, outputs, player, silent = call.model.name, call.plan.outputs, Player(), True
        async for event in events:
            choice, modality, chunks = event
            if not choice and modality == "audio":
                self._hear(event, (model, outputs["audio"]), player, live)
            elif silent and any(isinstance(chunk, Text | Transcript) for chunk in chunks or ()):
                silent = False
                metrics.FIRST_TOKEN.labels(model, outputs[modality]).observe(time.monotonic() - self.began)
                self.span.event("first token")
            yield event

    def _hear(self, event: Event, labels: tuple[str, str], player: Player, live: bool) -> None:
        now, chunks, before = time.monotonic(), event[2], player.underruns
        if chunks is None and player.seconds:
            metrics.REAL_TIME.labels(*labels).observe((now - self.began) / player.seconds)
        if seconds := sum(one.seconds for one in chunks or () if isinstance(one, Audio)):
            if not player.seconds:
                metrics.FIRST_AUDIO.labels(*labels).observe(now - self.began)
                self.span.event("first audio")
            player.add(seconds, now)
            metrics.AUDIO.labels(*labels).inc(seconds)
            metrics.UNDERRUNS.labels(*labels).inc(live * (player.underruns - before))


class Recorder:
    """Routes find their `Exchange` in the scope. Nothing that a client wrote is recorded, not even the path."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _POLLED:
            return await self._app(scope, receive, send)
        exchange, status = _begin(scope), _LEFT

        async def write(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", exchange.id.encode())]
            await send(message)

        try:
            return await self._app(scope, receive, write)
        finally:
            path = scope["route"].path_format if "route" in scope and status != 405 else None
            _record(exchange, scope["method"], path, status)


@asynccontextmanager
async def over_socket(connection: Scope) -> AsyncIterator[Scope]:
    """One request to a model, of the many that a WebSocket carries."""
    exchange, status = _begin(scope := dict(connection)), _LEFT
    try:
        async with AsyncExitStack() as scope["cleanup"]:
            yield scope
        status = 200
    except Exception as error:
        status = error.status if isinstance(error, RequestError) else 500
        raise
    finally:
        _record(exchange, "WS", scope["path"], status)


def _begin(scope: Scope) -> Exchange:
    headers = scope["headers"]
    parent = {k.decode(): v[:512].decode("latin-1") for k, v in headers if k in (b"traceparent", b"tracestate")}
    scope["exchange"] = exchange = Exchange(Span("HTTP", parent, "SERVER"))
    logs.request_id.set(exchange.id)
    return exchange


def _record(exchange: Exchange, method: str, path: str | None, status: int) -> None:
    seconds = time.monotonic() - exchange.began
    route = f"{method} {path}" if path else "other"
    metrics.REQUESTS.labels(route, status).inc()
    metrics.REQUEST_SECONDS.labels(route).observe(seconds)
    fields = exchange.fields | {"request": exchange.id}
    attributes: dict[str, Value] = {
        "http.request.method": method,
        "http.route": path or "",
        "http.response.status_code": status,
    }
    exchange.span.end(attributes | {f"stagemesh.{k}": v for k, v in fields.items()}, status >= 500, route)
    fields |= {"route": route, "status": status, "seconds": round(seconds, 4), **exchange.span.fields}
    log.info("request %s: %s gave %d in %.3f s", exchange.id, route, status, seconds, extra=fields)
