"""When each stage had each recent request. Workers remember that, and are asked for it."""

from collections.abc import Callable, Iterable

import msgspec
from nats.aio.msg import Msg

from stagemesh.bus.connection import Bus
from stagemesh.bus.registry import WorkerInfo, ask_each

REMEMBERED = 256  # by each stage of a worker


class Stay(msgspec.Struct):
    """Times are Unix times, by the worker's clock."""

    request: str
    model: str
    stage: str
    queued: float
    began: float
    first_output: float | None = None
    ended: float | None = None
    outcome: str | None = None
    worker: str = ""


async def take_part(bus: Bus, recent: Callable[[], Iterable[Stay]]) -> None:
    async def answer(message: Msg) -> None:
        if request := message.data.decode():
            chosen = [stay for stay in recent() if stay.request == request]
        else:
            chosen = sorted(recent(), key=lambda stay: stay.queued)[-32:]
        await message.respond(msgspec.msgpack.encode([msgspec.structs.replace(one, worker=bus.id) for one in chosen]))

    await bus.nc.subscribe(f"sm.timeline.{bus.id}", cb=answer)


async def of_request(bus: Bus, workers: list[WorkerInfo], request: str = "") -> list[Stay]:
    """By default, of the request that last reached a stage."""
    answers = await ask_each(bus, workers, "timeline", list[Stay], request.encode())
    stays = sorted((stay for answer in answers for stay in answer), key=lambda stay: stay.began)
    if request or not stays:
        return stays
    return await of_request(bus, workers, stays[-1].request)
