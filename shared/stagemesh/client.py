"""Sends requests into the mesh and reads their outputs. This is all that a gateway knows of the bus."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial

from nats.js.errors import APIError

from stagemesh.bus import jobs, wire
from stagemesh.bus.calls import persist
from stagemesh.bus.connection import Bus
from stagemesh.bus.logs import CLOSED, Reader, Superseded, Writer
from stagemesh.bus.registry import Registry, unserved
from stagemesh.errors import RequestError
from stagemesh.graph import Model, Plan
from stagemesh.messages import INPUT, Chunk, End, Modality, Prompted, Request, Task

_QUEUE_FULL = 10077


@dataclass(frozen=True)
class Call:
    """One request for each (input, seed): OpenAI's choices. They spread over replicas like any other requests."""

    model: Model
    task: Task
    plan: Plan
    choices: Sequence[tuple[Chunk, int]]
    durable: tuple[str, float] | None = None
    """The id and deadline of one request that outlives its reader. Another may take it up; only `abandon` ends it."""


Event = tuple[int, Modality, list[Chunk] | None]
"""A choice, one of its outputs, and the next chunks of that, or None at its end."""


def _durable(kept: str) -> Request:
    """As much of a request as names its logs."""
    return Request(kept, "", "video", {}, 0, 0, durable=True)


class Client:
    def __init__(self, bus: Bus) -> None:
        self.bus, self.registry = bus, Registry(bus)
        self._closing: set[asyncio.Task[None]] = set()

    async def stream(self, call: Call) -> AsyncGenerator[Event, None]:
        """Closing the generator cancels every stage. A chunk may point into a worker's pool, and is valid till then."""
        kept, deadline = call.durable or ("", time.time() + self.bus.settings.request_timeout)
        events: asyncio.Queue[Event | Exception] = asyncio.Queue(4)  # a slow client leaves its backlog in the broker
        tasks = [asyncio.create_task(self._watch(call, deadline, events))]
        requests = [
            Request(
                kept or uuid.uuid4().hex, call.model.fingerprint, call.task, call.plan.steps, seed, deadline, bool(kept)
            )
            for _, seed in call.choices
        ]
        tasks += [asyncio.create_task(self._run(call, i, request, events)) for i, request in enumerate(requests)]
        try:
            open_outputs = len(call.choices) * len(call.plan.outputs)
            while open_outputs:
                if isinstance(event := await events.get(), Exception):
                    raise event
                open_outputs -= event[2] is None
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

    async def _run(self, call: Call, choice: int, request: Request, events: asyncio.Queue[Event | Exception]) -> None:
        async def relay(modality: Modality, reader: Reader) -> None:
            while chunks := await reader.read():
                await events.put((choice, modality, chunks))
            await events.put((choice, modality, None))

        try:
            async with AsyncExitStack() as stack, asyncio.TaskGroup() as group:
                for modality, stage in call.plan.outputs.items():
                    reader = Reader(self.bus, request, stage, empty=not request.durable, skip=Prompted.__name__)
                    group.create_task(relay(modality, await stack.enter_async_context(reader)))
                group.create_task(self._write(request, INPUT, call.choices[choice][0]))
                payload = wire.store(self.bus.pool, request.id, request)
                for stage in request.readers_of(INPUT):
                    group.create_task(persist(partial(self._enqueue, request, payload, stage)))
        except* Exception as errors:
            await events.put(errors.exceptions[0])

    async def _write(self, request: Request, name: str, *chunks: Chunk) -> None:
        writer = Writer(self.bus, request, name)
        if request.durable:
            await writer.recover()
            if writer.end:
                return
        for output in enumerate(chunks):
            writer.append(output)
        writer.append(End("done"))
        await writer.run()

    async def _enqueue(self, request: Request, payload: wire.Payload, stage: str) -> None:
        try:
            await jobs.enqueue(self.bus, request, payload, stage)
        except APIError as error:
            if error.err_code == _QUEUE_FULL:
                raise RequestError("Too many requests are waiting; try again soon.", status=429) from None
            raise

    async def _close(self, request: Request) -> None:
        self.bus.pool.release(request.id)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._write(request, CLOSED), max(1, request.deadline - time.time()))

    async def is_under_way(self, kept: str) -> bool:
        """Whether the broker still has a durable request's input."""
        return bool(await Writer(self.bus, _durable(kept), INPUT).recover())

    async def abandon(self, kept: str) -> None:
        with suppress(Superseded):  # another gateway has just done it
            await self._write(_durable(kept), CLOSED)

    async def _watch(self, call: Call, deadline: float, events: asyncio.Queue[Event | Exception]) -> None:
        """Fails a call that passes its deadline, or that waits too long for a stage with no replica."""
        settings, served = self.bus.settings, time.time()
        while (now := time.time()) < deadline:
            await asyncio.sleep(min(1, deadline - now))
            missing = [stage for stage in unserved(call.model, self.registry.present()) if stage in call.plan.steps]
            if not missing:
                served = time.time()
            elif time.time() - served > settings.replica_timeout:
                message = f"Stage {missing[0]!r} has had no replica for {settings.replica_timeout:g} s."
                return await events.put(RequestError(message, status=503))
        limit = settings.video_timeout if call.durable else settings.request_timeout
        message = f"The request passed its deadline of {limit:g} s."
        return await events.put(RequestError(message, status=504))

    async def close(self) -> None:
        self.registry.stop()
        if self._closing:
            await asyncio.wait(self._closing, timeout=2)
        await self.bus.close()
