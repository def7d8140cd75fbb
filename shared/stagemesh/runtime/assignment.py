"""One delivered job: resumes its stage from the log, feeds it, stores what it emits, and starts the next stages."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from stagemesh.bus import jobs, wire
from stagemesh.bus.calls import persist
from stagemesh.bus.connection import Bus
from stagemesh.bus.logs import CLOSED, Reader, Superseded, Writer
from stagemesh.bus.saves import Saves
from stagemesh.errors import RequestError
from stagemesh.messages import Chunk, End, Request
from stagemesh.runtime.host import Host
from stagemesh.runtime.suspects import Floor, Holders
from stagemesh.runtime.visit import Visit
from stagemesh.stage import Job, Output

log = logging.getLogger(__name__)

GRACE = 5.0  # past the deadline, so that the gateway gives up first and nothing is released under its eyes
SAVE_SECONDS = 1.0  # between saves of a job's state, or ten times as long as the last one took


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

    def __init__(
        self, bus: Bus, floor: Floor, saves: Saves, delivery: jobs.Delivery, request: Request, stage: str
    ) -> None:
        self._bus, self._floor, self._hosts, self._saves = bus, floor, floor.hosts, saves
        self.delivery, self.request, self.stage = delivery, request, stage
        self._holders = Holders(bus, request, stage)
        self._jobs: dict[Job, Host] = {}
        self._taken: list[Host] = []  # those that it has handed over to
        self._saved: set[str] = set()
        self._cancelled = self._advanced = False
        self._verdict: RequestError | None = None
        self._checked = asyncio.Event()  # whether the client left while the job was queued is known

    async def run(self) -> None:
        watch = asyncio.create_task(self._watch_client())
        try:
            async with asyncio.timeout(self.request.deadline + GRACE - time.time()):
                try:
                    await self._see_through()
                except* Superseded:
                    log.info("request %s went on at another replica", self.request.id)
                    self.delivery.abandon()
                except* Exception:
                    log.exception("request %s failed outside stage %s", self.request.id, self.stage)
                    await self._give_up()
                self._free_slots()
                # Readers use those payloads in place, to the very end. Whoever has the job now may need the saves.
                if self._bus.pool.holds(self.request.id) or (self._saved and not self.delivery.held):
                    await watch
        except TimeoutError:
            pass
        finally:
            watch.cancel()
            self._free_slots()
        self._bus.pool.release(self.request.id)
        for name in self._saved:
            await self._saves.remove(name)
        await self.delivery.ack()

    async def _give_up(self) -> None:
        error = RequestError(f"A worker failed; see its log for request {self.request.id}.", status=500)
        async with asyncio.TaskGroup() as self._group:
            writer = Writer(self._bus, self.request, self.stage)
            writer.sequence = await writer.last()
            await writer.abort(error)
            self._start_readers(writer, local=False)

    def _free_slots(self) -> None:
        self._hosts[self.stage].unexpect(self.request.id)
        for host in self._taken:
            host.unexpect(self.request.id)

    async def hand_back(self) -> None:
        """After `run` is cancelled: another replica takes the job at once, and does not count this as a death."""
        if self.delivery.held:
            await self._holders.note("left")
            await self.delivery.postpone(0)

    async def _see_through(self) -> None:
        if self.delivery.count > 1:
            try:
                seconds = await self._holders.judge()
            except RequestError as verdict:
                self._verdict, seconds = verdict, 0
            await self._checked.wait()
            if seconds and not self._cancelled and await self._try_alone(seconds):
                return
            await self._holders.note("holds")
        while True:
            if not self._floor.open.is_set():
                await self._floor.open.wait()
            elif await self._take_turn():
                return

    async def _try_alone(self, seconds: float) -> bool:
        async with self._floor.alone():
            await self._holders.note("alone")
            probation = asyncio.create_task(self._floor.clear_after(seconds, lambda: self._advanced))
            try:
                done = await self._take_turn()
            finally:
                probation.cancel()
            await self._floor.quiet()
            await self._holders.note("holds")
        return done

    async def _take_turn(self) -> bool:
        """Returns False if it had to make way for a suspect. It keeps its slot, and resumes as after a death."""
        async with self._floor.turn():
            async with asyncio.TaskGroup() as self._group:
                await self._run_stage(self.stage)
            return True
        self._free_slots()
        self._hosts[self.stage].expected.add(self.request.id)
        return False

    async def _watch_client(self) -> None:
        async with Reader(self._bus, self.request, CLOSED) as closed:
            await closed.poll()
            self._cancelled = bool(closed.end)
            self._checked.set()
            with suppress(RequestError):
                await closed.read()
        self._cancelled = True
        for job, host in self._jobs.items():
            host.end(job, End("cancelled"))

    async def _run_stage(self, stage: str, handover: _Handover | None = None) -> None:
        writer, host = Writer(self._bus, self.request, stage), self._hosts[stage]
        feeds: list[asyncio.Task[None]] = []
        job = visit = None
        admitted: asyncio.Future[Job] = asyncio.get_running_loop().create_future()
        try:
            # The inputs are read while the stage's own log is, and both take one round trip.
            sources = self.request.steps[stage].inputs
            feeds = [self._group.create_task(self._feed(host, admitted, source, handover)) for source in sources]
            history = [] if handover else await writer.recover()  # its source has only begun, so it has none
            name = f"{self.request.id}.{stage}"
            if state := await self._saves.load(name) if host.stage.saves else None:
                self._saved.add(name)
            await self._checked.wait()
            if self._cancelled:
                writer.append(writer.end or End("cancelled"))
            elif writer.end:  # later stages in the dead replica's process may not have ended
                host.meters.failovers.inc(self.delivery.count > 1)
                self._start_readers(writer, local=False)
            elif self._verdict:
                raise self._verdict
            else:
                visit = Visit(host.meters, self.request, None if handover or self._jobs else self.delivery)
                job = host.admit(self.request, history, self._sink(writer, history, visit), state)
                self._jobs[job] = host
                admitted.set_result(job)
                if host.stage.saves:
                    feeds.append(self._group.create_task(self._keep_saving(name, job, writer)))
            host.unexpect(self.request.id)
            # Output may leave only once its input is stored, or a resume could contradict it.
            await writer.run(gate=handover.source.flushed if handover else None, linger=partial(_linger, host))
        except RequestError as error:
            await writer.abort(error)
            self._start_readers(writer, local=False)
        finally:
            for feed in feeds:
                feed.cancel()
            if visit:
                visit.end(writer)
            if job and job in host.sinks:
                host.end(job, End("cancelled"))

    async def _keep_saving(self, name: str, job: Job, writer: Writer) -> None:
        last, took = job.state, 0.0
        while True:
            await asyncio.sleep(max(SAVE_SECONDS, 10 * took))
            if (state := job.state) and state is not last:
                await asyncio.sleep(0)  # for the chunks before it, which are on their way from the stage's thread
                await writer.flushed()
                last, started, self._advanced = state, time.monotonic(), True
                self._saved.add(name)
                data = await asyncio.to_thread(lambda chunk: b"".join(wire.pack(chunk)), state)
                await self._saves.store(name, type(state).__name__, data)
                took = min(3, time.monotonic() - started)

    def _sink(self, writer: Writer, history: list[Chunk | None], visit: Visit) -> Callable[[Output], None]:
        """The next stages start with the first chunk, or at once on a resume: the dead replica may not have."""
        handovers = self._start_readers(writer, local=False) if history else None

        def sink(output: Output) -> None:
            nonlocal handovers
            self._advanced = True
            if handovers is None and output != End("cancelled"):
                with suppress(RuntimeError):  # the task group is being torn down, and this job with it
                    handovers = self._start_readers(writer, local=True)
            for handover in handovers or ():
                handover.outputs.put_nowait(output)
            writer.append(output)  # last, so that a stage in this process does not wait for the copy into the log
            visit.saw(output)

        return sink

    def _start_readers(self, writer: Writer, *, local: bool) -> list[_Handover]:
        handovers = []
        for stage in self.request.readers_of(writer.name):
            host = self._hosts.get(stage)
            if local and host and host.has_room and len(self.request.steps[stage].inputs) == 1:
                handovers.append(_Handover(writer))
                self._group.create_task(self._run_stage(stage, handovers[-1]))
                host.expected.add(self.request.id)
                self._taken.append(host)
            else:
                enqueue = partial(jobs.enqueue, self._bus, self.request, self.delivery.payload, stage)
                self._group.create_task(persist(enqueue))
        return handovers

    async def _feed(self, host: Host, admitted: asyncio.Future[Job], source: str, handover: _Handover | None) -> None:
        try:
            if handover:
                while not isinstance(output := await handover.outputs.get(), End):
                    host.feed(await admitted, source, output[1])
                output.check()
            else:
                async with Reader(self._bus, self.request, source) as reader:
                    while chunks := await reader.read():
                        for chunk in chunks:
                            host.feed(await admitted, source, chunk)
            host.feed(await admitted, source, None)
        except RequestError as error:  # an error travels down the graph, to the logs that the gateway reads
            host.end(await admitted, End("cancelled") if error.code == "cancelled" else End.of(error))
