"""What the mesh serves and who serves it. Descriptions outlive workers; presence does not."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
import nats.errors
from msgspec import Struct
from nats.aio.msg import Msg
from nats.js.errors import NotFoundError
from nats.js.kv import KeyValue

from stagemesh.bus.calls import cancellable, is_full, persist, store_full
from stagemesh.bus.connection import Bus
from stagemesh.bus.jobs import consumer_name
from stagemesh.bus.streams import JOBS
from stagemesh.bus.wants import Wants
from stagemesh.errors import RequestError
from stagemesh.graph import Model, Node
from stagemesh.load import Replica, StageLoad, State
from stagemesh.messages import FORMAT

log = logging.getLogger(__name__)

MODELS, WORKERS = "sm-models", "sm-workers"
HEARTBEAT, PRESENCE = 2.0, 8.0


class Listing(Struct):
    """One stage of a model. The model exists once all of `stages` are listed."""

    pipeline: str
    fingerprint: str
    stages: list[str]
    stage: str
    node: Node
    created: float
    format: int = 1  # that of its jobs and logs too
    connector: str = "pool"


class _Versioned(Struct):
    format: int = 1


class WorkerInfo(Struct):
    id: str
    pipeline: str
    fingerprint: str
    stages: list[str]
    host: str
    pid: int
    active: int = 0
    slots: dict[str, int] = {}  # by stage
    free_slots: dict[str, int] = {}
    cache_pages: int = 0  # these two are what it holds for requests
    pool_bytes: int = 0
    held: dict[str, int] = {}
    states: dict[str, State] = {}
    idle_seconds: dict[str, float] = {}

    def replica(self, stage: str) -> Replica:
        slots, state = self.slots.get(stage, 1), self.states.get(stage, "awake")
        active = slots - self.free_slots.get(stage, slots)
        return Replica(self.id, state, slots, active, self.held.get(stage, 0), self.idle_seconds.get(stage, 0))


async def announce(bus: Bus, listings: list[Listing], status: Callable[[], WorkerInfo], changed: asyncio.Event) -> None:
    """Publishes a worker's stages, and shows it as present until cancelled."""
    models, workers = await bus.bucket(MODELS), await bus.bucket(WORKERS, PRESENCE)
    key = status().id

    async def answer(message: Msg) -> None:
        await message.respond(msgspec.msgpack.encode(status()))

    async def publish() -> None:
        for listing in listings:
            await models.put(f"{listing.fingerprint}.{listing.stage}", msgspec.msgpack.encode(listing))

    subscription = await bus.nc.subscribe(f"sm.worker.{key}", cb=answer)
    await bus.keep(publish)
    try:
        while True:
            changed.clear()
            with suppress(nats.errors.Error):
                await cancellable(workers.put(key, msgspec.msgpack.encode(status())))
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT):
                    await changed.wait()
    finally:
        with suppress(nats.errors.Error):
            await subscription.unsubscribe()
            await cancellable(workers.delete(key))


async def ask_each[T](bus: Bus, workers: list[WorkerInfo], topic: str, kind: type[T], data: bytes = b"") -> list[T]:
    """The answers that come within a second."""

    async def ask(worker: WorkerInfo) -> T | None:
        try:
            return msgspec.msgpack.decode((await bus.nc.request(f"sm.{topic}.{worker.id}", data, 1)).data, type=kind)
        except nats.errors.Error:
            return None

    return [answer for answer in await asyncio.gather(*map(ask, workers)) if answer is not None]


class Registry:
    """A live local copy of the registry, so that a request needs no look-up."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._buckets: list[KeyValue] = []
        self._listings: dict[str, Listing] = {}
        self._models: list[Model] = []
        self._workers: dict[str, tuple[WorkerInfo, float]] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._wants = Wants()
        self._on_doubt = self._rewatch

    async def open(self) -> None:
        self._buckets = self._buckets or [await self._bus.bucket(MODELS), await self._bus.bucket(WORKERS, PRESENCE)]

    async def start(self) -> None:
        """It may be started again after `stop`."""
        await self.open()
        self._loaded = asyncio.Event(), asyncio.Event()
        self._bus.doubts.add(self._on_doubt)
        self._rewatch()
        await asyncio.gather(*(event.wait() for event in self._loaded))

    def stop(self) -> None:
        self._bus.doubts.discard(self._on_doubt)
        self._cancel()

    def _cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _rewatch(self) -> None:
        """A watch dies with a broker restart, and takes many seconds to notice by itself."""
        self._cancel()
        watches = zip(self._buckets, (self._on_listing, self._on_worker), self._loaded, strict=True)
        self._tasks = [asyncio.create_task(self._watch(*watch)) for watch in watches]
        self._tasks.append(asyncio.create_task(self._wants.listen(self._bus)))

    async def _watch(self, bucket: KeyValue, apply: Callable[[str, bytes | None], None], loaded: asyncio.Event) -> None:
        watcher = await persist(bucket.watchall)
        try:
            async for entry in watcher:
                if entry is None:
                    loaded.set()
                else:
                    apply(entry.key, entry.value)
        finally:
            with suppress(nats.errors.Error):
                await watcher.stop()

    def _on_listing(self, key: str, value: bytes | None) -> None:
        self._listings.pop(key, None)
        own = self._bus.settings.connector
        if value and (found := msgspec.msgpack.decode(value, type=_Versioned).format) != FORMAT:
            log.warning("%s is not served: it has the format %d, and this version %d", key, found, FORMAT)
        elif value and (listing := msgspec.msgpack.decode(value, type=Listing)).connector != own:
            log.warning("%s is not served: it uses the connector %r, and this process %r", key, listing.connector, own)
        elif value:
            self._listings[key] = listing
        groups: defaultdict[str, dict[str, Listing]] = defaultdict(dict)
        for listing in self._listings.values():
            groups[listing.fingerprint][listing.stage] = listing
        self._models = []
        for group in groups.values():
            last = max(group.values(), key=lambda listing: listing.created)
            if len(group) == len(last.stages):
                nodes = {name: group[name].node for name in last.stages}
                self._models.append(Model(last.pipeline, last.fingerprint, last.created, nodes))

    def _on_worker(self, key: str, value: bytes | None) -> None:
        self._workers = {k: seen for k, seen in self._workers.items() if k != key and _fresh(seen[1])}
        if value:
            self._workers[key] = msgspec.msgpack.decode(value, type=WorkerInfo), time.monotonic()

    def present(self) -> list[WorkerInfo]:
        """The workers heard from lately. An expired entry tells no watcher, so they are aged here."""
        return [info for info, seen in self._workers.values() if _fresh(seen)]

    def models(self) -> dict[str, Model]:
        """By name. Of several versions, the newest that has a replica for every stage is served."""
        ranked = self._models
        if len({model.name for model in ranked}) < len(ranked):
            present = self.present()
            ranked = sorted(ranked, key=lambda model: (not unserved(model, present), model.created))
        return {model.name: model for model in ranked}

    async def workers(self, stage: str | None = None) -> list[WorkerInfo]:
        """The workers that answer now, each with what it is doing at this moment."""
        asked = [one for one in self.present() if stage in (None, *one.stages)]
        answers = await ask_each(self._bus, asked, "worker", WorkerInfo)
        return sorted(answers, key=lambda info: (info.pipeline, info.stages, info.id))

    def starting(self) -> list[str]:
        """Pipelines that have a worker, while some stage of theirs has never had one."""
        return sorted({info.pipeline for info in self.present()} - {model.name for model in self._models})

    async def fault(self) -> RequestError | None:
        """Why no worker may have been heard from, if the broker is the cause."""
        try:
            await cancellable(self._buckets[1].put("probe", b""))
        except nats.errors.Error as error:
            if is_full(error):
                return store_full()
            return RequestError("The broker cannot be reached, or has stopped storing messages.", status=503)
        return None

    async def queue(self, fingerprint: str, stage: str) -> dict[str, int]:
        info = await cancellable(self._bus.js.consumer_info(JOBS, consumer_name(fingerprint, stage)))
        return {"waiting": info.num_pending or 0, "held": info.num_ack_pending or 0}

    async def stage(
        self, name: str, fingerprint: str, stage: str, workers: list[WorkerInfo] | None = None
    ) -> StageLoad:
        workers = await self.workers(stage) if workers is None else workers
        members = [one.replica(stage) for one in workers if one.fingerprint == fingerprint and stage in one.stages]
        try:
            queue, wanted = await self.queue(fingerprint, stage), self._wants.count(fingerprint, stage)
        except NotFoundError:  # the broker has come back empty, and only a replica can make the queue again
            queue, wanted = {"waiting": 0, "held": 0}, int(not members)
        return StageLoad(name, stage, queue["waiting"], queue["held"], wanted, members)

    async def stages(self, workers: list[WorkerInfo] | None = None) -> list[StageLoad]:
        workers, models = workers or await self.workers(), self.models().values()
        return [await self.stage(one.name, one.fingerprint, stage, workers) for one in models for stage in one.nodes]

    def awaits(self, pipeline: str, stage: str) -> bool:
        """Whether a model, or a version of it that is starting, cannot be served until this stage has run once."""
        versions = {one.fingerprint for one in self.present() if one.pipeline == pipeline}
        return pipeline not in self.models() or any(f"{one}.{stage}" not in self._listings for one in versions)

    async def retire(self, pipeline: str) -> None:
        for key in [key for key, listing in self._listings.items() if listing.pipeline == pipeline]:
            await self._buckets[0].delete(key)

    async def snapshot(self) -> dict[str, Any]:
        queues = {}
        for model in self.models().values():
            for stage in model.nodes:
                queues[f"{model.name}/{stage}"] = await self.queue(model.fingerprint, stage)
        return {"workers": msgspec.to_builtins(await self.workers()), "queues": queues}


def _fresh(seen: float) -> bool:
    return seen > time.monotonic() - PRESENCE


def unserved(model: Model, workers: list[WorkerInfo], awake: bool = False) -> list[str]:
    own = [info for info in workers if info.fingerprint == model.fingerprint]
    served = {name for info in own for name in info.stages if not awake or info.states.get(name, "awake") == "awake"}
    return [stage for stage in model.nodes if stage not in served]
