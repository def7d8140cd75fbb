"""One delivered job: resumes its stage from the log, feeds it, stores what it emits, and starts the next stages."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from stagemesh.bus import jobs
from stagemesh.bus.calls import persist
from stagemesh.bus.connection import Bus
from stagemesh.bus.logs import CLOSED, Reader, Superseded, Writer
from stagemesh.errors import RequestError
from stagemesh.messages import Chunk, End, Request
from stagemesh.runtime.host import Host
from stagemesh.stage import Job, Output

log = logging.getLogger(__name__)

GRACE = 5.0  # past the deadline, so that the gateway gives up first and nothing is released under its eyes


def _linger(host: Host) -> float:
    """A message costs every process on its way some CPU, so a busy stage sends each stream's tokens a few at a time."""
    return min(0.1, 0.003 * len(host.sinks)) if len(host.sinks) > 4 else 0


@dataclass
class _Handover:
    """An edge between two stages of one process. Chunks pass as they are, while the source's log is written."""

    source: Writer
    outputs: asyncio.Queue[Output] = field(default_factory=asyncio.Queue)


class Assignment:
    """A stage that takes over inside this process gets no job of its own.

    This job is acked only after that stage has ended too, so that one redelivery resumes them both.
    """

    _group: asyncio.TaskGroup

    def __init__(self, bus: Bus, hosts: Mapping[str, Host], delivery: jobs.Delivery, request: Request) -> None:
        self._bus, self._hosts, self._delivery, self._request = bus, hosts, delivery, request
        self._jobs: dict[Job, Host] = {}
        self._cancelled = False
        self._checked = asyncio.Event()  # whether the client left while the job was queued is known

    async def run(self, stage: str) -> None:
        watch = asyncio.create_task(self._watch_client())
        try:
            async with asyncio.timeout(self._request.deadline + GRACE - time.time()):
                try:
                    async with asyncio.TaskGroup() as self._group:
                        await self._run_stage(stage)
                except* Superseded:
                    log.info("request %s went on at another replica", self._request.id)
                    self._delivery.abandon()
                if self._bus.pool.holds(self._request.id):  # readers use those payloads in place, to the very end
                    await watch
        except TimeoutError:
            pass
        finally:
            watch.cancel()
            for host in self._hosts.values():
                host.unexpect(self._request.id)
        self._bus.pool.release(self._request.id)
        await self._delivery.ack()

    async def _watch_client(self) -> None:
        async with Reader(self._bus, self._request, CLOSED) as closed:
            await closed.poll()
            self._cancelled = bool(closed.end)
            self._checked.set()
            with suppress(RequestError):
                await closed.read()
        self._cancelled = True
        for job, host in self._jobs.items():
            host.end(job, End("cancelled"))

    async def _run_stage(self, stage: str, handover: _Handover | None = None) -> None:
        writer, host = Writer(self._bus, self._request, stage), self._hosts[stage]
        feeds: list[asyncio.Task[None]] = []
        job = None
        try:
            history = await writer.recover()
            await self._checked.wait()
            if self._cancelled:
                writer.append(writer.end or End("cancelled"))
            elif writer.end:
                self._start_readers(writer, local=False)
            elif self._delivery.count > jobs.MAX_DELIVERIES:
                raise RequestError(f"Stage {stage!r} lost {jobs.MAX_DELIVERIES} workers on this request.", status=500)
            else:
                job = host.admit(self._request, history, self._sink(writer, history))
                self._jobs[job] = host
                feeds = [self._group.create_task(self._feed(host, job, source, handover)) for source in job.inputs]
            host.unexpect(self._request.id)
            # Output may leave only once its input is stored, or a resume could contradict it.
            await writer.run(gate=handover.source.flushed if handover else None, linger=partial(_linger, host))
        except RequestError as error:
            await writer.abort(error)
            self._start_readers(writer, local=False)
        finally:
            for feed in feeds:
                feed.cancel()
            if job and job in host.sinks:
                host.end(job, End("cancelled"))

    def _sink(self, writer: Writer, history: list[Chunk | None]) -> Callable[[Output], None]:
        """The next stages start with the first chunk, or at once on a resume: the dead replica may not have."""
        handovers = self._start_readers(writer, local=False) if history else None

        def sink(output: Output) -> None:
            nonlocal handovers
            if handovers is None and output != End("cancelled"):
                with suppress(RuntimeError):  # the task group is being torn down, and this job with it
                    handovers = self._start_readers(writer, local=True)
            for handover in handovers or ():
                handover.outputs.put_nowait(output)
            writer.append(output)  # last, so that a stage in this process does not wait for the copy into the log

        return sink

    def _start_readers(self, writer: Writer, *, local: bool) -> list[_Handover]:
        handovers = []
        for stage in self._request.readers_of(writer.name):
            host = self._hosts.get(stage)
            if local and host and host.has_room and len(self._request.steps[stage].inputs) == 1:
                handovers.append(_Handover(writer))
                self._group.create_task(self._run_stage(stage, handovers[-1]))
                host.expected.add(self._request.id)
            else:
                enqueue = partial(jobs.enqueue, self._bus, self._request, self._delivery.payload, stage)
                self._group.create_task(persist(enqueue))
        return handovers

    async def _feed(self, host: Host, job: Job, source: str, handover: _Handover | None) -> None:
        try:
            if handover:
                while not isinstance(output := await handover.outputs.get(), End):
                    host.feed(job, source, output[1])
                output.check()
            else:
                async with Reader(self._bus, self._request, source) as reader:
                    while chunks := await reader.read():
                        for chunk in chunks:
                            host.feed(job, source, chunk)
            host.feed(job, source, None)
        except RequestError as error:  # an error travels down the graph, to the logs that the gateway reads
            host.end(job, End("cancelled") if error.code == "cancelled" else End.of(error))
