"""The commands that steer a running mesh through its broker."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import nats.errors

from stagemesh import targets
from stagemesh.bus import orders
from stagemesh.bus.connection import Bus
from stagemesh.bus.orders import Order
from stagemesh.bus.registry import Registry, WorkerInfo
from stagemesh.errors import SetupError
from stagemesh.local import broker
from stagemesh.settings import Settings


@asynccontextmanager
async def connect(settings: Settings) -> AsyncIterator[tuple[Bus, Registry]]:
    url = settings.nats_url or broker.saved_url(settings.data_dir)
    bus = await Bus.connect(settings.model_copy(update={"nats_url": url}), patience=3, create=False)
    registry = Registry(bus)
    try:
        await registry.start()
        yield bus, registry
    finally:
        registry.stop()
        await bus.close()


async def scale(settings: Settings, assignments: list[str]) -> None:
    async with connect(settings) as (bus, _):
        try:
            reply = await bus.nc.request(broker.scale_subject(settings.data_dir), json.dumps(assignments).encode(), 5)
        except nats.errors.Error:
            raise SetupError(
                f"no `stagemesh serve` is using {settings.data_dir}; only its workers can be scaled"
            ) from None
    if reply.data:
        raise SetupError(reply.data.decode())


async def _replicas(registry: Registry, reference: str) -> list[tuple[WorkerInfo, str]]:
    workers = await registry.workers()
    listed = [(model.name, stage) for model in registry.models().values() for stage in model.nodes]
    pipeline, stage = targets.match(listed + [(one.pipeline, s) for one in workers for s in one.stages], reference)
    if not (found := [(one, stage) for one in workers if one.pipeline == pipeline and stage in one.stages]):
        raise SetupError(f"{pipeline}/{stage} has no replica")
    return found


async def move(settings: Settings, references: Sequence[str], asleep: bool) -> None:
    async with connect(settings) as (bus, registry):
        replicas = [replica for reference in references for replica in await _replicas(registry, reference)]

        async def tell(worker: WorkerInfo, stage: str) -> None:
            await orders.give(bus, worker, Order("sleep" if asleep else "wake", stage))
            print(f"{worker.pipeline}/{stage} at {worker.host}:{worker.pid} is {'asleep' if asleep else 'awake'}")

        await asyncio.gather(*(tell(*replica) for replica in replicas))


async def profile(settings: Settings, reference: str, seconds: float, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        async with connect(settings) as (bus, registry):
            replicas = await _replicas(registry, reference)
            worker, stage = min(replicas, key=lambda one: (one[0].states[one[1]] != "awake", -one[0].active))
            for name, data in (await orders.give(bus, worker, Order("profile", stage, seconds))).files.items():
                (file := folder / f"{stage}-{worker.id[:8]}-{Path(name).name}").write_bytes(data)
                print(file)
    except OSError as error:
        raise SetupError(f"cannot write the profile: {error}") from None


async def retire(settings: Settings, name: str) -> None:
    async with connect(settings) as (_, registry):
        if any(worker.pipeline == name for worker in await registry.workers()):
            raise SetupError(f"{name} still has workers; stop them first")
        if name not in (listed := registry.models()):
            raise SetupError(f"no model is named {name!r}; the mesh has: {', '.join(listed) or 'none'}")
        await registry.retire(name)
