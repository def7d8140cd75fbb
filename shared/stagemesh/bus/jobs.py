"""Job queues: one for each pipeline fingerprint and stage, shared by that stage's replicas."""

import asyncio
import time
from collections import deque
from contextlib import suppress

import msgspec
import nats.errors
from nats.aio.msg import Msg
from nats.js import api

from stagemesh.bus import wire
from stagemesh.bus.connection import Bus
from stagemesh.bus.mending import mend
from stagemesh.bus.streams import JOBS
from stagemesh.messages import Request

PULL_SECONDS = 1  # under `ack_wait`, so that a frozen worker's open pull is not given its own jobs again
SHARE = 4  # a pull takes at most one job in this many of those that wait, and leaves the rest to other replicas


def consumer_name(fingerprint: str, stage: str) -> str:
    return f"{fingerprint}-{stage}"


async def enqueue(bus: Bus, request: Request, payload: wire.Payload, stage: str) -> None:
    """Safe to repeat: the broker keeps one job for each request and stage."""
    subject, headers = f"sm.job.{request.fingerprint}.{stage}", {"Nats-Msg-Id": f"{request.id}.{stage}"}
    await bus.nc.store(subject, msgspec.msgpack.encode(payload), headers)


class Delivery:
    """A job in this replica's hands. The broker gives it to another if the progress reports stop."""

    def __init__(self, message: Msg, queue: "Queue") -> None:
        self.request_id = (message.headers or {}).get("Nats-Msg-Id", "").partition(".")[0]
        self.count, self.sequence = message.metadata.num_delivered, message.metadata.sequence.stream
        self.queued_at = message.metadata.timestamp.timestamp()
        self.message, self._queue = message, queue
        self.reported = time.monotonic()
        queue.held[self.sequence] = self

    @property
    def payload(self) -> wire.Payload:
        return wire.payloads.decode(self.message.data)

    @property
    def held(self) -> bool:
        return self._queue.held.get(self.sequence) is self

    def abandon(self) -> None:
        """Lets go with no ack: acks are not fenced, so one would take the job from the replica that has it now."""
        if self.held:
            del self._queue.held[self.sequence]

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
        self.held: dict[int, Delivery] = {}  # by sequence
        self._arrived: deque[Delivery] = deque()
        self._answered = asyncio.Event()
        self._asked = self._backlog = 0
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
        self._pulls = await self._bus.nc.subscribe(self._bus.nc.new_inbox(), cb=self._on_message)

    async def pull(self, room: int = 1) -> Delivery | None:
        """Several are fetched at once from a long queue, since a busy event loop makes each round trip slow."""
        if not self._arrived:
            self._answered.clear()
            if not self._asked and self._bus.nc.is_connected:
                self._asked = max(1, min(room, self._backlog // SHARE))
                wait = b'"no_wait":true' if self._asked > 1 else b'"expires":%d' % (PULL_SECONDS * 1e9)
                subject = f"$JS.API.CONSUMER.MSG.NEXT.{self._stream}.{self._name}"
                await self._bus.nc.publish(subject, b'{"batch":%d,%b}' % (self._asked, wait), self._pulls.subject)
            try:
                async with asyncio.timeout(PULL_SECONDS + 0.1 if self._asked else 0.1):
                    await self._answered.wait()
            except TimeoutError:  # a pull does not outlive its connection
                self._asked = 0
        return self._arrived.popleft() if self._arrived else None

    async def _on_message(self, message: Msg) -> None:
        if not message.reply:
            if (message.headers or {}).get("Status") not in ("404", "408"):  # those say only that no job has come
                await asyncio.sleep(0.25)
            self._asked = self._backlog = 0
        else:
            about = message.metadata
            self._asked, self._backlog = max(0, self._asked - 1), about.num_pending
            # This replica may have it already. And one that an outage made overdue comes again if its holder is silent.
            overdue = about.num_delivered > 1 and self._bus.steady_for < self._bus.settings.ack_wait
            if about.sequence.stream not in self.held and not overdue:
                self._arrived.append(Delivery(message, self))
        self._answered.set()

    async def stop_pulling(self) -> None:
        await self._pulls.unsubscribe()
        while self._arrived:
            await self._arrived.pop().postpone(0)

    async def keep_up(self) -> None:
        await asyncio.gather(self._report_progress(), mend(self._bus, self._stream, self._name))

    async def _report_progress(self) -> None:
        period = self._bus.settings.ack_wait / 8
        while True:
            await asyncio.sleep(period)
            now = time.monotonic()
            for delivery in [d for d in self.held.values() if d.reported < now - period]:
                delivery.reported = now
                with suppress(nats.errors.Error):
                    await delivery.message.in_progress()
