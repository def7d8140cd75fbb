"""A request's events as a stream of bytes, from a gateway to `Omni(url=...)`. Each frame follows its 8-byte length."""

from collections.abc import AsyncIterator, Awaitable, Callable

import msgspec

from stagemesh.bus import wire
from stagemesh.messages import CHUNK_TYPES, End, Event, Modality

_Frame = tuple[int, Modality, list[tuple[str, bytes]] | None]


def write(event: Event | End) -> bytes:
    if isinstance(event, End):
        data = msgspec.msgpack.encode(event)
    else:
        choice, modality, chunks = event
        packed = [(type(one).__name__, b"".join(wire.pack(one))) for one in chunks or ()]
        data = msgspec.msgpack.encode((choice, modality, None if chunks is None else packed))
    return len(data).to_bytes(8, "little") + data


_frames: msgspec.msgpack.Decoder[_Frame | End] = msgspec.msgpack.Decoder(_Frame | End)


async def read(exactly: Callable[[int], Awaitable[bytes]]) -> AsyncIterator[Event]:
    """Passes over the chunks of a plug-in that is not installed here."""
    while not isinstance(frame := _frames.decode(await exactly(int.from_bytes(await exactly(8), "little"))), End):
        choice, modality, packed = frame
        known = [wire.unpack(memoryview(data), CHUNK_TYPES[name]) for name, data in packed or () if name in CHUNK_TYPES]
        yield choice, modality, None if packed is None else known
    frame.check()
