"""Tidies a queue after its broker was killed, which may have stored only half of each of its last acks.

If the job's removal was lost, it lies in the stream until it expires. If the consumer's note was lost, the job counts
as held for ever. Neither touches a request, but both keep prompts or misreport the load.
"""

import asyncio
import math
import time
from contextlib import suppress

import nats.errors
from nats.js.errors import NotFoundError

from stagemesh.bus.calls import cancellable
from stagemesh.bus.connection import Bus

REACH = 2000  # how many of the latest sequences are searched for a job that is held and gone


async def mend(bus: Bus, stream: str, consumer: str) -> None:
    acked_at = removed_at = -math.inf
    while True:
        await asyncio.sleep(2)
        now = time.monotonic()
        with suppress(nats.errors.Error):
            if acked_at <= bus.reconnected_at:
                await cancellable(_ack_the_removed(bus, stream, consumer))
                acked_at = now
            if removed_at <= bus.reconnected_at and await cancellable(_remove_the_acked(bus, stream, consumer)):
                removed_at = now


async def _stored(bus: Bus, stream: str, after: int, last: int) -> dict[int, str | None]:
    """Subjects by sequence. It walks them all, since on 2.9 a search by subject can miss the one that is left."""
    found = {}
    with suppress(NotFoundError):
        while (message := await bus.js.get_msg(stream, after + 1, ">", next=True)).seq and message.seq <= last:
            after, found[message.seq] = message.seq, message.subject
    return found


async def _ack_the_removed(bus: Bus, stream: str, consumer: str) -> None:
    info = await bus.js.consumer_info(stream, consumer)
    if info.num_ack_pending and info.ack_floor and info.delivered:
        after, last = max(info.ack_floor.stream_seq, info.delivered.stream_seq - REACH), info.delivered.stream_seq
        for sequence in set(range(after + 1, last + 1)) - (await _stored(bus, stream, after, last)).keys():
            await bus.nc.publish(f"$JS.ACK.{stream}.{consumer}.1.{sequence}.0.0.0")


async def _remove_the_acked(bus: Bus, stream: str, consumer: str) -> bool:
    """They can be told from the others only at a moment when no job is held. Returns whether this was one."""
    before = await bus.js.consumer_info(stream, consumer)
    await asyncio.sleep(1)  # by then, a job that was just being delivered counts as held
    info = await bus.js.consumer_info(stream, consumer)
    if info.num_ack_pending or not (before.delivered and info.delivered):
        return False
    last = min(before.delivered.stream_seq, info.delivered.stream_seq)
    for sequence, subject in (await _stored(bus, stream, 0, last)).items():
        if subject == info.config.filter_subject:
            await bus.js.delete_msg(stream, sequence)
    return True
