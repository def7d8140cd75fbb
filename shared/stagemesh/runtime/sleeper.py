"""Puts a stage to sleep when it is idle or told to, and wakes it when a request needs it."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import nats.errors

from stagemesh.bus.connection import Bus
from stagemesh.bus.registry import Registry
from stagemesh.runtime.host import Host

log = logging.getLogger(__name__)

LOOK = 0.25  # seconds


class Loading:
    """Loaders change what a whole process shares, such as torch's default type, so nothing else computes meanwhile."""

    def __init__(self, hosts: Iterable[Host]) -> None:
        self._hosts, self._turn = list(hosts), asyncio.Lock()

    @asynccontextmanager
    async def alone(self, host: Host) -> AsyncIterator[None]:
        async with self._turn, AsyncExitStack() as others:
            for other in self._hosts:
                if other is not host:
                    await others.enter_async_context(other.pause())
            yield


class Sleeper:
    """A sleeper pulls no jobs, so one that is awake and has room always gets them first."""

    def __init__(self, bus: Bus, host: Host, fingerprint: str, loading: Loading, changed: Callable[[], None]) -> None:
        self._bus, self._host, self._loading, self._changed = bus, host, loading, changed
        self._names = host.meters.model, fingerprint, host.name
        self._tired, self._roused, self._moving = asyncio.Event(), asyncio.Event(), asyncio.Lock()
        self._registry, self._naps = Registry(bus), 0

    def rouse(self) -> None:
        self._roused.set()

    async def sleep(self) -> None:
        """Returns once the memory is free. If requests are waiting, it then wakes again."""
        if self._host.state != "asleep":
            naps = self._naps
            self._tired.set()
            while self._naps == naps:
                await asyncio.sleep(0.02)
        async with self._moving:
            pass

    async def wake(self) -> None:
        while self._host.state != "awake":
            self.rouse()
            await asyncio.sleep(0.02)

    async def run(self) -> None:
        host = self._host
        await self._registry.open()
        while True:
            while not self._tired.is_set() and (left := (host.sleep_after or math.inf) - host.idle_seconds) > 0:
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(left, 3600)):
                        await self._tired.wait()
            async with self._moving:
                self._tired.clear()
                self._roused.clear()
                self._naps += 1
                kept = await host.sleep(self._changed)
            log.info("stage %s is asleep%s", host.name, f"; its process still has {kept >> 20} MB" * bool(kept))
            await self._until_needed()
            started = time.monotonic()
            await host.wake(self._changed, self._loading.alone(host))
            log.info("stage %s is awake after %.1f s", host.name, time.monotonic() - started)

    async def _until_needed(self) -> None:
        registry = self._registry
        try:
            await registry.start()
            while not self._roused.is_set():
                with suppress(nats.errors.Error):
                    # Heartbeats may be 2 s old, which is too coarse to tell whether those that are awake have room.
                    load = await registry.stage(*self._names, registry.present())
                    if load.load and (await registry.stage(*self._names)).next_to_wake() == self._bus.id:
                        return
                await asyncio.sleep(LOOK)
        finally:
            registry.stop()
