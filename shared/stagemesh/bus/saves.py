"""Where a stage's working state waits for its successor. Losing it costs only time, so every failure is passed over."""

import zlib
from contextlib import suppress

import msgspec
import nats.errors
from msgspec import Struct
from nats.js.errors import NotFoundError

from stagemesh.bus import wire
from stagemesh.bus.calls import cancellable, ride_out
from stagemesh.bus.connection import Bus
from stagemesh.bus.pool import PIECE
from stagemesh.errors import RequestError
from stagemesh.messages import CHUNK_TYPES, FORMAT, Chunk

BUCKET = "sm-saves"


class _Index(Struct):
    format: int
    type: str
    side: int
    size: int
    checksum: int  # two replicas that both believe they hold the job may mix their pieces


class Saves:
    """`NAME.index` points to the pieces `NAME.SIDE.OFFSET`. Saves alternate sides, so that the last stays whole."""

    async def open(self, bus: Bus) -> None:
        self._js, settings = bus.js, bus.settings
        self._bucket = await bus.bucket(BUCKET, max(settings.request_timeout, settings.video_timeout) + 60)

    async def _get(self, key: str) -> bytes:
        return (await ride_out(lambda: self._bucket.get(key))).value or b""

    async def _index(self, name: str) -> _Index | None:
        with suppress(NotFoundError, RequestError, msgspec.DecodeError):
            return msgspec.json.decode(await self._get(f"{name}.index"), type=_Index)
        return None

    async def load(self, name: str) -> Chunk | None:
        if (index := await self._index(name)) and index.format == FORMAT and index.type in CHUNK_TYPES:
            with suppress(NotFoundError, RequestError):
                data = b"".join([await self._get(f"{name}.{index.side}.{at}") for at in range(0, index.size, PIECE)])
                if zlib.crc32(data) == index.checksum:
                    return wire.unpack(memoryview(data), CHUNK_TYPES[index.type])
        return None

    async def store(self, name: str, kind: str, data: bytes) -> None:
        last = await self._index(name)
        index = _Index(FORMAT, kind, 1 - last.side if last else 0, len(data), zlib.crc32(data))
        with suppress(nats.errors.Error):
            for at in range(0, len(data), PIECE):
                await cancellable(self._bucket.put(f"{name}.{index.side}.{at}", data[at : at + PIECE]))
            await cancellable(self._bucket.put(f"{name}.index", msgspec.json.encode(index)))

    async def remove(self, name: str) -> None:
        with suppress(RequestError, NotFoundError):
            await ride_out(lambda: self._js.purge_stream(f"KV_{BUCKET}", subject=f"$KV.{BUCKET}.{name}.>"))
