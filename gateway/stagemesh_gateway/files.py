"""Files kept in the broker, in pieces, so that any gateway can serve any range of one without reading the rest."""

import re
from collections.abc import AsyncIterator
from functools import partial

from nats.js.errors import KeyNotFoundError
from nats.js.kv import KeyValue
from starlette.requests import Request
from starlette.responses import Response

from stagemesh.bus.calls import ride_out
from stagemesh.bus.connection import Bus
from stagemesh.errors import RequestError
from stagemesh_gateway.replies import Stream

PIECE = 512 << 10  # part of the stored format: piece n of a file is the key `NAME.n`


class Files:
    def __init__(self, bus: Bus, bucket: KeyValue, name: str) -> None:
        self.bucket, self._js, self._stream, self._prefix = bucket, bus.js, f"KV_{name}", f"$KV.{name}."

    @classmethod
    async def open(cls, bus: Bus, name: str, ttl: float | None = None) -> "Files":
        return cls(bus, await bus.bucket(name, ttl), name)

    async def put(self, name: str, data: bytes) -> None:
        try:
            for n, start in enumerate(range(0, len(data), PIECE)):
                await ride_out(partial(self.bucket.put, f"{name}.{n}", data[start : start + PIECE]))
        except RequestError:
            await self.remove(f"{name}.*")
            raise

    async def read(self, name: str, start: int, end: int) -> AsyncIterator[bytes]:
        for n in range(start // PIECE, -(-end // PIECE)):
            try:
                piece = (await ride_out(partial(self.bucket.get, f"{name}.{n}"))).value or b""
            except KeyNotFoundError:
                raise RequestError("This file has expired or been deleted.", status=404) from None
            yield piece[max(0, start - n * PIECE) : end - n * PIECE]

    async def keys(self, pattern: str) -> list[str]:
        info = await ride_out(lambda: self._js.stream_info(self._stream, self._prefix + pattern))
        return sorted(subject.removeprefix(self._prefix) for subject in info.state.subjects or ())

    async def size(self) -> int:
        return (await ride_out(lambda: self._js.stream_info(self._stream))).state.bytes

    async def remove(self, pattern: str) -> None:
        """Unlike a key's own deletion, this leaves no marker behind."""
        await ride_out(lambda: self._js.purge_stream(self._stream, subject=self._prefix + pattern))

    def reply(
        self, request: Request, name: str, size: int, media_type: str, more: dict[str, str] | None = None
    ) -> Response:
        """The whole file, or one range of it. A stored file never changes, so `If-Range` always holds."""
        start, end, status = 0, size, 200
        headers = {"Accept-Ranges": "bytes", "Cache-Control": "private", "X-Content-Type-Options": "nosniff"}
        headers |= more or {}
        if asked := re.fullmatch(r"bytes=(\d{1,18})-(\d{0,18})|bytes=-(\d{1,18})", request.headers.get("range", "")):
            first, last, tail = asked.groups()
            start, end = (max(0, size - int(tail)), size) if tail else (int(first), min(size, int(last or size) + 1))
            if start >= end:
                return Response(status_code=416, headers={"Content-Range": f"bytes */{size}"})
            status, headers["Content-Range"] = 206, f"bytes {start}-{end - 1}/{size}"
        return Stream(
            self.read(name, start, end), media_type, None, headers | {"Content-Length": str(end - start)}, status
        )
