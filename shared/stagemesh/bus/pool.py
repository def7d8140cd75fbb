"""The connector for payloads too large for a message: pooled shared memory, or pieces over NATS from another host.

The pool is one System V segment, marked for removal as soon as it is attached. Linux still lets readers attach, and
frees it when the last of them goes, so no kind of death leaves memory behind. It is also not bounded by /dev/shm.
"""

import asyncio
import bisect
import ctypes
import itertools
import mmap
import struct
import time
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import nats.errors
import numpy as np
from nats.aio.msg import Msg

from stagemesh.bus.calls import cancellable
from stagemesh.connector import Connector, Handle, Stale
from stagemesh.observe import metrics
from stagemesh.settings import MB

if TYPE_CHECKING:
    from stagemesh.bus.connection import Bus

PIECE = 512 << 10
HEADER = 64  # before the segment (its owner and size) and before each slot (its generation); keeps tensors aligned
_OWNER, _GENERATION, _ASK = struct.Struct("<32sQ"), struct.Struct("<Q"), struct.Struct("<QQ")
_CREATE, _READ_ONLY, _REMOVE, _FREE_PAGES = 0o1600, 0o10000, 0, 9

_libc = ctypes.CDLL(None)
_libc.shmat.restype = ctypes.c_ssize_t


class Extents:
    """A first-fit allocator. It reuses low addresses, whose pages are already resident."""

    def __init__(self, start: int, end: int) -> None:
        self.free = [(start, end)] if start < end else []

    def take(self, size: int) -> int | None:
        for i, (start, end) in enumerate(self.free):
            if end - start >= size:
                self.free[i : i + 1] = [(start + size, end)] if end - start > size else []
                return start
        return None

    def give(self, start: int, size: int) -> None:
        i, end = bisect.bisect(self.free, (start, 0)), start + size
        if i < len(self.free) and self.free[i][0] == end:
            end = self.free.pop(i)[1]
        if i and self.free[i - 1][1] == start:
            i -= 1
            start = self.free.pop(i)[0]
        self.free.insert(i, (start, end))


def _view(address: int, size: int) -> memoryview:
    """Wraps an attached segment, which is detached when the last tensor that points into it is gone."""
    array = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(array, _libc.shmdt, ctypes.c_void_p(address)).atexit = False
    return memoryview(array).cast("B")


def _attach(handle: Handle) -> memoryview | None:
    address = _libc.shmat(handle.segment, None, _READ_ONLY)
    if address == -1:
        return None
    owner, size = _OWNER.unpack(ctypes.string_at(address, _OWNER.size))
    if owner != handle.owner.encode():  # another host's segment number means something else here
        _libc.shmdt(ctypes.c_void_p(address))
        return None
    return _view(address, size).toreadonly()


def _slot_size(size: int) -> int:
    return HEADER + -(-size // HEADER) * HEADER


class Pool(Connector):
    """A handle has no segment if its payload spilled into the producer's heap."""

    def __init__(self, bus: "Bus") -> None:
        self._nc, self.id, size = bus.nc, bus.id, bus.settings.shm_mb * MB
        self._generations = itertools.count(1)
        self._live: dict[int, memoryview] = {}
        self._handles: defaultdict[str, list[Handle]] = defaultdict(list)
        self._peers: dict[str, tuple[memoryview, float]] = {}
        self._extents = Extents(0, 0)
        self._segment: int = _libc.shmget(0, ctypes.c_size_t(size), _CREATE)
        self._address = address = _libc.shmat(self._segment, None, 0)
        self._last_put = 0.0
        _libc.shmctl(self._segment, _REMOVE, None)
        if address != -1:  # with no shared memory, everything spills
            self._memory = _view(address, size)
            _OWNER.pack_into(self._memory, 0, self.id.encode(), size)
            self._extents = Extents(HEADER, size)

    async def start(self) -> None:
        await self._nc.subscribe(f"sm.pool.{self.id}", cb=self._serve_piece)

    def put(self, request: str, parts: Sequence[memoryview]) -> Handle:
        handle = Handle(self.id, next(self._generations), sum(part.nbytes for part in parts))
        slot = self._extents.take(_slot_size(handle.size))
        if slot is None:
            self._live[handle.generation] = memoryview(b"".join(parts))
        else:
            handle.segment, handle.offset, self._last_put = self._segment, slot, time.monotonic()
            _GENERATION.pack_into(self._memory, slot, handle.generation)
            position = start = slot + HEADER
            for part in parts:  # numpy copies without the GIL, so a model's thread carries on
                np.frombuffer(self._memory, np.uint8, part.nbytes, position)[:] = np.frombuffer(part, np.uint8)
                position += part.nbytes
            self._live[handle.generation] = self._memory[start:position].toreadonly()
        self._handles[request].append(handle)
        return handle

    @property
    def held_bytes(self) -> int:
        return sum(map(len, self._live.values()))

    def holds(self, request: str) -> bool:
        return request in self._handles

    def release(self, request: str) -> None:
        for handle in self._handles.pop(request, ()):
            del self._live[handle.generation]
            if handle.segment is not None:
                _GENERATION.pack_into(self._memory, handle.offset, 0)
                self._extents.give(handle.offset, _slot_size(handle.size))

    async def get(self, handle: Handle, copy: bool) -> memoryview:
        """Without `copy`, what is returned may turn into another request's data once this one is released."""
        if handle.segment is not None:
            memory = self._peers[handle.owner][0] if handle.owner in self._peers else _attach(handle)
            if memory is not None:
                self._peers[handle.owner] = memory, time.monotonic()
                data = memory[handle.offset + HEADER :][: handle.size]
                data = np.array(data).data.toreadonly() if copy else data
                if _GENERATION.unpack_from(memory, handle.offset)[0] != handle.generation:
                    raise Stale
                return data
        return await self._pull(handle)

    def tidy(self, idle: float) -> None:
        """Gives back an idle pool's pages, and unmaps idle peers: a mapping keeps a dead producer's memory alive."""
        since = time.monotonic() - idle
        self._peers = {owner: peer for owner, peer in self._peers.items() if peer[1] > since}
        if not self._handles and 0 < self._last_put < since:
            start, size = ctypes.c_void_p(self._address + mmap.PAGESIZE), len(self._memory) - mmap.PAGESIZE
            _libc.madvise(start, ctypes.c_size_t(size), _FREE_PAGES)
            self._last_put = 0

    async def _pull(self, handle: Handle) -> memoryview:
        data = np.empty(handle.size, np.uint8).data
        offsets = iter(range(0, handle.size, PIECE))

        async def lane() -> None:
            for offset in offsets:
                try:
                    ask = _ASK.pack(handle.generation, offset)
                    reply = await cancellable(self._nc.request(f"sm.pool.{handle.owner}", ask, 5))
                except nats.errors.Error:
                    raise Stale from None
                if not reply.data:
                    raise Stale
                data[offset : offset + PIECE] = reply.data

        await asyncio.gather(*(lane() for _ in range(4)))
        metrics.PULLED.inc(handle.size)
        return data.toreadonly()

    async def _serve_piece(self, message: Msg) -> None:
        generation, offset = _ASK.unpack(message.data)
        await message.respond(bytes(self._live.get(generation, b"")[offset : offset + PIECE]))
