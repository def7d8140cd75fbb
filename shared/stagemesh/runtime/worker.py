"""A worker process: loads its stages, pulls a job whenever one has a free slot, and drains on SIGTERM."""

import asyncio
import logging
import os
import signal
import socket
import time

import msgspec

from stagemesh import heap, targets
from stagemesh.bus import jobs, wire
from stagemesh.bus.connection import Bus
from stagemesh.bus.pool import Stale
from stagemesh.bus.registry import Listing, WorkerInfo, announce
from stagemesh.graph import Node, Pipeline, StageSpec
from stagemesh.messages import Request
from stagemesh.runtime.assignment import Assignment
from stagemesh.runtime.cpu import Cores, spin_briefly
from stagemesh.runtime.host import Host
from stagemesh.settings import Settings

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, bus: Bus, pipeline: Pipeline, hosts: dict[str, Host]) -> None:
        self._bus, self._pipeline, self._hosts = bus, pipeline, hosts
        self._fingerprint = targets.fingerprint(pipeline)
        self._queues = {name: jobs.Queue.of_stage(bus, self._fingerprint, name) for name in hosts}
        self._assignments: set[asyncio.Task[None]] = set()

    def _status(self) -> WorkerInfo:
        active = len({job.id for host in self._hosts.values() for job in host.sinks})
        where = socket.gethostname(), os.getpid()
        return WorkerInfo(self._bus.pool.id, self._pipeline.name, self._fingerprint, list(self._hosts), *where, active)

    def _listing(self, name: str) -> Listing:
        spec = self._pipeline.stages[name]
        node = Node(spec.inputs, spec.output, self._hosts[name].stage.description)
        return Listing(self._pipeline.name, self._fingerprint, list(self._pipeline.stages), name, node, time.time())

    async def serve(self, drain: asyncio.Event, leave: asyncio.Event) -> None:
        """Takes jobs until `drain`, then works on those it has until they end or `leave` is set."""
        for queue in self._queues.values():
            await queue.open()
        async with asyncio.TaskGroup() as group:
            upkeep = [group.create_task(queue.report_progress()) for queue in self._queues.values()]
            upkeep += [group.create_task(_watch(host)) for host in self._hosts.values()]
            intake = [group.create_task(self._pull(name)) for name in self._hosts]
            intake.append(group.create_task(announce(self._bus, list(map(self._listing, self._hosts)), self._status)))
            await drain.wait()
            for task in intake:
                task.cancel()
            for queue in self._queues.values():
                await queue.stop_pulling()
            asyncio.get_running_loop().call_later(self._bus.settings.drain_timeout, leave.set)
            while self._assignments and not leave.is_set():
                await asyncio.sleep(0.05)
            for task in (*upkeep, *self._assignments):  # what is left is redelivered
                task.cancel()

    async def _pull(self, stage: str) -> None:
        host = self._hosts[stage]
        while True:
            await host.room()
            if not (delivery := await self._queues[stage].pull()):
                continue
            try:
                request = await wire.load(self._bus.pool, delivery.payload, Request)
            except Stale:  # a large request, whose gateway has let go of it or cannot be reached just now
                await delivery.give_up()
                continue
            await host.room()  # a stage in this process may have handed a request over meanwhile
            host.expected.add(request.id)
            task = asyncio.create_task(self._work(stage, delivery, request))
            self._assignments.add(task)
            task.add_done_callback(self._assignments.discard)

    async def _work(self, stage: str, delivery: jobs.Delivery, request: Request) -> None:
        try:
            await Assignment(self._bus, self._hosts, delivery, request).run(stage)
        except Exception:
            log.exception("request %s failed outside stage %s", request.id, stage)
            await delivery.give_up()


async def _watch(host: Host) -> None:
    await asyncio.shield(host.stopped)


def _neighbours(pipeline: Pipeline, stages: list[str], name: str, settings: Settings) -> list[tuple[str, StageSpec]]:
    """`serve` lists every replica on the machine. Without it, the stages of one checkpoint are taken to share one."""
    if settings.replica_list:
        replicas = msgspec.json.decode(settings.replica_list.read_bytes(), type=list[tuple[str, StageSpec]])
        del replicas[[label for label, _ in replicas].index(f"{pipeline.name}/{name}")]
        return replicas
    model = pipeline.stages[name].model
    return [
        (other, spec)
        for other, spec in pipeline.stages.items()
        if other != name and (other in stages or (settings.shared_gpu and spec.model == model))
    ]


async def run(pipeline: Pipeline, stages: list[str], settings: Settings) -> None:
    heap.keep_warm()
    bus = await Bus.connect(settings)
    hosts = {}
    for name in stages:  # one by one: imports and model loaders are not thread-safe
        spec, neighbours = pipeline.stages[name], _neighbours(pipeline, stages, name, settings)
        if any(other.model == spec.model for _, other in neighbours):
            spin_briefly()
        hosts[name] = Host(name, spec, Cores(settings.data_dir), neighbours)
        await hosts[name].start()
    drain, leave = asyncio.Event(), asyncio.Event()

    def interrupt() -> None:
        drain.set()
        leave.set()

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, drain.set)
    loop.add_signal_handler(signal.SIGINT, interrupt)
    try:
        await Worker(bus, pipeline, hosts).serve(drain, leave)
    finally:
        for host in hosts.values():
            host.close()
        await asyncio.wait([host.stopped for host in hosts.values()], timeout=5)
        await bus.close()
