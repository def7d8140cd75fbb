"""A whole graph in one process, with no broker and no logs. Chunks pass from stage to stage as they are."""

import asyncio
import math
import time
import uuid
from collections.abc import AsyncGenerator
from functools import partial

from stagemesh import heap
from stagemesh.errors import RequestError, SetupError
from stagemesh.graph import Model, Node, Pipeline, Work
from stagemesh.messages import ASIDES, INPUT, Chunk, End, Event, Request
from stagemesh.runtime.host import Host
from stagemesh.runtime.loading import load_stages
from stagemesh.settings import Settings
from stagemesh.stage import Output

_Inbox = asyncio.Queue[tuple[str, Chunk | None]]


class Direct:
    def __init__(self, pipeline: Pipeline, settings: Settings) -> None:
        self._pipeline, self._settings = pipeline, settings
        self._hosts: dict[str, Host] = {}
        self._lines = {name: asyncio.Lock() for name in pipeline.stages}  # slots go to requests in their order

    async def load(self) -> Model:
        stages = self._pipeline.stages
        if any("sleep_after" in spec.options for spec in stages.values()):
            raise SetupError("the option `sleep_after` is for served stages; here, `close` gives the memory back")
        heap.keep_warm()
        await load_stages(self._pipeline, list(stages), self._settings, self._hosts)
        nodes = {
            name: Node(one.inputs, one.output, self._hosts[name].stage.description) for name, one in stages.items()
        }
        return Model(self._pipeline.name, "", time.time(), nodes)

    async def stream(self, work: Work) -> AsyncGenerator[Event, None]:
        """Closing the generator cancels every stage."""
        events: asyncio.Queue[Event | End] = asyncio.Queue()
        outputs = {stage: modality for modality, stage in work.plan.outputs.items()}

        def sink(choice: int, inboxes: dict[str, _Inbox], source: str, output: Output) -> None:
            if isinstance(output, End) and output.outcome != "done":
                return events.put_nowait(output)
            chunk = None if isinstance(output, End) else output[1]
            for stage, step in work.plan.steps.items():
                if source in step.inputs:
                    inboxes[stage].put_nowait((source, chunk))
            if source in outputs and not isinstance(chunk, ASIDES):
                events.put_nowait((choice, outputs[source], None if chunk is None else [chunk]))
            return None

        def stopped(future: asyncio.Future[None]) -> None:
            events.put_nowait(End("error", f"A stage has stopped: {future.exception() or 'it was closed'}"))

        tasks, watched = [], [self._hosts[stage].stopped for stage in work.plan.steps]
        for future in watched:
            future.add_done_callback(stopped)
        for choice, (chunk, seed) in enumerate(work.choices):
            request = Request(uuid.uuid4().hex, "", work.task, work.plan.steps, seed, math.inf)
            send = partial(sink, choice, inboxes := {stage: _Inbox() for stage in request.steps})
            tasks += [asyncio.create_task(self._run(request, s, inboxes[s], partial(send, s))) for s in request.steps]
            send(INPUT, (0, chunk))
            send(INPUT, End("done"))
        try:
            open_outputs = len(work.choices) * len(outputs)
            while open_outputs:
                if isinstance(event := await events.get(), End):
                    raise RequestError(event.message, event.param, event.status, event.code)
                open_outputs -= event[2] is None
                yield event
        finally:
            for future in watched:
                future.remove_done_callback(stopped)
            for task in tasks:
                task.cancel()

    async def _run(self, request: Request, stage: str, inbox: _Inbox, sink: partial[None]) -> None:
        """A stage takes a slot only once it has input, so that it cannot keep one from a request that has."""
        host, fed = self._hosts[stage], await inbox.get()
        async with self._lines[stage]:
            await host.room()
            job = host.admit(request, [], sink)
        try:
            while True:
                host.feed(job, *fed)
                fed = await inbox.get()
        finally:
            if job in host.sinks:
                host.end(job, End("cancelled"))

    async def close(self) -> None:
        hosts, self._hosts = list(self._hosts.values()), {}
        for host in hosts:
            await host.unload()
