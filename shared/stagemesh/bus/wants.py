"""Tells sleepers and autoscalers of requests that no queue shows yet, so that a request's stages start together."""

import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import nats.errors

from stagemesh.bus.connection import Bus

SUBJECT = "sm.want"
LASTS = 2.5  # seconds; a request that still waits says so each second


async def tell(bus: Bus, request: str, fingerprint: str, stages: Iterable[str]) -> None:
    with suppress(nats.errors.Error):
        await bus.nc.publish(SUBJECT, " ".join([request, fingerprint, *stages]).encode())


class Wants:
    def __init__(self) -> None:
        self._told: defaultdict[tuple[str, str], dict[str, float]] = defaultdict(dict)  # when, oldest first

    async def listen(self, bus: Bus) -> None:
        subscription = await bus.nc.subscribe(SUBJECT)
        try:
            async for message in subscription.messages:
                request, fingerprint, *stages = message.data.decode().split()
                for stage in stages:
                    (told := self._fresh(fingerprint, stage)).pop(request, None)
                    told[request] = time.monotonic()
        finally:
            self._told.clear()
            with suppress(nats.errors.Error):
                await subscription.unsubscribe()

    def count(self, fingerprint: str, stage: str) -> int:
        return len(self._fresh(fingerprint, stage))

    def _fresh(self, fingerprint: str, stage: str) -> dict[str, float]:
        told = self._told[fingerprint, stage]
        while told and told[oldest := next(iter(told))] < time.monotonic() - LASTS:
            del told[oldest]
        return told
