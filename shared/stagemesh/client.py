"""Sends requests into the mesh and reads their outputs. This is all that a gateway knows of the bus."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn

import nats.errors
from nats.js.errors import APIError

from stagemesh.admission import Admission, Ticket
from stagemesh.bus import jobs, logs, wants, wire
from stagemesh.bus.calls import is_full, persist, store_full
from stagemesh.bus.connection import Bus
from stagemesh.bus.logs import CLOSED, Log, Reader, Writer
from stagemesh.bus.registry import Registry, unserved
from stagemesh.errors import RequestError, cancelled, overloaded
from stagemesh.graph import Model, Work
from stagemesh.messages import INPUT, Chunk, End, Event, Modality, Request

_QUEUE_FULL = 10077
CHECK_SECONDS = 4
REPLACED_SECONDS = 10  # that a request waits for a first replica of a version which another has replaced
_Events = asyncio.Queue[Event | Exception]


@dataclass(frozen=True)
class Call(Work):
    """Work on its way through the mesh. Its choices spread over replicas like any other requests."""

    durable: tuple[str, float] | None = None
    """The id and deadline of one request that outlives its reader. Another may take it up; only `abandon` ends it."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)  # of the first choice; the others add -1, -2 and so on
    trace: dict[str, str] = field(default_factory=dict)
    ticket: Ticket = field(default_factory=Ticket)


def _durable(kept: str) -> Request:
    """As much of a request as names its logs."""
    return Request(kept, "", "video", {}, 0, 0, durable=True)


class Client:
    def __init__(self, bus: Bus) -> None:
        self.bus, self.registry = bus, Registry(bus)
        self._admissions: dict[str, Admission] = {}
        self._closing: set[asyncio.Task[None]] = set()

    async def admit(self, call: Call) -> None:
        """Raises a 429 if the call's stages have enough to do."""
        if (key := call.model.fingerprint) not in self._admissions:
            self._admissions[key] = Admission(self.registry, call.model, self.bus.settings.max_waiting)
        await self._admissions[key].admit(call.plan, len(call.choices), call.ticket)

    async def stream(self, call: Call) -> AsyncGenerator[Event, None]:
        """Closing the generator cancels every stage."""
        kept, deadline = call.durable or ("", time.time() + self.bus.settings.request_timeout)
        events: _Events = asyncio.Queue(4)  # a slow client leaves its backlog in the broker
        common = call.model.fingerprint, call.task, call.plan.steps
        gateway = "" if kept else self.bus.id
        requests = [
            Request(kept or call.id + f"-{i}" * bool(i), *common, seed, deadline, bool(kept), gateway, call.trace)
            for i, (_, seed) in enumerate(call.choices)
        ]
        tasks = [asyncio.create_task(self._run(call, i, request, events)) for i, request in enumerate(requests)]
        tasks.append(asyncio.create_task(self._watch(call, requests, events, heard := asyncio.Event())))
        try:
            open_outputs = len(call.choices) * len(call.plan.outputs)
            while open_outputs:
                if isinstance(event := await events.get(), Exception):
                    raise event
                open_outputs -= event[2] is None
                heard.set()
                yield event
        finally:
            for task in tasks:
                task.cancel()
            if kept:
                self.bus.pool.release(kept)
            for request in () if kept else requests:
                task = asyncio.create_task(self._close(request))
                self._closing.add(task)
                task.add_done_callback(self._closing.discard)

    async def _run(self, call: Call, choice: int, request: Request, events: _Events) -> None:
        async def relay(modality: Modality, reader: Reader) -> None:
            while chunks := await reader.read():
                await events.put((choice, modality, chunks))
            await events.put((choice, modality, None))

        try:
            async with AsyncExitStack() as stack, asyncio.TaskGroup() as group:
                for modality, stage in call.plan.outputs.items():
                    reader = Reader(self.bus, request, stage, empty=not request.durable, final=True)
                    group.create_task(relay(modality, await stack.enter_async_context(reader)))
                group.create_task(self._write(request, call.choices[choice][0]))
                payload = wire.store(self.bus.pool, request.id, request)
                for stage in request.readers_of(INPUT):
                    group.create_task(persist(partial(self._enqueue, request, payload, stage, call.ticket)))
        except* Exception as errors:
            await events.put(errors.exceptions[0])

    async def _write(self, request: Request, chunk: Chunk) -> None:
        writer = Writer(self.bus, request, INPUT)
        writer.patient = False  # work that is under way has the first claim on any room
        if request.durable:
            await writer.recover()
            if writer.end:
                return
        writer.append((0, chunk))
        writer.append(End("done"))
        await writer.run()

    async def _enqueue(self, request: Request, payload: wire.Payload, stage: str, ticket: Ticket) -> None:
        try:
            await jobs.enqueue(self.bus, request, payload, stage)
            ticket.queued_at = time.monotonic()
        except APIError as error:
            if error.err_code == _QUEUE_FULL:
                raise overloaded("The broker's queue of jobs is full.") from None
            if is_full(error):
                raise store_full() from None
            raise

    async def _close(self, request: Request) -> None:
        self.bus.pool.release(request.id)
        with suppress(TimeoutError, RequestError):
            async with asyncio.timeout(max(1, request.deadline - time.time())):
                await logs.close(self.bus, request)

    async def is_under_way(self, kept: str) -> bool:
        """Whether the broker still has a durable request's input."""
        return bool(await Log(self.bus, _durable(kept), INPUT).last())

    async def abandon(self, kept: str) -> None:
        await logs.close(self.bus, _durable(kept))

    async def _watch(self, call: Call, requests: list[Request], events: _Events, heard: asyncio.Event) -> None:
        """Ends a call that would otherwise wait for ever."""
        settings = self.bus.settings
        try:
            async with asyncio.timeout(requests[0].deadline - time.time()):
                await self._check_until_failed(call, requests, heard)
        except TimeoutError:
            limit = settings.video_timeout if call.durable else settings.request_timeout
            await events.put(RequestError(f"The request passed its deadline of {limit:g} s.", status=504))
        except RequestError as error:
            await events.put(error)

    async def _check_until_failed(self, call: Call, requests: list[Request], heard: asyncio.Event) -> NoReturn:
        model, served = call.model, time.monotonic()
        checked, started = served, served
        dormant = [stage for stage in unserved(model, self.registry.present(), awake=True) if stage in call.plan.steps]
        while True:
            if dormant:
                await wants.tell(self.bus, call.id, model.fingerprint, dormant)
            await asyncio.sleep(1)
            now, present = time.monotonic(), self.registry.present()
            absent, inactive = unserved(model, present), unserved(model, present, awake=True)
            dormant = [stage for stage in inactive if await self._needs(requests, stage, stage in absent)]
            if not (missing := [stage for stage in dormant if stage in absent]):
                served = now
            elif now - served > (limit := self.bus.settings.replica_timeout):
                raise await self.registry.fault() or RequestError(
                    f"Stage {missing[0]!r} has had no replica for {limit:g} s.", status=503
                )
            elif served == started < now - REPLACED_SECONDS and not call.durable and self._is_replaced(model):
                raise RequestError("The model has been replaced by a newer version. Try again.", status=503)
            if heard.is_set() and self.bus.reconnected_at < checked:
                checked = now
            heard.clear()
            if now - checked > CHECK_SECONDS and self.bus.steady_for > CHECK_SECONDS:
                with suppress(TimeoutError):
                    async with asyncio.timeout(2):
                        await self._check_logs(requests, self.bus.reconnected_at > checked)
                        checked = now

    def _is_replaced(self, model: Model) -> bool:
        return self.registry.models().get(model.name, model).fingerprint != model.fingerprint

    async def _needs(self, requests: list[Request], stage: str, absent: bool) -> bool:
        """A stage that has done its part may sleep. It may go too, unless a job of its is left for a successor."""
        if stage not in requests[0].steps:
            return False
        with suppress(TimeoutError, nats.errors.Error):
            async with asyncio.timeout(1):
                if all([await Log(self.bus, request, stage).has_ended() for request in requests]):
                    return absent and any((await self.registry.queue(requests[0].fingerprint, stage)).values())
        return True

    async def _check_logs(self, requests: list[Request], after_outage: bool) -> None:
        """A request that was cancelled in the queue, or that the broker has forgotten, sends no word of it."""
        for request in requests:
            if not request.durable and await Log(self.bus, request, CLOSED).last():
                raise cancelled()
            if after_outage and not await Log(self.bus, request, INPUT).last():
                raise logs.truncated()

    async def close(self) -> None:
        self.registry.stop()
        if self._closing:
            await asyncio.wait(self._closing, timeout=2)
        await self.bus.close()
