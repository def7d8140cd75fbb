"""What an operator can tell one worker to do."""

import asyncio
from typing import Literal

import msgspec
import nats.errors
from msgspec import Struct

from stagemesh.bus import wire
from stagemesh.bus.connection import Bus
from stagemesh.bus.registry import WorkerInfo
from stagemesh.connector import Stale
from stagemesh.errors import SetupError

PATIENCE = 3600  # seconds: a stage finishes its jobs before it sleeps, and may compile when it wakes


class Order(Struct):
    kind: Literal["sleep", "wake", "profile"]
    stage: str
    seconds: float = 0


class Outcome(Struct):
    error: str = ""
    files: dict[str, bytes] = {}


def subject(worker: str) -> str:
    return f"sm.order.{worker}"


async def give(bus: Bus, worker: WorkerInfo, order: Order) -> Outcome:
    gone = SetupError(f"{worker.host}:{worker.pid} has stopped answering; its log may say why")
    asking = asyncio.ensure_future(bus.nc.request(subject(worker.id), msgspec.msgpack.encode(order), PATIENCE))
    try:
        while not (await asyncio.wait([asking], timeout=1))[0]:
            if await bus.ping(worker.id) == "absent":
                raise gone
        outcome = await wire.load(bus.pool, wire.payloads.decode(asking.result().data), Outcome, copy=True)
    except (nats.errors.Error, Stale):
        raise gone from None
    finally:
        asking.cancel()
    if outcome.error:
        raise SetupError(f"{worker.host}:{worker.pid}: {outcome.error}")
    return outcome
