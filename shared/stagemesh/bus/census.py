"""Gathers the metrics of a whole mesh, so that one address serves them however many replicas come and go."""

import asyncio
import os
import socket
from contextlib import suppress

import msgspec
from nats.aio.msg import Msg

from stagemesh.bus.connection import Bus
from stagemesh.bus.registry import Registry
from stagemesh.observe import metrics
from stagemesh.observe.metrics import Family

SUBJECT = "sm.metrics"
SOONEST, LATEST = 0.1, 2.0  # seconds for which answers are awaited: from newcomers, and from those that are known


async def take_part(bus: Bus) -> None:
    async def answer(message: Msg) -> None:
        await message.respond(
            msgspec.msgpack.encode((bus.id, metrics.collect(f"{socket.gethostname()}:{os.getpid()}")))
        )

    await bus.nc.subscribe(SUBJECT, cb=answer)


class Census:
    def __init__(self, bus: Bus, registry: Registry) -> None:
        self._bus, self._registry = bus, registry
        self._answered: set[str] = set()  # last time. Gateways are known in no other way

    async def take(self) -> list[Family]:
        counted, stages = await asyncio.gather(self.ask_processes(), self._registry.stages())
        named = [({"model": one.model, "stage": one.stage}, one) for one in stages]
        states = [(labels | {"state": state}, n) for labels, one in named for state, n in one.replicas.items()]
        gauges = {
            "queue_depth": ("Jobs that wait for a slot.", "waiting"),
            "active_jobs": ("Jobs that have a slot.", "active"),
            "slots": ("Of the replicas that are awake.", "slots"),
            "load": ("The requests that an autoscaler sees.", "load"),
        }
        return [
            *counted,
            metrics.gauge("replicas", "Replicas that answer.", states),
            *(
                metrics.gauge(name, text, ((labels, getattr(one, key)) for labels, one in named))
                for name, (text, key) in gauges.items()
            ),
        ]

    async def ask_processes(self) -> list[Family]:
        nc, answers = self._bus.nc, dict[str, list[Family]]()
        expected, complete = self._answered | {one.id for one in self._registry.present()}, asyncio.Event()

        async def hear(message: Msg) -> None:
            if message.data:  # else it is the broker's word that nobody listens
                process, answers[process] = msgspec.msgpack.decode(message.data, type=tuple[str, list[Family]])
            if expected <= answers.keys():
                complete.set()

        subscription = await nc.subscribe(inbox := nc.new_inbox(), cb=hear)
        try:
            await nc.publish(SUBJECT, reply=inbox)
            with suppress(TimeoutError):
                async with asyncio.timeout(LATEST):
                    await asyncio.sleep(SOONEST)
                    await complete.wait()
        finally:
            await subscription.unsubscribe()
        self._answered = set(answers)
        return [family for families in answers.values() for family in families]
