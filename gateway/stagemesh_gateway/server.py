"""The gateway's process: its socket, and the limits on a connection that come before any request."""

import asyncio
import logging
import socket

import PIL.Image
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from stagemesh import connections, heap
from stagemesh.observe import logs, traces
from stagemesh.settings import Settings
from stagemesh_gateway.app import create_app
from stagemesh_gateway.guard import SILENCE
from stagemesh_gateway.mesh import Mesh
from stagemesh_gateway.sockets import DRAIN, MAX_MESSAGE

log = logging.getLogger(__name__)

MAX_HEAD = 64 << 10


class _Protocol(HttpToolsProtocol):
    """uvicorn takes headers of any size, for any time, and all before the key can be checked."""

    _head: int | None = None  # bytes of a head that is not yet whole
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(SILENCE, transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)
        if self.transport.get_protocol() is not self:  # it has become a WebSocket
            return
        if self._head is not None:
            self._head += len(data)
            if self._head > MAX_HEAD:
                self.send_400_response(f"The request's headers are over the limit of {MAX_HEAD >> 10} KB.")
        if self._head is not None or not self.cycle or self.cycle.response_complete:
            self._timer = self._timer or self.loop.call_later(self.timeout_keep_alive, self.transport.abort)

    def on_message_begin(self) -> None:
        self._head = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head = None
        self._stop_timer()
        super().on_headers_complete()

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None


class _SocketProtocol(WebSocketsSansIOProtocol):
    def shutdown(self) -> None:
        """uvicorn would close at once, in the middle of a reply."""
        if self.handshake_complete and not self.close_sent:
            self.queue.put_nowait({"type": DRAIN})  # type: ignore[arg-type, misc]
        else:
            super().shutdown()


async def run(settings: Settings) -> None:
    traces.start("stagemesh gateway")
    heap.keep_small()
    PIL.Image.MAX_IMAGE_PIXELS = None  # `max_pixels` takes its place
    config = uvicorn.Config(
        create_app(await Mesh.open(settings)), settings.host, settings.port, http=_Protocol,
        ws=_SocketProtocol, ws_max_size=MAX_MESSAGE, ws_per_message_deflate=False, ws_ping_timeout=SILENCE,
        log_config=None, log_level="warning", access_log=False, timeout_graceful_shutdown=int(settings.gateway_drain),
        timeout_keep_alive=75,  # longer than clients and proxies keep theirs, so that they never race our close
    )  # fmt: skip
    logs.guard(settings)
    connections.allow_many()
    listener = connections.listen(settings, shared=settings.gateways > 1)
    # The kernel drops a client that takes nothing for this long. No close from here could get past what is unsent.
    milliseconds = min(2**31 - 1, int(1000 * max(2, settings.request_timeout)))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    if not settings.replica_list:  # `serve` tells of it itself
        log.info("listening on %s; /health answers 200 once every stage is ready", settings.url)
    await uvicorn.Server(config).serve([listener])
