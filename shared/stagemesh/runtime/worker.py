"""A worker process: loads its stages, pulls a job whenever one has a free slot, and drains on SIGTERM."""

import asyncio
import logging
import os
import signal
import socket
import time
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from stagemesh import heap, targets
from stagemesh.bus import census, jobs, timeline, wire
from stagemesh.bus.connection import Bus
from stagemesh.bus.logs import CLOSED, Log
from stagemesh.bus.registry import Listing, WorkerInfo, announce
from stagemesh.bus.saves import Saves
from stagemesh.connector import Handle, Stale
from stagemesh.graph import Node, Pipeline
from stagemesh.messages import FORMAT, Request
from stagemesh.observe import logs, traces
from stagemesh.runtime import watchdog
from stagemesh.runtime.assignment import Assignment
from stagemesh.runtime.desk import Desk, answer_probes
from stagemesh.runtime.host import Host
from stagemesh.runtime.loading import load_stages
from stagemesh.runtime.orphans import Orphans
from stagemesh.runtime.sleeper import Loading, Sleeper
from stagemesh.runtime.suspects import Floor
from stagemesh.settings import Settings

log = logging.getLogger(__name__)


def _draws(pipeline: Pipeline, stages: Iterable[str]) -> bool:
    """Only diffusion gains from a heap for large tensors. Huge pages slow the first requests of text and speech."""
    return any(pipeline.stages[name].worker == "diffusion" for name in stages)


class Worker:
    def __init__(self, bus: Bus, pipeline: Pipeline, hosts: dict[str, Host]) -> None:
        self._bus, self._pipeline, self._hosts = bus, pipeline, hosts
        self._fingerprint = targets.fingerprint(pipeline)
        self._queues = {name: jobs.Queue.of_stage(bus, self._fingerprint, name) for name in hosts}
        self._assignments: dict[asyncio.Task[None], Assignment] = {}
        self._floor, self._saves = Floor(hosts), Saves()
        self._orphans = Orphans(bus, lambda: [one.request for one in self._assignments.values()])
        self._changed, loading = asyncio.Event(), Loading(hosts.values())
        self._sleepers = {
            name: Sleeper(bus, host, self._fingerprint, loading, self._changed.set) for name, host in hosts.items()
        }

    def _status(self) -> WorkerInfo:
        hosts = self._hosts
        return WorkerInfo(
            self._bus.id, self._pipeline.name, self._fingerprint, list(hosts), socket.gethostname(), os.getpid(),
            active=len({job.id for host in hosts.values() for job in host.sinks}),
            slots={name: host.stage.slots for name, host in hosts.items()},
            free_slots={name: host.free_slots for name, host in hosts.items()},
            cache_pages=sum(host.stage.cache_pages for host in hosts.values()),
            pool_bytes=self._bus.pool.held_bytes,
            held={name: len(queue.held) for name, queue in self._queues.items()},
            states={name: host.state for name, host in hosts.items()},
            idle_seconds={name: round(host.idle_seconds, 1) for name, host in hosts.items()},
        )  # fmt: skip

    def _idle_seconds(self) -> float:
        return min(0 if host.working else host.idle_seconds for host in self._hosts.values())

    def _listing(self, name: str) -> Listing:
        spec, stages = self._pipeline.stages[name], list(self._pipeline.stages)
        node = Node(spec.inputs, spec.output, self._hosts[name].stage.description)
        connector = self._bus.settings.connector
        return Listing(self._pipeline.name, self._fingerprint, stages, name, node, time.time(), FORMAT, connector)

    async def serve(self, ready: asyncio.Event, drain: asyncio.Event, leave: asyncio.Event) -> None:
        """Takes jobs until `drain`, then works on those it has until they end or `leave` is set."""
        for queue in self._queues.values():
            await queue.open()
        if any(host.stage.saves for host in self._hosts.values()):
            await self._saves.open(self._bus)
        await census.take_part(self._bus)
        await timeline.take_part(
            self._bus, lambda: (stay for one in self._hosts.values() for stay in one.meters.recent)
        )
        listings = list(map(self._listing, self._hosts))
        async with asyncio.TaskGroup() as group:
            upkeep = [group.create_task(queue.keep_up()) for queue in self._queues.values()]
            upkeep.append(group.create_task(watchdog.watch(self._hosts, self._bus.settings.stuck_timeout)))
            upkeep.append(group.create_task(self._orphans.watch()))
            if _draws(self._pipeline, self._hosts):
                upkeep.append(group.create_task(heap.keep_large_while_busy(self._idle_seconds)))
            intake = [group.create_task(self._pull(name)) for name in self._hosts]
            upkeep += [group.create_task(sleeper.run()) for sleeper in self._sleepers.values()]
            intake.append(group.create_task(Desk(self._bus, self._hosts, self._sleepers).serve()))
            intake.append(group.create_task(announce(self._bus, listings, self._status, self._changed)))
            ready.set()
            await drain.wait()
            for task in intake:
                task.cancel()
            for queue in self._queues.values():
                await queue.stop_pulling()
            asyncio.get_running_loop().call_later(self._bus.settings.worker_drain, leave.set)
            while self._assignments and not leave.is_set():
                await asyncio.sleep(0.05)
            left = list(self._assignments.values())
            for task in (*upkeep, *self._assignments):
                task.cancel()
        with suppress(TimeoutError):  # they are redelivered in any case
            async with asyncio.timeout(0.5):
                await asyncio.gather(*(one.hand_back() for one in left), return_exceptions=True)

    async def _pull(self, stage: str) -> None:
        host = self._hosts[stage]
        while True:
            await host.room()
            delivery = await self._queues[stage].pull(host.free_slots)
            if not delivery or not (request := await self._read(delivery)):
                continue
            # Meanwhile it may have fallen asleep, or a stage in this process may have handed a request over.
            await host.room(self._sleepers[stage].rouse)
            host.expected.add(request.id)
            assignment = Assignment(self._bus, self._floor, self._saves, delivery, request, stage)
            task = asyncio.create_task(self._work(assignment))
            self._assignments[task] = assignment
            task.add_done_callback(self._assignments.pop)

    async def _read(self, delivery: jobs.Delivery) -> Request | None:
        try:
            payload = delivery.payload
            return await wire.load(self._bus.pool, payload, Request, copy=True)
        except msgspec.DecodeError:
            log.exception("the job of request %s cannot be read, and is dropped", delivery.request_id)
            await delivery.ack()
        except Stale:  # a large request, whose gateway has let go of it, has died, or cannot be reached just now
            assert isinstance(payload, Handle)
            request = Request(delivery.request_id, "", "chat", {}, 0, 0, gateway=payload.owner)
            await self._orphans.check(request)
            await (delivery.ack() if await Log(self._bus, request, CLOSED).last() else delivery.postpone(1))
        return None

    async def _work(self, assignment: Assignment) -> None:
        logs.request_id.set(assignment.request.id)
        try:
            await self._orphans.check(assignment.request)
            await assignment.run()
        except Exception:
            log.exception("request %s is left for another try", assignment.request.id)
            assignment.delivery.abandon()


async def run(pipeline: Pipeline, stages: list[str], settings: Settings) -> None:
    heap.keep_warm()
    if _draws(pipeline, stages):
        heap.prepare_for_large()
    traces.start(f"stagemesh {pipeline.name}/{','.join(stages)}")
    ready, drain, leave = asyncio.Event(), asyncio.Event(), asyncio.Event()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, os._exit, 0)  # it has no jobs yet, and a container's first process must ask
    if settings.probe_port:
        await answer_probes(settings.probe_port, lambda: ready.is_set() and bus.nc.is_connected and not drain.is_set())
    bus = await Bus.connect(settings)
    hosts: dict[str, Host] = {}
    await load_stages(pipeline, stages, settings, hosts)
    logs.guard(settings)
    heap.settle()

    def interrupt() -> None:
        drain.set()
        leave.set()

    loop.add_signal_handler(signal.SIGTERM, drain.set)
    loop.add_signal_handler(signal.SIGINT, interrupt)
    try:
        await Worker(bus, pipeline, hosts).serve(ready, drain, leave)
    finally:
        for host in hosts.values():
            host.close()
        await asyncio.wait([host.stopped for host in hosts.values()], timeout=5)
        await bus.close()
