"""nats-py's client, with a short way for the messages that every chunk needs.

The library parses each message's headers, and passes it through a queue and a task. Its requests read the system's
random source, which gives up the interpreter lock. Together those cost more than all else that is done for a token.
"""

import asyncio
import itertools
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import nats.errors
from nats.aio.client import Client
from nats.aio.subscription import Subscription
from nats.js.errors import APIError

RPC_TIMEOUT = 2.0
_SEQUENCE = b"\r\nNats-Sequence: "


class Raw(NamedTuple):
    subject: bytes
    headers: bytes
    data: bytes

    @property
    def status(self) -> bytes:
        """The code in a first line such as `NATS/1.0 404`, if there is one."""
        return self.headers[9:12] if self.headers[8:9] == b" " else b""

    @property
    def sequence(self) -> int:
        """Where a stream has stored it, or 0."""
        return int(self.headers.partition(_SEQUENCE)[2].partition(b"\r")[0] or 0)


class _Ack(msgspec.Struct):
    seq: int = 0
    error: dict[str, Any] | None = None


_acks = msgspec.json.Decoder(_Ack)


class Link(Client):
    def __init__(self) -> None:
        super().__init__()
        self._listeners: dict[int, Callable[[Raw], None]] = {}
        self._calls: dict[bytes, asyncio.Future[Raw]] = {}
        self._numbers, self._inbox = itertools.count(), ""

    async def listen(self, subject: str, hear: Callable[[Raw], None]) -> Subscription:
        """`hear` runs in the connection's reading task, so it must be quick and must not raise."""
        subscription = await self.subscribe(subject)
        self._listeners[subscription._id] = hear
        return subscription

    async def call(self, subject: str, data: bytes, headers: dict[str, str] | None = None) -> Raw:
        if not self._inbox:
            self._inbox = self.new_inbox()
            await self.listen(f"{self._inbox}.*", self._on_reply)
        loop, inbox = asyncio.get_running_loop(), f"{self._inbox}.{next(self._numbers)}"
        answer: asyncio.Future[Raw] = loop.create_future()
        self._calls[key := inbox.encode()] = answer
        timer = loop.call_later(RPC_TIMEOUT, self._on_reply, Raw(key, b"NATS/1.0 408", b""))
        try:
            await self.publish(subject, data, inbox, headers)
            reply = await answer
        finally:
            timer.cancel()
            del self._calls[key]
        if (status := reply.status) in (b"408", b"503"):
            raise nats.errors.TimeoutError if status == b"408" else nats.errors.NoRespondersError
        return reply

    async def store(self, subject: str, data: bytes, headers: dict[str, str] | None = None) -> int:
        """Returns its sequence in the stream. Raises APIError if the stream refuses it."""
        if (ack := _acks.decode((await self.call(subject, data, headers)).data)).error:
            raise APIError.from_error(ack.error)
        return ack.seq

    def _on_reply(self, reply: Raw) -> None:
        if (answer := self._calls.get(reply.subject)) and not answer.done():
            answer.set_result(reply)

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        if hear := self._listeners.get(sid):
            hear(Raw(bytes(subject), headers or b"", data))
        else:
            await super()._process_msg(sid, subject, reply, data, headers)

    def _remove_sub(self, sid: int, max_msgs: int = 0) -> None:
        self._listeners.pop(sid, None)
        super()._remove_sub(sid, max_msgs)

    # uvloop raises RuntimeError on a write to a socket that has just broken, which nats-py does not expect.

    async def _flush_pending(self, force_flush: bool = False) -> Any:
        with suppress(RuntimeError, OSError):  # the reader notices the break, and reconnects
            return await super()._flush_pending(force_flush)

    async def _process_connect_init(self) -> None:
        try:
            await super()._process_connect_init()
        except RuntimeError as error:
            raise ConnectionError(error) from None
