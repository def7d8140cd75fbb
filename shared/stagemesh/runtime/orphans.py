"""Cancels the requests of a gateway that has died."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress

from stagemesh.bus import logs
from stagemesh.bus.connection import Bus
from stagemesh.errors import RequestError
from stagemesh.messages import Request

log = logging.getLogger(__name__)

DEAD = 30  # a gateway is pinged once a second, and is dead when its misses in a row add up to this
WEIGHTS = {"absent": 6, "silent": 1}  # one that is connected may only be frozen, and may still have its clients
AFTER_OUTAGE = 10  # seconds that a gateway has to find the broker again
FORGOTTEN = 100 * DEAD


class Orphans:
    def __init__(self, bus: Bus, requests: Callable[[], Iterable[Request]]) -> None:
        self._bus, self._requests = bus, requests
        self._misses: dict[str, int] = {}

    async def check(self, request: Request) -> None:
        """Cancels a request at every stage if its gateway is known to be dead, and else has that gateway watched."""
        if not request.gateway or self._misses.setdefault(request.gateway, 0) < DEAD:
            return
        if await self._bus.ping(request.gateway) != "alive" and self._bus.steady_for > AFTER_OUTAGE:
            log.info("request %s is cancelled, because its gateway is gone", request.id)
            with suppress(RequestError):
                await logs.close(self._bus, request)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(1)
            if not (gateways := [*self._misses.keys() | {one.gateway for one in self._requests()} - {""}]):
                continue
            own, *answers = await asyncio.gather(*(self._bus.ping(peer) for peer in (self._bus.id, *gateways)))
            trusted = own == "alive" and self._bus.steady_for > AFTER_OUTAGE
            for gateway, answer in zip(gateways, answers, strict=True):
                before = self._misses.pop(gateway, 0)
                if answer != "alive" and before < FORGOTTEN:
                    self._misses[gateway] = before + WEIGHTS[answer] if trusted else 0
            await asyncio.gather(*(self.check(one) for one in self._requests() if one.gateway in self._misses))
