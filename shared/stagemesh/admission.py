"""Refuses a request that would only join a long queue."""

import asyncio
import math
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import nats.errors

from stagemesh.bus.registry import Registry, WorkerInfo
from stagemesh.errors import overloaded
from stagemesh.graph import Model, Plan

HOLD = 0.4  # seconds for which a request waits for room, so that a burst of short ones is not refused
FRESH, SOONEST = 1.0, 0.05  # seconds: how long a look at the queues is trusted, and the least time between two
ON_ITS_WAY = 5.0  # seconds for which a call is counted if nothing says that it has reached its queue


@dataclass
class Ticket:
    """A call that has been let in. A look that begins after `queued_at` finds it in the queues."""

    queued_at: float = math.inf


def room(stage: str, queue: Mapping[str, int], workers: Iterable[WorkerInfo], max_waiting: int) -> int:
    """A job may be held after its slot is free, so held jobs count only up to the slots."""
    slots = [worker.slots.get(stage, 1) for worker in workers if stage in worker.stages]
    return max(0, sum(slots) - queue["held"]) + max_waiting * max(1, len(slots)) - queue["waiting"]


class Admission:
    """One gateway's view of one model's queues, which hold what every gateway has sent."""

    def __init__(self, registry: Registry, model: Model, max_waiting: int) -> None:
        self._registry, self._model, self._max_waiting = registry, model, max_waiting
        self._room = dict.fromkeys(model.nodes, max(1, max_waiting))
        self._sent = dict.fromkeys(model.nodes, 0)  # those that the last look may have missed
        self._tickets: list[tuple[Ticket, Plan, int]] = []
        self._looked, self._looking = -math.inf, asyncio.Lock()

    async def admit(self, plan: Plan, count: int, ticket: Ticket) -> None:
        """The choices of one call are taken or refused together."""
        until = time.monotonic() + HOLD
        await self._look(FRESH)
        while full := [stage for stage in plan.steps if self._room[stage] <= self._sent[stage]]:
            if time.monotonic() > until:
                raise overloaded(f"Too many requests are waiting for stage {full[0]!r}.")
            await asyncio.sleep(max(0, self._looked + SOONEST - time.monotonic()))
            await self._look(SOONEST)
        ticket.queued_at = time.monotonic() + ON_ITS_WAY
        self._tickets.append((ticket, plan, count))
        self._count(plan, count)

    def _count(self, plan: Plan, count: int) -> None:
        for stage in plan.steps:
            self._sent[stage] += count

    async def _look(self, if_older: float) -> None:
        """While the broker is away the last count stands, so an outage refuses only what would not have fitted."""
        async with self._looking:
            if time.monotonic() - self._looked < if_older:
                return
            nodes, began = self._model.nodes, time.monotonic()
            with suppress(TimeoutError, nats.errors.Error):
                async with asyncio.timeout(HOLD):
                    queues = await asyncio.gather(
                        *(self._registry.queue(self._model.fingerprint, stage) for stage in nodes)
                    )
                workers = [one for one in self._registry.present() if one.fingerprint == self._model.fingerprint]
                coming: dict[str, int] = {}  # what waits at a stage, or at one before it
                for (stage, node), queue in zip(nodes.items(), queues, strict=True):
                    ahead = max(coming.get(source, 0) for source in node.inputs)
                    coming[stage] = ahead + queue["waiting"]
                    self._room[stage] = room(stage, queue, workers, self._max_waiting) - ahead
                self._tickets = [one for one in self._tickets if one[0].queued_at > began]
                self._sent = dict.fromkeys(nodes, 0)
                for _, plan, count in self._tickets:
                    self._count(plan, count)
            self._looked = time.monotonic()
