"""Edges: one append-only log for each request and stage.

Every append names the stream sequence of the log's last record, and the broker refuses it if that is not the last
any more. So a log is one line of history whoever writes to it: of two replicas that believe they hold a job, the
first to append keeps it and the other learns that it lost. Readers need no notion of attempts.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Self

import msgspec
import nats.errors
from msgspec import Struct
from nats.aio.subscription import Subscription
from nats.js.api import RawStreamMsg
from nats.js.errors import APIError, NotFoundError

from stagemesh.bus import wire
from stagemesh.bus.calls import is_full, persist, store_full
from stagemesh.bus.connection import Bus
from stagemesh.bus.link import Raw
from stagemesh.bus.streams import BULK, LOGS, LONG
from stagemesh.connector import Stale
from stagemesh.errors import RequestError
from stagemesh.messages import ASIDES, CHUNK_TYPES, INPUT, Chunk, End, Request
from stagemesh.stage import Output

CLOSED = "_closed"
"""The log that the gateway ends when it stops listening. It cancels every stage, and releases their payloads."""

BACKLOG = 64  # chunks that are enough for a record of their own
LIVE_BACKLOG = 32  # messages kept for a slow reader; it reads the rest from the stream
_WRONG_LAST_SEQUENCE = (10071, 10164)


class Superseded(Exception):
    """Another replica has appended to this log, and so owns the job."""


class Entry(Struct, array_like=True):
    index: int
    type: str
    payload: wire.Payload


class Record(Struct, array_like=True):
    writer: str
    previous: int  # the stream sequence of the record before it, or 0
    entries: list[Entry]
    end: End | None = None


_records = msgspec.msgpack.Decoder(Record)


def truncated() -> RequestError:
    message = "The broker has lost part of this request's data: its store was reset, or STAGEMESH_LOG_MB is too small."
    return RequestError(message, status=503)


class Log:
    def __init__(self, bus: Bus, request: Request, name: str) -> None:
        self.bus, self.request, self.name = bus, request, name
        self.stream = LONG if request.durable else BULK if name in request.steps and request.steps[name].bulk else LOGS
        self.subject = f"sm.{self.stream}.{request.id}.{name}"
        self.sequence = 0  # of the last record read or written

    async def _get(self, after: int) -> tuple[int, bytes] | None:
        body = b'{"seq":%d,"next_by_subj":"%b"}' % (after + 1, self.subject.encode())
        reply = await self.bus.nc.call(f"$JS.API.DIRECT.GET.{self.stream}", body)
        if reply.status == b"404":
            return None
        if not reply.sequence:
            raise nats.errors.Error(reply.headers)
        return reply.sequence, reply.data

    async def _ask_leader(self, after: int | None) -> tuple[int, bytes] | None:
        """The next record, or the last. A direct get is faster, but in a cluster it may reach a node that lags."""

        async def ask() -> RawStreamMsg | None:
            with suppress(NotFoundError):
                start = None if after is None else after + 1
                return await self.bus.js.get_msg(self.stream, start, self.subject, next=bool(start))
            return None

        return (found.seq or 0, found.data or b"") if (found := await persist(ask)) else None

    async def last(self) -> int:
        """The stream sequence of the last record, or 0."""
        return found[0] if (found := await self._ask_leader(None)) else 0

    async def has_ended(self) -> bool:
        return bool((found := await self._ask_leader(None)) and _records.decode(found[1]).end)

    async def _read_stored(self, sure: bool = False) -> Record | None:
        found = await persist(lambda: self._get(self.sequence))
        if not (found := found or (await self._ask_leader(self.sequence) if sure else None)):
            return None
        record = _records.decode(found[1])
        if record.previous != self.sequence and not await self._has_twin(found[0], record.previous):
            raise truncated()
        self.sequence = found[0]
        return record

    async def _has_twin(self, *sequences: int) -> bool:
        """Whether the last record read is also stored at one of these.

        Before nats-server 2.9.21, a cluster checks an append only before it replicates it, so a retry in an election
        can be stored beside the first try. Reading both does no harm, since chunks are numbered.
        """
        wanted = [one for one in (self.sequence, *sequences) if one]
        stored = {one: found[1] for one in wanted if (found := await self._ask_leader(one - 1)) and found[0] == one}
        return self.sequence in stored and stored[self.sequence] in map(stored.get, sequences)


class Writer(Log):
    """Buffers a stage's output and stores it. One record is in flight at a time, so chunks coalesce under load."""

    def __init__(self, bus: Bus, request: Request, name: str) -> None:
        super().__init__(bus, request, name)
        self.end: End | None = None
        self.patient = True  # whether it waits for room in a full store
        self.inline_bytes = self.large_bytes = 0
        self._stored_end: End | None = None
        self._pending: deque[tuple[int, Chunk]] = deque()
        self._appended = self._written = 0
        self._lingering = False
        self._work, self._progress = asyncio.Event(), asyncio.Event()

    async def recover(self) -> list[Chunk | None]:
        """Reads what earlier replicas wrote. A chunk behind a handle is None: its owner may be gone, or may go."""
        history: list[Chunk | None] = []
        while record := await self._read_stored(sure=bool(self.sequence)):
            for entry in record.entries:
                if entry.index == len(history):
                    inline = isinstance(entry.payload, bytes)
                    history.append(await wire.load(self.bus.pool, entry.payload, _kind(entry)) if inline else None)
            self.end = record.end or self.end
        self._stored_end = self.end
        if self.end == End("done") and any(chunk is None for chunk in history):
            self.end = None  # the stage has to run again
        return history

    def append(self, output: Output) -> None:
        if isinstance(output, End):
            self.end = output
        else:
            self._pending.append(output)
            self._appended += 1
        if self.end or not self._lingering:
            self._work.set()

    async def write(self, index: int, chunk: Chunk) -> None:
        """Stores one chunk now, in a log that has no end."""
        self.append((index, chunk))
        await self._publish(Record(self.bus.id, self.sequence, self._take()[0]))

    async def flushed(self) -> None:
        """Returns once everything appended so far is stored."""
        target = self._appended
        while self._written < target:
            self._progress.clear()
            await self._progress.wait()

    async def run(
        self, gate: Callable[[], Awaitable[None]] | None = None, linger: Callable[[], float] = lambda: 0
    ) -> None:
        """Stores what is appended, until the end. Each record first waits for `gate`.

        After a record of text, more gathers for `linger()` seconds or until the end, but at first for less: whoever
        speaks it has nothing in hand yet.
        """
        most = 0.01
        while True:
            if not self._pending and not self.end:
                self._work.clear()
                await self._work.wait()
            entries, written = self._take()
            end = None if self._pending else self.end
            if gate:
                await gate()
            # A log ends once. Only a failure to restore its lost chunks is told after that.
            news = end if not self._stored_end or (end and end.outcome == "error" and end != self._stored_end) else None
            if entries or news:
                await self._publish(Record(self.bus.id, self.sequence, entries, news))
            self._written = written
            self._progress.set()
            if end:
                return
            small = entries[-1].type == "Text" and len(self._pending) < BACKLOG
            if small and not self.end and (seconds := min(most, linger())):
                await self._linger(seconds)
                most = 4 * seconds

    async def _linger(self, seconds: float) -> None:
        self._work.clear()
        self._lingering, timer = True, asyncio.get_running_loop().call_later(seconds, self._work.set)
        try:
            await self._work.wait()
        finally:
            self._lingering = False
            timer.cancel()

    def _take(self) -> tuple[list[Entry], int]:
        entries, size = [], 0
        while self._pending and size < wire.INLINE_LIMIT:
            index, chunk = self._pending.popleft()
            try:
                payload = wire.store(self.bus.pool, self.request.id, chunk)
            except (TypeError, KeyError, ValueError) as error:
                self._pending.clear()
                self.append(End("error", f"Stage {self.name!r} emitted something that cannot be sent: {error}"))
                break
            entries.append(Entry(index, type(chunk).__name__, payload))
            inline, large = (len(payload), 0) if isinstance(payload, bytes) else (0, payload.size)
            self.inline_bytes, self.large_bytes = self.inline_bytes + inline, self.large_bytes + large
            size += 100 + inline
        return entries, self._appended - len(self._pending)

    async def _publish(self, record: Record) -> None:
        data = msgspec.msgpack.encode(record)
        headers = {"Nats-Expected-Last-Subject-Sequence": str(self.sequence)}

        async def attempt() -> int | None:
            try:
                return await self.bus.nc.store(self.subject, data, headers)
            except APIError as error:
                if is_full(error) and not self.patient:
                    raise store_full() from None
                if error.err_code not in _WRONG_LAST_SEQUENCE:
                    raise
            return None

        if sequence := await persist(attempt):
            self.sequence = sequence
        elif not (found := await self._ask_leader(self.sequence)):
            raise truncated()
        elif found[1] == data:  # an earlier try was stored, and only its ack was lost
            self.sequence = found[0]
        else:
            raise Superseded

    async def abort(self, error: RequestError) -> None:
        """Ends a log that cannot be continued, whatever is left of it."""
        data = msgspec.msgpack.encode(Record(self.bus.id, self.sequence, [], End.of(error)))
        await persist(lambda: self.bus.nc.store(self.subject, data))


async def close(bus: Bus, request: Request) -> None:
    """Cancels a request at every stage, if nobody has yet."""
    writer = Writer(bus, request, CLOSED)
    writer.append(End("done"))
    with suppress(Superseded):
        await writer.run()


def _kind(entry: Entry) -> type[Chunk]:
    if entry.type not in CHUNK_TYPES:
        raise RequestError(f"A stage sent a {entry.type} to a reader that does not know that type.", status=500)
    return CHUNK_TYPES[entry.type]


class Reader(Log):
    """Yields each chunk of a log once, in order: live if it keeps up, and from the stream otherwise."""

    _subscription: Subscription

    def __init__(self, bus: Bus, request: Request, name: str, *, empty: bool = False, final: bool = False) -> None:
        """Pass `empty` if nothing can be written before this reader is open; that saves a look at the stream.

        `final` is for the reader whose chunks go to the client. It passes over what is only for later stages.
        """
        super().__init__(bus, request, name)
        self._skip = {kind.__name__ for kind in ASIDES if final}
        # These may be in use after their request is released: in a reply to a slow client, or in a stage's cache.
        self._copy = final or name == INPUT
        self._begun = not final and name != CLOSED  # a job is enqueued with its input's first record
        self._silences = 0
        self.end: End | None = None
        self._behind = not empty
        self._live: deque[Raw] = deque(maxlen=LIVE_BACKLOG)
        self._entries: dict[int, Entry] = {}
        self._count = 0
        self._waiter: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._heard = False
        self._on_doubt = self._doubt  # a bound method that lives as long as the reader

    async def __aenter__(self) -> Self:
        subject = f"sm.live.{self.request.id}.{self.name}"
        self._subscription = await self.bus.nc.listen(subject, self._on_live)
        self.bus.doubts.add(self._on_doubt)
        self._timer = asyncio.get_running_loop().call_later(1, self._tick, 1)
        return self

    async def __aexit__(self, *_: object) -> None:
        assert self._timer
        self._timer.cancel()
        self.bus.doubts.discard(self._on_doubt)
        with suppress(nats.errors.Error):
            await self._subscription.unsubscribe()

    async def read(self) -> list[Chunk] | None:
        """The next chunks, or None after the last. Raises RequestError where the log ends in an error."""
        while True:
            chunks: list[Chunk] = []
            try:
                while entry := self._entries.get(self._count):
                    if entry.type not in self._skip:
                        chunks.append(await wire.load(self.bus.pool, entry.payload, _kind(entry), self._copy))
                    del self._entries[self._count]
                    self._count += 1
            except Stale:  # the producer's successor will send it again
                pass
            if chunks:
                return chunks
            if self.end:
                self.end.check()
                if not self._entries:
                    return None
            if not await self.poll():
                await (self._check_kept() if self._silences > 2 else self._wait())

    async def _check_kept(self) -> None:
        """A log that the broker has dropped whole looks like one with nothing new."""
        self._silences = 2
        if self.sequence:
            if (last := await self.last()) < self.sequence:
                raise truncated()
            self._behind |= last > self.sequence
        elif self._begun and self.bus.steady_for > 10 and not await Log(self.bus, self.request, INPUT).last():
            raise truncated()

    async def poll(self) -> bool:
        """Takes in one record, if there is one to be had."""
        record = self._read_live()
        if not record and self._behind:
            self._behind = False
            if record := await self._read_stored():
                self._behind = True
        if record:
            self._entries |= {entry.index: entry for entry in record.entries if entry.index >= self._count}
            self.end = record.end or self.end
        return bool(record) or bool(self._live) or self._behind

    def _read_live(self) -> Record | None:
        while self._live:
            message = self._live.popleft()
            if (sequence := message.sequence) > self.sequence:
                record = _records.decode(message.data)
                if record.previous == self.sequence:
                    self.sequence = sequence
                    return record
                self._behind = True
        return None

    async def _wait(self) -> None:
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter

    def _on_live(self, message: Raw) -> None:
        self._heard = True
        self._live.append(message)
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _doubt(self) -> None:
        self._behind = True
        self._wake()

    def _tick(self, delay: float) -> None:
        """Silence may be a lost last message, so look at the stream: less often, the longer it lasts."""
        delay = 1 if self._heard else min(delay * 2, 4)
        self._silences = 0 if self._heard else self._silences + 1
        if not self._heard:
            self._doubt()
        self._heard = False
        self._timer = asyncio.get_running_loop().call_later(delay, self._tick, delay)
