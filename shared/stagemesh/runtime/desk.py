"""Where a worker answers operators: their orders over the broker, and their probes over HTTP."""

import asyncio
import logging
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
import nats.errors
from nats.aio.msg import Msg

from stagemesh.bus import orders, wire
from stagemesh.bus.connection import Bus
from stagemesh.bus.orders import Order, Outcome
from stagemesh.errors import SetupError
from stagemesh.runtime.host import Host
from stagemesh.runtime.sleeper import Sleeper

log = logging.getLogger(__name__)

KEPT = 60  # seconds for which a large answer can be fetched


class Desk:
    def __init__(self, bus: Bus, hosts: Mapping[str, Host], sleepers: Mapping[str, Sleeper]) -> None:
        self._bus, self._hosts, self._sleepers = bus, hosts, sleepers
        self._profiling = asyncio.Lock()  # a process has one profiler

    async def serve(self) -> None:
        subscription = await self._bus.nc.subscribe(orders.subject(self._bus.id))
        async with asyncio.TaskGroup() as group:
            async for message in subscription.messages:
                group.create_task(self._answer(message))

    async def _answer(self, message: Msg) -> None:
        try:
            outcome = await self._obey(msgspec.msgpack.decode(message.data, type=Order))
        except Exception as error:
            log.exception("an operator's order failed")
            outcome = Outcome(f"{type(error).__name__}: {error}")
        pool = self._bus.pool
        with suppress(nats.errors.Error):
            await message.respond(msgspec.msgpack.encode(wire.store(pool, key := f"order-{id(message)}", outcome)))
        await asyncio.sleep(KEPT)
        pool.release(key)

    async def _obey(self, order: Order) -> Outcome:
        if order.kind == "profile":
            return await self._profile(self._hosts[order.stage], order.seconds)
        sleeper = self._sleepers[order.stage]
        await (sleeper.sleep() if order.kind == "sleep" else sleeper.wake())
        return Outcome()

    async def _profile(self, host: Host, seconds: float) -> Outcome:
        if self._profiling.locked() or host.state != "awake":
            return Outcome("it is being profiled already" if host.state == "awake" else "it is asleep")
        async with self._profiling:
            with tempfile.TemporaryDirectory() as folder, host.kept_awake():
                recording = ExitStack()
                save = await host.call(lambda: recording.enter_context(host.stage.profile()))
                await asyncio.sleep(seconds)
                await host.call(recording.close)
                await asyncio.to_thread(save, Path(folder))
                return Outcome(files={file.name: file.read_bytes() for file in Path(folder).iterdir()})


async def answer_probes(port: int, ready: Callable[[], bool]) -> None:
    """/live answers while the event loop runs, even during a load. /ready says whether the worker takes jobs."""
    from aiohttp import web

    async def probe(request: web.BaseRequest) -> web.Response:
        status = {"/live": 200, "/ready": 200 if ready() else 503}.get(request.path, 404)
        return web.Response(status=status)

    await (runner := web.ServerRunner(web.Server(probe, access_log=None))).setup()
    try:
        await web.TCPSite(runner, port=port).start()
    except OSError as error:
        raise SetupError(f"cannot listen on the probe_port {port}: {error.strerror}") from None
