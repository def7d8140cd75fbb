"""Job queues: one for each pipeline fingerprint and stage, shared by that stage's replicas."""

import asyncio
import time
from contextlib import suppress

import msgspec
import nats.errors
from nats.aio.msg import Msg
from nats.js import api

from stagemesh.bus import wire
from stagemesh.bus.calls import cancellable
from stagemesh.bus.connection import RPC_TIMEOUT, Bus
from stagemesh.bus.mending import mend
from stagemesh.bus.streams import JOBS
from stagemesh.messages import Request

PULL_SECONDS = 1  # under `ack_wait`, so that a frozen worker's open pull is not given its own jobs again


def consumer_name(fingerprint: str, stage: str) -> str:
    return f"{fingerprint}-{stage}"


async def enqueue(bus: Bus, request: Request, payload: wire.Payload, stage: str) -> None:
    """Safe to repeat: the broker keeps one job for each request and stage."""
    subject, headers = f"sm.job.{request.fingerprint}.{stage}", {"Nats-Msg-Id": f"{request.id}.{stage}"}
    await bus.js.publish(subject, msgspec.msgpack.encode(payload), RPC_TIMEOUT, headers=headers)


class Delivery:
    """A job in this replica's hands. The broker gives it to another if the progress reports stop."""

    def __init__(self, message: Msg, queue: "Queue") -> None:
        self.request_id = (message.headers or {}).get("Nats-Msg-Id", "").partition(".")[0]
        self.count, self.sequence = message.metadata.num_delivered, message.metadata.sequence.stream
        self.queued_at = message.metadata.timestamp.timestamp()
        self.message, self._queue = message, queue
        self.reported = time.monotonic()
        queue.held.add(self)

    @property
    def payload(self) -> wire.Payload:
        return wire.payloads.decode(self.message.data)

    @property
    def held(self) -> bool:
        return self in self._queue.held

    def abandon(self) -> None:
        """Lets go with no ack: acks are not fenced, so one would take the job from the replica that has it now."""
        self._queue.held.discard(self)

    async def postpone(self, seconds: float) -> None:
        self.abandon()
        with suppress(nats.errors.Error):  # if it is lost, the job comes back sooner
            await self.message.nak(max(0.01, seconds))

    async def ack(self) -> None:
        if self.held:
            self.abandon()
            with suppress(nats.errors.Error):  # if it is lost, the next holder finds the log ended
                await self.message.ack()


class Queue:
    def __init__(self, bus: Bus, stream: str, subject: str, name: str) -> None:
        self.held: set[Delivery] = set()
        self._bus, self._stream, self._subject, self._name = bus, stream, subject, name

    @classmethod
    def of_stage(cls, bus: Bus, fingerprint: str, stage: str) -> "Queue":
        return cls(bus, JOBS, f"sm.job.{fingerprint}.{stage}", consumer_name(fingerprint, stage))

    async def open(self) -> None:
        config = api.ConsumerConfig(
            durable_name=self._name, filter_subject=self._subject, ack_policy=api.AckPolicy.EXPLICIT,
            ack_wait=self._bus.settings.ack_wait, max_ack_pending=-1,
        )  # fmt: skip
        await self._bus.keep(lambda: self._bus.js.add_consumer(self._stream, config))
        self._pulls = await self._bus.js.pull_subscribe_bind(self._name, self._stream)

    async def pull(self) -> Delivery | None:
        try:
            (message,) = await cancellable(self._pulls.fetch(1, PULL_SECONDS))
        except TimeoutError:
            return None
        except nats.errors.Error:
            await asyncio.sleep(0.25)
            return None
        delivery = Delivery(message, self)
        # This replica may have it already. And one that an outage made overdue comes again if its holder stays silent.
        repeat = sum(one.sequence == delivery.sequence for one in self.held) > 1
        if repeat or (delivery.count > 1 and self._bus.steady_for < self._bus.settings.ack_wait):
            delivery.abandon()
            return None
        return delivery

    async def stop_pulling(self) -> None:
        await self._pulls.unsubscribe()

    async def keep_up(self) -> None:
        await asyncio.gather(self._report_progress(), mend(self._bus, self._stream, self._name))

    async def _report_progress(self) -> None:
        period = self._bus.settings.ack_wait / 8
        while True:
            await asyncio.sleep(period)
            now = time.monotonic()
            for delivery in [d for d in self.held if d.reported < now - period]:
                delivery.reported = now
                with suppress(nats.errors.Error):
                    await delivery.message.in_progress()
